"""The array API's deformable convolution against torchvision's."""

import numpy as np
import torch
import torchvision.ops
from hypothesis import given

import roikit
from support import assert_close, noise_like
from support_deform_conv import conv_inputs, conv_problems


def peer(data, **others):
    return torchvision.ops.deform_conv2d(data, **others)


def compare(arrays, steps):
    tensors = {name: torch.from_numpy(array).requires_grad_() for name, array in arrays.items()}
    expected = peer(**tensors, **steps)
    result = roikit.deform_conv2d(**arrays, **steps)
    assert_close(result, expected.detach().numpy())
    grad = noise_like(result)
    expected.backward(torch.from_numpy(grad))
    grads = roikit.deform_conv2d_backward(grad, **arrays, **steps)
    assert grads.keys() == arrays.keys()
    for name, tensor in tensors.items():
        assert_close(grads[name], tensor.grad.numpy())


@given(conv_problems())
def test_values_and_every_gradient(problem):
    compare(*problem)


def test_zero_offsets_put_samples_exactly_on_the_border():
    arrays = conv_inputs(padding=2)
    arrays["offset"][:] = 0
    compare(arrays, {"padding": 2})


def test_a_batch_of_prime_size_and_many_channels():
    compare(conv_inputs((37, 4, 3, 3), padding=1), {"padding": 1})
    compare(conv_inputs((1, 320, 12, 19), 530, padding=1), {"padding": 1})


def test_infinite_offsets():
    # Not NaN, which torchvision turns into an index, and can crash on.
    arrays = conv_inputs()
    arrays["offset"].flat[[3, 400]] = np.inf, -np.inf
    expected = peer(**{name: torch.from_numpy(array) for name, array in arrays.items()}).numpy()
    assert_close(roikit.deform_conv2d(**arrays), expected)
