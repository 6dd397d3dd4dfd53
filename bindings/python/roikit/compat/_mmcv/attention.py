"""mmcv's multi-scale deformable attention: its kernels, and the Python that it runs on a CPU."""

from __future__ import annotations

import contextlib
from types import ModuleType

import torch

from ...torch._attention_hosts import FUNCTION, replace
from .. import _deformable_detr

importing = contextlib.nullcontext


def ms_deform_attn_forward(
    value: torch.Tensor,
    value_spatial_shapes: torch.Tensor,
    value_level_start_index: torch.Tensor,
    sampling_locations: torch.Tensor,
    attention_weights: torch.Tensor,
    im2col_step: int,
) -> torch.Tensor:
    levels = (value_spatial_shapes, value_level_start_index)
    points = (sampling_locations, attention_weights)
    return _deformable_detr.ms_deform_attn_forward(value, *levels, *points, im2col_step)


def ms_deform_attn_backward(
    value: torch.Tensor,
    value_spatial_shapes: torch.Tensor,
    value_level_start_index: torch.Tensor,
    sampling_locations: torch.Tensor,
    attention_weights: torch.Tensor,
    grad_output: torch.Tensor,
    grad_value: torch.Tensor,
    grad_sampling_loc: torch.Tensor,
    grad_attn_weight: torch.Tensor,
    im2col_step: int,
) -> None:
    """Adds to the gradients, which mmcv passes as zeros."""
    targets = {
        "grad_value": (grad_value, value),
        "grad_sampling_loc": (grad_sampling_loc, sampling_locations),
        "grad_attn_weight": (grad_attn_weight, attention_weights),
    }
    for name, (target, like) in targets.items():
        if target.shape != like.shape:
            raise ValueError(
                f"{name}: has shape {tuple(target.shape)}, expected {tuple(like.shape)}"
            )
    levels = (value_spatial_shapes, value_level_start_index)
    points = (sampling_locations, attention_weights)
    backward = _deformable_detr.ms_deform_attn_backward
    grads = backward(value, *levels, *points, grad_output, im2col_step)
    for (target, _), grad in zip(targets.values(), grads):
        target += grad


def serve(module: ModuleType) -> None:
    """Serves `mmcv.ops.multi_scale_deform_attn`, whose layer calls no kernel on a CPU."""
    replace(module, "multi_scale_deformable_attn_pytorch", FUNCTION)
