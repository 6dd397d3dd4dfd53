"""What the stand-ins for NMS share, and torchvision's `batched_nms`.

The hosts keep classes apart by adding a multiple of the largest coordinate to the boxes of each,
which rounds them, or by a loop in Python. roikit compares the classes, in one call.
"""

from __future__ import annotations

import ctypes

import torch

from ._boxes import nms

# A stand-in leaves such a call to its host, which computes it or raises its own error.
REFUSALS = (NotImplementedError, TypeError, ValueError)


def in_float32(threshold: float) -> float:
    """As a kernel gets it that takes a C `float`. That decides where an IoU equals it."""
    return ctypes.c_float(threshold).value


def as_classes(labels: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    """Integers beside the boxes, from labels of any dtype on any device."""
    if labels.is_floating_point():
        labels = (labels.detach().double() + 0).view(torch.int64)  # The sum makes -0 into 0.
    elif labels.dtype == torch.bool:
        labels = labels.byte()
    return labels if labels.is_cpu and boxes.is_cpu else labels.to(boxes.device)


def batched_nms(
    boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float
) -> torch.Tensor:
    """torchvision's, for the dtypes that its kernel takes on the device."""
    dtype = boxes.dtype
    if boxes.is_cpu:
        is_taken = dtype == scores.dtype and dtype in (torch.float32, torch.float64)
    else:
        is_taken, iou_threshold = dtype != torch.bfloat16, in_float32(iou_threshold)
    if not (dtype.is_floating_point and (is_taken or torch.is_autocast_enabled(boxes.device.type))):
        raise TypeError(f"boxes: are {dtype}, which torchvision refuses with these scores")
    return nms(boxes, scores, iou_threshold, classes=as_classes(idxs, boxes))
