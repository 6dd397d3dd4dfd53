"""DCNv2's edition for PyTorch 0.4, which CenterNet and its descendants carry.

That edition builds with `torch.utils.ffi` and calls instances of its autograd functions, and
PyTorch has dropped both. So this module replaces the file that imports its kernels:
`dcn_v2_func.py`, or `dcn_v2.py` where the two are merged.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from .dcn_v2 import DCN, DCNv2, DCNv2Pooling, _zero, dcn_v2_conv, dcn_v2_pooling

__all__ = [
    "DCN",
    "DCNPooling",
    "DCNv2",
    "DCNv2Function",
    "DCNv2Pooling",
    "DCNv2PoolingFunction",
    "dcn_v2_conv",
    "dcn_v2_pooling",
]


class DCNv2Function:
    """`dcn_v2_conv` with its settings bound."""

    def __init__(
        self,
        stride: int | Sequence[int],
        padding: int | Sequence[int],
        dilation: int | Sequence[int] = 1,
        deformable_groups: int = 1,
    ) -> None:
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.deformable_groups = deformable_groups

    def __call__(
        self,
        input: torch.Tensor,
        offset: torch.Tensor,
        mask: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        settings = (self.stride, self.padding, self.dilation, self.deformable_groups)
        return dcn_v2_conv(input, offset, mask, weight, bias, *settings)


# It has the module's arguments and is called in the same way.
DCNv2PoolingFunction = DCNv2Pooling


class DCNPooling(DCNv2Pooling):
    """Unlike the later edition's, it predicts its offsets and its mask with separate layers."""

    def __init__(
        self,
        spatial_scale: float,
        pooled_size: int,
        output_dim: int,
        no_trans: bool | int,
        group_size: int = 1,
        part_size: int | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.0,
        deform_fc_dim: int = 1024,
    ) -> None:
        sampling = (group_size, part_size, sample_per_part, trans_std)
        super().__init__(spatial_scale, pooled_size, output_dim, no_trans, *sampling)
        self.deform_fc_dim = deform_fc_dim
        if no_trans:
            return
        bins = pooled_size**2

        def hidden(features: int) -> list[nn.Module]:
            return [nn.Linear(features, deform_fc_dim), nn.ReLU(inplace=True)]

        self.offset_fc = nn.Sequential(
            *hidden(bins * output_dim), *hidden(deform_fc_dim), nn.Linear(deform_fc_dim, 2 * bins)
        )
        self.mask_fc = nn.Sequential(
            *hidden(bins * output_dim), nn.Linear(deform_fc_dim, bins), nn.Sigmoid()
        )
        _zero(self.offset_fc[-1])
        _zero(self.mask_fc[-2])

    def forward(self, input: torch.Tensor, rois: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        plain = self._pool(input, rois, None, True)
        if self.no_trans:
            return plain
        offset = self.offset_fc(plain.flatten(1)).unflatten(1, (2, *plain.shape[2:]))
        mask: torch.Tensor = self.mask_fc(plain.flatten(1)).unflatten(1, (1, *plain.shape[2:]))
        return self._pool(input, rois, offset, False) * mask
