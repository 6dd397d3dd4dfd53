"""Where a call runs: on PyTorch's current CUDA stream, or on its OpenMP threads.

Those threads spin for a while after each of PyTorch's operators, so a second thread pool would
oversubscribe the cores. A call runs on them instead, wherever that is safe.
"""

from __future__ import annotations

import ctypes
import functools
import os
from typing import Any

import torch

from .._ffi import ffi
from .._library import options

# Linux's PF_FORKNOEXEC, in the ninth field of a process's stat file.
_FORKED_WITHOUT_EXEC = 0x40


def _born_of_fork() -> bool:
    try:
        with open("/proc/self/stat", "rb") as stat:
            return bool(int(stat.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return False


def _find_openmp() -> tuple[int, Any] | None:
    """The address of the `GOMP_parallel` that PyTorch calls, and its `omp_in_parallel`."""
    if not torch.backends.openmp.is_available() or _born_of_fork():
        return None
    # The loader's own order: global symbols, then the libraries that PyTorch links.
    for scope in (ctypes.CDLL(None), ctypes.CDLL(torch._C.__file__)):
        if hasattr(scope, "GOMP_parallel") and hasattr(scope, "omp_in_parallel"):
            parallel, nested = (
                ctypes.cast(function, ctypes.c_void_p).value or 0
                for function in (scope.GOMP_parallel, scope.omp_in_parallel)
            )
            return parallel, ffi.cast("int (*)(void)", nested)
    return None


_openmp = _find_openmp()


def _forget_openmp() -> None:
    """A forked child has OpenMP's record of its parent's threads, and would wait for them."""
    global _openmp
    _openmp = None


os.register_at_fork(after_in_child=_forget_openmp)

# torchvision and DCNv2 cast a box's image index to an integer.
_host_options = functools.partial(options, truncate_image_index=True)
_options = functools.lru_cache(maxsize=64)(_host_options)


def options_for(tensor: torch.Tensor, workspace_size: int) -> Any:
    """The `roikit_options` for a call on the device of `tensor`. They own their workspace."""
    if not tensor.is_cuda:
        parallel = _openmp[0] if _openmp and not _openmp[1]() else 0
        return _options(0, torch.get_num_threads(), parallel)
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    if not workspace_size:
        return _options(stream)
    # Once freed, PyTorch's allocator reuses this memory only for later work on the same stream.
    workspace = torch.empty(workspace_size, dtype=torch.uint8, device=tensor.device)
    struct = _host_options(stream, workspace=workspace.data_ptr(), size=workspace_size)
    return ffi.gc(struct, lambda _, owned=workspace: None)
