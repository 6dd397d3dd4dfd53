"""ROIAlign on rotated boxes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.fx

from .._arguments import flag, integer, pair, real
from .._library import lib
from .._rotated import make_params, output_shape
from . import _linear
from ._arguments import as_features, as_rois, wants_channels_last
from ._module import StandIn


@functools.lru_cache(maxsize=256)
def _params(height: int, width: int, *settings: Any) -> Any:
    params = make_params((height, width), *settings)
    output_shape((0, 0, 0, 0), 0, params)
    return params


class _Forward(_linear.Forward):
    params, function = staticmethod(_params), lib.roikit_roi_align_rotated


class _Backward(_linear.Backward):
    params, function = staticmethod(_params), lib.roikit_roi_align_rotated_backward


_forward = _linear.register_pair(
    "roi_align_rotated",
    "float spatial_scale, int sampling_ratio, bool aligned",
    _Forward,
    _Backward,
)


def _pool_rotated(input: Any, boxes: Any, *rest: Any) -> torch.Tensor:
    output_size, spatial_scale, sampling_ratio, aligned, memory_format = rest
    return _forward(
        as_features(input, "input"),
        as_rois(boxes, columns=5),
        pair(output_size, "output_size"),
        real(spatial_scale, "spatial_scale"),
        integer(sampling_ratio, "sampling_ratio"),
        flag(aligned, "aligned"),
        wants_channels_last(memory_format, input),
    )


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
        super().__init__(memory_format, output_size, spatial_scale, sampling_ratio, aligned)

    def forward(
        self, input: torch.Tensor, rois: torch.Tensor | Sequence[torch.Tensor]
    ) -> torch.Tensor:
        settings = (self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        return _pool_rotated(input, rois, *settings, self.memory_format)
