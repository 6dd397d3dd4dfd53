"""Deformable position-sensitive ROI pooling."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.fx

from .._arguments import integer, real
from . import _onnx
from ._arguments import as_features, as_rois, as_size, as_sizes, wants_channels_last
from ._derivatives import Forward, Gradients
from ._module import StandIn
from ._roi_align import pooled_shape

_forward = Forward("deform_psroi_pool", pooled_shape)
Gradients(_forward, "input", "rois", "offset")


def _pool(
    tensors: tuple[torch.Tensor, torch.Tensor | Sequence[torch.Tensor], torch.Tensor | None],
    settings: tuple[int | Sequence[int], float, int, int, int, int, float | None],
    memory_format: torch.memory_format,
) -> torch.Tensor:
    # Saved torch.fx modules call this with these tuples.
    input, boxes, offset = tensors
    output_size, scale, output_dim, group_size, part_size, sample_per_part, trans_std = settings
    if trans_std is None and offset is not None:
        raise ValueError("trans_std: is not given, but offsets have no effect without it")
    args = (
        as_features(input, "input"),
        as_rois(boxes),
        None if offset is None else as_features(offset, "offset"),
        as_sizes(output_size, "output_size"),
        real(scale, "spatial_scale"),
        as_size(output_dim, "output_dim"),
        as_size(group_size, "group_size"),
        as_size(part_size, "part_size"),
        integer(sample_per_part, "sample_per_part"),
        0.0 if trans_std is None else real(trans_std, "trans_std"),
    )
    if _onnx.exporting():
        return _onnx.deform_psroi_pool(*args)
    return _forward(*args, wants_channels_last(memory_format, input))


torch.fx.wrap("_pool")


def deform_psroi_pool(
    input: torch.Tensor,
    boxes: torch.Tensor | Sequence[torch.Tensor],
    offset: torch.Tensor | None,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    *,
    output_dim: int = 0,
    group_size: int = 1,
    part_size: int = 0,
    sample_per_part: int = 1,
    trans_std: float | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> torch.Tensor:
    """`roikit.deform_psroi_pool`, with `boxes` and `memory_format` as for `roi_align`."""
    settings = (output_dim, group_size, part_size, sample_per_part, trans_std)
    return _pool((input, boxes, offset), (output_size, spatial_scale, *settings), memory_format)


class DeformPSRoIPool(StandIn):
    """`deform_psroi_pool` as a module."""

    _settings = (
        "output_size",
        "spatial_scale",
        "output_dim",
        "group_size",
        "part_size",
        "sample_per_part",
        "trans_std",
    )

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float,
        *,
        output_dim: int = 0,
        group_size: int = 1,
        part_size: int = 0,
        sample_per_part: int = 1,
        trans_std: float | None = None,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(memory_format)
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.output_dim = output_dim
        self.group_size = group_size
        self.part_size = part_size
        self.sample_per_part = sample_per_part
        self.trans_std = trans_std

    def forward(
        self,
        input: torch.Tensor,
        rois: torch.Tensor | Sequence[torch.Tensor],
        offset: torch.Tensor | None = None,
    ) -> torch.Tensor:
        settings = tuple([getattr(self, name) for name in self._settings])
        return _pool((input, rois, offset), settings, self.memory_format)
