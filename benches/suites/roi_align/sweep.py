"""ROIAlign with one size changed at a time: a search for cliffs, and how time and scratch grow."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from typing import Any, Iterator

from harness.measure import Bench, Job
from harness.report import figure, ratio
from suites.roi_align.suite import COLUMNS, OURS, grid, has_isa, speedups
from suites.roi_align.suite import PEERS as ROI_ALIGN_PEERS
from workloads import GROWTH, SWEEP, pooling_inputs

ROWS = tuple(SWEEP)
SMOKE_ROWS = ("4 boxes",)
PEERS = {"torchvision": ROI_ALIGN_PEERS["torchvision"]._replace(seconds=0.03)}


def strategies(bench: Bench, jobs: list[Job], isa: str) -> dict[Job, dict[str, Any]]:
    """What `strategies.rs` finds for each job."""
    lines = []
    for job in jobs:
        work = SWEEP[job.row]
        _, rois = pooling_inputs(work._replace(shape=(work.shape[0], 0, *work.shape[2:])))
        how = job.direction, job.layout, work.dtype, isa, 0 if bench.smoke else 0.1
        sizes = *work.shape, work.pooled, work.spatial_scale, work.sampling_ratio
        lines.append(" ".join(map(str, [*how, *sizes, *rois.flat])))
    output = subprocess.check_output(
        ["cargo", "bench", "--quiet", "--bench", "strategies"],
        input="\n".join(lines),
        cwd=Path(__file__).parents[3],
        text=True,
    )
    return dict(zip(jobs, map(json.loads, output.splitlines())))


def choice(found: dict[str, Any]) -> str:
    excess = found["ms"][found["chosen"]] / min(found["ms"].values())
    best = min(found["ms"], key=found["ms"].get)
    if best == found["chosen"]:
        return best
    return f"{found['chosen']}, {ratio(excess)} of {best}"


def growth(found: dict[Job, dict[str, Any]]) -> str:
    def cell(job: Job) -> str:
        return (
            f"{figure(found[job]['ms'][found[job]['chosen']])}, {found[job]['scratch'] / 1e6:.1f}"
        )

    return grid("Growth: ms, and peak scratch in MB", list(GROWTH), cell)


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, *column) for row in rows for column in COLUMNS]
    isas = list(filter(has_isa, ["avx512", "avx2"]))
    ours = {isa: OURS._replace(name=f"roikit, {isa}", isa=isa, seconds=0.03) for isa in isas}
    peers = bench.race("sweep", [*bench.wanted(PEERS), *ours.values()], jobs)
    times = {isa: peers.pop(who.name) for isa, who in ours.items()}
    yield "## The sweep\n\nEvery result is checked against torchvision's."
    for index, isa in enumerate(isas):
        gains = speedups(times[isa], peers)
        title = f"{isa}: speed-up over torchvision"
        yield grid(title, rows, lambda job, gains=gains: ratio(gains.get(job)))
        found = strategies(bench, jobs, isa)
        yield grid(f"{isa}: the strategy chosen", rows, lambda job, found=found: choice(found[job]))
        if index == 0 and set(GROWTH) <= set(rows):
            yield growth(found)
