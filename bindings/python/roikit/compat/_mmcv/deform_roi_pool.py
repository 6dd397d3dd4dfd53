"""mmcv's DeformRoIPool, which is deformable pooling with aligned bins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ...torch._arguments import require_rank
from .._calls import add, write


def as_arguments(
    input: torch.Tensor,
    rois: torch.Tensor,
    offset: torch.Tensor | None,
    size: Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> tuple[Any, ...]:
    """Those of `roikit::deform_psroi_pool`. mmcv reads the front of the offsets' buffer."""
    shape = (require_rank(rois, 2, "rois")[0], 2, *size)
    if offset is None or not offset.numel():
        offset = None
    elif offset.numel() < math.prod(shape):
        raise RuntimeError(f"offset: has shape {tuple(offset.shape)}, expected {shape}")
    elif offset.shape != shape:
        offset = offset.flatten()[: math.prod(shape)].view(shape)
    if gamma < 0 and offset is not None:
        offset = -offset
    return (
        input,
        rois,
        offset,
        size,
        float(spatial_scale),
        0,
        1,
        0,
        int(sampling_ratio),
        abs(float(gamma)),
    )


def deform_roi_pool_forward(
    input: torch.Tensor,
    rois: torch.Tensor,
    offset: torch.Tensor,
    output: torch.Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    settings = ((pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma)
    arguments = as_arguments(input, rois, offset, *settings)
    write(output, torch.ops.roikit.deform_psroi_pool(*arguments, False, True))


def deform_roi_pool_backward(
    grad_output: torch.Tensor,
    input: torch.Tensor,
    rois: torch.Tensor,
    offset: torch.Tensor,
    grad_input: torch.Tensor,
    grad_offset: torch.Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    settings = ((pooled_height, pooled_width), spatial_scale, sampling_ratio, gamma)
    arguments = as_arguments(input, rois, offset, *settings)
    wanted = [True, False, arguments[2] is not None]
    grads = torch.ops.roikit.deform_psroi_pool_backward(grad_output, *arguments, wanted, True)
    add(grad_input=(grad_input, grads[0]))
    if wanted[2]:
        by_offset = grads[1].flatten() * math.copysign(1, gamma)
        add(grad_offset=(grad_offset.view(-1)[: len(by_offset)], by_offset))
