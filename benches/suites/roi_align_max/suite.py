"""ROIAlign's maximum modes against ONNX Runtime."""

from __future__ import annotations

from typing import Iterator

from harness.measure import Bench, Contender, Job
from harness.report import figure, ratio, table
from suites.roi_align.runners import onnxruntime
from suites.roi_align.suite import TOLERANCE
from suites.roi_align_max import runners

ROWS = ("box", "mask")
SMOKE_ROWS = ("mask",)
PEERS = {
    "onnxruntime": Contender("ONNX Runtime", "torch", onnxruntime, TOLERANCE, options=("max",))
}
LARGEST_SAMPLE = Contender("Largest sample", "torch", runners.largest_sample, TOLERANCE, seconds=0)


def ours(mode: str) -> Contender:
    return Contender(f"roikit, {mode}", "torch", runners.roikit, TOLERANCE, options=(mode,))


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, "forward", layout) for row in rows for layout in ("NCHW", "NHWC")]
    peer, onnx_max = bench.race("maxima", [PEERS["onnxruntime"], ours("onnx_max")], jobs).values()
    [true_max] = bench.race("maxima", [LARGEST_SAMPLE, ours("max")], jobs).values()
    lines = []
    for mode, times in {"onnx_max": onnx_max, "max": true_max}.items():
        for job, ms in times.items():
            theirs = peer[job._replace(layout="NCHW")]
            lines.append(
                [mode, job.row, job.layout, figure(theirs), figure(ms), ratio(theirs / ms)]
            )
    yield (
        f"## ROIAlign's maximum modes\n\n{bench.versions(['ONNX Runtime'])} has only "
        "`onnx_max`, in NCHW. That mode is checked against it, and `max` against a maximum of "
        "torchvision's samples."
    )
    header = ["Mode", "Row", "Layout", "ONNX Runtime", "roikit", "Speed-up"]
    yield table("Forward, ms", header, lines)
