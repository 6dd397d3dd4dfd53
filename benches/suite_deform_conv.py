"""Deformable convolution: against the peers, and beside an ordinary convolution."""

from __future__ import annotations

from statistics import geometric_mean
from typing import Iterator

import runners_deform_conv as runners
from measure import Bench, Contender, Job
from report import figure, ratio, table
from workloads import DEFORM_CONV

ROWS = tuple(DEFORM_CONV)
SMOKE_ROWS = ("res4",)
DIRECTIONS = ("forward", "backward")

# The least speed-up over torchvision; and over the faster runtime, for each row and for their mean.
TORCHVISION_TARGETS = {"forward": 5, "backward": 12}
RUNTIME_TARGET, RUNTIME_MEAN_TARGET = 1, 1.2


def contender(name: str, runner: object) -> Contender:
    return Contender(name, "torch", runner, tolerance=1e-4, seconds=1)


PEERS = {
    "torchvision": contender("torchvision", runners.torchvision),
    "onnxruntime": contender("ONNX Runtime", runners.onnxruntime),
    "openvino": contender("OpenVINO", runners.openvino),
}
OURS = contender("roikit", runners.roikit)
LIMIT = contender("Ordinary convolution", runners.ordinary)


def speedups(rows: list[str], ours: dict[Job, float], peers: dict[str, dict[Job, float]]) -> str:
    def gain(row: str, direction: str, *names: str) -> float | None:
        job = Job(row, direction, "NCHW")
        times = [peers[name][job] for name in names if name in peers]
        return min(times) / ours[job] if times else None

    runtimes = [gain(row, "forward", "ONNX Runtime", "OpenVINO") for row in rows]
    lines = [
        [
            row,
            ratio(over_runtimes, least=RUNTIME_TARGET),
            *(
                ratio(gain(row, way, "torchvision"), least=TORCHVISION_TARGETS[way])
                for way in DIRECTIONS
            ),
        ]
        for row, over_runtimes in zip(rows, runtimes)
    ]
    if len(rows) == len(ROWS) and all(runtimes):
        mean = ratio(geometric_mean(runtimes), least=RUNTIME_MEAN_TARGET)
        lines.append(["Geometric mean", mean, "", ""])
    header = [
        "Row",
        "Forward, ONNX Runtime or OpenVINO",
        "Forward, torchvision",
        "Backward, torchvision",
    ]
    return table("Speed-up over the peers (target)", header, lines)


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, direction, "NCHW") for row in rows for direction in DIRECTIONS]
    peers = bench.time_peers("deform_conv", PEERS, jobs)
    ours, limit = (bench.time("deform_conv", who, jobs) for who in (OURS, LIMIT))

    versions = ", ".join(f"{name} {bench.version(name)}" for name in ["roikit", *peers])
    yield f"## Deformable convolution\n\n{versions}. Every result is checked against torchvision's."
    yield speedups(rows, ours, peers)
    for direction in DIRECTIONS:
        mine = [job for job in jobs if job.direction == direction]
        ran = {OURS.name: ours, **peers, LIMIT.name: limit}
        ran = {name: times for name, times in ran.items() if mine[0] in times}
        lines = [[job.row, *(figure(times[job]) for times in ran.values())] for job in mine]
        yield table(f"{direction.capitalize()}, ms", ["Row", *ran], lines)
    yield "The ordinary convolution is PyTorch's, of the same shape. It samples nothing: the limit."
