"""crop_and_resize against TensorFlow."""

from __future__ import annotations

from statistics import geometric_mean
from typing import Iterator

from harness.measure import Bench, Contender, Job
from harness.report import figure, ratio, table
from suites.crop_and_resize import runners
from suites.roi_align.suite import COLUMNS, TOLERANCE
from workloads import CROP_AND_RESIZE

ROWS = CROP_AND_RESIZE
SMOKE_ROWS = ("mask",)
PEERS = {"tensorflow": Contender("TensorFlow", "tensorflow", runners.tensorflow, TOLERANCE)}
OURS = Contender("roikit", "torch", runners.roikit, TOLERANCE)
ORACLE = PEERS["tensorflow"]._replace(name="TensorFlow, 1 thread", seconds=0, options=(1,))


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    # NHWC comes first, as only it has a reference.
    jobs = [Job(row, *column) for row in rows for column in reversed(COLUMNS)]
    peer, ours = bench.race("crop", [ORACLE, PEERS["tensorflow"], OURS], jobs).values()
    yield (
        f"## crop_and_resize\n\n{bench.versions(['TensorFlow'])}, against which every result is "
        "checked. Backward is the gradient of the image."
    )
    header = ["Row", "TensorFlow NHWC", "roikit NHWC", "Speed-up", "roikit NCHW", "Over NHWC"]
    for direction in ("forward", "backward"):
        lines, gains = [], []
        for row in rows:
            job = Job(row, direction, "NHWC")
            nhwc, nchw = ours[job], ours[job._replace(layout="NCHW")]
            gains.append(peer[job] / nhwc)
            against_peer = [figure(peer[job]), figure(nhwc), ratio(gains[-1])]
            lines.append([row, *against_peer, figure(nchw), ratio(nchw / nhwc)])
        if len(rows) == len(ROWS):
            mean = ratio(geometric_mean(gains))
            lines.append(["Geometric mean", "", "", mean, "", ""])
        yield table(f"{direction.capitalize()}, ms", header, lines)
