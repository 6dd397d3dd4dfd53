"""detectron2's kernels for rotated NMS and IoU, and its two batched forms of NMS."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch

from ..torch import _boxes, _boxes_hosts
from ..torch._boxes_hosts import REFUSALS, as_classes
from ._calls import is_eager_and_served, rotated_rows, runtime_errors, score_list, without_nan


def _keep_rotated(
    boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float, classes: Any = None
) -> torch.Tensor:
    """Only detectron2's kernel for the CPU drops a box whose IoU equals the threshold."""
    scores, iou_threshold = score_list(scores), without_nan(iou_threshold)
    return _boxes.nms_rotated(boxes, scores, iou_threshold, classes=classes, inclusive=boxes.is_cpu)


@runtime_errors
def nms_rotated(dets: torch.Tensor, scores: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    return _keep_rotated(rotated_rows(dets), scores, iou_threshold)


@runtime_errors
def box_iou_rotated(boxes1: torch.Tensor, boxes2: torch.Tensor) -> torch.Tensor:
    return _boxes.box_iou_rotated(rotated_rows(boxes1), rotated_rows(boxes2))


def call_nms_rotated(
    original: Callable[..., Any], boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float
) -> Any:
    """It spares an eager call the dispatcher, which takes as long as a few boxes."""
    if is_eager_and_served(boxes):
        with contextlib.suppress(*REFUSALS):
            return _keep_rotated(boxes, scores, iou_threshold)
    return original(boxes, scores, iou_threshold)


def batched_nms(
    original: Callable[..., Any],
    boxes: torch.Tensor,
    scores: torch.Tensor,
    idxs: torch.Tensor,
    iou_threshold: float,
) -> Any:
    if is_eager_and_served(boxes) and boxes.numel():
        with contextlib.suppress(*REFUSALS):
            return _boxes_hosts.batched_nms(boxes.float(), scores, idxs, iou_threshold)
    return original(boxes, scores, idxs, iou_threshold)


def batched_nms_rotated(
    original: Callable[..., Any],
    boxes: torch.Tensor,
    scores: torch.Tensor,
    idxs: torch.Tensor,
    iou_threshold: float,
) -> Any:
    if is_eager_and_served(boxes) and boxes.numel():
        with contextlib.suppress(*REFUSALS):
            return _keep_rotated(boxes.float(), scores, iou_threshold, as_classes(idxs, boxes))
    return original(boxes, scores, idxs, iou_threshold)
