"""The CUDA stream that calls on arrays are queued on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from ._arguments import integer
from ._library import options

# What DLPack and the driver both call the legacy default stream; DLPack forbids 0.
_DEFAULT = 1
_stream = ContextVar("roikit_cuda_stream", default=0)


@contextlib.contextmanager
def cuda_stream(handle: int) -> Iterator[None]:
    """Within the block, this thread's calls on CUDA arrays are queued on the stream `handle`.

    The handle is a `cudaStream_t`, such as PyTorch's `Stream.cuda_stream` or CuPy's `Stream.ptr`.
    """
    if integer(handle, "handle") < 0:
        raise ValueError(f"handle: expected the address of a CUDA stream, got {handle}")
    token = _stream.set(int(handle))
    try:
        yield
    finally:
        _stream.reset(token)


def dlpack_stream() -> int:
    return _stream.get() or _DEFAULT


def array_options(workspace: int = 0, size: int = 0) -> Any:
    """The options of a call on arrays, which may be lent `size` bytes at `workspace`."""
    return options(_stream.get(), workspace=workspace, size=size)
