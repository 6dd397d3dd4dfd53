"""Runs an operator once for each entry of a batch, under either of PyTorch's two `vmap`s.

PyTorch has such a loop of its own, but not for operators that take or return a list of tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only


def _for_each(function: Callable[..., Any], args: Sequence[Any], count: int) -> Any:
    """Stack the results for each index along the first axis of every tensor in `args`.

    A tensor with a single entry on that axis is shared by all calls.
    """

    def call(index: int) -> Any:
        return function(*tree_map_only(torch.Tensor, lambda each: each[index % len(each)], args))

    results = [call(index) for index in range(count)]
    return tree_map(lambda *entries: torch.stack(entries), *results)


def vmap_rule(op: Any, info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    """For `torch.vmap`, as `torch.library.register_vmap` takes it."""

    def batch_first(value: Any, dim: Any) -> Any:
        if isinstance(dim, (list, tuple)):
            return list(map(batch_first, value, dim))
        if not isinstance(value, torch.Tensor):
            return value
        return value[None] if dim is None else value.movedim(dim, 0)

    result = _for_each(op, batch_first(args, in_dims), info.batch_size)
    return result, tree_map(lambda _: 0, result)


def legacy_vmap_rule(op: Any, *args: Any) -> Any:
    """For the older `vmap` inside `torch.autograd`, as in `jacobian(..., vectorize=True)`.

    It has no public interface. Its levels count from 1, one for each nested `vmap`.
    """

    def unbatch(level: int, *args: Any) -> Any:
        if level == 0:
            return op(*args)
        # A tensor that is not batched at this level gets an axis of size 1.
        args = tree_map_only(torch.Tensor, lambda t: torch._remove_batch_dim(t, level, 1, 0), args)
        count = max(len(each) for each in tree_leaves(args) if isinstance(each, torch.Tensor))
        result = _for_each(lambda *entry: unbatch(level - 1, *entry), args, count)
        return tree_map(lambda each: torch._add_batch_dim(each, 0, level), result)

    torch._C._vmapmode_increment_nesting()
    return unbatch(torch._C._vmapmode_decrement_nesting(), *args)
