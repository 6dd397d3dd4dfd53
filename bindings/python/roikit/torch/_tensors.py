"""PyTorch's tensors for the C library, and new ones for its results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._ffi import ffi
from .._library import lib
from .._tensor import CPU, Tensor, dense_strides, outline
from . import _memory

_DTYPES = {
    torch.bfloat16: (lib.ROIKIT_BFLOAT, 16),
    **{getattr(torch, f"float{bits}"): (lib.ROIKIT_FLOAT, bits) for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): (lib.ROIKIT_INT, bits) for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): (lib.ROIKIT_UINT, bits) for bits in (8, 16, 32, 64)},
}
# In bytes. A smaller result may not span a whole 2 MiB page.
_HUGE_FROM = 4 << 20


def library_dtype(tensor: torch.Tensor, name: str) -> tuple[int, int]:
    """The tensor's dtype as (code, bits)."""
    dtype = _DTYPES.get(tensor.dtype)
    if dtype is None:
        raise TypeError(f"{name}: expected real numbers, got dtype {tensor.dtype}")
    return dtype


def view(value: torch.Tensor | list[torch.Tensor] | None, name: str) -> Any:
    """The `Operand` for one of a schema's tensor arguments."""
    if value is None:
        return None
    if isinstance(value, list):
        return [view(each, f"{name}[{index}]") for index, each in enumerate(value)]
    dtype = library_dtype(value, name)
    if value.is_cpu:
        device = CPU
    elif value.is_cuda:
        device = (lib.ROIKIT_CUDA, value.get_device())
    else:
        raise ValueError(f"{name}: is on {value.device}, expected the CPU or a CUDA device")
    return Tensor(value, value.data_ptr(), dtype, device, value.shape, value.stride())


def outlined(value: torch.Tensor | list[torch.Tensor] | None, name: str) -> Any:
    """As `view`, but with dtypes and shapes alone, which a tensor on any device has."""
    if isinstance(value, list):
        return [outlined(each, f"{name}[{index}]") for index, each in enumerate(value)]
    return None if value is None else outline(library_dtype(value, name), value.shape)


class Result:
    """An output that is yet to be allocated.

    It has the device and dtype of `like`, but float32 in place of integers.
    """

    __slots__ = ("channels_last", "dtype", "like", "shape")

    def __init__(self, like: torch.Tensor, shape: Sequence[int], channels_last: bool = False):
        self.like = like
        self.shape = shape
        self.channels_last = channels_last
        self.dtype = like.dtype if like.is_floating_point() else torch.float32

    @classmethod
    def gradient_of(cls, tensor: torch.Tensor) -> Result:
        return cls(tensor, tensor.shape, is_channels_last(tensor))

    def outline(self) -> Tensor:
        return outline(_DTYPES[self.dtype], self.shape)

    def empty(self) -> torch.Tensor:
        """Takes symbolic sizes too."""
        if not self.channels_last:
            return self.like.new_empty(size=self.shape, dtype=self.dtype)
        layout = torch.channels_last
        device = self.like.device
        return torch.empty(self.shape, dtype=self.dtype, device=device, memory_format=layout)

    def _strides(self) -> list[int]:
        if not self.channels_last:
            return dense_strides(self.shape)
        _, channels, height, width = self.shape
        return [height * width * channels, 1, width * channels, channels]

    def _on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        tensor = self.like.new_empty(0, dtype=self.dtype)
        return tensor.set_(storage, 0, self.shape, self._strides())

    def allocate(self) -> torch.Tensor:
        """The memory is left untouched, so that the kernel's threads share its page faults."""
        size = math.prod(self.shape) * self.dtype.itemsize
        if size < _HUGE_FROM:
            return self.empty()
        like = self.like
        if like.is_cpu and _memory.KEPT_FROM <= size < _memory.KEPT_AT_MOST:
            tensor = self._on(_memory.storage(size))
        elif torch.are_deterministic_algorithms_enabled():
            # In this mode `empty` fills its memory, all of which the kernel writes anyway.
            tensor = self._on(torch.UntypedStorage(size, device=like.device))
        else:
            tensor = self.empty()
        if like.is_cpu:
            lib.roikit_advise_huge_pages(ffi.cast("void *", tensor.data_ptr()), size)
        return tensor


def require_rank(tensor: torch.Tensor, rank: int, name: str) -> Sequence[int]:
    """The shape, for a caller that must index it before the library has checked it."""
    shape: Sequence[int] = tensor.shape
    if len(shape) != rank:
        raise ValueError(f"{name}: expected {rank} dimensions, got shape {tuple(shape)}")
    return shape


def is_channels_last(tensor: torch.Tensor) -> bool:
    """True of a slice of a channels_last tensor too."""
    return bool(tensor.dim() == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous())
