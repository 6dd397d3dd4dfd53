"""crop_and_resize against TensorFlow."""

from __future__ import annotations

from statistics import geometric_mean
from typing import Iterator

import runners_family as runners
from measure import Bench, Contender, Job
from report import figure, ratio, table
from suite_roi_align import COLUMNS, TOLERANCE
from workloads import CROP_AND_RESIZE

ROWS = CROP_AND_RESIZE
SMOKE_ROWS = ("mask",)
PEERS = {"tensorflow": Contender("TensorFlow", "tensorflow", runners.tensorflow, TOLERANCE)}
OURS = Contender("roikit", "torch", runners.roikit_crop, TOLERANCE)
# The least speed-up in NHWC on each row and on their geometric mean; the most NCHW over NHWC.
TARGET, MEAN_TARGET, NCHW_TARGET = 1, 2, 2


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, *column) for row in rows for column in COLUMNS]
    oracle = PEERS["tensorflow"]._replace(name="TensorFlow, 1 thread", seconds=0, options=(1,))
    bench.time("crop", oracle, jobs, reference=True)
    peer = bench.time("crop", PEERS["tensorflow"], jobs)
    ours = bench.time("crop", OURS, jobs)
    yield (
        f"## crop_and_resize\n\nTensorFlow {bench.version('TensorFlow')}, against which every "
        "result is checked. Backward is the gradient of the image."
    )
    header = ["Row", "TensorFlow NHWC", "roikit NHWC", "Speed-up", "roikit NCHW", "Over NHWC"]
    for direction in ("forward", "backward"):
        lines, gains = [], []
        for row in rows:
            job = Job(row, direction, "NHWC")
            nhwc, nchw = ours[job], ours[job._replace(layout="NCHW")]
            gains.append(peer[job] / nhwc)
            against_peer = [figure(peer[job]), figure(nhwc), ratio(gains[-1], least=TARGET)]
            lines.append([row, *against_peer, figure(nchw), ratio(nchw / nhwc, most=NCHW_TARGET)])
        if len(rows) == len(ROWS):
            mean = ratio(geometric_mean(gains), least=MEAN_TARGET)
            lines.append(["Geometric mean", "", "", mean, "", ""])
        yield table(f"{direction.capitalize()}, ms (target)", header, lines)
