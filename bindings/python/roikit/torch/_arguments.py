"""torchvision's forms of arguments, as the operators take them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ._tensors import is_channels_last


def as_tensor(value: Any, name: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    return value


def as_features(value: Any, name: str) -> torch.Tensor:
    # torch.library has no rule for forward mode, and would silently give a tangent of zeros.
    if torch.autograd.forward_ad.unpack_dual(as_tensor(value, name)).tangent is not None:
        raise NotImplementedError(f"{name}: forward-mode differentiation is not supported")
    return value


def _rows(value: Any, columns: int, name: str) -> torch.Tensor:
    tensor = as_tensor(value, name)
    if tensor.dim() != 2 or tensor.shape[1] != columns:
        raise ValueError(f"{name}: has shape {tuple(tensor.shape)}, expected (boxes, {columns})")
    return tensor


def as_rois(boxes: torch.Tensor | Sequence[torch.Tensor], columns: int = 4) -> torch.Tensor:
    """Rows of an image and `columns` coordinates, from those or a list of each image's boxes."""
    if not isinstance(boxes, (list, tuple)):
        return _rows(boxes, 1 + columns, "boxes")
    if not boxes:
        raise ValueError("boxes: is an empty list, expected a tensor for each image")
    rois = []
    for image, given in enumerate(boxes):
        corners = _rows(given, columns, f"boxes[{image}]")
        # A half cannot hold every image index.
        corners = corners if corners.dtype == torch.float64 else corners.float()
        rois.append(torch.nn.functional.pad(corners, (1, 0), value=image))
    return rois[0] if len(rois) == 1 else torch.cat(rois)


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
