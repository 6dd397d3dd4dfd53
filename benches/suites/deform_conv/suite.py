"""Deformable convolution: against the peers, and beside an ordinary convolution."""

from __future__ import annotations

from statistics import geometric_mean
from typing import Iterator

from harness.measure import Bench, Contender, Job, Times
from harness.report import figure, ratio, table
from suites.deform_conv import runners
from workloads import DEFORM_CONV, ODD_DEFORM_CONV

ROWS = (*DEFORM_CONV, *ODD_DEFORM_CONV)
SMOKE_ROWS = ("res4", "dcnv3_deep")
DIRECTIONS = ("forward", "backward")


def contender(name: str, runner: object) -> Contender:
    return Contender(name, "torch", runner, tolerance=1e-4, seconds=0.5)


PEERS = {
    "torchvision": contender("torchvision", runners.torchvision),
    "onnxruntime": contender("ONNX Runtime", runners.onnxruntime),
    "openvino": contender("OpenVINO", runners.openvino),
    "grid_sample": contender("grid_sample", runners.grid_sample),
}
OURS = contender("roikit", runners.roikit)
LIMIT = contender("Ordinary convolution", runners.ordinary)


def speedups(rows: list[str], ours: Times, peers: dict[str, Times], limit: Times) -> str:
    def gain(row: str, direction: str, *names: str) -> float | None:
        job = Job(row, direction, "NCHW")
        times = [peers[name][job] for name in names if name in peers]
        return min(times) / ours[job] if times else None

    backward = [Job(row, "backward", "NCHW") for row in rows]
    columns = {
        "Forward, over ONNX Runtime or OpenVINO": [
            gain(row, "forward", "ONNX Runtime", "OpenVINO") for row in rows
        ],
        "Forward, over torchvision": [gain(row, "forward", "torchvision") for row in rows],
        "Backward, over torchvision": [gain(row, "backward", "torchvision") for row in rows],
        "Backward time over an ordinary convolution's": [
            ours[job] / limit[job] for job in backward
        ],
    }
    lines = [[row, *map(ratio, cells)] for row, *cells in zip(rows, *columns.values())]
    means = [geometric_mean(cells) if all(cells) else None for cells in columns.values()]
    return table("Ratios", ["Row", *columns], [*lines, ["Geometric mean", *map(ratio, means)]])


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, direction, "NCHW") for row in rows for direction in DIRECTIONS]
    peers = bench.race("deform_conv", [*bench.wanted(PEERS), OURS, LIMIT], jobs)
    ours = peers.pop(OURS.name)
    limit = peers.pop(LIMIT.name)

    versions = bench.versions([OURS.name, *peers])
    yield f"## Deformable convolution\n\n{versions}. Every result is checked against torchvision's."
    if layers := [row for row in rows if row in DEFORM_CONV]:
        yield speedups(layers, ours, peers, limit)
    for direction in DIRECTIONS:
        mine = [job for job in jobs if job.direction == direction]
        ran = {OURS.name: ours, **peers, LIMIT.name: limit}
        ran = {name: times for name, times in ran.items() if any(job in times for job in mine)}
        lines = [[job.row, *(figure(times.get(job)) for times in ran.values())] for job in mine]
        yield table(f"{direction.capitalize()}, ms", ["Row", *ran], lines)
    yield "The ordinary convolution is PyTorch's, of the same shape. It samples nothing: the limit."
