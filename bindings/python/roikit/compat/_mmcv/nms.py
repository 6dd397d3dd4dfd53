"""`batched_nms` of mmcv-lite, on the half boxes that mmcv's own kernels refuse.

It keeps classes apart by adding a multiple of the largest coordinate to the boxes of each. In 16
bits that sum is rounded, or overflows.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch


def serve(module: ModuleType) -> None:
    original = module.batched_nms

    @functools.wraps(original)
    def batched_nms(boxes: torch.Tensor, scores: torch.Tensor, *others: Any, **options: Any) -> Any:
        if boxes.dtype not in (torch.float16, torch.bfloat16):
            return original(boxes, scores, *others, **options)
        dtype = torch.promote_types(boxes.dtype, scores.dtype)
        wide = torch.promote_types(dtype, torch.float32)
        detections, kept = original(boxes.to(wide), scores.to(wide), *others, **options)
        return detections.to(dtype), kept

    if not hasattr(module.ext_module, "__file__"):
        vars(module)["batched_nms"] = batched_nms
