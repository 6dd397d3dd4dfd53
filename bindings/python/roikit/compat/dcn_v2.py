"""The `dcn_v2` module of CharlesShang/DCNv2: its arguments, initial values and parameter names."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from .._arguments import integer, pair
from ..torch import deform_psroi_pool
from ..torch._arguments import as_tensor, require_rank
from ._convolution import Convolution, Steps, convolve

__all__ = ["DCN", "DCNPooling", "DCNv2", "DCNv2Pooling", "dcn_v2_conv", "dcn_v2_pooling"]


def dcn_v2_conv(
    input: torch.Tensor,
    offset: torch.Tensor,
    mask: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: int | Sequence[int],
    padding: int | Sequence[int],
    dilation: int | Sequence[int],
    deformable_groups: int,
) -> torch.Tensor:
    """`roikit.torch.deform_conv2d`, with offsets for `deformable_groups` groups.

    As in the original, offsets and a mask that were made for a larger map are read from the front
    of each image's buffer, and a sample exactly at coordinate -1 gives its offset no gradient.
    """
    _, _, height, width = require_rank(as_tensor(weight, "weight"), 4, "weight")
    expected = 2 * integer(deformable_groups, "deformable_groups") * height * width
    channels = require_rank(as_tensor(offset, "offset"), 4, "offset")[1]
    if channels < expected:
        raise ValueError(
            f"offset: has {channels} channels, expected {expected} for a {height}x{width} kernel "
            f"and deformable_groups = {deformable_groups}"
        )
    geometry = Convolution(input, weight, Steps.of(stride, padding, dilation), deformable_groups)
    return convolve(geometry, input, offset, mask, weight, bias)


class DCNv2(nn.Module):
    """A modulated deformable convolution that is given its offsets and mask."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int],
        padding: int | Sequence[int],
        dilation: int | Sequence[int] = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = pair(kernel_size, "kernel_size"), pair(stride, "stride")
        self.padding, self.dilation = pair(padding, "padding"), pair(dilation, "dilation")
        self.deformable_groups = deformable_groups
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1:].numel() ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def _convolve(
        self, input: torch.Tensor, offset: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        settings = (self.stride, self.padding, self.dilation, self.deformable_groups)
        return dcn_v2_conv(input, offset, mask, self.weight, self.bias, *settings)

    def forward(
        self, input: torch.Tensor, offset: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        return self._convolve(input, offset, mask)


def _offset_and_mask(predicted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The last third of the channels are the mask's logits."""
    cut = predicted.shape[1] // 3 * 2
    return predicted[:, :cut], predicted[:, cut:].sigmoid()


def _zero(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


class DCN(DCNv2):
    """Predicts its own offsets and mask, which start at 0 and 0.5."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int],
        padding: int | Sequence[int],
        dilation: int | Sequence[int] = 1,
        deformable_groups: int = 1,
    ) -> None:
        steps = (pair(stride, "stride"), pair(padding, "padding"))
        super().__init__(
            in_channels, out_channels, kernel_size, *steps, dilation, deformable_groups
        )
        channels = 3 * deformable_groups * self.weight.shape[2:].numel()
        # As in the original it is not dilated, so a dilated layer reads the front of its result.
        self.conv_offset_mask = nn.Conv2d(in_channels, channels, self.kernel_size, *steps)
        self.init_offset()

    def init_offset(self) -> None:
        _zero(self.conv_offset_mask)

    def forward(self, input: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return self._convolve(input, *_offset_and_mask(self.conv_offset_mask(input)))


def dcn_v2_pooling(
    input: torch.Tensor,
    rois: torch.Tensor,
    offset: torch.Tensor | None,
    spatial_scale: float,
    pooled_size: int,
    output_dim: int,
    no_trans: bool | int,
    group_size: int = 1,
    part_size: int | None = None,
    sample_per_part: int = 4,
    trans_std: float = 0.0,
) -> torch.Tensor:
    """`roikit.torch.deform_psroi_pool`. With `no_trans`, `offset` is not looked at."""
    return deform_psroi_pool(
        input,
        rois,
        None if integer(no_trans, "no_trans") else as_tensor(offset, "offset"),
        pooled_size,
        spatial_scale,
        output_dim=output_dim,
        group_size=group_size,
        part_size=0 if part_size is None else part_size,
        sample_per_part=sample_per_part,
        trans_std=trans_std,
    )


class DCNv2Pooling(nn.Module):
    """Deformable pooling that is given its offsets."""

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
    ) -> None:
        super().__init__()
        self.spatial_scale, self.pooled_size = spatial_scale, pooled_size
        self.output_dim, self.no_trans, self.group_size = output_dim, no_trans, group_size
        self.part_size = pooled_size if part_size is None else part_size
        self.sample_per_part, self.trans_std = sample_per_part, trans_std

    def _pool(
        self, input: torch.Tensor, rois: torch.Tensor, offset: torch.Tensor | None, no_trans: int
    ) -> torch.Tensor:
        sampling = (self.group_size, self.part_size, self.sample_per_part, self.trans_std)
        settings = (self.spatial_scale, self.pooled_size, self.output_dim, no_trans, *sampling)
        return dcn_v2_pooling(input, rois, offset, *settings)

    def forward(
        self, input: torch.Tensor, rois: torch.Tensor, offset: torch.Tensor | None
    ) -> torch.Tensor:
        return self._pool(input, rois, offset, self.no_trans)


class DCNPooling(DCNv2Pooling):
    """Pools once, predicts an offset and a mask for each bin from that, and pools again."""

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
        if not no_trans:
            bins = pooled_size**2
            layers = []
            for features in (bins * output_dim, deform_fc_dim):
                layers += [nn.Linear(features, deform_fc_dim), nn.ReLU(inplace=True)]
            self.offset_mask_fc = nn.Sequential(*layers, nn.Linear(deform_fc_dim, 3 * bins))
            _zero(self.offset_mask_fc[-1])

    def forward(self, input: torch.Tensor, rois: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        plain = self._pool(input, rois, None, True)
        if self.no_trans:
            return plain
        predicted = self.offset_mask_fc(plain.flatten(1)).unflatten(1, (3, *plain.shape[2:]))
        offset, mask = _offset_and_mask(predicted)
        return self._pool(input, rois, offset, False) * mask
