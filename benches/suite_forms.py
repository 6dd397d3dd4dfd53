"""ROIAlign's maximum modes against ONNX Runtime, and rotated boxes against Caffe2."""

from __future__ import annotations

from typing import Iterator

import runners_family as runners
import runners_roi_align
from measure import Bench, Contender, Job
from report import figure, ratio, table
from suite_roi_align import TOLERANCE

ROWS = ("box", "mask")
SMOKE_ROWS = ("mask",)
PEERS = {
    "onnxruntime": Contender(
        "ONNX Runtime", "torch", runners_roi_align.onnxruntime, TOLERANCE, options=("max",)
    ),
    "caffe2": Contender("Caffe2", "caffe2", runners.caffe2_rotated, TOLERANCE),
}
LARGEST_SAMPLE = Contender("Largest sample", "torch", runners.largest_sample, TOLERANCE, seconds=0)
# The least speed-up on `box`.
TARGETS = {
    ("max", "NCHW"): 5,
    ("onnx_max", "NCHW"): 5,
    ("rotated", "NCHW"): 6,
    ("rotated", "NHWC"): 2,
}


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, "forward", layout) for row in rows for layout in ("NCHW", "NHWC")]
    lines = []

    def compare(form: str, peer: str, times: dict[Job, float], *runner: object) -> None:
        who = Contender(f"roikit, {form}", "torch", runner[0], TOLERANCE, options=runner[1:])
        for job, ms in bench.time("forms", who, jobs).items():
            theirs = times.get(job) or times[job._replace(layout="NCHW")]
            target = TARGETS.get((form, job.layout)) if job.row == "box" else None
            figures = [figure(theirs), figure(ms), ratio(theirs / ms, least=target)]
            lines.append([form, job.row, job.layout, f"{peer} {bench.version(peer)}", *figures])

    times = bench.time("forms", PEERS["onnxruntime"], jobs, reference=True)
    compare("onnx_max", "ONNX Runtime", times, runners.roikit_max, "onnx_max")
    bench.time("forms", LARGEST_SAMPLE, jobs[::2], reference=True)
    compare("max", "ONNX Runtime", times, runners.roikit_max, "max")
    if bench.wants("caffe2"):
        times = bench.time("forms", PEERS["caffe2"], jobs, reference=True)
        compare("rotated", "Caffe2", times, runners.roikit_rotated)
    yield (
        "## ROIAlign's other forms\n\nEach result is checked against its peer's, and `max` against "
        "a maximum of torchvision's samples. ONNX Runtime has only `onnx_max`, in NCHW. "
        "Angles are random."
    )
    header = ["Form", "Row", "Layout", "Peer", "Its time", "roikit", "Speed-up"]
    yield table("Forward, ms (target)", header, lines)
