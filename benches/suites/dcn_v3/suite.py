"""InternImage's DCNv3 under `roikit.compat.install()`, against its way without an extension."""

from __future__ import annotations

from typing import Iterator

from harness.measure import Bench, Contender, Job
from harness.report import figure, ratio, table
from suites.dcn_v3 import runners
from workloads import DCN_V3

ROWS = tuple(DCN_V3)
SMOKE_ROWS = ("classifier",)
PEERS = ()

PEER = Contender("grid_sample", "torch", runners.dcn_v3, 1e-4, seconds=1.5, options=(False,))
OURS = PEER._replace(name="roikit", options=(True,))


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, direction, "NHWC") for row in rows for direction in ("forward", "backward")]
    theirs, ours = bench.race("dcn_v3", [PEER, OURS], jobs).values()
    lines = [
        [*job[:2], figure(ours[job]), figure(theirs[job]), ratio(theirs[job] / ours[job])]
        for job in jobs
    ]
    yield "## DCNv3\n\nEvery result is checked against that of `grid_sample`."
    yield table("The operator, ms", ["Row", "Direction", OURS.name, PEER.name, "Speed-up"], lines)
