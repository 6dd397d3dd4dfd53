"""`MultiScaleDeformableAttention`, the compiled module of Deformable DETR and its many copies.

As in the original, arguments are by position, and a point that is not finite is skipped.
`im2col_step` only cuts the original's batch into launches. TrackFormer's copy has no
`level_start_index`: its levels follow one another.
"""

from __future__ import annotations

import functools
import warnings
from types import ModuleType
from typing import Any, Callable, cast

import torch

from ..torch._attention import by_grid_sample
from ..torch._layer import serves
from ._calls import as_compiled, require_shape

# A location that is off every level.
_OFF = -2.0


def _levels(shapes: torch.Tensor, *starts: torch.Tensor) -> torch.Tensor:
    """Each level's height and width, and its first pixel if that is given."""
    if not starts:
        return shapes
    require_shape(starts[0], shapes.shape[:1], "level_start_index")
    return torch.cat([shapes, starts[0][:, None]], 1)


def _elsewhere(value: torch.Tensor, levels: torch.Tensor, *points: torch.Tensor) -> torch.Tensor:
    """On a device that roikit does not serve."""
    locations, weights = points
    is_finite = locations.isfinite().all(-1)
    locations = locations.where(is_finite[..., None], _OFF)
    return by_grid_sample(value, levels, locations, weights.where(is_finite, 0.0))


@as_compiled
def ms_deform_attn_forward(value: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *levels, locations, weights, _im2col_step = arguments
    tensors = (value, _levels(*levels), locations, weights)
    if not serves(value):
        return _elsewhere(*tensors)
    return cast(torch.Tensor, torch.ops.roikit.multi_scale_deformable_attention(*tensors, True))


@as_compiled
def ms_deform_attn_backward(value: torch.Tensor, *arguments: Any) -> Any:
    """The gradients of the value, the locations and the weights."""
    *levels, locations, weights, grad, _im2col_step = arguments
    tensors = (value, _levels(*levels), locations, weights)
    if serves(value):
        backward = torch.ops.roikit.multi_scale_deformable_attention_backward
        return backward(grad, *tensors, [True] * 3, True)
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in (value, locations, weights)]
        output = _elsewhere(leaves[0], tensors[1], *leaves[1:])
        return list(torch.autograd.grad(output, leaves, grad))


def _choose(ours: Any, count: int, original: Any, value: torch.Tensor, *arguments: Any) -> Any:
    # Some copies have changed the arguments.
    is_ours = 1 + len(arguments) == count and serves(value)
    return (ours if is_ours else original)(value, *arguments)


def serve(module: ModuleType, compiled: bool) -> None:
    """Fill in an empty module, or take over the calls of a compiled one on roikit's devices."""
    names = vars(module)
    kernel: Callable[..., Any]
    for kernel, count in [(ms_deform_attn_forward, 6), (ms_deform_attn_backward, 7)]:
        name = kernel.__name__
        if not compiled:
            names[name] = kernel
        elif name in names:
            names[name] = functools.partial(_choose, kernel, count, names[name])
        else:
            message = f"{module.__name__} does not run on roikit: it has no {name}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
