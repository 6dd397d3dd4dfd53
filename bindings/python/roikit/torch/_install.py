"""Puts roikit's kernels under torchvision's own operators.

They are registered for the dispatch key BackendSelect, the last before a device's kernel. Autograd,
autocast, fake tensors and tracing all come earlier, and so stay torchvision's. Unlike an override
of the CPU key, this leaves the original kernel within reach on every version of PyTorch, for the
calls that roikit does not compute.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch._C import DispatchKey

from .._arguments import flag
from .._library import info
from ._torchvision import KERNELS

_DEVICE_KEYS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

_library: torch.library.Library | None = None


def _dispatch(
    op: Any, kernel: Callable[..., Any], served: tuple[DispatchKey, ...], keys: Any, *args: Any
) -> Any:
    keys = keys & _DEVICE_KEYS
    if keys.highestPriorityTypeId() in served:
        try:
            result = kernel(*args)
        except MemoryError as error:  # PyTorch's own allocator raises RuntimeError.
            raise RuntimeError(str(error)) from None
        if result is not None:
            return result
    return op.redispatch(keys, *args)


def install(cuda: bool = False) -> None:
    """Run torchvision's `roi_align`, `ps_roi_align` and `deform_conv2d` on roikit's kernels.

    It holds for every caller in this process, forward and backward, and no model changes. Call it
    while no other thread is in those operators. A second call replaces the first.

    Args:
        cuda: Take the place of torchvision's CUDA kernels too.
    """
    global _library
    served = (DispatchKey.CPU, DispatchKey.CUDA) if flag(cuda, "cuda") else (DispatchKey.CPU,)
    import torchvision  # noqa: F401  It defines the operators.

    info()  # Raises for a wrong ROIKIT_ISA, under which every call would go to the original.
    ops = {name: getattr(torch.ops.torchvision, name).default for name in KERNELS}
    uninstall()
    _library = torch.library.Library("torchvision", "IMPL")
    for name, kernel in KERNELS.items():
        dispatch = functools.partial(_dispatch, ops[name], kernel, served)
        _library.impl(name, dispatch, "BackendSelect", with_keyset=True)


def ensure_installed() -> None:
    """`install`, unless the program has already made its own choice of devices."""
    if _library is None:
        install()


def uninstall() -> None:
    """Give torchvision's operators their own kernels back. Without `install` it does nothing."""
    global _library
    if _library is not None:
        _library._destroy()
        _library = None
