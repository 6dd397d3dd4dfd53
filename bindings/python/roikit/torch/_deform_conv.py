"""Modulated deformable convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.fx

from .._arguments import integer, pair
from . import _onnx
from ._arguments import as_features, as_sizes, wants_channels_last
from ._derivatives import Forward, Gradients
from ._module import StandIn, torchvision_module


def _shape(input: Any, offset: Any, weight: Any, **_: Any) -> Sequence[int]:
    # The library checks the offsets' size against the output's, so it may be taken from them.
    return (input.shape[0], weight.shape[0], *offset.shape[2:])


_forward = Forward("deform_conv2d", _shape)
Gradients(_forward, "input", "offset", "weight", "bias", "mask")
_THEIRS = torchvision_module("DeformConv2d")


class _Counted(type):
    """Makes our class equal to torchvision's, as operation counters look a module's type up."""

    def _key(cls) -> type:
        return (
            _THEIRS
            if cls.__bases__ == (StandIn, _THEIRS) and _THEIRS is not torch.nn.Module
            else cls
        )

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._key()

    def __hash__(cls) -> int:
        return type.__hash__(cls._key())


def _autocast(input: torch.Tensor) -> torch.Tensor:
    """The result has the input's dtype, and the other tensors are read in their own."""
    device = "cuda" if input.is_cuda else "cpu"
    eligible = input.is_floating_point() and input.dtype != torch.float64
    if eligible and torch.is_autocast_enabled(device):
        return input.to(torch.get_autocast_dtype(device))
    return input


def _convolve(
    tensors: tuple[
        torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None
    ],
    steps: Sequence[int | Sequence[int]],
    memory_format: torch.memory_format,
) -> torch.Tensor:
    # Saved torch.fx modules call this with these tuples.
    input, offset, weight, bias, mask = tensors
    stride, padding, dilation = steps
    args = (
        _autocast(as_features(input, "input")),
        as_features(offset, "offset"),
        as_features(weight, "weight"),
        None if bias is None else as_features(bias, "bias"),
        None if mask is None else as_features(mask, "mask"),
        as_sizes(stride, "stride"),
        as_sizes(padding, "padding"),
        as_sizes(dilation, "dilation"),
    )
    if _onnx.exporting():
        return _onnx.deform_conv2d(*args)
    return _forward(*args, wants_channels_last(memory_format, input))


torch.fx.wrap("_convolve")


def deform_conv2d(
    input: torch.Tensor,
    offset: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = (1, 1),
    padding: int | Sequence[int] = (0, 0),
    dilation: int | Sequence[int] = (1, 1),
    mask: torch.Tensor | None = None,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> torch.Tensor:
    """Stands in for `torchvision.ops.deform_conv2d`; see `roikit.deform_conv2d`.

    The tensors may differ in dtype. The result has that of `input` or, under autocast, autocast's.
    """
    tensors = (input, offset, weight, bias, mask)
    return _convolve(tensors, (stride, padding, dilation), memory_format)


class DeformConv2d(StandIn, _THEIRS, metaclass=_Counted):  # type: ignore[misc,valid-type]
    """`deform_conv2d` with its `weight` and `bias`, which start as those of `nn.Conv2d` do."""

    _settings = (
        "in_channels",
        "out_channels",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "groups",
    )
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        if integer(groups, "groups") < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups: is {groups}, expected a divisor of in_channels = {in_channels} "
                f"and out_channels = {out_channels}"
            )
        super().__init__(memory_format)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = pair(kernel_size, "kernel_size")
        self.stride = pair(stride, "stride")
        self.padding = pair(padding, "padding")
        self.dilation = pair(dilation, "dilation")
        self.groups = groups
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = torch.nn.Parameter(torch.empty(shape))
        self.register_parameter("bias", torch.nn.Parameter(torch.empty(shape[0])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(math.prod(self.weight.shape[1:]), 1) ** -0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(
        self, input: torch.Tensor, offset: torch.Tensor, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        steps = (self.stride, self.padding, self.dilation)
        return _convolve((input, offset, self.weight, self.bias, mask), steps, self.memory_format)
