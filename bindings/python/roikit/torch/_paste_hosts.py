"""Stands in for the Python with which detectors paste their masks."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch
from torch.autograd import forward_ad

from ._arguments import is_eager
from ._boxes_hosts import REFUSALS
from ._layer import serves
from ._paste import paste_masks


def can_paste(masks: Any, boxes: Any) -> bool:
    """Whether these are plain tensors, outside any tracer or transform, on a device of roikit's."""
    if not (is_eager(masks) and is_eager(boxes)) or torch._C._are_functorch_transforms_active():
        return False
    # The hosts differ in what they make of no boxes, at no cost.
    return boxes.numel() > 0 and boxes.is_floating_point() and serves(masks)


def _is_widened(masks: torch.Tensor) -> bool:
    """Whether autocast would have `interpolate` compute in float32, and return that."""
    device = masks.device.type
    return (
        masks.dtype in (torch.float16, torch.bfloat16)
        and torch.is_autocast_enabled(device)
        and torch._C._dispatch_has_kernel_for_dispatch_key(
            "aten::upsample_bilinear2d", f"Autocast{device.upper()}"
        )
    )


def paste_for_torchvision(
    is_served: Callable[[torch.Tensor], bool],
    original: Callable[..., torch.Tensor],
    masks: torch.Tensor,
    boxes: torch.Tensor,
    img_shape: Any,
    padding: int = 1,
) -> torch.Tensor:
    """`paste_masks_in_image`. It has derivatives by the masks, which only the original gives."""
    if can_paste(masks, boxes) and is_served(masks) and masks.dim() == 4:
        has_gradient = masks.requires_grad and torch.is_grad_enabled()
        if not has_gradient and forward_ad.unpack_dual(masks).tangent is None:
            with contextlib.suppress(*REFUSALS, IndexError):
                first = masks[:, 0].float() if _is_widened(masks) else masks[:, 0]
                return paste_masks(first, boxes, tuple(img_shape), padding=padding).unsqueeze_(1)
    return original(masks, boxes, img_shape, padding)
