"""ROIAlign as a crop: one sample a bin, and a constant beyond the outermost pixels."""

from __future__ import annotations

import torch

from ...torch._arguments import as_boxes, as_tensor, require_rank
from .crop_and_resize import CropAndResize, CropAndResizeFunction

__all__ = ["CropAndResize", "CropAndResizeFunction", "RoIAlign"]


class RoIAlign(CropAndResize):
    """Called with `(featuremap, boxes, box_ind)`; boxes are (x1, y1, x2, y2) in the map's pixels.

    With `transform_fpcoor`, pixel i spans i to i + 1 and each sample is the center of a bin.
    Without it, pixel i is at i and the outermost samples are the corners of the box.
    """

    def __init__(
        self,
        crop_height: int,
        crop_width: int,
        extrapolation_value: float = 0,
        transform_fpcoor: bool = True,
    ) -> None:
        super().__init__(crop_height, crop_width, extrapolation_value)
        self.transform_fpcoor = transform_fpcoor

    def _normalised(
        self, low: torch.Tensor, high: torch.Tensor, bins: int, pixels: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """In the original's order of operations, which decides the samples on the border."""
        last = max(pixels - 1, 1)
        if not self.transform_fpcoor:
            return low / last, high / last
        step = (high - low) / bins
        first = (low + step / 2 - 0.5) / last
        return first, first + step * (bins - 1) / last

    def forward(
        self, featuremap: torch.Tensor, boxes: torch.Tensor, box_ind: torch.Tensor
    ) -> torch.Tensor:
        height, width = require_rank(as_tensor(featuremap, "featuremap"), 4, "featuremap")[2:]
        boxes = as_boxes(boxes, 4, "boxes")
        x1, y1, x2, y2 = (boxes if boxes.dtype == torch.float64 else boxes.float()).unbind(1)
        y1, y2 = self._normalised(y1, y2, self.crop_height, height)
        x1, x2 = self._normalised(x1, x2, self.crop_width, width)
        return super().forward(featuremap, torch.stack([y1, x1, y2, x2], 1), box_ind)
