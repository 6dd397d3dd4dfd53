"""Modulated deformable convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.fx

from .._arguments import integer, pair
from .._deform_conv import INPUTS, make_params
from .._ffi import ffi
from .._library import check, lib
from . import _onnx
from ._arguments import as_features, wants_channels_last
from ._gradients import gradients_like, spread, targets
from ._module import StandIn, torchvision_module
from ._registry import FirstOrder, register
from ._tensors import Result, Views, require_rank
from ._threads import options_with_workspace

# The tensors are in the order of INPUTS.
_ARGUMENTS = (
    "Tensor input, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask,"
    " int[2] stride, int[2] padding, int[2] dilation"
)


def _prepare(view: Views, args: Sequence[Any], backward: bool) -> tuple[list[Any], Any]:
    """The C functions' inputs and parameters, and their options, from `_ARGUMENTS`."""
    inputs = [view(tensor, name) for tensor, name in zip(args, INPUTS)]
    params, size = make_params(*args[len(INPUTS) :]), ffi.new("size_t *")
    check(lib.roikit_deform_conv2d_workspace_size(*inputs[:3], params, backward, size))
    return [*inputs, params], options_with_workspace(args[0], size[0])


class _Forward:
    @staticmethod
    def results(
        input: torch.Tensor, offset: torch.Tensor, weight: torch.Tensor, *rest: Any
    ) -> Result:
        # The library checks the offsets' size against the output's, so it may be taken from them.
        size = require_rank(offset, 4, "offset")[2:]
        images, channels = require_rank(input, 4, "input")[0], require_rank(weight, 4, "weight")[0]
        return Result(input, (images, channels, *size), rest[-1])

    @staticmethod
    def compute(output: torch.Tensor, *args: Any) -> None:
        view = Views()
        inputs, options = _prepare(view, args[:-1], False)
        check(lib.roikit_deform_conv2d(*inputs, view(output, "output"), lib.ROIKIT_WRITE, options))

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        ctx.save_for_backward(*inputs[: len(INPUTS)])
        ctx.steps = inputs[len(INPUTS) : -1]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[: len(INPUTS)]
        return *spread(backward(grad, *ctx.saved_tensors, *ctx.steps, wanted), wanted), *[None] * 4


class _Backward(FirstOrder):
    @staticmethod
    def results(grad: torch.Tensor, *args: Any) -> list[Result]:
        return gradients_like(args[: len(INPUTS)], args[-1])

    @staticmethod
    def compute(outputs: list[torch.Tensor], grad: torch.Tensor, *args: Any) -> None:
        view = Views()
        inputs, options = _prepare(view, args[:-1], True)
        grads = targets(view, spread(outputs, args[-1]), INPUTS)
        source = view(grad, "grad_output")
        check(lib.roikit_deform_conv2d_backward(source, *inputs, *grads, options))


_forward = register(f"deform_conv2d({_ARGUMENTS}, bool channels_last) -> Tensor", _Forward)
backward = register(
    f"deform_conv2d_backward(Tensor grad_output, {_ARGUMENTS}, bool[5] wanted) -> Tensor[]",
    _Backward,
)


def _autocast(input: torch.Tensor) -> torch.Tensor:
    """The result has the input's dtype, and the other tensors are read in their own."""
    device = "cuda" if input.is_cuda else "cpu"
    eligible = input.is_floating_point() and input.dtype != torch.float64
    if eligible and torch.is_autocast_enabled(device):
        return input.to(torch.get_autocast_dtype(device))
    return input


def _convolve(
    tensors: Sequence[Any], steps: Sequence[Any], memory_format: torch.memory_format
) -> torch.Tensor:
    input, offset, weight, bias, mask = tensors
    args = (
        _autocast(as_features(input, "input")),
        as_features(offset, "offset"),
        as_features(weight, "weight"),
        None if bias is None else as_features(bias, "bias"),
        None if mask is None else as_features(mask, "mask"),
        pair(steps[0], "stride"),
        pair(steps[1], "padding"),
        pair(steps[2], "dilation"),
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


class DeformConv2d(StandIn, torchvision_module("DeformConv2d")):  # type: ignore[misc]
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
        pairs = map(pair, (kernel_size, stride, padding, dilation), self._settings[2:])
        super().__init__(memory_format, in_channels, out_channels, *pairs, groups)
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
