"""`DCNv4.ext`: DCNv3 and attention, with each group's offsets and then its weights in one tensor.

The arguments that only shape the original's launches are ignored.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from . import _deformable_detr
from ._calls import take_cpu_calls
from ._dcn_v3 import Sampling, Window


def _unpack(packed: torch.Tensor, softmax: bool) -> tuple[torch.Tensor, torch.Tensor]:
    points = packed.shape[-1] // 3
    offsets, weights = packed.split([2 * points, points], -1)
    wide = torch.promote_types(packed.dtype, torch.float32)
    return offsets, weights.softmax(-1, dtype=wide) if softmax else weights


def _pack(
    by_offset: torch.Tensor, by_weight: torch.Tensor, weights: torch.Tensor, softmax: bool
) -> torch.Tensor:
    if softmax:
        by_weight = weights * (by_weight - (weights * by_weight).sum(-1, keepdim=True))
    return torch.cat([by_offset, by_weight.to(by_offset.dtype)], -1)


def _unpadded(sampling: Sampling, offset_mask: torch.Tensor) -> torch.Tensor:
    count = 3 * sampling.points
    return sampling.by_group(offset_mask[..., : sampling.shape[3] * count], count, "offset_mask")


def dcnv4_forward(input: torch.Tensor, offset_mask: torch.Tensor, *others: Any) -> torch.Tensor:
    _, remove_center, _, _, softmax = others[11:]
    sampling = Sampling(input, Window(*others[:11]), remove_center)
    return sampling.forward(*_unpack(_unpadded(sampling, offset_mask), softmax))


def dcnv4_backward(
    input: torch.Tensor, offset_mask: torch.Tensor, *others: Any
) -> list[torch.Tensor]:
    _, grad_output, remove_center, _, _, softmax = others[11:]
    sampling = Sampling(input, Window(*others[:11]), remove_center)
    offsets, weights = _unpack(_unpadded(sampling, offset_mask), softmax)
    by_input, by_offset, by_weight = sampling.backward(grad_output, offsets, weights)
    packed = _pack(by_offset, by_weight, weights, softmax).flatten(3)
    return [by_input, torch.nn.functional.pad(packed, (0, offset_mask.shape[3] - packed.shape[3]))]


def _points(packed: torch.Tensor, shapes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    locations, weights = _unpack(packed, True)
    return locations.unflatten(3, (len(shapes), -1, 2)), weights.unflatten(3, (len(shapes), -1))


def flash_deform_attn_forward(
    value: torch.Tensor, shapes: torch.Tensor, starts: torch.Tensor, packed: torch.Tensor, *_: int
) -> torch.Tensor:
    return _deformable_detr.ms_deform_attn_forward(
        value, shapes, starts, *_points(packed, shapes), 1
    )


def flash_deform_attn_backward(
    value: torch.Tensor,
    shapes: torch.Tensor,
    starts: torch.Tensor,
    packed: torch.Tensor,
    grad_output: torch.Tensor,
    *_: int,
) -> list[torch.Tensor]:
    locations, weights = _points(packed, shapes)
    by_value, *by_points = _deformable_detr.ms_deform_attn_backward(
        value, shapes, starts, locations, weights, grad_output, 1
    )
    by_location, by_weight, weights = (each.flatten(3) for each in (*by_points, weights))
    return [by_value, _pack(by_location, by_weight, weights, True)]


def serve(module: ModuleType, compiled: bool) -> None:
    attention = (flash_deform_attn_forward, flash_deform_attn_backward)
    take_cpu_calls(module, dcnv4_forward, dcnv4_backward, *attention)
