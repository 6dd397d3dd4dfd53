"""Deformable pooling against MXNet, the one peer that has it."""

from __future__ import annotations

from typing import Iterator

from harness.measure import Bench, Contender, Job
from harness.report import figure, ratio
from suites.deform_pool import runners
from suites.roi_align.suite import COLUMNS, TOLERANCE, grid, speedups
from workloads import DEFORM_POOL

ROWS = DEFORM_POOL
SMOKE_ROWS = ("box",)

PEERS = {"mxnet": Contender("MXNet", "mxnet", runners.mxnet, TOLERANCE)}
OURS = Contender("roikit", "torch", runners.roikit, TOLERANCE)


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, *column) for row in rows for column in COLUMNS]
    peers = bench.race("deform_pool", [*bench.wanted(PEERS), OURS], jobs)
    ours = peers.pop(OURS.name)
    gains = speedups(ours, peers)

    versions = bench.versions([OURS.name, *peers])
    yield f"## Deformable pooling\n\n{versions}. Every result is checked against MXNet's."
    yield grid("Speed-up over MXNet, which has only NCHW", rows, lambda job: ratio(gains.get(job)))
    for name, times in {OURS.name: ours, **peers}.items():
        yield grid(f"{name}, ms", rows, lambda job, times=times: figure(times.get(job)))
