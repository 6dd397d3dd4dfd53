"""Lets a large result on the CPU take the memory of an earlier one that nothing uses any more.

malloc returns a block of 32 MB or more to the system when it is freed, so each new one is paid for
in page faults. For a box head those take about as long as the pooling.
"""

from __future__ import annotations

import collections
import contextlib
import sys

import torch

_KEPT_AT_MOST = 256 << 20

# The storage of the latest results, oldest first. There is no lock: one belongs to whichever thread
# has popped it.
_kept: collections.deque[torch.UntypedStorage] = collections.deque()


def release_memory() -> None:
    """Free the memory that is kept for large results, which is at most 256 MB."""
    _kept.clear()


def reuse_memory(tensor: torch.Tensor) -> None:
    """Move a new tensor to a kept storage of its size, if one is free, and keep its storage."""
    if not hasattr(torch._C, "_storage_Use_Count"):  # Older versions have it only with CUDA.
        return
    unused = torch.UntypedStorage()
    with contextlib.suppress(IndexError):
        for _ in range(len(_kept)):
            storage = _kept.popleft()
            # Tensors count as uses of the storage, and Python's references as its object's.
            is_free = torch._C._storage_Use_Count(storage._cdata) == 1
            is_free &= sys.getrefcount(storage) == sys.getrefcount(unused)
            is_ordinary = storage.resizable() and not storage.is_shared()
            if is_free and is_ordinary and storage.nbytes() == tensor.nbytes:
                tensor.set_(storage, 0, tensor.shape, tensor.stride())
                break
            if is_ordinary:
                _kept.append(storage)
    if tensor.nbytes <= _KEPT_AT_MOST:
        _kept.append(tensor.untyped_storage())
    with contextlib.suppress(IndexError):
        while sum(each.nbytes() for each in _kept.copy()) > _KEPT_AT_MOST:
            _kept.popleft()
