"""Rotated ROIAlign against Caffe2."""

from __future__ import annotations

from typing import Iterator

from harness.measure import Bench, Contender, Job
from harness.report import figure, ratio, table
from suites.roi_align.suite import TOLERANCE
from suites.roi_align_rotated import runners

ROWS = ("box", "mask")
SMOKE_ROWS = ("mask",)
PEERS = {"caffe2": Contender("Caffe2", "caffe2", runners.caffe2, TOLERANCE)}
OURS = Contender("roikit, rotated", "torch", runners.roikit, TOLERANCE)


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, "forward", layout) for row in rows for layout in ("NCHW", "NHWC")]
    peer, ours = bench.race("roi_align_rotated", [PEERS["caffe2"], OURS], jobs).values()
    lines = [
        [job.row, job.layout, figure(peer[job]), figure(ms), ratio(peer[job] / ms)]
        for job, ms in ours.items()
    ]
    yield (
        f"## Rotated ROIAlign\n\n{bench.versions(['Caffe2'])}, against which every result is "
        "checked. Angles are random."
    )
    yield table("Forward, ms", ["Row", "Layout", "Caffe2", "roikit", "Speed-up"], lines)
