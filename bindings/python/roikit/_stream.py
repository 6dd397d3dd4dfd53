"""Per-thread options of calls on arrays, such as the CUDA stream they are queued on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from ._arguments import integer
from ._ffi import ffi
from ._library import lib

# The handle of the legacy default stream, in DLPack and the driver. DLPack forbids 0.
_DEFAULT = 1
_stream = ContextVar("roikit_cuda_stream", default=0)
_truncate = ContextVar("roikit_truncate_image_index", default=False)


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


@contextlib.contextmanager
def truncated_image_index() -> Iterator[None]:
    """Within the block, a fractional image index is truncated, for a host whose kernels do that."""
    token = _truncate.set(True)
    try:
        yield
    finally:
        _truncate.reset(token)


def dlpack_stream() -> int:
    return _stream.get() or _DEFAULT


def array_options(workspace: int = 0, size: int = 0) -> Any:
    """The options of a call on arrays, which may be lent `size` bytes at `workspace`."""
    stream, truncates = _stream.get(), _truncate.get()
    if not (stream or workspace or truncates):
        return ffi.NULL
    struct = ffi.new("roikit_options *")
    lib.roikit_options_init(struct, ffi.sizeof("roikit_options"))
    struct.stream = ffi.cast("void *", stream)
    struct.workspace = ffi.cast("void *", workspace)
    struct.workspace_size = size
    struct.truncate_image_index = truncates
    return struct
