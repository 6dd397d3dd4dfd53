"""How each operator's time grows when any one dimension is ten times larger."""

from __future__ import annotations

from typing import Iterator

from harness.measure import Bench, Job
from harness.report import figure, ratio, table
from suites.search.suite import OPERATORS
from workloads import TENFOLD_CONV, TENFOLD_POOLING

ROWS = tuple(OPERATORS)
SMOKE_ROWS = ()
PEERS = ()


def worst_cases(bench: Bench, name: str) -> Iterator[list[str]]:
    operator = OPERATORS[name]
    base, *grown = TENFOLD_CONV if name == "deform_conv" else TENFOLD_POOLING
    directions = dict.fromkeys([*operator.directions, "backward"])
    jobs = [
        Job(row, direction, layout)
        for row in (base, *grown)
        for direction in directions
        for layout in operator.layouts
    ]
    [times] = bench.race("growth", [operator.ours._replace(seconds=0.05)], jobs).values()
    for direction in directions:
        growth = {
            job: ms / times[job._replace(row=base)]
            for job, ms in times.items()
            if job.direction == direction
        }
        worst = max(growth, key=growth.get)
        where = f"{worst.row.split(', ')[-1]}, {worst.layout}"
        yield [name, direction, where, figure(times[worst]), ratio(growth[worst])]


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    yield "## Growth\n\nEach dimension in turn is made ten times larger. No peer runs."
    lines = [line for name in rows for line in worst_cases(bench, name)]
    yield table("The most growth", ["Operator", "Direction", "Where", "ms", "Growth"], lines)
