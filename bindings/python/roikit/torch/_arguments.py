"""Converts arguments from the forms that torchvision accepts to those of the schemas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch

from .._arguments import integer, pair
from . import _onnx

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def as_tensor(value: Any, name: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    return value


def as_features(value: Any, name: str) -> torch.Tensor:
    tensor = as_tensor(value, name)
    if tensor.is_quantized:
        raise NotImplementedError(f"{name}: is quantized, expected floating point. {_onnx.ADVICE}")
    return tensor


def as_size(value: Any, name: str) -> int:
    """An integer that stays symbolic under a compiler, so that one graph takes all its values."""
    # Dynamo shows a symbolic integer as an int. ONNX has these sizes as constant attributes.
    symbolic = int if torch.compiler.is_dynamo_compiling() else torch.SymInt
    if isinstance(value, symbolic) and not _onnx.exporting():
        return cast(int, value)
    return integer(value, name)


def as_sizes(value: Any, name: str) -> tuple[int, ...]:
    """(height, width) as by `as_size`, from a pair or from one integer for both."""
    if isinstance(value, (int, torch.SymInt)):
        return (as_size(value, name),) * 2
    if isinstance(value, (list, tuple)) and len(value) == 2:
        return as_size(value[0], name), as_size(value[1], name)
    return pair(value, name)


def _is_empty_vector(tensor: torch.Tensor) -> bool:
    """Whether it is like `torch.tensor([])`, whose rank and dtype the caller never chose."""
    return bool(tensor.dim() == 1 and tensor.shape[0] == 0)


def as_boxes(value: Any, columns: int, name: str) -> torch.Tensor:
    """Floating-point rows of `columns` numbers."""
    tensor = as_tensor(value, name)
    shape = tensor.shape
    if len(shape) != 2 or shape[1] != columns:
        if not _is_empty_vector(tensor):
            raise ValueError(f"{name}: has shape {tuple(shape)}, expected (boxes, {columns})")
        tensor = tensor.reshape(0, columns)
    if tensor.is_floating_point():
        return tensor
    if tensor.dtype == torch.bool or tensor.is_complex():
        raise TypeError(f"{name}: expected real numbers, got {tensor.dtype}")
    return tensor.float()


def as_indices(value: Any, name: str) -> torch.Tensor:
    tensor = as_tensor(value, name)
    return tensor.long() if tensor.is_floating_point() and _is_empty_vector(tensor) else tensor


def as_rois(boxes: torch.Tensor | Sequence[torch.Tensor], columns: int = 4) -> torch.Tensor:
    """Rows of an image and `columns` coordinates, from those or a list of each image's boxes."""
    if not isinstance(boxes, (list, tuple)):
        return as_boxes(boxes, 1 + columns, "boxes")
    if not boxes:
        raise ValueError("boxes: is an empty list, expected a tensor for each image")
    rois = []
    for image, given in enumerate(boxes):
        corners = as_boxes(given, columns, f"boxes[{image}]")
        # A 16-bit float cannot hold every image index.
        corners = corners if corners.dtype == torch.float64 else corners.float()
        rois.append(torch.nn.functional.pad(corners, (1, 0), value=image))
    return rois[0] if len(rois) == 1 else torch.cat(rois)


def require_rank(value: Any, rank: int, name: str) -> Sequence[int]:
    """The shape, for a caller that must index it before the library has checked it."""
    shape: Sequence[int] = as_tensor(value, name).shape
    if len(shape) != rank:
        raise ValueError(f"{name}: expected {rank} dimensions, got shape {tuple(shape)}")
    return shape


def is_eager(tensor: torch.Tensor) -> bool:
    """Whether nothing traces or counts the operators that are called on it."""
    is_traced = torch.compiler.is_compiling() or torch._C._is_tracing()
    return not (is_traced or torch._C._len_torch_dispatch_stack()) and type(tensor) in _PLAIN


def is_channels_last(tensor: torch.Tensor) -> bool:
    """True of a slice of a channels_last tensor too."""
    return bool(tensor.dim() == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous())


def wants_channels_last(memory_format: torch.memory_format, input: torch.Tensor) -> bool:
    if memory_format == torch.contiguous_format:
        return False
    if memory_format == torch.channels_last:
        return True
    if memory_format == torch.preserve_format:
        return is_channels_last(input)
    raise ValueError(
        "memory_format: expected torch.contiguous_format, channels_last or preserve_format, "
        f"got {memory_format!r}"
    )
