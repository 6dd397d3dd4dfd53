"""ROIAlign and its position-sensitive form."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.fx

from .._arguments import flag, integer, pair, real
from .._ffi import ffi
from .._library import check, lib
from .._roi_align import make_params, output_shape
from . import _linear, _onnx
from ._arguments import as_features, as_rois, wants_channels_last
from ._module import StandIn, torchvision_module
from ._registry import FirstOrder, register
from ._tensors import Result, Views, is_channels_last
from ._threads import options_for

# Both operators end with these, and then with the layout of their result.
_SETTINGS = "float spatial_scale, int sampling_ratio, bool aligned, bool position_sensitive"


@functools.lru_cache(maxsize=256)
def _params(height: int, width: int, *settings: Any) -> Any:
    """Checked, so that no result is allocated for a size that would be refused."""
    params = make_params((height, width), *settings)
    output_shape((0, 0, 0, 0), 0, params)
    return params


class _Forward(_linear.Forward):
    params, function = staticmethod(_params), lib.roikit_roi_align

    @staticmethod
    def groups(params: Any) -> int:
        return math.prod(params.pooled_size) if params.position_sensitive else 1


class _Backward(_linear.Backward):
    params, function = staticmethod(_params), lib.roikit_roi_align_backward


class _General(_Forward):
    """The forms whose backward pass reads the input: maxima, and the gradient by the boxes."""

    @classmethod
    def save(cls, ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.settings = inputs[2:-1]

    @classmethod
    def backward(cls, ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        args, rois_gradient = (grad, *ctx.saved_tensors, *ctx.settings), ctx.settings[-1]
        by_input, by_rois = ctx.needs_input_grad[:2]
        return (
            _general_backward(*args, False) if by_input else None,
            _general_backward(*args, True) if by_rois and rois_gradient else None,
            *[None] * 8,
        )


class _GeneralBackward(FirstOrder):
    @staticmethod
    def results(grad: torch.Tensor, input: torch.Tensor, rois: torch.Tensor, *rest: Any) -> Result:
        like = rois if rest[-1] else input
        return Result(like, like.shape, is_channels_last(like))

    @staticmethod
    def compute(output: torch.Tensor, grad: torch.Tensor, *rest: Any) -> None:
        input, rois, size, *settings, by_rois = rest
        view, params = Views(), _params(*size, *settings)
        inputs = (view(grad, "grad_output"), view(input, "input"), view(rois, "rois"))
        wanted, skipped = (view(output, "output"), lib.ROIKIT_WRITE), (ffi.NULL, lib.ROIKIT_SKIP)
        grads = (*skipped, *wanted) if by_rois else (*wanted, *skipped)
        check(lib.roikit_roi_align_backward(*inputs, params, *grads, options_for(grad)))


_forward = _linear.register_pair("roi_align", _SETTINGS, _Forward, _Backward)
_GENERAL = (
    f"Tensor input, Tensor rois, int[2] pooled_size, {_SETTINGS}, str mode, bool rois_gradient"
)
_general = register(f"roi_align_general({_GENERAL}, bool channels_last) -> Tensor", _General)
_general_backward = register(
    f"roi_align_general_backward(Tensor grad_output, {_GENERAL}, bool by_rois) -> Tensor",
    _GeneralBackward,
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
    mode: str = "avg",
    rois_gradient: bool = False,
) -> torch.Tensor:
    args = (
        as_features(input, "input"),
        as_features(as_rois(boxes), "boxes") if rois_gradient else as_rois(boxes),
        pair(output_size, "output_size"),
        real(spatial_scale, "spatial_scale"),
        integer(sampling_ratio, "sampling_ratio"),
        flag(aligned, "aligned"),
        position_sensitive,
    )
    if _onnx.exporting():
        return _onnx.roi_align(*args, mode)
    channels_last = wants_channels_last(memory_format, input)
    if flag(rois_gradient, "rois_gradient") or mode != "avg":
        return _general(*args, mode, bool(rois_gradient), channels_last)
    return _forward(*args, channels_last)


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
    mode: str = "avg",
    rois_gradient: bool = False,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> torch.Tensor:
    """Stands in for `torchvision.ops.roi_align`.

    Args:
        input: (N, C, H, W) with any strides.
        boxes: Rows of (image, x1, y1, x2, y2), or a list with each image's rows of
            (x1, y1, x2, y2). They need not have the dtype of `input`.
        output_size: Bins as (height, width), or one integer for both.
        rois_gradient: Give `boxes` their gradient, for the mode "avg". Otherwise they count as
            constants, as in torchvision.
        memory_format: The layout of the result; `torch.preserve_format` is that of `input`.

    The other arguments are those of `roikit.roi_align`.
    """
    settings = (output_size, spatial_scale, sampling_ratio)
    return _pool(input, boxes, *settings, aligned, False, memory_format, mode, rois_gradient)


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
    # For a module that was torchvision's.
    mode, rois_gradient = "avg", False

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = False,
        *,
        mode: str = "avg",
        rois_gradient: bool = False,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(memory_format, output_size, spatial_scale, sampling_ratio, aligned)
        self.mode, self.rois_gradient = mode, rois_gradient

    def forward(
        self, input: torch.Tensor, rois: torch.Tensor | Sequence[torch.Tensor]
    ) -> torch.Tensor:
        settings = (self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        return _pool(
            input, rois, *settings, False, self.memory_format, self.mode, self.rois_gradient
        )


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
