"""ROIAlign: against the peers and the memory limit, then by threads, ISA, dtype and alignment."""

from __future__ import annotations

import os
import subprocess
import sys
from statistics import geometric_mean
from typing import Callable, Iterator

from harness.measure import Bench, Contender, Job, Times
from harness.report import figure, ratio, table
from suites.roi_align import runners
from workloads import HEADS, ROI_ALIGN

ROWS = tuple(ROI_ALIGN)
SMOKE_ROWS = ("deep",)
LAYOUTS = ("NCHW", "NHWC")
COLUMNS = [(way, layout) for way in ("forward", "backward") for layout in LAYOUTS]
HEADER = ["Row", *(f"{way.capitalize()} {layout}" for way, layout in COLUMNS)]

TOLERANCE = 1e-4
PEERS = {
    runner.__name__: Contender(name, env, runner, TOLERANCE)
    for name, env, runner in [
        ("torchvision", "torch", runners.torchvision),
        ("ONNX Runtime", "torch", runners.onnxruntime),
        ("OpenVINO", "torch", runners.openvino),
        ("MXNet", "mxnet", runners.mxnet),
        ("Caffe2", "caffe2", runners.caffe2),
    ]
}
OURS = Contender("roikit", "torch", runners.roikit, TOLERANCE)
LIMIT = Contender("Memory limit", "torch", runners.memory_limit, 0, seconds=0.2)


def has_isa(isa: str) -> bool:
    probe = [sys.executable, "-c", "import roikit; roikit.info()"]
    env = {**os.environ, "ROIKIT_ISA": isa}
    return subprocess.run(probe, env=env, capture_output=True).returncode == 0


def grid(title: str, rows: list[str], cell: Callable[[Job], str], *last: list[str]) -> str:
    lines = [[row, *(cell(Job(row, *column)) for column in COLUMNS)] for row in rows]
    return table(title, HEADER, [*lines, *last])


def heads_mean(ratios: Times) -> list[list[str]]:
    """A last line for `grid`, if all the heads were run."""
    if any(Job(row, *column) not in ratios for row in HEADS for column in COLUMNS):
        return []
    means = [geometric_mean(ratios[Job(row, *column)] for row in HEADS) for column in COLUMNS]
    return [[f"Geometric mean of {', '.join(HEADS)}", *map(ratio, means)]]


def fastest_peer(peers: dict[str, Times], job: Job) -> tuple[str, float] | None:
    """Its name and time, in the same layout or, where none has that, in NCHW."""
    for each in job, job._replace(layout="NCHW"):
        if ran := [(name, times[each]) for name, times in peers.items() if each in times]:
            return min(ran, key=lambda peer: peer[1])
    return None


def speedups(ours: Times, peers: dict[str, Times]) -> Times:
    best = {job: fastest_peer(peers, job) for job in ours}
    return {job: peer[1] / ours[job] for job, peer in best.items() if peer}


def against_peers(rows: list[str], ours: Times, peers: dict[str, Times]) -> Iterator[str]:
    gains = speedups(ours, peers)
    title = "Speed-up over the fastest peer"
    yield grid(title, rows, lambda job: ratio(gains.get(job)), *heads_mean(gains))
    if caffe2 := peers.get("Caffe2"):
        over = speedups(ours, {"Caffe2": caffe2})
        yield grid("Speed-up over Caffe2", rows, lambda job: ratio(over[job]), *heads_mean(over))
    for heading, column in zip(HEADER[1:], COLUMNS):
        ran = {"roikit": ours, **peers}
        ran = {name: times for name, times in ran.items() if column in (job[1:] for job in times)}
        lines = [[row, *(figure(t.get(Job(row, *column))) for t in ran.values())] for row in rows]
        yield table(f"{heading}, ms", ["Row", *ran], lines)


def against_limit(rows: list[str], ours: Times, limit: Times) -> Iterator[str]:
    excess = {job: ours[job] / limit[job] for job in ours}
    yield grid(
        "The memory limit in ms, and roikit's time over it",
        rows,
        lambda job: f"{figure(limit[job])}, {ratio(excess[job])}",
        *heads_mean(excess),
    )
    yield "The limit reads all of the input once and writes the output once, on the same threads."


def variants(bench: Bench, jobs: list[Job]) -> Iterator[str]:
    isas = [isa for isa in ("avx512", "avx2", "portable") if has_isa(isa)]
    changes = {
        "One thread": {"threads": 1},
        **{isa: {"isa": isa} for isa in isas[1:]},
        **{dtype: {"options": ({"dtype": dtype},)} for dtype in runners.ROUNDING},
        **{
            f"{count} bytes past a cache line": {"options": ({"past_line": count},)}
            for count in (0, 16, 32, 48)
        },
    }
    default = OURS._replace(name="Default", seconds=0.15)
    others = [default._replace(name=name, **change) for name, change in changes.items()]
    times = bench.race("roi_align variants", [default, *others], jobs)

    def cell(name: str, column: tuple[str, str]) -> str:
        ratios = [times[name][job] / times["Default"][job] for job in jobs if job[1:] == column]
        return f"{ratio(geometric_mean(ratios))} ({figure(min(ratios))} to {figure(max(ratios))})"

    lines = [[name, *(cell(name, column) for column in COLUMNS)] for name in changes]
    yield table(f"Time over the default ({isas[0]}): the rows' mean and range", HEADER, lines)


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, *column) for row in rows for column in COLUMNS]
    peers = bench.race("roi_align", [*bench.wanted(PEERS), OURS, LIMIT], jobs)
    ours = peers.pop(OURS.name)
    limit = peers.pop(LIMIT.name)

    versions = bench.versions([OURS.name, *peers])
    yield f"## ROIAlign\n\n{versions}. Every result is checked against torchvision's."
    yield from against_peers(rows, ours, peers)
    yield from against_limit(rows, ours, limit)
    yield from variants(bench, jobs)
