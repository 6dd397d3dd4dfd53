"""What the tests of the hosts that `roikit.compat` serves share. They all have PyTorch."""

import contextlib
from collections import Counter

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from support import assert_close
from support_layer import library_calls


@contextlib.contextmanager
def operator_calls():
    """Counts the calls of `torch.ops.roikit`, by name."""
    calls = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if op.namespace == "roikit":
                calls[op.overloadpacket.__name__] += 1
            return op(*arguments, **(options or {}))

    with Counting():
        yield calls


def randomised(model, scale=0.1):
    """Many parameters start as zeros, or so small that a wrong sample would not show."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += scale * torch.randn_like(parameter)
    return model


def with_parameter_gradients(model, outputs):
    """By name: `outputs`, and the gradient under a random loss of each parameter that has one."""
    generator = torch.Generator().manual_seed(1)
    loss = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in outputs.values())
    named = {name: each for name, each in model.named_parameters() if each.requires_grad}
    grads = torch.autograd.grad(loss, list(named.values()), allow_unused=True)
    results = {**outputs, **dict(zip(named, grads))}
    return {name: each.detach() for name, each in results.items() if each is not None}


def assert_each_same(got, expected):
    """The contract's tolerance in float64, for each of two dicts' tensors.

    A gradient that cancels to nothing, as that of a bias before a normalisation, is all rounding.
    So none counts as smaller than a ten-thousandth of the largest.
    """
    assert got.keys() == expected.keys()
    sizes = {name: each.abs().max().item() for name, each in expected.items()}
    least = 1e-4 * max(sizes.values())
    assert 0 < least < torch.inf
    errors = {name: (got[name] - expected[name]).abs().max().item() for name in got}
    wrong = {name: e for name, e in errors.items() if not e <= 1e-10 * max(sizes[name], least)}
    assert not wrong, f"{len(wrong)} of {len(got)} differ: {wrong}"


def strides(tensors):
    """Those that matter: of the axes with more than one element."""
    return [[step for step, n in zip(each.stride(), each.shape) if n > 1] for each in tensors]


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


def assert_every_tracer_follows(module, *inputs):
    """A graph that was made from other values gives the eager ones, and the compiler's is whole."""
    learned = [each for each in inputs if each.is_floating_point()]

    def train(function):
        def call(*leaves):
            given = iter(leaves)
            return function(*(next(given) if each.is_floating_point() else each for each in inputs))

        leaves = [each.clone().requires_grad_() for each in learned]
        result = call(*leaves)
        grads = torch.autograd.grad(result, leaves, result.detach().cos(), allow_unused=True)
        return [result, *(each for each in grads if each is not None)]

    expected = train(module)
    assert expected[0].any()
    torch.compiler.reset()
    with library_calls() as calls:
        assert_same(train(torch.compile(module, fullgraph=True, backend="aot_eager")), expected)
    assert any(name.endswith("_backward") for name in calls)
    others = tuple(each * 0 if each.is_floating_point() else each for each in inputs)
    for graph in (make_fx(module)(*others), torch.export.export(module, others).module()):
        with library_calls() as calls:
            assert_same([graph(*inputs)], expected[:1])
        assert calls
