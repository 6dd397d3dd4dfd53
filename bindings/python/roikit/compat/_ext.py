"""DCNv2's compiled module, for a project that keeps its own copy of `dcn_v2.py`.

As in the original, arguments are by position only, and no result is part of a graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..torch._arguments import as_rois
from ._convolution import Convolution, Steps, gradients
from .dcn_v2 import dcn_v2_conv, dcn_v2_pooling

__all__ = [
    "dcn_v2_backward",
    "dcn_v2_forward",
    "dcn_v2_psroi_pooling_backward",
    "dcn_v2_psroi_pooling_forward",
]


def _conv_settings(weight: torch.Tensor, numbers: Sequence[int]) -> tuple[Any, ...]:
    """The stride, the padding, the dilation and the number of groups."""
    if len(numbers) != 9:
        raise TypeError(
            "expected the kernel, stride, padding and dilation, each as h and w, and the number of "
            f"deformable groups; got {len(numbers)} numbers"
        )
    kernel, *steps = (tuple(numbers[i : i + 2]) for i in range(0, 8, 2))
    if kernel != tuple(weight.shape[2:]):
        raise ValueError(f"weight: has shape {tuple(weight.shape)}, expected a kernel of {kernel}")
    return *steps, numbers[8]


def dcn_v2_forward(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    offset: torch.Tensor,
    mask: torch.Tensor,
    *numbers: int,
) -> torch.Tensor:
    """`numbers` are the kernel, stride, padding and dilation as h and w, then the groups."""
    with torch.no_grad():
        return dcn_v2_conv(input, offset, mask, weight, bias, *_conv_settings(weight, numbers))


def dcn_v2_backward(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    offset: torch.Tensor,
    mask: torch.Tensor,
    grad_output: torch.Tensor,
    *numbers: int,
) -> list[torch.Tensor]:
    """The gradients of the input, the offsets, the mask, the weight and the bias."""
    *steps, deformable_groups = _conv_settings(weight, numbers)
    geometry = Convolution(input, weight, Steps.of(*steps), deformable_groups)
    with torch.no_grad():
        # Under autocast, the forward call cast its input.
        inputs = (input.to(grad_output.dtype), offset, weight, bias, mask)
        grads = gradients(geometry, grad_output, inputs, [True] * 5)
    grad_input, grad_offset, grad_weight, grad_bias, grad_mask = grads
    return [grad_input.to(input.dtype), grad_offset, grad_mask, grad_weight, grad_bias]


def dcn_v2_psroi_pooling_forward(
    input: torch.Tensor, bbox: torch.Tensor, trans: torch.Tensor, no_trans: int, *numbers: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and an empty tensor for the counts of samples, which backward does without.

    `numbers` are spatial_scale, output_dim, group_size, pooled_size, part_size, sample_per_part
    and trans_std.
    """
    scale, output_dim, group_size, pooled_size, *sampling = numbers
    settings = (scale, pooled_size, output_dim, no_trans, group_size, *sampling)
    with torch.no_grad():
        return dcn_v2_pooling(input, bbox, trans, *settings), input.new_empty(0)


def dcn_v2_psroi_pooling_backward(
    out_grad: torch.Tensor,
    input: torch.Tensor,
    bbox: torch.Tensor,
    trans: torch.Tensor,
    top_count: torch.Tensor,
    no_trans: int,
    *numbers: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of the input and the offsets."""
    scale, output_dim, group_size, pooled_size, *sampling = numbers
    settings = ([pooled_size] * 2, scale, output_dim, group_size, *sampling)
    offset, wanted = None if no_trans else trans, [True, False, not no_trans]
    with torch.no_grad():
        backward = torch.ops.roikit.deform_psroi_pool_backward
        grads = backward(out_grad, input, as_rois(bbox), offset, *settings, wanted)
    return grads[0], torch.zeros_like(trans) if no_trans else grads[1]
