"""Pooling under constant boxes. It is linear, so it and its backward are each other's gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._ffi import ffi
from .._library import check, lib
from ._registry import register
from ._tensors import Result, Views, is_channels_last, require_rank
from ._threads import options_for


class _Kernel:
    # Takes the pooled height and width and then the settings, and returns the library's struct.
    params: Any
    # The library's function, and the operator that goes the other way.
    function: Any
    transpose: Any


class Forward(_Kernel):
    @staticmethod
    def groups(params: Any) -> int:
        """Input channels for each output channel."""
        return 1

    @classmethod
    def results(
        cls, input: torch.Tensor, rois: torch.Tensor, size: list[int], *rest: Any
    ) -> Result:
        *settings, channels_last = rest
        channels = require_rank(input, 4, "input")[1] // cls.groups(cls.params(*size, *settings))
        return Result(input, (require_rank(rois, 2, "rois")[0], channels, *size), channels_last)

    @classmethod
    def compute(cls, output: torch.Tensor, input: torch.Tensor, *rest: Any) -> None:
        rois, size, *settings, _ = rest
        view, params = Views(), cls.params(*size, *settings)
        inputs, target = (view(input, "input"), view(rois, "rois")), view(output, "output")
        check(cls.function(*inputs, params, target, lib.ROIKIT_WRITE, options_for(input)))

    @classmethod
    def save(cls, ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        input, rois, size, *settings, _ = inputs
        ctx.save_for_backward(rois)
        ctx.rest = (input.shape, size, *settings, is_channels_last(input))

    @classmethod
    def backward(cls, ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[0]
        by_input = cls.transpose(grad, *ctx.saved_tensors, *ctx.rest) if wanted else None
        return by_input, *[None] * len(ctx.rest)


class Backward(_Kernel):
    @staticmethod
    def results(grad: torch.Tensor, rois: torch.Tensor, shape: list[int], *rest: Any) -> Result:
        return Result(grad, shape, rest[-1])

    @classmethod
    def compute(cls, output: torch.Tensor, grad: torch.Tensor, *rest: Any) -> None:
        rois, _, size, *settings, _ = rest
        view, params, null = Views(), cls.params(*size, *settings), ffi.NULL
        inputs = (view(grad, "grad_output"), null, view(rois, "rois"))
        grads = (view(output, "grad_input"), lib.ROIKIT_WRITE, null, lib.ROIKIT_SKIP)
        check(cls.function(*inputs, params, *grads, options_for(grad)))

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        grad, rois, _, *settings, _ = inputs
        ctx.save_for_backward(rois)
        ctx.rest = (*settings, is_channels_last(grad))

    @classmethod
    def backward(cls, ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return cls.transpose(grad, *ctx.saved_tensors, *ctx.rest), *[None] * (2 + len(ctx.rest))


def register_pair(
    name: str, settings: str, forward: type[Forward], backward: type[Backward]
) -> Any:
    """Define `name` and `name_backward`, and return the first. `settings` is part of a schema."""
    rest = f"int[2] pooled_size, {settings}, bool channels_last) -> Tensor"
    backward.transpose = register(f"{name}(Tensor input, Tensor rois, {rest}", forward)
    forward.transpose = register(
        f"{name}_backward(Tensor grad_output, Tensor rois, SymInt[] input_shape, {rest}", backward
    )
    return backward.transpose
