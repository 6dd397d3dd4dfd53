"""The functions of torchvision, mmcv and detectron2 for NMS and rotated IoU."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any

from harness.measure import Call, Job
from suites.compat.runners import prepare

MODULES = {"torchvision": "torchvision.ops", "mmcv": "mmcv.ops", "detectron2": "detectron2.layers"}
THRESHOLD = 0.5


def arguments(host: str, name: str, count: int) -> list[Any]:
    """Ten boxes around each object, in 80 classes."""
    import torch

    torch.manual_seed(0)
    objects = torch.rand(count // 10, 6).repeat(10, 1)
    sides = 20 + 150 * objects[:, 2:4]
    # Whole numbers, which the hosts' offsets for classes do not round.
    corner = (1000 * objects[:, :2] + 0.3 * sides * torch.rand(count, 2)).round()
    if "rotated" in name:
        angles = (objects[:, 4:5] + 0.1 * torch.rand(count, 1)) * (3 if host == "mmcv" else 180)
        boxes = torch.cat([corner, sides, angles], 1)
    else:
        boxes = torch.cat([corner, corner + sides.round()], 1)
    scores = (1 + torch.randperm(count)) / count
    if "iou" in name:
        return [boxes, boxes[:10]]
    if "batched" not in name:
        return [boxes, scores, THRESHOLD]
    setting = {"iou_threshold": THRESHOLD} if host == "mmcv" else THRESHOLD
    return [boxes, scores, (80 * objects[:, 5]).long(), setting]


def function(job: Job, host: str, name: str, on_roikit: bool) -> Call:
    """A row ends with its number of boxes. mmcv is the compiled one that the Makefile adds."""
    prepare(on_roikit)
    if host == "mmcv":
        sys.path.insert(0, str(Path(sys.prefix, "compiled/lib/python3.11/site-packages")))
    module = MODULES[host] + (".rotated_boxes" if name == "pairwise_iou_rotated" else "")
    call = getattr(importlib.import_module(module), name)
    args = arguments(host, name, int(job.row.rpartition("_")[2]))
    latest: list[Any] = [None]

    def run() -> None:
        latest[0] = call(*args)

    # mmcv gives the kept rows before their indices.
    return Call(run, lambda: (latest[0][1] if isinstance(latest[0], tuple) else latest[0]).numpy())
