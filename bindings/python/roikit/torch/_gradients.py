"""Backward operators that return a list: one gradient for each input that wants one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._library import lib
from ._tensors import Result, Views, is_channels_last


def gradients_like(inputs: Sequence[torch.Tensor | None], wanted: Sequence[bool]) -> list[Result]:
    results = []
    for index, (tensor, needed) in enumerate(zip(inputs, wanted)):
        if needed and tensor is None:
            raise ValueError(f"wanted: asks for the gradient of input {index}, which is None")
        if needed and tensor is not None:
            results.append(Result(tensor, tensor.shape, is_channels_last(tensor)))
    return results


def spread(grads: Sequence[torch.Tensor], wanted: Sequence[bool]) -> list[torch.Tensor | None]:
    """With None for each gradient that was not wanted."""
    rest = iter(grads)
    return [next(rest) if needed else None for needed in wanted]


def targets(view: Views, grads: Sequence[torch.Tensor | None], names: Sequence[str]) -> list[Any]:
    """The pointer and the `req` of each gradient, as the C functions take them."""
    pointers = [view(grad, f"grad_{name}") for grad, name in zip(grads, names)]
    return [each for pointer in pointers for each in (pointer, lib.ROIKIT_WRITE)]
