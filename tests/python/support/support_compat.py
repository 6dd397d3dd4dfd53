"""What the tests of the hosts that `roikit.compat` serves share. They all have PyTorch."""

import contextlib
from collections import Counter
from unittest import mock

import torch

from roikit._operator import Operator
from support import assert_close


@contextlib.contextmanager
def library_calls():
    """Counts the calls that reach the C library, by its functions' names less "roikit_"."""
    calls = Counter()
    forward, backward = Operator.forward, Operator.backward

    def counted_forward(self, *arguments, **options):
        calls[self.name] += 1
        forward(self, *arguments, **options)

    def counted_backward(self, grad_output, inputs, params, grads, *arguments, **options):
        if grads:  # Without any, the call only checks its arguments.
            calls[f"{self.name}_backward"] += 1
        backward(self, grad_output, inputs, params, grads, *arguments, **options)

    with mock.patch.multiple(Operator, forward=counted_forward, backward=counted_backward):
        yield calls


def with_gradients(function, *tensors):
    """The result, and the gradient of each tensor under a fixed random gradient."""
    leaves = [each.detach().clone().requires_grad_() for each in tensors]
    result = function(*leaves)
    noise = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return [result.detach(), *torch.autograd.grad(result, leaves, noise.to(result.dtype))]


def on_roikit(name, function, *tensors):
    """`with_gradients`, which must call the library's operator `name` in both directions."""
    with library_calls() as calls:
        results = with_gradients(function, *tensors)
    assert set(calls) == {name, f"{name}_backward"}
    return results


def assert_same(got, expected):
    assert len(got) == len(expected)
    for pair in zip(got, expected):
        assert_close(*(each.detach().numpy() for each in pair))


def front(tensor, height, width):
    """What DCNv2's kernels read of offsets or a mask, for an output of this size."""
    images, channels = tensor.shape[:2]
    read = [image.reshape(-1)[: channels * height * width] for image in tensor]
    return torch.stack(read).view(images, channels, height, width)


def without_padding_slopes(grad_offset):
    """DCNv2's gradient of zero offsets from torchvision's, for a 3x3 kernel and a padding of 1."""
    taps = grad_offset.clone().unflatten(1, (3, 3, 2))
    assert taps[:, 0, :, 0, 0].any()
    assert taps[:, :, 0, 1, :, 0].any()
    taps[:, 0, :, 0, 0] = 0  # The shift in y of the top taps, in the first row.
    taps[:, :, 0, 1, :, 0] = 0  # The shift in x of the left taps, in the first column.
    return taps.flatten(1, 3)
