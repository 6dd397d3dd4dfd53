"""`MultiScaleDeformableAttention`, the compiled module of Deformable DETR and its many copies.

The original runs on a GPU alone. As there, arguments are by position, and no result is part of a
graph. `im2col_step` only cuts the original's batch into launches.
"""

from __future__ import annotations

import functools
import warnings
from types import ModuleType
from typing import Any, Callable

import torch

from ..torch import _attention
from ._calls import runtime_errors

# A location that is off every level, and a bound beyond which all are.
_OFF = -2.0
_FAR = 1e4


def _pixel_order(pixels: int, shapes: torch.Tensor, starts: torch.Tensor) -> torch.Tensor | None:
    """The pixels of each level in turn, or None if that is how the value has them."""
    if shapes.dim() != 2 or shapes.shape[1] != 2 or starts.shape != shapes.shape[:1]:
        raise ValueError(
            f"level_start_index: has shape {tuple(starts.shape)} and spatial_shapes "
            f"{tuple(shapes.shape)}, expected (L,) and (L, 2)"
        )
    sizes = (height * width for height, width in shapes.tolist())
    spans = [(start, start + size) for start, size in zip(starts.tolist(), sizes)]
    if [0, *(end for _, end in spans)] == [*(start for start, _ in spans), pixels]:
        return None
    for level, (start, end) in enumerate(spans):
        if not 0 <= start <= end <= pixels:
            raise ValueError(
                f"level_start_index: level {level} has the pixels from {start} to {end}, expected "
                f"them within the {pixels} of value"
            )
    return torch.cat([starts.new_empty(0), *(torch.arange(*span).to(starts) for span in spans)])


def _finite(locations: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The original skips a point that is not finite, for which roikit would give NaN."""
    if locations.is_cpu and locations.numel():
        low, high = torch.aminmax(locations)
        if low > -_FAR and high < _FAR:
            return locations, weights
    is_near = locations.abs().amax(-1) < _FAR
    if weights.shape == is_near.shape:  # Otherwise the operator names the fault.
        weights = torch.where(is_near, weights, 0.0)
    return torch.where(is_near.unsqueeze(-1), locations, _OFF), weights


def ms_deform_attn_forward(
    value: torch.Tensor,
    spatial_shapes: torch.Tensor,
    level_start_index: torch.Tensor,
    sampling_loc: torch.Tensor,
    attn_weight: torch.Tensor,
    im2col_step: int,
) -> torch.Tensor:
    with runtime_errors(), torch.no_grad():
        order = _pixel_order(value.shape[1], spatial_shapes, level_start_index)
        pixels = value if order is None else value[:, order]
        attend = _attention.forward.op if value.is_cpu else _attention.by_grid_sample
        return attend(pixels, spatial_shapes, *_finite(sampling_loc, attn_weight))


def _gradients(
    grad_output: torch.Tensor, value: torch.Tensor, shapes: torch.Tensor, *points: torch.Tensor
) -> list[torch.Tensor]:
    if value.is_cpu:
        return list(_attention.backward.op(grad_output, value, shapes, *points, [True] * 3))
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in (value, *points)]
        output = _attention.by_grid_sample(leaves[0], shapes, *leaves[1:])
        return list(torch.autograd.grad(output, leaves, grad_output))


def ms_deform_attn_backward(
    value: torch.Tensor,
    spatial_shapes: torch.Tensor,
    level_start_index: torch.Tensor,
    sampling_loc: torch.Tensor,
    attn_weight: torch.Tensor,
    grad_output: torch.Tensor,
    im2col_step: int,
) -> list[torch.Tensor]:
    """The gradients of the value, the locations and the weights."""
    with runtime_errors(), torch.no_grad():
        order = _pixel_order(value.shape[1], spatial_shapes, level_start_index)
        pixels = value if order is None else value[:, order]
        grads = _gradients(grad_output, pixels, spatial_shapes, *_finite(sampling_loc, attn_weight))
        if order is not None:
            grads[0] = torch.zeros_like(value).index_add_(1, order, grads[0])
        return grads


def _on_cpu(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(ours)
    def choose(value: torch.Tensor, *arguments: Any) -> Any:
        # Some copies have changed the arguments.
        is_ours = value.is_cpu and 1 + len(arguments) == ours.__code__.co_argcount
        return (ours if is_ours else original)(value, *arguments)

    return choose


def _with_optional_starts(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """TrackFormer's copy has no `level_start_index`: its levels follow one another."""

    @functools.wraps(kernel)
    def call(value: torch.Tensor, shapes: torch.Tensor, *arguments: Any) -> Any:
        if 3 + len(arguments) == kernel.__code__.co_argcount:
            sizes = shapes.prod(1)
            arguments = (sizes.cumsum(0) - sizes, *arguments)
        return kernel(value, shapes, *arguments)

    return call


def serve(module: ModuleType, compiled: bool) -> None:
    """Fill in an empty module, or take over the CPU calls of a compiled one."""
    names = vars(module)
    kernels: list[Callable[..., Any]] = [ms_deform_attn_forward, ms_deform_attn_backward]
    for kernel in kernels:
        name = kernel.__name__
        if not compiled:
            names[name] = _with_optional_starts(kernel)
        elif name in names:
            names[name] = _on_cpu(kernel, names[name])
        else:
            message = f"{module.__name__} does not run on roikit: it has no {name}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
