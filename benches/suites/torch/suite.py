"""roikit.torch against torchvision: the operators, the cost of a call, and whole detectors."""

from __future__ import annotations

from statistics import geometric_mean
from typing import Iterator

from harness.measure import Bench, Contender, Job, Times
from harness.report import figure, ratio, table
from suites.torch.runners import (
    DETECTIONS,
    TINY,
    into_reused_array,
    mask_rcnn,
    pytorch,
    torchvision,
    under_install,
)
from workloads import HEADS

OPERATOR_ROWS = (*HEADS, "pyramid")
ROWS = (*OPERATOR_ROWS, *TINY, "detector", "mask_rcnn")
SMOKE_ROWS = ("mask", "roi_align")

DIRECTIONS = ("forward", "backward")
TINY_WAYS = {"plain": "no gradient", "training": "with backward"}
STEPS = {"inference": "Inference, 1000 boxes", "training": "Training step, 512 boxes"}

PEERS = {"torchvision": Contender("torchvision", "torch", torchvision, 0)}
OURS = Contender("roikit.torch", "torch", pytorch, 1e-4, options=("roikit.torch",))
INSTALLED = Contender("roikit.torch.install", "torch", under_install, 1e-4)
BARE = Contender("Into a reused array", "torch", into_reused_array, 0)


def jobs_of(row: str, layouts: list[str]) -> list[Job]:
    if row in TINY:
        return [Job(row, way, "NCHW") for way in TINY_WAYS]
    if row == "detector":
        return [Job(row, step, part) for step in STEPS for part in ("whole", "pooler")]
    return [Job(row, way, layout) for way in DIRECTIONS for layout in layouts]


def operators(rows: list[str], ours: Times, peer: Times) -> Iterator[str]:
    for way in DIRECTIONS:
        jobs = [Job(row, way, "NCHW") for row in rows]
        gains = [peer[job] / ours[job] for job in jobs]
        nhwc = [figure(ours[job._replace(layout="NHWC")]) for job in jobs]
        lines = [
            [job.row, figure(peer[job]), figure(ours[job]), ratio(gain), last]
            for job, gain, last in zip(jobs, gains, nhwc)
        ]
        if tuple(rows) == OPERATOR_ROWS:
            lines.append(["Geometric mean", "", "", ratio(geometric_mean(gains)), ""])
        header = ["Row", "torchvision", "roikit", "Speed-up", "roikit, channels_last input"]
        yield table(f"{way.capitalize()}, ms", header, lines)


def routes(rows: list[str], ours: Times, installed: Times, bare: Times) -> str:
    jobs = [job for row in rows for job in jobs_of(row, ["NCHW", "NHWC"])]
    lines = [
        [
            ", ".join(job),
            figure(bare[job]),
            *(f"{figure(each[job])}, {ratio(each[job] / bare[job])}" for each in (ours, installed)),
        ]
        for job in jobs
    ]
    header = ["Row", BARE.name, OURS.name, "torchvision under install()"]
    return table("Each route in ms, and its time over the bare call", header, lines)


def tiny_calls(rows: list[str], ours: Times, installed: Times, peer: Times) -> str:
    lines = [
        [
            f"{job.row}, {TINY_WAYS[job.direction]}",
            figure(1e3 * peer[job]),
            *(
                f"{figure(1e3 * each[job])}, {ratio(each[job] / peer[job])}"
                for each in (ours, installed)
            ),
        ]
        for row in rows
        for job in jobs_of(row, [])
    ]
    header = ["Call", "torchvision", OURS.name, "torchvision under install()"]
    return table("A tiny call in µs, and its time over torchvision's", header, lines)


def detector(ours: Times, peer: Times) -> str:
    lines = []
    for step, label in STEPS.items():
        for name, times in [("torchvision", peer), ("roikit", ours)]:
            whole, pooler = (times[Job("detector", step, part)] for part in ("whole", "pooler"))
            share = ratio(100 * pooler / whole, unit="%")
            lines.append([f"{label}, {name}", figure(whole), figure(pooler), share])
    title = "Inside fasterrcnn_mobilenet_v3_large_fpn at 800x1216, with random weights, ms"
    return table(title, ["Step", "Whole", "ROIAlign", "Share"], lines)


def whole_mask_rcnn(bench: Bench) -> str:
    alone = Contender("torchvision alone", "torch", mask_rcnn, 1e-4, 1.0, options=(False,))
    served = alone._replace(name="Under roikit.compat.install()", options=(True,))
    job = Job("mask_rcnn", "inference", "whole")
    theirs, ours = (times[job] for times in bench.race("torch", [alone, served], [job]).values())
    line = [f"Inference, {DETECTIONS} masks", figure(theirs), figure(ours), ratio(theirs / ours)]
    title = "maskrcnn_resnet50_fpn at 800x1216, with random weights and one class, ms"
    return table(title, ["Step", alone.name, served.name, "Speed-up"], [line])


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [job for row in rows if row != "mask_rcnn" for job in jobs_of(row, ["NCHW", "NHWC"])]
    # Every figure here is relative to torchvision, so it runs whichever peers were asked for.
    contenders = [PEERS["torchvision"], OURS, INSTALLED, BARE]
    peer, ours, installed, bare = bench.race("torch", contenders, jobs).values()
    peer_version = bench.versions(["torchvision"]) or "torchvision"
    yield (
        f"## PyTorch\n\nThrough the public API of roikit and of {peer_version}, with "
        "allocation and autograd counted."
    )
    if timed := [row for row in rows if row in OPERATOR_ROWS]:
        yield from operators(timed, ours, peer)
    if heads := [row for row in rows if row in HEADS]:
        yield routes(heads, ours, installed, bare)
    if tiny := [row for row in rows if row in TINY]:
        yield tiny_calls(tiny, ours, installed, peer)
    if "detector" in rows:
        yield detector(ours, peer)
    if "mask_rcnn" in rows:
        yield whole_mask_rcnn(bench)
