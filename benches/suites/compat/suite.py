"""The layers of mmcv and detectron2, with and without `roikit.compat.install()`."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from harness.measure import Bench, Contender, Job
from harness.report import figure, ratio, table
from suites.compat import runners

POOLING_ROWS = ("box", "deep")
CONVOLUTION_ROWS = ("res4",)
ROWS = POOLING_ROWS + CONVOLUTION_ROWS
SMOKE_ROWS = ("deep", "res4")
PEERS = ()
DIRECTIONS = ("forward", "backward")


class Layer(NamedTuple):
    host: str
    name: str

    def __str__(self) -> str:
        return f"{self.host} `{self.name}`"

    def contender(self, on_roikit: bool) -> Contender:
        name = f"{self} on roikit" if on_roikit else str(self)
        runner = getattr(runners, self.host)
        return Contender(name, self.host, runner, tolerance=1e-4, options=(self.name, on_roikit))


class Comparison(NamedTuple):
    rows: tuple[str, ...]
    # It has a CPU kernel of its host's, which is the reference.
    original: Layer
    # They have none, and give the same result.
    others: tuple[Layer, ...] = ()


COMPARISONS = [
    Comparison(POOLING_ROWS, Layer("mmcv", "RoIAlign"), (Layer("mmcv", "DeformRoIPool"),)),
    Comparison(POOLING_ROWS, Layer("mmcv", "RoIAlignRotated")),
    Comparison(POOLING_ROWS, Layer("detectron2", "ROIAlignRotated")),
    Comparison(
        CONVOLUTION_ROWS,
        Layer("mmcv", "ModulatedDeformConv2d"),
        (Layer("detectron2", "ModulatedDeformConv"),),
    ),
]


def cells(own: float | None, ours: float) -> list[str]:
    return [figure(own), figure(ours), ratio(own / ours if own else None)]


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    lines = []
    for known_rows, original, others in COMPARISONS:
        wanted = [row for row in rows if row in known_rows]
        jobs = [Job(row, direction, "NCHW") for row in wanted for direction in DIRECTIONS]
        if not jobs:
            continue
        layers = (original, *others)
        contenders = [original.contender(False), *(layer.contender(True) for layer in layers)]
        reference, *on_roikit = bench.race("compat", contenders, jobs).values()
        for layer, ours in zip(layers, on_roikit):
            own = reference if layer == original else {}
            for row in wanted:
                both = [cells(own.get(job), ours[job]) for job in jobs if job.row == row]
                lines.append([str(layer), row, *both[0], *both[1]])

    yield (
        "## mmcv and detectron2\n\nEach result is checked against a host's own CPU kernel. A dash "
        "means that the host has none for that layer."
    )
    header = ["Layer", "Row"]
    for direction in DIRECTIONS:
        header += [f"Own {direction}", "On roikit", "Speed-up"]
    yield table("Through the host's layer, ms", header, lines)
