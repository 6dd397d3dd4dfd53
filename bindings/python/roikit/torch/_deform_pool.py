"""Deformable position-sensitive ROI pooling."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.fx

from .._arguments import integer, pair, real
from .._deform_pool import make_params, output_shape
from .._library import check, lib
from . import _onnx
from ._arguments import as_features, as_rois, wants_channels_last
from ._gradients import gradients_like, spread, targets
from ._module import StandIn
from ._registry import FirstOrder, register
from ._tensors import Result, Views, require_rank
from ._threads import options_for

_INPUTS = ("input", "rois", "offset")
_ARGUMENTS = (
    "Tensor input, Tensor rois, Tensor? offset, int[2] pooled_size, float spatial_scale,"
    " int output_dim, int group_size, int part_size, int sample_per_part, float trans_std"
)


@functools.lru_cache(maxsize=256)
def _params(height: int, width: int, scale: float, output_dim: int, *settings: Any) -> Any:
    """Checked, so that no result is allocated for a size that would be refused."""
    output_shape((0, 0, 0, 0), 0, make_params((height, width), scale, 0, *settings))
    return make_params((height, width), scale, output_dim, *settings)


def _prepare(view: Views, args: Sequence[Any]) -> list[Any]:
    """The C functions' inputs and parameters, from `_ARGUMENTS`."""
    return [*map(view, args, _INPUTS), _params(*args[3], *args[4:])]


class _Forward:
    @staticmethod
    def results(input: torch.Tensor, rois: torch.Tensor, *rest: Any) -> Result:
        _, size, *settings, channels_last = rest
        channels = require_rank(input, 4, "input")[1] // _params(*size, *settings).group_size ** 2
        return Result(input, (require_rank(rois, 2, "rois")[0], channels, *size), channels_last)

    @staticmethod
    def compute(output: torch.Tensor, *args: Any) -> None:
        view = Views()
        inputs, target = _prepare(view, args[:-1]), (view(output, "output"), lib.ROIKIT_WRITE)
        check(lib.roikit_deform_psroi_pool(*inputs, *target, options_for(output)))

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.settings = inputs[3:-1]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        wanted = (ctx.needs_input_grad[0], False, ctx.needs_input_grad[2])
        grads = backward(grad, *ctx.saved_tensors, *ctx.settings, wanted) if any(wanted) else []
        return *spread(grads, wanted), *[None] * 8


class _Backward(FirstOrder):
    @staticmethod
    def results(grad: torch.Tensor, *args: Any) -> list[Result]:
        return gradients_like(args[:3], args[-1])

    @staticmethod
    def compute(outputs: list[torch.Tensor], grad: torch.Tensor, *args: Any) -> None:
        view = Views()
        inputs = (view(grad, "grad_output"), *_prepare(view, args[:-1]))
        grads = targets(view, spread(outputs, args[-1]), _INPUTS)
        check(lib.roikit_deform_psroi_pool_backward(*inputs, *grads, options_for(grad)))


_forward = register(f"deform_psroi_pool({_ARGUMENTS}, bool channels_last) -> Tensor", _Forward)
backward = register(
    f"deform_psroi_pool_backward(Tensor grad_output, {_ARGUMENTS}, bool[3] wanted) -> Tensor[]",
    _Backward,
)


def _pool(
    tensors: Sequence[Any], settings: Sequence[Any], memory_format: torch.memory_format
) -> torch.Tensor:
    if _onnx.exporting():
        raise NotImplementedError("ONNX has no operator for deformable pooling")
    input, boxes, offset = tensors
    output_size, scale, output_dim, group_size, part_size, sample_per_part, trans_std = settings
    return _forward(
        as_features(input, "input"),
        as_rois(boxes),
        None if offset is None else as_features(offset, "offset"),
        pair(output_size, "output_size"),
        real(scale, "spatial_scale"),
        integer(output_dim, "output_dim"),
        integer(group_size, "group_size"),
        integer(part_size, "part_size"),
        integer(sample_per_part, "sample_per_part"),
        real(trans_std, "trans_std"),
        wants_channels_last(memory_format, input),
    )


torch.fx.wrap("_pool")


def deform_psroi_pool(
    input: torch.Tensor,
    boxes: torch.Tensor | Sequence[torch.Tensor],
    offset: torch.Tensor | None,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    *,
    output_dim: int = 0,
    group_size: int = 1,
    part_size: int = 0,
    sample_per_part: int = 1,
    trans_std: float = 0.0,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> torch.Tensor:
    """`roikit.deform_psroi_pool`, with `boxes` and `memory_format` as for `roi_align`."""
    settings = (output_dim, group_size, part_size, sample_per_part, trans_std)
    return _pool((input, boxes, offset), (output_size, spatial_scale, *settings), memory_format)


class DeformPSRoIPool(StandIn):
    """`deform_psroi_pool` as a module."""

    _settings = (
        "output_size",
        "spatial_scale",
        "output_dim",
        "group_size",
        "part_size",
        "sample_per_part",
        "trans_std",
    )

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float,
        *,
        output_dim: int = 0,
        group_size: int = 1,
        part_size: int = 0,
        sample_per_part: int = 1,
        trans_std: float = 0.0,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        settings = (output_dim, group_size, part_size, sample_per_part, trans_std)
        super().__init__(memory_format, output_size, spatial_scale, *settings)

    def forward(
        self,
        input: torch.Tensor,
        rois: torch.Tensor | Sequence[torch.Tensor],
        offset: torch.Tensor | None = None,
    ) -> torch.Tensor:
        settings = [getattr(self, name) for name in self._settings]
        return _pool((input, rois, offset), settings, self.memory_format)
