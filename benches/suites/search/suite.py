"""A search for shapes on which a peer is faster: the odd rows, and then random ones.

`--seed` and `--cases` choose the shapes, and `--rows` the operators.
"""

from __future__ import annotations

import random
from statistics import geometric_mean
from typing import Callable, Iterator, NamedTuple, Sequence

from harness.measure import Bench, Contender, Job
from harness.report import figure, ratio, table
from random_workloads import random_conv
from suites.crop_and_resize import suite as crop
from suites.deform_conv import suite as deform_conv
from suites.deform_pool import suite as deform_pool
from suites.roi_align import suite as roi_align
from suites.roi_align.runners import work_of
from suites.roi_align_max import suite as maxima
from suites.roi_align_rotated import suite as rotated
from suites.search import runners
from workloads import ODD_POOLING

# For each contender and job.
SECONDS = 0.02
# A shorter call of roikit's is mostly the time of its Python binding.
SHORTEST_MS = 0.1
WORST = 25


class Operator(NamedTuple):
    ours: Contender
    peers: dict[str, Contender]
    directions: Sequence[str] = ("forward", "backward")
    layouts: Sequence[str] = roi_align.LAYOUTS
    work_of: Callable[[str], NamedTuple] = work_of
    # It comes first, if no peer's own results can be trusted.
    oracle: Sequence[Contender] = ()


OPERATORS = {
    "roi_align": Operator(roi_align.OURS, roi_align.PEERS),
    "pyramid": Operator(
        roi_align.OURS._replace(runner=runners.roikit_pyramid),
        {
            "torchvision": roi_align.PEERS["torchvision"]._replace(
                runner=runners.torchvision_pyramid
            )
        },
    ),
    "roi_align_max": Operator(maxima.ours("onnx_max"), maxima.PEERS, ["forward"]),
    "roi_align_rotated": Operator(rotated.OURS, rotated.PEERS, ["forward"]),
    "crop_and_resize": Operator(
        crop.OURS, crop.PEERS, ["forward", "backward", "boxes"], ["NHWC"], oracle=[crop.ORACLE]
    ),
    "deform_pool": Operator(deform_pool.OURS, deform_pool.PEERS),
    "deform_conv": Operator(
        deform_conv.OURS, deform_conv.PEERS, layouts=["NCHW"], work_of=random_conv
    ),
}
ROWS = tuple(OPERATORS)
SMOKE_ROWS = ("pyramid",)
PEERS = {key: peer for each in OPERATORS.values() for key, peer in each.peers.items()}


class Outcome(NamedTuple):
    operator: str
    job: Job
    ours: float
    peer: str
    theirs: float

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours

    def cells(self) -> list[str]:
        times = [figure(self.ours), f"{figure(self.theirs)} {self.peer}", ratio(self.speedup)]
        return [", ".join(self.job), *times]

    def shape(self) -> str:
        work = OPERATORS[self.operator].work_of(self.job.row)
        fields = work._asdict().items()
        return " ".join(f"{k}={v}" for k, v in fields if v != work._field_defaults.get(k, ...))


def outcomes(bench: Bench, name: str) -> Iterator[Outcome]:
    operator = OPERATORS[name]
    drawn = [f"{name} {bench.seed}.{index}" for index in range(2 if bench.smoke else bench.cases)]
    jobs = [
        Job(row, direction, layout)
        for row, layout in [
            *((row, operator.layouts[0]) for row in ODD_POOLING.get(name, ())),
            *((row, random.Random(f"{row} layout").choice(operator.layouts)) for row in drawn),
        ]
        for direction in operator.directions
    ]
    peers = [
        peer._replace(
            runner=runners.in_nearest_layout,
            options=(peer.runner.__module__, peer.runner.__name__, *peer.options),
            seconds=min(peer.seconds, SECONDS),
        )
        for peer in bench.wanted(operator.peers)
    ]
    contenders = [*operator.oracle, *peers, operator.ours._replace(seconds=SECONDS)]
    times = bench.race("search", contenders, jobs)
    for job, ms in times.pop(operator.ours.name).items():
        if fastest := roi_align.fastest_peer(times, job):
            yield Outcome(name, job, ms, *fastest)


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    found = [outcome for name in rows for outcome in outcomes(bench, name)]
    odd = [each for each in found if each.job.row in ODD_POOLING.get(each.operator, ())]
    drawn = [each for each in found if each not in odd and each.ours >= SHORTEST_MS]
    header = ["Case", "roikit", "Fastest peer", "Speed-up"]
    yield (
        f"## The search\n\nSeed {bench.seed}. Every result is checked against a peer's. Random "
        f"calls that take roikit under {SHORTEST_MS} ms are left out."
    )
    if odd:
        yield table("Odd rows, ms", header, [each.cells() for each in odd])

    lines = []
    for name in rows:
        if gains := [each.speedup for each in drawn if each.operator == name]:
            counts = [len(gains), sum(gain < 1 for gain in gains)]
            lines.append([name, *map(str, counts), ratio(min(gains)), ratio(geometric_mean(gains))])
    yield table("Random shapes", ["Operator", "Calls", "Slower", "Worst", "Geometric mean"], lines)
    worst = sorted(drawn, key=lambda each: each.speedup)[:WORST]
    yield table(
        "The worst, ms", [*header, "Shape"], [[*each.cells(), each.shape()] for each in worst]
    )
