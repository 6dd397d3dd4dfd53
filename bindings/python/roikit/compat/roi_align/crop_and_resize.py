"""Crops under normalised boxes of (y1, x1, y2, x2), which count as constants."""

from __future__ import annotations

import torch

from ...torch import crop_and_resize
from ...torch._arguments import as_tensor


class CropAndResize(torch.nn.Module):
    """Called with `(image, boxes, box_ind)`."""

    def __init__(self, crop_height: int, crop_width: int, extrapolation_value: float = 0) -> None:
        super().__init__()
        self.crop_height, self.crop_width = crop_height, crop_width
        self.extrapolation_value = extrapolation_value

    def forward(
        self, image: torch.Tensor, boxes: torch.Tensor, box_ind: torch.Tensor
    ) -> torch.Tensor:
        settings = (self.crop_height, self.crop_width, self.extrapolation_value)
        return CropAndResizeFunction.apply(image, boxes, box_ind, *settings)


class CropAndResizeFunction:
    """Either `.apply(image, boxes, box_ind, h, w, value)` or `(h, w, value)(image, ...)`."""

    def __init__(self, crop_height: int, crop_width: int, extrapolation_value: float = 0) -> None:
        self._settings = (crop_height, crop_width, extrapolation_value)

    def __call__(
        self, image: torch.Tensor, boxes: torch.Tensor, box_ind: torch.Tensor
    ) -> torch.Tensor:
        return self.apply(image, boxes, box_ind, *self._settings)

    @staticmethod
    def apply(
        image: torch.Tensor,
        boxes: torch.Tensor,
        box_ind: torch.Tensor,
        crop_height: int,
        crop_width: int,
        extrapolation_value: float = 0,
    ) -> torch.Tensor:
        boxes, size = as_tensor(boxes, "boxes").detach(), (crop_height, crop_width)
        return crop_and_resize(image, boxes, box_ind, size, extrapolation_value=extrapolation_value)
