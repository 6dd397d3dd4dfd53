"""The compiled modules of RoIAlign.pytorch, which write to tensors that the caller allocates."""

from __future__ import annotations

from types import ModuleType

import torch

from .roi_align import CropAndResizeFunction

__all__ = ["backward", "forward"]


@torch.no_grad()
def forward(
    image: torch.Tensor,
    boxes: torch.Tensor,
    box_index: torch.Tensor,
    extrapolation_value: float,
    crop_height: int,
    crop_width: int,
    crops: torch.Tensor,
) -> None:
    settings = (crop_height, crop_width, extrapolation_value)
    crops.set_(CropAndResizeFunction.apply(image, boxes, box_index, *settings))  # type: ignore[call-overload]


@torch.no_grad()
def backward(
    grads: torch.Tensor, boxes: torch.Tensor, box_index: torch.Tensor, grads_image: torch.Tensor
) -> None:
    settings = (grads_image.shape, grads.shape[2:], "bilinear", False)
    grads_image.set_(torch.ops.roikit.crop_and_resize_backward(grads, boxes, box_index, *settings))


def serve(module: ModuleType) -> None:
    """Editions before PyTorch 1.2 call instances of this function, which PyTorch no longer runs."""
    vars(module)["CropAndResizeFunction"] = CropAndResizeFunction
