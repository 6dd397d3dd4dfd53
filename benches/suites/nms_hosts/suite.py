"""NMS and rotated IoU through the hosts' own functions, with and without roikit under them."""

from __future__ import annotations

from typing import Iterator

from harness.measure import Bench, Contender, Job
from harness.report import figure, ratio, table
from suites.nms_hosts import runners

ROWS = ("boxes_10", "boxes_100", "boxes_1000")
SMOKE_ROWS = ("boxes_100",)
PEERS = ()
# By host: its environment, and its functions.
HOSTS = {
    "torchvision": ("torch", ["nms", "batched_nms"]),
    "mmcv": ("mmcv", ["nms", "batched_nms", "soft_nms", "nms_rotated", "box_iou_rotated"]),
    "detectron2": (
        "detectron2",
        ["batched_nms", "nms_rotated", "batched_nms_rotated", "pairwise_iou_rotated"],
    ),
}


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs, lines = [Job(row, "forward", "") for row in rows], []
    for host, (env, names) in HOSTS.items():
        for name in names:
            title, options = f"{host} `{name}`", (host, name)
            alone = Contender(title, env, runners.function, 1e-4, 0.2, options=(*options, False))
            served = alone._replace(name=f"{title} on roikit", options=(*options, True))
            own, ours = bench.race("nms_hosts", [alone, served], jobs).values()
            cells = [f"{figure(1e3 * ours[job])} ({ratio(own[job] / ours[job])})" for job in jobs]
            lines.append([title, *cells])
    yield (
        "## NMS and rotated IoU under the hosts\n\nEach result is checked against the host's own. "
        "An IoU is that of each box with ten others."
    )
    header = ["Function", *(f"{int(row.rpartition('_')[2]):,} boxes" for row in rows)]
    yield table("On roikit, in microseconds, and the speed-up over the host", header, lines)
