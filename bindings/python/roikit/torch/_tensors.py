"""PyTorch's tensors for the C library, and new ones for its results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._ffi import ffi
from .._library import lib
from .._tensor import CPU, Tensor, dense_strides

_DTYPES = {
    torch.bfloat16: (lib.ROIKIT_BFLOAT, 16),
    **{getattr(torch, f"float{bits}"): (lib.ROIKIT_FLOAT, bits) for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): (lib.ROIKIT_INT, bits) for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): (lib.ROIKIT_UINT, bits) for bits in (8, 16, 32, 64)},
}
# A smaller result may hold no whole huge page.
_HUGE_FROM = 4 << 20


class Views:
    """Turns tensors into `roikit_tensor` pointers, which are valid while this object lives."""

    __slots__ = ("_kept",)

    def __init__(self) -> None:
        self._kept: list[Tensor] = []

    def __call__(self, tensor: torch.Tensor | None, name: str) -> Any:
        if tensor is None:
            return ffi.NULL
        dtype = _DTYPES.get(tensor.dtype)
        if dtype is None:
            raise TypeError(f"{name}: expected real numbers, got dtype {tensor.dtype}")
        if not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(f"{name}: is on {tensor.device}, expected the CPU or a CUDA device")
        device = CPU if tensor.is_cpu else (lib.ROIKIT_CUDA, tensor.get_device())
        view = Tensor(tensor, tensor.data_ptr(), dtype, device, tensor.shape, tensor.stride())
        self._kept.append(view)
        return view.c

    def each(self, tensors: Sequence[torch.Tensor], name: str) -> list[Any]:
        return [self(tensor, f"{name}[{index}]") for index, tensor in enumerate(tensors)]


class Result(NamedTuple):
    """An output that is yet to be allocated, with the dtype and device of `like`."""

    like: torch.Tensor
    shape: Sequence[int]
    channels_last: bool = False

    def empty(self) -> torch.Tensor:
        """Takes symbolic sizes too."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        like = self.like
        return torch.empty(self.shape, dtype=like.dtype, device=like.device, memory_format=layout)

    def _strides(self) -> list[int]:
        if not self.channels_last:
            return dense_strides(self.shape)
        _, channels, height, width = self.shape
        return [height * width * channels, 1, width * channels, channels]

    def allocate(self) -> torch.Tensor:
        """Real memory that nothing has touched, so that the kernel's threads fault it in."""
        like = self.like
        size = math.prod(self.shape) * like.element_size()
        if size < _HUGE_FROM:
            return self.empty()
        if torch.are_deterministic_algorithms_enabled():
            # In this mode `empty` fills its memory, all of which the kernel writes anyway.
            storage = torch.UntypedStorage(size, device=like.device)
            tensor = like.new_empty(0).set_(storage, 0, self.shape, self._strides())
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
