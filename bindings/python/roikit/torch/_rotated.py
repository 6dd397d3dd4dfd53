"""ROIAlign on rotated boxes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.fx

from .._arguments import flag, integer, real
from . import _onnx
from ._arguments import as_features, as_rois, as_sizes, wants_channels_last
from ._derivatives import Forward, Transpose
from ._module import StandIn
from ._roi_align import pooled_shape

_forward = Forward("roi_align_rotated", pooled_shape)
Transpose(_forward)


def _pool_rotated(
    input: torch.Tensor,
    boxes: torch.Tensor | Sequence[torch.Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    memory_format: torch.memory_format,
) -> torch.Tensor:
    args = (
        as_features(input, "input"),
        as_rois(boxes, columns=5),
        as_sizes(output_size, "output_size"),
        real(spatial_scale, "spatial_scale"),
        integer(sampling_ratio, "sampling_ratio"),
        flag(aligned, "aligned"),
    )
    if _onnx.exporting_custom_ops():
        return _onnx.roi_align_rotated(*args)
    return _forward(*args, wants_channels_last(memory_format, input))


# Makes it a leaf for torch.fx, which could not trace the checks.
torch.fx.wrap("_pool_rotated")


def roi_align_rotated(
    input: torch.Tensor,
    boxes: torch.Tensor | Sequence[torch.Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> torch.Tensor:
    """`roi_align` on boxes that are turned anticlockwise about their centers.

    `boxes` has rows of (image, cx, cy, w, h, degrees), or is a list with each image's rows of
    (cx, cy, w, h, degrees). They count as constants.
    """
    settings = (output_size, spatial_scale, sampling_ratio, aligned)
    return _pool_rotated(input, boxes, *settings, memory_format)


class RoIAlignRotated(StandIn):
    """`roi_align_rotated` as a module."""

    _settings = ("output_size", "spatial_scale", "sampling_ratio", "aligned")

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = False,
        *,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(memory_format)
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(
        self, input: torch.Tensor, rois: torch.Tensor | Sequence[torch.Tensor]
    ) -> torch.Tensor:
        settings = (self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        return _pool_rotated(input, rois, *settings, self.memory_format)
