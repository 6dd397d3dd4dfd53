"""mmcv's kernels for DeformConv2d and ModulatedDeformConv2d.

roikit needs neither the scratch tensors `columns` and `ones` nor `im2col_step`, and it takes the
kernel's size from the weights.
"""

from __future__ import annotations

import torch

from ..._deform_conv import DEFORM_CONV
from .._calls import add_gradients, write_result
from .._convolution import Convolution, Steps, add_modulated_gradients, require_groups


def _geometry(
    input: torch.Tensor, weight: torch.Tensor, steps: Steps, group: int, deformable_group: int
) -> Convolution:
    geometry = Convolution(input, weight, steps, deformable_group)
    require_groups(input, weight, group)
    return geometry


def deform_conv_forward(
    input: torch.Tensor,
    weight: torch.Tensor,
    offset: torch.Tensor,
    output: torch.Tensor,
    columns: torch.Tensor,
    ones: torch.Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> None:
    steps = Steps((dH, dW), (padH, padW), (dilationH, dilationW))
    _geometry(input, weight, steps, group, deformable_group).require_exact(offset)
    write_result(DEFORM_CONV, (input, offset, weight, None, None), steps, output)


def deform_conv_backward_input(
    input: torch.Tensor,
    offset: torch.Tensor,
    gradOutput: torch.Tensor,
    gradInput: torch.Tensor,
    gradOffset: torch.Tensor,
    weight: torch.Tensor,
    columns: torch.Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> None:
    steps = Steps((dH, dW), (padH, padW), (dilationH, dilationW))
    geometry = _geometry(input, weight, steps, group, deformable_group)
    geometry.require_exact(offset)
    grads = {"data": gradInput, "offset": gradOffset}
    add_gradients(DEFORM_CONV, gradOutput, (input, offset, weight, None, None), steps, grads)
    gradOffset.masked_fill_(geometry.at_minus_one(offset), 0)


def deform_conv_backward_parameters(
    input: torch.Tensor,
    offset: torch.Tensor,
    gradOutput: torch.Tensor,
    gradWeight: torch.Tensor,
    columns: torch.Tensor,
    ones: torch.Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    scale: float,
    im2col_step: int,
) -> None:
    steps = Steps((dH, dW), (padH, padW), (dilationH, dilationW))
    # mmcv does not pass the weights, and their gradient depends on their shape alone.
    weight = gradWeight.new_zeros(()).expand_as(gradWeight)
    _geometry(input, weight, steps, group, deformable_group).require_exact(offset)
    grad_output = gradOutput if scale == 1 else scale * gradOutput
    inputs = (input, offset, weight, None, None)
    add_gradients(DEFORM_CONV, grad_output, inputs, steps, {"weight": gradWeight})


def modulated_deform_conv_forward(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    ones: torch.Tensor,
    offset: torch.Tensor,
    mask: torch.Tensor,
    output: torch.Tensor,
    columns: torch.Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> None:
    steps = Steps((stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w))
    geometry = _geometry(input, weight, steps, group, deformable_group)
    offset = geometry.offsets_in(offset)
    mask = geometry.mask_in(mask)
    inputs = (input, offset, weight, bias if with_bias else None, mask)
    write_result(DEFORM_CONV, inputs, steps, output)


def modulated_deform_conv_backward(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    ones: torch.Tensor,
    offset: torch.Tensor,
    mask: torch.Tensor,
    columns: torch.Tensor,
    grad_input: torch.Tensor,
    grad_weight: torch.Tensor,
    grad_bias: torch.Tensor,
    grad_offset: torch.Tensor,
    grad_mask: torch.Tensor,
    grad_output: torch.Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> None:
    steps = Steps((stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w))
    geometry = _geometry(input, weight, steps, group, deformable_group)
    inputs = (input, offset, weight, bias if with_bias else None, mask)
    grads = {"data": grad_input, "weight": grad_weight, "bias": grad_bias if with_bias else None}
    by_offset, by_mask = add_modulated_gradients(geometry, grad_output, inputs, grads)
    grad_offset.copy_(by_offset)
    grad_mask.copy_(by_mask)
