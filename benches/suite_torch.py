"""roikit.torch against torchvision: the operators, the cost of a call, and a whole detector."""

from __future__ import annotations

from statistics import geometric_mean
from typing import Dict, Iterator

from measure import Bench, Contender, Job
from report import figure, ratio, table
from runners_torch import pytorch
from workloads import HEADS

Times = Dict[Job, float]

OPERATOR_ROWS = (*HEADS, "pyramid")
ROWS = (*OPERATOR_ROWS, "one_box", "detector")
SMOKE_ROWS = ("mask", "one_box")

# The least speed-up, as a geometric mean over OPERATOR_ROWS in NCHW.
SPEEDUP_TARGETS = {"forward": 12, "backward": 35}
MOST_EXTRA_MICROSECONDS = 60
MOST_PERCENT_OF_DETECTOR = 3

ONE_BOX = {"plain": "No gradient", "recording": "Recorded for autograd"}
STEPS = {"inference": "Inference, 1000 boxes", "training": "Training step, 512 boxes"}

PEERS = {"torchvision": Contender("torchvision", "torch", pytorch, 0, options=("torchvision.ops",))}
OURS = Contender("roikit.torch", "torch", pytorch, 1e-4, options=("roikit.torch",))


def jobs_of(row: str, layouts: list[str]) -> list[Job]:
    if row == "one_box":
        return [Job(row, way, "NCHW") for way in ONE_BOX]
    if row == "detector":
        return [Job(row, step, part) for step in STEPS for part in ("whole", "pooler")]
    return [Job(row, way, layout) for way in SPEEDUP_TARGETS for layout in layouts]


def operators(rows: list[str], ours: Times, peer: Times) -> Iterator[str]:
    for way, target in SPEEDUP_TARGETS.items():
        jobs = [Job(row, way, "NCHW") for row in rows]
        gains = [peer[job] / ours[job] for job in jobs]
        nhwc = [figure(ours[job._replace(layout="NHWC")]) for job in jobs]
        lines = [
            [job.row, figure(peer[job]), figure(ours[job]), ratio(gain), last]
            for job, gain, last in zip(jobs, gains, nhwc)
        ]
        if tuple(rows) == OPERATOR_ROWS:
            lines.append(["Geometric mean", "", "", ratio(geometric_mean(gains), least=target), ""])
        header = ["Row", "torchvision", "roikit", "Speed-up", "roikit, channels_last input"]
        yield table(f"{way.capitalize()}, ms", header, lines)


def one_box(ours: Times, peer: Times) -> str:
    lines = []
    for way, label in ONE_BOX.items():
        theirs, mine = (times[Job("one_box", way, "NCHW")] * 1e3 for times in (peer, ours))
        extra = ratio(mine - theirs, most=MOST_EXTRA_MICROSECONDS, unit="")
        lines.append([label, figure(theirs), figure(mine), extra])
    return table("One box on one channel, µs", ["Call", "torchvision", "roikit", "Extra"], lines)


def detector(ours: Times, peer: Times) -> str:
    lines = []
    for step, label in STEPS.items():
        for name, times, most in [
            ("torchvision", peer, None),
            ("roikit", ours, MOST_PERCENT_OF_DETECTOR),
        ]:
            whole, pooler = (times[Job("detector", step, part)] for part in ("whole", "pooler"))
            share = ratio(100 * pooler / whole, most=most, unit="%")
            lines.append([f"{label}, {name}", figure(whole), figure(pooler), share])
    title = "Inside fasterrcnn_mobilenet_v3_large_fpn at 800x1216, with random weights, ms"
    return table(title, ["Step", "Whole", "ROIAlign", "Share"], lines)


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    def time(who: Contender, *layouts: str, reference: bool = False) -> Times:
        jobs = [job for row in rows for job in jobs_of(row, list(layouts))]
        return bench.time("torch", who, jobs, reference)

    # Every figure here is relative to torchvision, so it runs whichever peers were asked for.
    peer, ours = time(PEERS["torchvision"], "NCHW", reference=True), time(OURS, "NCHW", "NHWC")
    yield (
        f"## PyTorch\n\nThrough the public API of roikit and of torchvision "
        f"{bench.version('torchvision')}, with allocation and autograd counted."
    )
    if timed := [row for row in rows if row in OPERATOR_ROWS]:
        yield from operators(timed, ours, peer)
    if "one_box" in rows:
        yield one_box(ours, peer)
    if "detector" in rows:
        yield detector(ours, peer)
