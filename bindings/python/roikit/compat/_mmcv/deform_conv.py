"""mmcv's kernels for DeformConv2d and ModulatedDeformConv2d.

roikit needs neither the scratch tensors `columns` and `ones` nor `im2col_step`, and it takes the
kernel's size from the weights.
"""

from __future__ import annotations

import torch

from .._calls import add, write
from .._convolution import Convolution, Steps, gradients, require_groups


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
    write(output, torch.ops.roikit.deform_conv2d(input, offset, weight, None, None, *steps, False))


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
    inputs = (input, offset, weight, None, None)
    grads = gradients(geometry, gradOutput, inputs, [True, True, False, False, False])
    add(gradInput=(gradInput, grads[0]), gradOffset=(gradOffset, grads[1]))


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
    geometry = _geometry(input, weight, steps, group, deformable_group)
    geometry.require_exact(offset)
    inputs = (input, offset, weight, None, None)
    grad = gradients(geometry, gradOutput, inputs, [False, False, True, False, False])[2]
    add(gradWeight=(gradWeight, grad if scale == 1 else scale * grad))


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
    write(output, torch.ops.roikit.deform_conv2d(*inputs, *steps, False))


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
    grads = gradients(geometry, grad_output, inputs, [True, True, True, bool(with_bias), True])
    add(
        grad_input=(grad_input, grads[0]),
        grad_weight=(grad_weight, grads[2]),
        grad_bias=(grad_bias, grads[3]),
    )
    write(grad_offset, grads[1])
    write(grad_mask, grads[4])
