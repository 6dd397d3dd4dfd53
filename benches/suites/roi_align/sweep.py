"""ROIAlign with one size changed at a time: a search for cliffs, and how time and scratch grow."""

from __future__ import annotations

from typing import Iterator

from harness.measure import Bench, Job
from harness.report import figure, ratio
from harness.strategies import Case, Outcome, measure
from suites.roi_align.suite import COLUMNS, OURS, grid, has_isa, speedups
from suites.roi_align.suite import PEERS as ROI_ALIGN_PEERS
from workloads import GROWTH, SWEEP

ROWS = tuple(SWEEP)
SMOKE_ROWS = ("4 boxes",)
PEERS = {"torchvision": ROI_ALIGN_PEERS["torchvision"]._replace(seconds=0.03)}


def strategies(bench: Bench, jobs: list[Job], isa: str) -> dict[Job, Outcome]:
    cases = [Case("roi_align", SWEEP[job.row], job.direction, job.layout) for job in jobs]
    return dict(zip(jobs, measure(cases, isa, 0 if bench.smoke else 0.1)))


def choice(found: Outcome) -> str:
    if found.best == found.chosen:
        return found.best
    return f"{found.chosen}, {ratio(found.excess(found.chosen))} of {found.best}"


def growth(found: dict[Job, Outcome]) -> str:
    def cell(job: Job) -> str:
        outcome = found[job]
        return f"{figure(outcome.trials[outcome.chosen].ms)}, {outcome.scratch / 1e6:.1f}"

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
