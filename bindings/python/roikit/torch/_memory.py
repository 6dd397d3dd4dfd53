"""Memory for large results on the CPU, which is used again once they are freed.

malloc returns a block of 32 MB or more to the system when it is freed, so each new one is paid for
in page faults. For a box head those take about as long as the pooling.
"""

from __future__ import annotations

import collections
import contextlib
import weakref
from typing import Any

import numpy as np
import torch

# In bytes. malloc itself keeps smaller blocks.
KEPT_FROM = 32 << 20
KEPT_AT_MOST = 256 << 20
# Blocks are a multiple of this, so that one serves again when the number of boxes varies a little.
_GRAIN = 4 << 20
_ALIGNMENT = 64

# Oldest first. Any thread may free a result, at any point of a garbage collection, so this has no
# lock: a block belongs to whoever has popped it.
_free: collections.deque[np.ndarray[Any, Any]] = collections.deque()


def release_memory() -> None:
    """Free the memory that is kept for large results, which is at most 256 MB."""
    _free.clear()


def _keep(block: np.ndarray[Any, Any]) -> None:
    _free.append(block)
    with contextlib.suppress(IndexError):
        while sum(each.size for each in _free.copy()) > KEPT_AT_MOST:
            _free.popleft()


def _take(size: int) -> np.ndarray[Any, Any]:
    """A block that is large enough, and at most twice that."""
    with contextlib.suppress(IndexError):
        for _ in range(len(_free)):
            block = _free.pop()
            if size <= block.size <= 2 * size:
                return block
            _free.appendleft(block)
    return np.empty(-(-size // _GRAIN) * _GRAIN, np.uint8)


def storage(size: int) -> torch.UntypedStorage:
    """`size` bytes, which are kept when the last tensor on them is gone. It cannot be resized."""
    block = _take(size + _ALIGNMENT)
    lease = block[-block.ctypes.data % _ALIGNMENT :][:size]
    weakref.finalize(lease, _keep, block)
    return torch.from_numpy(lease).untyped_storage()
