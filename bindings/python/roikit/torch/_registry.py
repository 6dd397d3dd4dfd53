"""Registers a call into the C library as an operator, `torch.ops.roikit.NAME`."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ._tensors import Result

_LIBRARY = torch.library.Library("roikit", "DEF")
# Kernels take any strides, so a compiler need not copy inputs into the layout it first saw.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)


def _check_devices(op: Any, args: tuple[Any, ...]) -> None:
    """One argument on the meta device sends a call to the fake kernel, past the library's check."""
    devices = [
        (argument.name, tensor.device)
        for argument, value in zip(op._schema.arguments, args)
        for tensor in (value if isinstance(value, (list, tuple)) else [value])
        if isinstance(tensor, torch.Tensor)
    ]
    first, expected = devices[0]
    for name, device in devices:
        if device != expected:
            raise ValueError(f"{name}: is on {device}, expected {expected} where {first} is")


class FirstOrder:
    """The base of a backward kernel that has no derivative of its own."""

    @staticmethod
    def save(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError("roikit has no second derivative of this operator")


def register(schema: str, kernel: Any) -> Any:
    """Define an operator from its schema and a class of static methods, and return it.

    - `results(*args)` checks what it needs to, and describes the output: a `Result`, or a list of
      them for several. Sizes may be symbolic, as this is all that compilers run.
    - `compute(output, *args)` fills that output, or list of outputs, on the CPU or a CUDA device.
    - `save(ctx, inputs, output)` and `backward(ctx, *grads)` are as `register_autograd` takes them.

    A schema has no defaults, as the dispatcher drops arguments that equal theirs.
    Operators have no autocast rule, so every argument keeps its dtype.
    """
    name = _LIBRARY.define(schema, tags=_TAGS)
    op = getattr(torch.ops.roikit, name).default
    several = list if schema.endswith("[]") else tuple

    def make(how: Callable[[Result], torch.Tensor], args: tuple[Any, ...]) -> Any:
        results = kernel.results(*args)
        return how(results) if isinstance(results, Result) else several(map(how, results))

    def real(*args: Any) -> Any:
        output = make(Result.allocate, args)
        kernel.compute(output, *args)
        return output

    def fake(*args: Any) -> Any:
        output = make(Result.empty, args)
        _check_devices(op, args)
        return output

    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, real, device)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    torch.library.register_autograd(op, kernel.backward, setup_context=kernel.save, lib=_LIBRARY)
    return op
