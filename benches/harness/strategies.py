"""The times of a pooling call under each CPU strategy, from `strategies.rs`."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from typing import Iterable, NamedTuple

from workloads import Pooling, crop_rows, pooling_inputs, rotated_rois

# Where NumPy's large arrays start.
NUMPY_PAST_LINE = 16


class Case(NamedTuple):
    operator: str
    work: Pooling
    direction: str  # forward, backward, or coordinates for the gradient of the boxes or offsets
    layout: str

    def line(self, isa: str, seconds: float) -> str:
        work = self.work
        _, rois = pooling_inputs(work._replace(shape=(work.shape[0], 0, *work.shape[2:])))
        boxes = rois.flat
        if self.operator == "crop_and_resize":
            edges, images = crop_rows(work, rois)
            boxes = [*images, *edges.flat]
        elif self.operator == "roi_align_rotated":
            boxes = rotated_rois(rois).flat
        how = self.operator, self.direction, self.layout, work.dtype, isa, seconds
        sizes = work.spatial_scale, work.num_rois, *work.shape, *work.bins, work.sampling_ratio
        groups = work.shape[1] // work.output_shape[1]
        past_line = NUMPY_PAST_LINE if work.past_line is None else work.past_line
        return " ".join(map(str, [*how, *sizes, groups, work.classes, past_line, *boxes]))


class Trial(NamedTuple):
    ms: float
    quantities: list[float]  # what the cost model counted, for each of its factors


class Outcome(NamedTuple):
    chosen: str
    scratch: int  # the most bytes held at once
    trials: dict[str, Trial]  # for each strategy that applies
    factors: dict[str, float]

    @property
    def best(self) -> str:
        return min(self.trials, key=lambda name: self.trials[name].ms)

    def excess(self, strategy: str) -> float:
        """Its time over that of the best."""
        return self.trials[strategy].ms / self.trials[self.best].ms


def measure(cases: Iterable[Case], isa: str, seconds: float) -> list[Outcome]:
    """`seconds` are for each case."""
    output = subprocess.check_output(
        ["cargo", "bench", "--quiet", "--locked", "--bench", "strategies"],
        input="\n".join(case.line(isa, seconds) for case in cases),
        cwd=Path(__file__).parents[2],
        text=True,
    )
    outcomes = [Outcome(**json.loads(line)) for line in output.splitlines()]
    return [
        each._replace(trials={name: Trial(**trial) for name, trial in each.trials.items()})
        for each in outcomes
    ]
