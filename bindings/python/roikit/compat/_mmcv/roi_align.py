"""mmcv's kernels for RoIAlign and RoIAlignRotated."""

from __future__ import annotations

import torch

from .._calls import add, write

_ops = torch.ops.roikit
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
    settings = ((aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned, False)
    mode = _MODES[pool_mode]
    write(output, _ops.roi_align_general(input, rois, *settings, mode, False, False))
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
    settings = ((aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned, False)
    if _MODES[pool_mode] == "max":
        grad = _ops.roi_align_general_backward(
            grad_output, argmax_y, rois, *settings, "max", False, False
        )
    else:
        grad = _ops.roi_align_backward(grad_output, rois, grad_input.shape, *settings, False)
    add(grad_input=(grad_input, grad))


def _in_degrees(rois: torch.Tensor, clockwise: bool) -> torch.Tensor:
    """The same boxes with anticlockwise degrees for radians, in float64 to add no rounding."""
    if rois.dim() != 2 or rois.shape[1] != 6:
        raise ValueError(f"rois: has shape {tuple(rois.shape)}, expected (boxes, 6)")
    degrees = rois[:, 5:].double().rad2deg()
    return torch.cat([rois[:, :5], -degrees if clockwise else degrees], 1)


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
    write(output, _ops.roi_align_rotated(input, _in_degrees(rois, clockwise), *settings, False))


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
    boxes = _in_degrees(rois, clockwise)
    grad = _ops.roi_align_rotated_backward(grad_output, boxes, grad_input.shape, *settings, False)
    add(grad_input=(grad_input, grad))
