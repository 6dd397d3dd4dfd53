"""ONNX Runtime with roikit's custom-op library: operators, an exported pooler and a detector."""

from __future__ import annotations

from statistics import geometric_mean
from typing import Dict, Iterator

from harness.measure import Bench, Contender, Job
from harness.report import figure, ratio, table
from suites.onnxruntime.runners import eager, session
from workloads import DEFORM_CONV, HEADS

Times = Dict[str, float]

ROWS = (*HEADS, *DEFORM_CONV, "pyramid", "mask_rcnn")
SMOKE_ROWS = ("mask", "res4")
# Every figure is relative to ONNX Runtime alone, so that always runs.
PEERS: dict[str, Contender] = {}

BUILT_IN = "ONNX Runtime alone"
STANDARD = "With roikit"
CUSTOM = "With roikit, its own operator"
EAGER = "roikit.torch, not exported"


def speedups(title: str, rows: list[str], times: dict[str, Times]) -> str:
    gains = [times[BUILT_IN][row] / times[STANDARD][row] for row in rows]
    lines = [
        [row, figure(times[BUILT_IN][row]), figure(times[STANDARD][row]), ratio(gain)]
        for row, gain in zip(rows, gains)
    ]
    if len(rows) > 1:
        lines.append(["Geometric mean", "", "", ratio(geometric_mean(gains))])
    return table(f"{title}, ms", ["Row", BUILT_IN, STANDARD, "Speed-up"], lines)


def pooler(times: dict[str, Times]) -> str:
    lines = [
        [name, figure(each["pyramid"]), ratio(each["pyramid"] / times[EAGER]["pyramid"])]
        for name, each in times.items()
    ]
    return table("An exported pyramid pooler with 1000 boxes", ["", "ms", "Of eager"], lines)


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    def in_session(name: str, plugin: bool, custom_ops: bool = False) -> Contender:
        return Contender(name, "torch", session, 1e-4, options=(folder, plugin, custom_ops))

    folder = str(bench.folder)
    both = [in_session(BUILT_IN, plugin=False), in_session(STANDARD, plugin=True)]
    more = [
        in_session(CUSTOM, plugin=True, custom_ops=True),
        Contender(EAGER, "torch", eager, 1e-4),
    ]
    times: dict[str, Times] = {}
    for contenders, is_pyramid in [(both, False), (both + more, True)]:
        if jobs := [
            Job(row, "forward", "NCHW") for row in rows if (row == "pyramid") == is_pyramid
        ]:
            for name, found in bench.race("onnxruntime", contenders, jobs).items():
                times.setdefault(name, {}).update({job.row: ms for job, ms in found.items()})

    yield (
        f"## ONNX Runtime\n\n{bench.versions([BUILT_IN])}, and the same model with "
        "roikit's library. Every result is checked against the one without."
    )
    for title, group in [
        ("RoiAlign", HEADS),
        ("DeformConv", DEFORM_CONV),
        ("torchvision's Mask R-CNN R50-FPN at 800x1216, with random weights", ["mask_rcnn"]),
    ]:
        if timed := [row for row in rows if row in group]:
            yield speedups(title, timed, times)
    if "pyramid" in rows:
        yield pooler(times)
