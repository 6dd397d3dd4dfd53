"""Pasting masks under torchvision, detectron2 and mmdetection, against their own Python."""

from __future__ import annotations

from typing import Iterator

from harness.measure import Bench, Contender, Job
from harness.report import figure, ratio, table
from suites.paste import runners
from workloads import PASTING

ROWS = tuple(PASTING)
SMOKE_ROWS = ("few-masks",)
PEERS = ()

# Each host's own code, and the speed-up that is wanted over it. Bool results are compared by their
# counts of pixels, where the tolerance is a pixel or two.
HOSTS = [
    (Contender("torchvision", "torch", runners.torchvision, 1e-4, 1.5, options=(False,)), 3),
    (Contender("detectron2", "detectron2", runners.detectron2, 5e-3, 1.5, options=(False,)), 10),
    (Contender("mmdet", "mmcv", runners.mmdet, 5e-3, 1.5, options=(False,)), None),
]
NUMPY = Contender("roikit, NumPy", "torch", runners.numpy, 1e-4)


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [Job(row, "forward", "dense") for row in rows]
    lines = []
    for peer, target in HOSTS:
        ours = [peer._replace(name=f"roikit under {peer.name}", seconds=0.5, options=(True,))]
        ours += [NUMPY] if peer.name == "torchvision" else []
        times = bench.race("paste", [peer, *ours], jobs)
        for job, who in [(job, who) for who in ours for job in jobs]:
            mine, theirs = times[who.name][job], times[peer.name][job]
            wanted = f"{target}x{', missed' * (theirs < target * mine)}" if target else "-"
            speed_up = ratio(theirs / mine)
            lines.append([who.name, job.row, figure(mine), figure(theirs), speed_up, wanted])
    yield (
        "## Pasting masks\n\nEach call allocates its result: float32 under torchvision and in "
        "NumPy, and bool under the others. Every result is checked against the host's own. "
        f"The hosts are {bench.versions(peer.name for peer, _ in HOSTS)}."
    )
    yield table("Pasting, ms", ["Caller", "Row", "roikit", "The host", "Speed-up", "Target"], lines)
