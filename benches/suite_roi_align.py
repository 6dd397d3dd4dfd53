"""ROIAlign: against the peers and the memory limit, then across threads, ISAs and dtypes."""

from __future__ import annotations

import os
import subprocess
import sys
from statistics import geometric_mean
from typing import Callable, Dict, Iterator

import runners_roi_align as runners
from measure import CORES, Bench, Contender, Job
from report import figure, ratio, table
from workloads import HEADS, ROI_ALIGN

Times = Dict[Job, float]

ROWS = tuple(ROI_ALIGN)
SMOKE_ROWS = ("deep",)
COLUMNS = [(way, layout) for way in ("forward", "backward") for layout in ("NCHW", "NHWC")]
HEADER = ["Row", *(f"{way.capitalize()} {layout}" for way, layout in COLUMNS)]

# The least speed-up over the fastest peer, for each of COLUMNS.
TARGETS = {
    **dict.fromkeys(HEADS, (8, 3, 40, 40)),
    **dict.fromkeys(("few", "deep"), (2, 1, 3, 3)),
    "rgb": (5, 5, 10, 10),
}
HEADS_TARGET = (14, 4, 70, 70)
# The most time, as a multiple of the memory limit.
HEADS_LIMIT_TARGET = (3, 2, 3, 2)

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
# Against an f32 reference, the rounding of the inputs counts as well as that of the result.
HALVES = {"float16": 2e-3, "bfloat16": 1.6e-2}


def has_isa(isa: str) -> bool:
    probe = [sys.executable, "-c", "import roikit; roikit.info()"]
    env = {**os.environ, "ROIKIT_ISA": isa}
    return subprocess.run(probe, env=env, capture_output=True).returncode == 0


def grid(title: str, rows: list[str], cell: Callable[[Job], str], *last: list[str]) -> str:
    lines = [[row, *(cell(Job(row, *column)) for column in COLUMNS)] for row in rows]
    return table(title, HEADER, [*lines, *last])


def heads_mean(ratios: Times, **bounds: tuple[int, ...]) -> list[list[str]]:
    """A last line for `grid`, if all the heads were run."""
    if any(Job(row, *column) not in ratios for row in HEADS for column in COLUMNS):
        return []
    means = [geometric_mean(ratios[Job(row, *column)] for row in HEADS) for column in COLUMNS]
    cells = (
        ratio(m, **{kind: each[i] for kind, each in bounds.items()}) for i, m in enumerate(means)
    )
    return [[f"Geometric mean of {', '.join(HEADS)}", *cells]]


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
    yield grid(
        "Speed-up over the fastest peer (target)",
        rows,
        lambda job: ratio(gains.get(job), least=TARGETS[job.row][COLUMNS.index(job[1:])]),
        *heads_mean(gains, least=HEADS_TARGET),
    )
    for heading, column in zip(HEADER[1:], COLUMNS):
        ran = {"roikit": ours, **peers}
        ran = {name: times for name, times in ran.items() if column in (job[1:] for job in times)}
        lines = [[row, *(figure(t.get(Job(row, *column))) for t in ran.values())] for row in rows]
        yield table(f"{heading}, ms", ["Row", *ran], lines)


def against_limit(rows: list[str], ours: Times, limit: Times) -> Iterator[str]:
    floor = {job: limit[job._replace(layout="NCHW")] for job in ours}
    excess = {job: ours[job] / floor[job] for job in ours}
    yield grid(
        "The memory limit in ms, and roikit's time over it",
        rows,
        lambda job: f"{figure(floor[job])}, {ratio(excess[job])}",
        *heads_mean(excess, most=HEADS_LIMIT_TARGET),
    )
    yield "The limit reads all of the input once and writes the output once, on the same threads."


def variants(bench: Bench, rows: list[str], ours: Times) -> Iterator[str]:
    def time(name: str, **changes: object) -> Times:
        who = OURS._replace(name=f"roikit, {name}", seconds=0.2, **changes)
        return bench.time("roi_align", who, list(ours))

    def compare(title: str, times: Times, base: Times, judged: list[str], **bound: float) -> str:
        def cell(job: Job) -> str:
            verdict = ratio(times[job] / base[job], **(bound if job.row in judged else {}))
            return f"{figure(times[job])}, {verdict}"

        return grid(title, rows, cell)

    one = time("1 thread", threads=1)
    two = ours if CORES == 2 else time("2 threads", threads=2)
    yield compare("One thread in ms, and its time over two", one, two, ["box"], least=1.6)
    if CORES > 2:
        yield compare(f"One thread in ms, and its time over {CORES}", one, ours, [])

    isas = [isa for isa in ("avx512", "avx2", "portable") if has_isa(isa)]
    best = isas[0]
    if best != "avx512":
        yield "This CPU has no AVX-512: that code did not run, and AVX2 is not compared with it."
    base = ours if f"({best})" in bench.version("roikit") else time(best, isa=best)
    for isa in isas[1:]:
        title, judged = f"{isa} in ms, and its time over {best}", rows if isa == "avx2" else []
        yield compare(title, time(isa, isa=isa), base, judged, most=1.7)

    for dtype, tolerance in HALVES.items():
        times = time(dtype, options=(dtype,), tolerance=tolerance)
        yield compare(f"{dtype} in ms, and its time over float32", times, ours, rows, most=1)


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, *column) for row in rows for column in COLUMNS]
    peers = bench.time_peers("roi_align", PEERS, jobs)
    ours = bench.time("roi_align", OURS, jobs)
    limit = bench.time("roi_align", LIMIT, [job for job in jobs if job.layout == "NCHW"])

    versions = ", ".join(f"{name} {bench.version(name)}" for name in ["roikit", *peers])
    yield f"## ROIAlign\n\n{versions}. Every result is checked against torchvision's."
    yield from against_peers(rows, ours, peers)
    yield from against_limit(rows, ours, limit)
    yield from variants(bench, rows, ours)
