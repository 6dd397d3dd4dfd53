"""`DCNv3`, the compiled module of InternImage.

It is deformable attention with one level: groups are heads, and a kernel's taps are points. Maps
are (N, H, W, C). Taps go down each column of the kernel in turn, and an offset is (x, y).
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ..torch import multi_scale_deformable_attention
from ..torch._arguments import is_eager
from ._calls import take_cpu_calls


class Window(NamedTuple):
    """The numbers that the kernels take, in their order."""

    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    group: int
    group_channels: int
    offset_scale: float


class Sampling:
    """The geometry of one call."""

    def __init__(self, input: torch.Tensor, window: Window, remove_center: int) -> None:
        channels = window.group * window.group_channels
        if input.dim() != 4 or input.shape[3] != channels:
            raise RuntimeError(
                f"input: has shape {tuple(input.shape)}, expected (N, H, W, {channels})"
            )
        self.value = input.flatten(1, 2).unflatten(2, (window.group, window.group_channels))
        self.level = height, width = input.shape[1:3]
        dtype = torch.promote_types(input.dtype, torch.float32)
        # On a GPU, kept tensors would be tied to the stream or the graph that made them.
        make = _kept_grid if is_eager(input) and input.is_cpu else _grid
        self.rows, self.columns, self.per_offset = make(
            height, width, window, remove_center, dtype, input.device
        )
        self.shape = (input.shape[0], self.rows.shape[0], self.columns.shape[0], window.group)
        self.points = self.rows.shape[2] // 2

    def by_group(self, tensor: torch.Tensor, count: int, name: str) -> torch.Tensor:
        """As (N, OH, OW, groups, count)."""
        expected = (*self.shape[:3], self.shape[3] * count)
        if tensor.numel() != math.prod(expected):
            raise RuntimeError(f"{name}: has shape {tuple(tensor.shape)}, expected {expected}")
        return tensor.reshape(*self.shape, count)

    def _points(self, offset: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        locations = torch.addcmul(self.columns, offset, self.per_offset).add_(self.rows[:, None])
        locations.nan_to_num_(-2, -2, -2)  # The original skips such a point.
        weights = mask.flatten(1, 2).unsqueeze(3)
        return locations.reshape(*weights.shape, 2), weights

    def forward(self, offset: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """`offset` and `mask` are by group, as are the gradients that `backward` gives them."""
        output = multi_scale_deformable_attention(
            self.value, [self.level], *self._points(offset, mask)
        )
        return torch.unflatten(output, 1, self.shape[1:3])

    def backward(
        self, grad_output: torch.Tensor, offset: torch.Tensor, mask: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        grad = (
            self.by_group(grad_output, self.value.shape[3], "grad_output").flatten(3).flatten(1, 2)
        )
        levels = torch.tensor([self.level], device="cpu")
        backward = torch.ops.roikit.multi_scale_deformable_attention_backward
        by_value, by_location, by_weight = backward(
            grad, self.value, levels, *self._points(offset, mask), [True] * 3
        )
        by_offset = by_location.reshape(offset.shape).mul_(self.per_offset).to(offset.dtype)
        return (
            by_value.flatten(2).unflatten(1, self.level),
            by_offset,
            by_weight.reshape(mask.shape),
        )


def _grid(
    height: int,
    width: int,
    window: Window,
    remove_center: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[torch.Tensor, ...]:
    """A location is the sum of its row's y, its column's x, and its offset times a factor.

    Each of the three is spelled out for a whole pixel of the output, as PyTorch is slow along a
    short axis.
    """
    like = torch.empty(0, dtype=dtype, device=device)
    y = _axis(like, height, window.offset_scale, *window[0:8:2])
    x = _axis(like, width, window.offset_scale, *window[1:8:2])
    taps = like.new_zeros(y.shape[0] + x.shape[0], window.group, x.shape[1], y.shape[1], 2)
    taps[: y.shape[0], ..., 1] = y[:, None, None]
    taps[y.shape[0] :, ..., 0] = x[:, None, :, None]
    taps = taps.flatten(2)
    if remove_center:
        center = 2 * (window.kernel_w // 2 * window.kernel_h + window.kernel_h // 2)
        taps = torch.cat([taps[..., :center], taps[..., center + 2 :]], 2)
    per_offset = like.new_full(taps.shape[1:], window.offset_scale / width)
    per_offset[:, 1::2].fill_(window.offset_scale / height)
    return *taps.split([y.shape[0], x.shape[0]]), per_offset


# A kept tensor may be used in training, which one from inference mode could not be.
_kept_grid = functools.lru_cache(maxsize=16)(torch.inference_mode(False)(_grid))


def _axis(
    like: torch.Tensor, size: int, scale: float, kernel: int, stride: int, pad: int, dilation: int
) -> torch.Tensor:
    """The locations, from 0 to 1, of each output's taps along an axis. They spread by `scale`."""
    span = dilation * (kernel - 1)
    if min(size, kernel, stride, dilation) < 1 or size + 2 * pad <= span:
        raise RuntimeError(
            f"input: a side of {size} gives no output for kernel = {kernel}, stride = {stride}, "
            f"pad = {pad} and dilation = {dilation}"
        )
    arange = functools.partial(torch.arange, dtype=like.dtype, device=like.device)
    centers = arange(span // 2 - pad, size + pad - span + span // 2, stride)
    positions = centers[:, None].add(
        arange(-(span // 2), span - span // 2 + 1, dilation), alpha=scale
    )
    # A new layer's offsets are zero, so it samples pixels' centers, where the slope jumps. The
    # original takes the slope towards the next pixel, or none at -1. Rounding must not decide that.
    nudge = torch.finfo(like.dtype).eps
    return (positions + 0.5) / size + torch.where(positions == -1, -nudge, nudge)


def _prepared(
    input: torch.Tensor,
    offset: torch.Tensor,
    mask: torch.Tensor,
    window: Window,
    remove_center: int,
) -> tuple[Sampling, torch.Tensor, torch.Tensor]:
    sampling = Sampling(input, window, remove_center)
    offset = sampling.by_group(offset, 2 * sampling.points, "offset")
    return sampling, offset, sampling.by_group(mask, sampling.points, "mask")


def dcnv3_forward(
    input: torch.Tensor, offset: torch.Tensor, mask: torch.Tensor, *others: Any
) -> torch.Tensor:
    """`others` are a `Window`, `im2col_step`, and from release 1.1 `remove_center`."""
    sampling, *points = _prepared(input, offset, mask, Window(*others[:11]), sum(others[12:]))
    return sampling.forward(*points)


def dcnv3_backward(
    input: torch.Tensor, offset: torch.Tensor, mask: torch.Tensor, *others: Any
) -> list[torch.Tensor]:
    """`grad_output` comes after the `Window`."""
    sampling, *points = _prepared(input, offset, mask, Window(*others[:11]), sum(others[13:]))
    by_input, by_offset, by_mask = sampling.backward(others[11], *points)
    return [by_input, by_offset.reshape(offset.shape), by_mask.reshape(mask.shape)]


def serve(module: ModuleType, compiled: bool) -> None:
    take_cpu_calls(module, dcnv3_forward, dcnv3_backward)
    # InternImage asks `pkg_resources` for the extension's release. Its copies may not.
    if not compiled:
        with contextlib.suppress(ImportError):
            resources = importlib.import_module("pkg_resources")
            resources.working_set.add(
                resources.Distribution("", project_name="DCNv3", version="1.1")
            )
