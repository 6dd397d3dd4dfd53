"""Calls into the library for hosts whose compiled functions write to the caller's tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .._operator import Operator
from ..torch._tensors import view
from ..torch._threads import options_for


@contextlib.contextmanager
def runtime_errors() -> Iterator[None]:
    """Raise a refusal as PyTorch's compiled extensions do."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from error


def _views(operator: Operator, inputs: Sequence[torch.Tensor | None]) -> list[Any]:
    return [view(tensor, each.name) for tensor, each in zip(inputs, operator.inputs)]


def write_result(
    operator: Operator,
    inputs: Sequence[torch.Tensor | None],
    settings: Sequence[Any],
    output: torch.Tensor,
) -> None:
    """`inputs` and `settings` are in the order of the operator's description."""
    views = _views(operator, inputs)
    params = operator.params(settings)
    options = options_for(output, operator.workspace_size(views, params, False))
    operator.forward(views, params, view(output, "output"), options)


def add_gradients(
    operator: Operator,
    grad_output: torch.Tensor,
    inputs: Sequence[torch.Tensor | None],
    settings: Sequence[Any],
    grads: Mapping[str, torch.Tensor | None],
) -> None:
    """Add to each of `grads`, which are named for the inputs in the operator's description."""
    views = _views(operator, inputs)
    params = operator.params(settings)
    options = options_for(grad_output, operator.workspace_size(views, params, True))
    targets = {name: view(grad, f"grad_{name}") for name, grad in grads.items()}
    operator.backward(view(grad_output, "grad_output"), views, params, targets, options, add=True)
