"""mmcv's kernels for RoIAlign and RoIAlignRotated."""

from __future__ import annotations

import torch

from ..._roi_align import ROI_ALIGN
from ..._rotated import ROTATED
from .._calls import add_gradients, write_result

# By mmcv's `pool_mode`.
_MODES = ("max", "avg")


def roi_align_forward(
    input: torch.Tensor,
    rois: torch.Tensor,
    output: torch.Tensor,
    argmax_y: torch.Tensor,
    argmax_x: torch.Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    size = (aligned_height, aligned_width)
    mode = _MODES[pool_mode]
    settings = (size, spatial_scale, sampling_ratio, aligned, False, mode)
    write_result(ROI_ALIGN, (input, rois), settings, output)
    if mode == "max":
        # roikit's backward finds the maxima again in the input, which mmcv does not pass to it.
        # mmcv only carries `argmax_y` from one kernel to the other, so a copy travels there.
        argmax_y.resize_(input.shape).copy_(input)


def roi_align_backward(
    grad_output: torch.Tensor,
    rois: torch.Tensor,
    argmax_y: torch.Tensor,
    argmax_x: torch.Tensor,
    grad_input: torch.Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    size = (aligned_height, aligned_width)
    mode = _MODES[pool_mode]
    settings = (size, spatial_scale, sampling_ratio, aligned, False, mode)
    input = argmax_y if mode == "max" else None
    add_gradients(ROI_ALIGN, grad_output, (input, rois), settings, {"data": grad_input})


def _in_degrees(rois: torch.Tensor, clockwise: bool) -> torch.Tensor:
    """The same boxes with anticlockwise degrees for radians, in float64 to add no rounding."""
    if rois.dim() != 2 or rois.shape[1] != 6:
        raise ValueError(f"rois: has shape {tuple(rois.shape)}, expected (boxes, 6)")
    converted = rois.to(torch.float64, copy=True)
    converted[:, 5].rad2deg_().mul_(-1 if clockwise else 1)
    return converted


def roi_align_rotated_forward(
    input: torch.Tensor,
    rois: torch.Tensor,
    output: torch.Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    settings = ((pooled_height, pooled_width), spatial_scale, sampling_ratio, aligned)
    write_result(ROTATED, (input, _in_degrees(rois, clockwise)), settings, output)


def roi_align_rotated_backward(
    grad_output: torch.Tensor,
    rois: torch.Tensor,
    grad_input: torch.Tensor,
    /,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    settings = ((pooled_height, pooled_width), spatial_scale, sampling_ratio, aligned)
    inputs = (None, _in_degrees(rois, clockwise))
    # mmcv allocates this gradient in the dtype of the boxes.
    add_gradients(ROTATED, grad_output.type_as(grad_input), inputs, settings, {"data": grad_input})
