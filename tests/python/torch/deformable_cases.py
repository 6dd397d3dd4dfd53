"""Inputs and calls of the two deformable operators in PyTorch."""

import torch

import roikit.torch
from support import noise_like
from support_deform_conv import conv_inputs
from support_deform_pool import SETTINGS, pool_inputs

STEPS = {"stride": (1, 2), "padding": (2, 1), "dilation": (2, 1)}


def leaves(arrays, dtype=None):
    return [torch.tensor(array, dtype=dtype, requires_grad=True) for array in arrays]


def conv_leaves(dtype=None, images=2):
    """Input, offset, weight, bias and mask."""
    arrays = conv_inputs((images, 6, 7, 9), kernel=(3, 2), groups=(2, 3), **STEPS)
    return leaves(arrays.values(), dtype)


def convolve(input, offset, weight, bias=None, mask=None, ops=roikit.torch, **more):
    return ops.deform_conv2d(input, offset, weight, bias, mask=mask, **STEPS, **more)


ROIS = torch.from_numpy(pool_inputs()[1])


def pool_leaves(dtype=None):
    return leaves(pool_inputs()[::2], dtype)


def pool(input, offset, rois=ROIS, **more):
    return roikit.torch.deform_psroi_pool(input, rois, offset, (4, 3), 0.5, **SETTINGS, **more)


def with_grads(output, inputs):
    noise = torch.from_numpy(noise_like(torch.empty(output.shape).numpy())).to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, inputs, noise)]
