"""mmcv's kernels for DeformRoIPool.

It is aligned ROIAlign with each bin shifted by `gamma * box side * offset`. So each bin goes to the
library as a box of its own, and an offset's gradient follows from that box's.
"""

from __future__ import annotations

import math

import torch

from ..._roi_align import ROI_ALIGN
from .._calls import add_gradients, write_result

# Beyond any map, and well within the library's range for coordinates.
_FAR = 2.0**22


def _on_one_grid(start: torch.Tensor, side: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both as multiples of the last place of their sum, so that `(start + side) - start` is exact.

    The library takes a box's number of adaptive samples from that difference, rounded up. Where a
    bin is a whole number of pixels, the least rounding error would add a sample.
    """
    exponent = torch.frexp(start.abs() + side.abs() + 1).exponent
    unit = torch.finfo(start.dtype).eps * torch.exp2(exponent.to(start.dtype) - 1)
    return (start / unit).round() * unit, (side / unit).ceil() * unit


class _Bins:
    """The shifted bins of a call, in the order (box, row, column), with coordinates on the map."""

    def __init__(
        self,
        input: torch.Tensor,
        rois: torch.Tensor,
        offset: torch.Tensor,
        size: tuple[int, int],
        spatial_scale: float,
        gamma: float,
    ) -> None:
        height, width = size
        self.shape = (len(rois), height, width)
        if offset.numel() < 2 * math.prod(self.shape):
            expected = (len(rois), 2, *size)
            raise ValueError(f"offset: has shape {tuple(offset.shape)}, expected {expected}")
        dtype = torch.promote_types(input.dtype, torch.float32)
        rois = rois.to(dtype)

        # Each of these has the axes (box, row, column, x or y), or broadcasts to them.
        corners = (rois[:, 1:] * spatial_scale - 0.5)[:, None, None]
        box_side = corners[..., 2:] - corners[..., :2]
        bin_side = box_side / rois.new_tensor([width, height])
        indices = (torch.arange(count, device=rois.device) for count in (width, height))
        place = torch.stack(torch.meshgrid(*indices, indexing="xy"), -1)
        self.shift_per_offset = gamma * box_side
        shift = self.shift_per_offset * self.offsets_in(offset).to(dtype)
        start = corners[..., :2] + shift + place * bin_side

        # An offset that is not finite takes its bin off the map. A NaN also makes the bin NaN.
        self.is_nan = start.isnan().any(-1)
        start = start.nan_to_num(_FAR).clamp(-_FAR, _FAR)
        start, bin_side = _on_one_grid(start, bin_side)
        near = start + 0.5
        image = rois[:, None, None, :1].expand(*self.shape, 1)
        self.rois = torch.cat([image, near, near + bin_side], -1).flatten(0, 2)

    def offsets_in(self, offset: torch.Tensor) -> torch.Tensor:
        """The front of the buffer, with the axes (box, row, column, x or y)."""
        boxes, height, width = self.shape
        front = offset.flatten()[: 2 * boxes * height * width]
        return front.view(boxes, 2, height, width).permute(0, 2, 3, 1)


def _check_rois(input: torch.Tensor, rois: torch.Tensor, spatial_scale: float) -> None:
    """Pool one value from each box, so that an error names the caller's row and not a bin's."""
    channel = input[:, :1]
    output = input.new_empty(len(rois), channel.shape[1], 1, 1)
    write_result(ROI_ALIGN, (channel, rois), (1, spatial_scale, 1, True), output)


def deform_roi_pool_forward(
    input: torch.Tensor,
    rois: torch.Tensor,
    offset: torch.Tensor,
    output: torch.Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    size = (pooled_height, pooled_width)
    if not offset.numel():
        write_result(ROI_ALIGN, (input, rois), (size, spatial_scale, sampling_ratio, True), output)
        return
    _check_rois(input, rois, spatial_scale)
    bins = _Bins(input, rois, offset, size, spatial_scale, gamma)
    channels = input.shape[1]
    pooled = input.new_empty(len(bins.rois), channels, 1, 1)
    write_result(ROI_ALIGN, (input, bins.rois), (1, 1.0, sampling_ratio, True), pooled)
    pooled = pooled.view(*bins.shape, channels)
    pooled[bins.is_nan] = math.nan
    output.copy_(pooled.permute(0, 3, 1, 2))


def deform_roi_pool_backward(
    grad_output: torch.Tensor,
    input: torch.Tensor,
    rois: torch.Tensor,
    offset: torch.Tensor,
    grad_input: torch.Tensor,
    grad_offset: torch.Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    size = (pooled_height, pooled_width)
    if not offset.numel():
        settings = (size, spatial_scale, sampling_ratio, True)
        add_gradients(ROI_ALIGN, grad_output, (None, rois), settings, {"data": grad_input})
        return
    bins = _Bins(input, rois, offset, size, spatial_scale, gamma)
    grad_bins = grad_output.permute(0, 2, 3, 1).flatten(0, 2)[:, :, None, None]
    grad_rois = torch.zeros_like(bins.rois)
    # The last three are `position_sensitive`, `mode` and `rois_gradient`.
    bin_settings = (1, 1.0, sampling_ratio, True, False, "avg", True)
    grads = {"data": grad_input, "rois": grad_rois}
    add_gradients(ROI_ALIGN, grad_bins, (input, bins.rois), bin_settings, grads)

    # A shift moves both corners.
    by_shift = (grad_rois[:, 1:3] + grad_rois[:, 3:]).view(*bins.shape, 2)
    by_offset = offset.new_zeros(offset.shape)
    bins.offsets_in(by_offset).copy_(by_shift * bins.shift_per_offset)
    grad_offset += by_offset
