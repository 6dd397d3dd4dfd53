"""Deformable convolution as DCNv2 defines it. mmcv and detectron2 inherited its kernels.

It departs from roikit's and torchvision's in two ways:

- Offsets and masks are read from the front of each image's buffer, whatever their shape. DyHead and
  GLIP rely on this, as they pass those of a larger map.
- A sample exactly at coordinate -1 gives its offset no gradient.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._arguments import integer
from ..torch import deform_conv2d
from ..torch._arguments import as_sizes, as_tensor, require_rank
from ._calls import require_shape


class Steps(NamedTuple):
    """Each is (height, width)."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @classmethod
    def of(
        cls,
        stride: int | Sequence[int],
        padding: int | Sequence[int],
        dilation: int | Sequence[int],
    ) -> Steps:
        return cls(
            as_sizes(stride, "stride"), as_sizes(padding, "padding"), as_sizes(dilation, "dilation")
        )


class Convolution:
    """The geometry of one call."""

    def __init__(
        self, input: torch.Tensor, weight: torch.Tensor, steps: Steps, offset_groups: int
    ) -> None:
        shape = require_rank(as_tensor(input, "input"), 4, "input")
        self.kernel = require_rank(as_tensor(weight, "weight"), 4, "weight")[2:]
        self.steps = steps
        self.images = shape[0]
        self.offset_groups = integer(offset_groups, "deformable_groups")
        if self.offset_groups < 1:
            raise ValueError(f"deformable_groups: is {offset_groups}, expected at least 1")
        self.output_size = [self._output_side(shape[2 + axis], axis) for axis in range(2)]
        # The dtype in which the kernels compute positions.
        self.position_dtype = torch.float64 if input.dtype == torch.float64 else torch.float32

    def _output_side(self, side: int, axis: int) -> int:
        """It is 0 for steps that make no output, which the library then refuses by name."""
        span = self.steps.dilation[axis] * (self.kernel[axis] - 1) + 1
        room = side + 2 * self.steps.padding[axis] - span
        stride = self.steps.stride[axis]
        return room // stride + 1 if stride > 0 and room >= 0 else 0

    def _shape(self, per_tap: int) -> tuple[int, ...]:
        channels = per_tap * self.offset_groups * self.kernel[0] * self.kernel[1]
        return (self.images, channels, *self.output_size)

    def _front(self, tensor: torch.Tensor, per_tap: int, name: str) -> torch.Tensor:
        given = tuple(require_rank(as_tensor(tensor, name), 4, name))
        shape = self._shape(per_tap)
        if given == shape:
            return tensor
        count = math.prod(shape[1:])
        if given[0] < self.images or math.prod(given[1:]) < count:
            raise ValueError(f"{name}: has shape {given}, expected at least {shape}")
        return tensor[: self.images].flatten(1)[:, :count].view(shape)

    def offsets_in(self, offset: torch.Tensor) -> torch.Tensor:
        """The offsets that are read: a view, if `offset` is contiguous."""
        return self._front(offset, 2, "offset")

    def mask_in(self, mask: torch.Tensor) -> torch.Tensor:
        """The part of the mask that is read: a view, if `mask` is contiguous."""
        return self._front(mask, 1, "mask")

    def require_exact(self, offset: torch.Tensor, mask: torch.Tensor | None = None) -> None:
        """For the operators that check these shapes: detectron2's, and mmcv's unmodulated one."""
        require_shape(offset, self._shape(2), "offset")
        if mask is not None:
            require_shape(mask, self._shape(1), "mask")

    def at_minus_one(self, offset: torch.Tensor) -> torch.Tensor:
        """Which of the offsets that are read put their sample exactly at coordinate -1."""
        sizes = (*self.kernel, *self.output_size)
        indices = (torch.arange(size, device=offset.device) for size in sizes)
        tap_y, tap_x, row, column = torch.meshgrid(*indices, indexing="ij")
        stride, padding, dilation = self.steps
        y = row * stride[0] - padding[0] + tap_y * dilation[0]
        x = column * stride[1] - padding[1] + tap_x * dilation[1]
        unshifted = torch.stack([y, x], 2).flatten(0, 2).to(self.position_dtype)
        shifts = offset.detach().to(self.position_dtype).unflatten(1, (self.offset_groups, -1))
        return torch.flatten(unshifted + shifts == -1, 1, 2)


def require_groups(input: torch.Tensor, weight: torch.Tensor, groups: int) -> None:
    """The library takes the number of groups from the shapes; the hosts are told it as well."""
    if input.shape[1] != weight.shape[1] * groups:
        raise ValueError(
            f"input: has {input.shape[1]} channels, expected {weight.shape[1] * groups} for a "
            f"weight of shape {tuple(weight.shape)} and groups = {groups}"
        )


def convolve(
    geometry: Convolution,
    input: torch.Tensor,
    offset: torch.Tensor,
    mask: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """The result, with the original's gradients."""
    offset = geometry.offsets_in(offset)
    if mask is not None:
        mask = geometry.mask_in(mask)
    # An exported graph has no backward pass.
    if offset.requires_grad and torch.is_grad_enabled() and not torch.onnx.is_in_onnx_export():
        offset = torch.where(geometry.at_minus_one(offset), offset.detach(), offset)
    return deform_conv2d(input, offset, weight, bias, *geometry.steps, mask)


def _spread(grad: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The gradient of a whole buffer, from that of its front."""
    if grad.shape == like.shape:
        return grad
    spare = (0, math.prod(like.shape[1:]) - math.prod(grad.shape[1:]), 0, len(like) - len(grad))
    return torch.nn.functional.pad(grad.flatten(1), spare).view(like.shape)


def gradients(
    geometry: Convolution, grad_output: torch.Tensor, inputs: Sequence[Any], wanted: list[bool]
) -> list[Any]:
    """The original's gradient of each of `inputs` that is `wanted`, and None for the others.

    They are the input, the offsets, the weights, the bias and the mask.
    """
    input, offset, weight, bias, mask = inputs
    read = (
        input,
        geometry.offsets_in(offset),
        weight,
        bias,
        None if mask is None else geometry.mask_in(mask),
    )
    computed = iter(
        torch.ops.roikit.deform_conv2d_backward(grad_output, *read, *geometry.steps, wanted)
    )
    grads: list[Any] = [next(computed) if is_wanted else None for is_wanted in wanted]
    if wanted[1]:
        grads[1] = grads[1].masked_fill(geometry.at_minus_one(read[1]), 0)
    return [None if grad is None else _spread(grad, like) for grad, like in zip(grads, inputs)]
