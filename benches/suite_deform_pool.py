"""Deformable pooling against MXNet, the one peer that has it."""

from __future__ import annotations

from typing import Iterator

import runners_deform_pool as runners
from measure import Bench, Contender, Job
from report import figure, ratio
from suite_roi_align import COLUMNS, TOLERANCE, grid, speedups
from workloads import DEFORM_POOL

ROWS = DEFORM_POOL
SMOKE_ROWS = ("box",)
# The least speed-up.
TARGETS = {"forward": 100, "backward": 60}

PEERS = {"mxnet": Contender("MXNet", "mxnet", runners.mxnet, TOLERANCE)}
OURS = Contender("roikit", "torch", runners.roikit, TOLERANCE)


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, *column) for row in rows for column in COLUMNS]
    peers = bench.time_peers("deform_pool", PEERS, jobs)
    ours = bench.time("deform_pool", OURS, jobs)
    gains = speedups(ours, peers)

    versions = ", ".join(f"{name} {bench.version(name)}" for name in ["roikit", *peers])
    yield f"## Deformable pooling\n\n{versions}. Every result is checked against MXNet's."
    yield grid(
        "Speed-up over MXNet, which has only NCHW (target)",
        rows,
        lambda job: ratio(gains.get(job), least=TARGETS[job.direction]),
    )
    for name, times in {OURS.name: ours, **peers}.items():
        yield grid(f"{name}, ms", rows, lambda job, times=times: figure(times.get(job)))
