"""ROIAlign and its position-sensitive form."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.fx

from .._arguments import flag, integer, pair, real
from .._ffi import ffi
from .._library import check, lib
from .._roi_align import make_params, output_shape
from . import _onnx
from ._arguments import as_features, as_rois, wants_channels_last
from ._module import StandIn, torchvision_module
from ._registry import register
from ._tensors import Result, Views, is_channels_last, require_rank
from ._threads import options_for

# Both operators end with these, and then with the layout of their result.
_SETTINGS = "float spatial_scale, int sampling_ratio, bool aligned, bool position_sensitive"


@functools.lru_cache(maxsize=256)
def _params(height: int, width: int, *settings: Any) -> Any:
    """Checked, so that no result is allocated for a size that would be refused."""
    params = make_params((height, width), *settings)
    output_shape((0, 0, 0, 0), 0, params)
    return params


class _Forward:
    @staticmethod
    def results(input: torch.Tensor, rois: torch.Tensor, size: list[int], *rest: Any) -> Result:
        *settings, channels_last = rest
        groups = size[0] * size[1] if _params(*size, *settings).position_sensitive else 1
        channels = require_rank(input, 4, "input")[1] // groups
        return Result(input, (require_rank(rois, 2, "rois")[0], channels, *size), channels_last)

    @staticmethod
    def compute(
        output: torch.Tensor, input: torch.Tensor, rois: torch.Tensor, size: list[int], *rest: Any
    ) -> None:
        view, params = Views(), _params(*size, *rest[:-1])
        inputs, target = (view(input, "input"), view(rois, "rois")), view(output, "output")
        check(lib.roikit_roi_align(*inputs, params, target, lib.ROIKIT_WRITE, options_for(input)))

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        input, rois, size, *settings, _ = inputs
        ctx.save_for_backward(rois)
        ctx.rest = (input.shape, size, *settings, is_channels_last(input))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[0]
        return _backward(grad, *ctx.saved_tensors, *ctx.rest) if wanted else None, *[None] * 7


class _Backward:
    @staticmethod
    def results(grad: torch.Tensor, rois: torch.Tensor, shape: list[int], *rest: Any) -> Result:
        return Result(grad, shape, rest[-1])

    @staticmethod
    def compute(output: torch.Tensor, grad: torch.Tensor, rois: torch.Tensor, *rest: Any) -> None:
        _, size, *settings, _ = rest
        view, params, null = Views(), _params(*size, *settings), ffi.NULL
        inputs = (view(grad, "grad_output"), null, view(rois, "rois"))
        grads = (view(output, "grad_input"), lib.ROIKIT_WRITE, null, lib.ROIKIT_SKIP)
        check(lib.roikit_roi_align_backward(*inputs, params, *grads, options_for(grad)))

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        grad, rois, _, *settings, _ = inputs
        ctx.save_for_backward(rois)
        ctx.rest = (*settings, is_channels_last(grad))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        # The two operators are linear, and each is the other's transpose.
        return _forward(grad, *ctx.saved_tensors, *ctx.rest), *[None] * 8


_forward = register(
    f"roi_align(Tensor input, Tensor rois, int[2] pooled_size, {_SETTINGS}, bool channels_last)"
    " -> Tensor",
    _Forward,
)
_backward = register(
    "roi_align_backward(Tensor grad_output, Tensor rois, SymInt[] input_shape, int[2] pooled_size,"
    f" {_SETTINGS}, bool channels_last) -> Tensor",
    _Backward,
)


def _pool(
    input: torch.Tensor,
    boxes: torch.Tensor | Sequence[torch.Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    position_sensitive: bool,
    memory_format: torch.memory_format,
) -> torch.Tensor:
    args = (
        as_features(input, "input"),
        as_rois(boxes),
        pair(output_size, "output_size"),
        real(spatial_scale, "spatial_scale"),
        integer(sampling_ratio, "sampling_ratio"),
        flag(aligned, "aligned"),
        position_sensitive,
    )
    if _onnx.exporting():
        return _onnx.roi_align(*args)
    return _forward(*args, wants_channels_last(memory_format, input))


# Makes it a leaf for torch.fx, which could not trace the checks.
torch.fx.wrap("_pool")


def roi_align(
    input: torch.Tensor,
    boxes: torch.Tensor | Sequence[torch.Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> torch.Tensor:
    """Stands in for `torchvision.ops.roi_align`.

    Args:
        input: (N, C, H, W) with any strides.
        boxes: Rows of (image, x1, y1, x2, y2), or a list with each image's rows of
            (x1, y1, x2, y2). They count as constants, and need not have the dtype of `input`.
        output_size: Bins as (height, width), or one integer for both.
        memory_format: The layout of the result; `torch.preserve_format` is that of `input`.

    The other arguments are those of `roikit.roi_align`.
    """
    settings = (output_size, spatial_scale, sampling_ratio)
    return _pool(input, boxes, *settings, aligned, False, memory_format)


def ps_roi_align(
    input: torch.Tensor,
    boxes: torch.Tensor | Sequence[torch.Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> torch.Tensor:
    """Stands in for `torchvision.ops.ps_roi_align`: aligned and position-sensitive."""
    settings = (output_size, spatial_scale, sampling_ratio)
    return _pool(input, boxes, *settings, True, True, memory_format)


class RoIAlign(StandIn, torchvision_module("RoIAlign")):  # type: ignore[misc]
    """`roi_align` as a module."""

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
        return roi_align(input, rois, *settings, memory_format=self.memory_format)


class PSRoIAlign(StandIn, torchvision_module("PSRoIAlign")):  # type: ignore[misc]
    """`ps_roi_align` as a module."""

    _settings = ("output_size", "spatial_scale", "sampling_ratio")

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float,
        sampling_ratio: int,
        *,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(memory_format, output_size, spatial_scale, sampling_ratio)

    def forward(
        self, input: torch.Tensor, rois: torch.Tensor | Sequence[torch.Tensor]
    ) -> torch.Tensor:
        settings = (self.output_size, self.spatial_scale, self.sampling_ratio)
        return ps_roi_align(input, rois, *settings, memory_format=self.memory_format)
