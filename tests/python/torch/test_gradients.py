"""Values and derivatives of crops, maxima, rotated boxes and box gradients in PyTorch."""

import pytest
import torch

from module_cases import CASES, SIZE, both_ways, leaves
from support import assert_close
from torch_support import assert_all_equal

each_case = pytest.mark.parametrize("module, arrays, learned, expected", CASES.values(), ids=CASES)


@each_case
def test_values_and_gradcheck(module, arrays, learned, expected):
    data, rows, *rest = leaves(arrays, learned)
    assert_close(module(data, rows, *rest).detach().numpy(), expected)
    # The image index must stay whole under the checker's steps.
    image, coordinates = rows[:, :-4].detach(), rows[:, -4:].detach().requires_grad_(learned > 1)
    assert torch.autograd.gradcheck(
        lambda data, tail: module(data, torch.cat([image, tail], 1), *rest), (data, coordinates)
    )


@each_case
def test_compiled_and_traced(module, arrays, learned, expected):
    torch.compiler.reset()
    eager = both_ways(module, leaves(arrays, learned))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=True)
    for other in [lambda *args: compiled(*args).clone(), torch.fx.symbolic_trace(module)]:
        assert_all_equal(both_ways(other, leaves(arrays, learned)), eager)


@each_case
def test_channels_last_halves_and_no_boxes(module, arrays, learned, expected):
    data, *rows = leaves(arrays, learned)
    half = data.detach().to(torch.bfloat16, memory_format=torch.channels_last).requires_grad_()
    result, grad, *_ = both_ways(module, [half, *rows])
    assert_all_equal(result, 2 * module(half.float(), *rows).bfloat16())
    assert grad.dtype == torch.bfloat16
    assert grad.is_contiguous(memory_format=torch.channels_last)
    result, grad, *_ = both_ways(module, [data, *(each[:0] for each in rows)])
    assert result.shape == (0, 2, *SIZE)
    assert not grad.any()


@pytest.mark.parametrize("name", ["rotated", "crop"])
def test_second_derivatives_by_the_map(name):
    module, arrays, *_ = CASES[name]
    data, *rows = leaves(arrays, 1)
    assert torch.autograd.gradgradcheck(lambda data: module(data, *rows), (data,))


@pytest.mark.parametrize("name", ["avg", "max", "crop"])
def test_other_second_derivatives_are_refused(name):
    module, arrays, learned, _ = CASES[name]
    tensors = leaves(arrays, learned)
    [grad] = torch.autograd.grad(module(*tensors).square().sum(), tensors[0], create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        grad.sum().backward()
