"""Multi-scale deformable attention."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.fx
from torch.jit import is_tracing  # type: ignore[attr-defined]

from . import _onnx
from ._arguments import as_features
from ._derivatives import Forward, Gradients
from ._registry import Named


def _shape(value: Any, sampling_locations: Any, **_: Any) -> Sequence[int]:
    return (value.shape[0], sampling_locations.shape[1], value.shape[2] * value.shape[3])


class _Gradients(Gradients):
    """Has derivatives of its own through `grid_sample`, as the hosts' code does."""

    def keep(self, call: Named) -> Named:
        return dict(call)

    def gradients(self, grad: Any, kept: Named, needed: Mapping[str, Any]) -> Named:
        self.refuse_tangents({"grad_output": grad})
        names = ("grad_output", *self.learned)
        if any(kept[name].numel() == 0 for name in names):
            return {name: torch.zeros_like(kept[name]) for name in names}
        shapes = kept["spatial_shapes"]
        has_pixels = (shapes[:, :2] != 0).all(1)  # `grid_sample` refuses an empty map.
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, so that the derivatives are partial even if one tensor was made from another.
            own = {name: kept[name].view_as(kept[name]).requires_grad_() for name in names}
            grad_output, value, *points = own.values()
            points = [each[:, :, :, has_pixels] for each in points]
            output = by_grid_sample(value, shapes[has_pixels], *points)
            first = [own[name] for name in self.wanted(kept["wanted"])]
            grads = torch.autograd.grad(output, first, grad_output, create_graph=True)
            second = torch.autograd.grad(
                grads, list(own.values()), grad, create_graph=is_recorded, allow_unused=True
            )
        return dict(zip(own, second))


_forward = Forward("multi_scale_deformable_attention", _shape)
_Gradients(_forward, "value", "sampling_locations", "attention_weights")


def _as_shapes(shapes: Any) -> torch.Tensor:
    """The sizes in a list may be symbolic, or tensors as a tracer gives them.

    They stay on the CPU, as a copy to a GPU would wait for it.
    """
    if isinstance(shapes, torch.Tensor):
        return shapes
    if not isinstance(shapes, (list, tuple)):
        raise TypeError(f"spatial_shapes: expected a tensor or a list, got {type(shapes).__name__}")
    if not shapes:
        return torch.empty((0, 2), dtype=torch.long, device="cpu")
    try:
        if is_tracing():  # `torch.tensor` would record constants.
            rows = [torch.stack([torch.as_tensor(side) for side in row]) for row in shapes]
            return torch.stack(rows).cpu()
        return torch.tensor(shapes, device="cpu")
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"spatial_shapes: expected pairs of integers: {error}") from None


def _attend(
    value: torch.Tensor,
    spatial_shapes: torch.Tensor | Sequence[Sequence[int]],
    sampling_locations: torch.Tensor,
    attention_weights: torch.Tensor,
) -> torch.Tensor:
    value = as_features(value, "value")
    points = (
        as_features(sampling_locations, "sampling_locations"),
        as_features(attention_weights, "attention_weights"),
    )
    if _onnx.exporting_custom_ops():
        shapes = _as_shapes(spatial_shapes)
        return _onnx.multi_scale_deformable_attention(value, shapes, *points)
    if _onnx.exporting():
        return by_grid_sample(value, spatial_shapes, *points)
    return _forward(value, _as_shapes(spatial_shapes), *points)


# Makes it a leaf for torch.fx, which could not trace the checks.
torch.fx.wrap("_attend")


def multi_scale_deformable_attention(
    value: torch.Tensor,
    spatial_shapes: torch.Tensor | Sequence[Sequence[int]],
    sampling_locations: torch.Tensor,
    attention_weights: torch.Tensor,
) -> torch.Tensor:
    """The operator of Deformable DETR; see `roikit.multi_scale_deformable_attention`.

    The tensors may differ in dtype, and keep theirs under autocast. The result has that of `value`.
    """
    return _attend(value, spatial_shapes, sampling_locations, attention_weights)


def _sides(shapes: torch.Tensor | Sequence[Sequence[int]]) -> Sequence[Sequence[Any]]:
    """Each level's row, in a form that an exporter does not take for constants."""
    if not isinstance(shapes, torch.Tensor):
        return shapes
    if is_tracing():
        return [row.unbind() for row in shapes.unbind()]
    sides: list[list[int]] = shapes.tolist()
    for row in sides:
        for side in row[:2]:
            torch._check(side > 0)
    return sides


def by_grid_sample(
    value: torch.Tensor,
    spatial_shapes: torch.Tensor | Sequence[Sequence[int]],
    sampling_locations: torch.Tensor,
    attention_weights: torch.Tensor,
) -> torch.Tensor:
    """The operator in terms of PyTorch's: for ONNX, other devices and second derivatives."""
    sides = _sides(spatial_shapes)
    # `grid_sample` wants one dtype, and a 16-bit float would round the positions.
    dtype = torch.float64 if value.dtype == torch.float64 else torch.float32
    images, _, heads, channels = value.shape
    # Each head of each image becomes an image.
    planes = value.to(dtype).permute(0, 2, 3, 1).flatten(0, 1)
    grids = (2 * sampling_locations.to(dtype) - 1).transpose(1, 2).flatten(0, 1)
    weights = attention_weights.to(dtype).transpose(1, 2).flatten(0, 1)
    if len(sides[0]) == 3:
        maps = tuple(planes.narrow(2, start, height * width) for height, width, start in sides)
    else:
        maps = planes.split([height * width for height, width in sides], 2)
    total = planes.new_zeros(())
    for level, (height, width, *_) in enumerate(sides):
        pixels = maps[level].reshape(images * heads, channels, height, width)
        samples = torch.nn.functional.grid_sample(pixels, grids[:, :, level], align_corners=False)
        total = total + (samples * weights[:, None, :, level]).sum(3)
    return total.reshape(images, heads * channels, -1).transpose(1, 2).to(value.dtype)
