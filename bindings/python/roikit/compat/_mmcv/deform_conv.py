"""mmcv's kernels for DeformConv2d and ModulatedDeformConv2d, which BasicSR has too.

After its tensors, each takes numbers: mmcv passes them by name, and BasicSR in the order below.
roikit needs neither the scratch tensors `columns` and `ones` nor `im2col_step`, and it takes the
kernel's size from the weights.
"""

from __future__ import annotations

from typing import Any

import torch

from .._calls import add, write
from .._convolution import Convolution, Steps, gradients, require_groups

_PLAIN = "kW kH dW dH padW padH dilationW dilationH group deformable_group scale"
_MODULATED = (
    "kernel_h kernel_w stride_h stride_w pad_h pad_w dilation_h dilation_w group deformable_group "
    "with_bias"
)


def _geometry(
    names: str, input: Any, weight: Any, numbers: Any, named: dict[str, Any]
) -> tuple[Convolution, Any]:
    """The call's geometry, and its `scale` or `with_bias`."""
    given = dict(zip(names.split(), numbers), **named)
    *sizes, group, deformable_group, last = [given.get(name, 0) for name in names.split()]
    order = -1 if names == _PLAIN else 1  # Those have the width first.
    steps: Any = [sizes[at : at + 2][::order] for at in (2, 4, 6)]
    geometry = Convolution(input, weight, Steps(*steps), deformable_group)
    require_groups(input, weight, group)
    return geometry, last


def deform_conv_forward(*arguments: Any, **named: Any) -> None:
    input, weight, offset, output, _columns, _ones, *numbers = arguments
    geometry, _ = _geometry(_PLAIN, input, weight, numbers, named)
    geometry.require_exact(offset)
    inputs = (input, offset, weight, None, None)
    write(output, torch.ops.roikit.deform_conv2d(*inputs, *geometry.steps, False))


def deform_conv_backward_input(*arguments: Any, **named: Any) -> None:
    input, offset, grad, grad_input, grad_offset, weight, _columns, *numbers = arguments
    geometry, _ = _geometry(_PLAIN, input, weight, numbers, named)
    geometry.require_exact(offset)
    inputs = (input, offset, weight, None, None)
    grads = gradients(geometry, grad, inputs, [True, True, False, False, False])
    add(gradInput=(grad_input, grads[0]), gradOffset=(grad_offset, grads[1]))


def deform_conv_backward_parameters(*arguments: Any, **named: Any) -> None:
    input, offset, grad, grad_weight, _columns, _ones, *numbers = arguments
    # mmcv does not pass the weights, and their gradient depends on their shape alone.
    weight = grad_weight.new_zeros(()).expand_as(grad_weight)
    geometry, scale = _geometry(_PLAIN, input, weight, numbers, named)
    geometry.require_exact(offset)
    inputs = (input, offset, weight, None, None)
    grad = gradients(geometry, grad, inputs, [False, False, True, False, False])[2]
    add(gradWeight=(grad_weight, grad if scale == 1 else scale * grad))


def modulated_deform_conv_forward(*arguments: Any, **named: Any) -> None:
    input, weight, bias, _ones, offset, mask, output, _columns, *numbers = arguments
    geometry, with_bias = _geometry(_MODULATED, input, weight, numbers, named)
    offset, mask = geometry.offsets_in(offset), geometry.mask_in(mask)
    inputs = (input, offset, weight, bias if with_bias else None, mask)
    write(output, torch.ops.roikit.deform_conv2d(*inputs, *geometry.steps, False))


def modulated_deform_conv_backward(*arguments: Any, **named: Any) -> None:
    input, weight, bias, _ones, offset, mask, _columns, *rest = arguments
    grad_input, grad_weight, grad_bias, grad_offset, grad_mask, grad, *numbers = rest
    geometry, with_bias = _geometry(_MODULATED, input, weight, numbers, named)
    inputs = (input, offset, weight, bias if with_bias else None, mask)
    grads = gradients(geometry, grad, inputs, [True, True, True, bool(with_bias), True])
    add(
        grad_input=(grad_input, grads[0]),
        grad_weight=(grad_weight, grads[2]),
        grad_bias=(grad_bias, grads[3]),
    )
    write(grad_offset, grads[1])
    write(grad_mask, grads[4])
