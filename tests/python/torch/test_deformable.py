"""What holds for both deformable operators in PyTorch."""

import pytest
import torch

import roikit.torch
from deformable_cases import ROIS, STEPS, conv_leaves, convolve, pool, pool_leaves, with_grads
from test_graphs import Recorder, fresh_compiler  # noqa: F401
from torch_support import assert_all_close, assert_all_equal

each_operator = pytest.mark.parametrize(
    ("op", "make"), [(convolve, conv_leaves), (pool, pool_leaves)], ids=["convolution", "pooling"]
)


@each_operator
def test_only_the_wanted_gradient_is_computed(op, make):
    tensors = make()
    expected = with_grads(op(*tensors), tensors)[1:]
    for leaf, grad in zip(tensors, expected):
        with Recorder() as recorder:
            output = op(*(each if each is leaf else each.detach() for each in tensors))
            assert_all_equal(with_grads(output, [leaf])[1], grad)
        assert sum(recorder.calls[1][1][-1]) == 1


@each_operator
def test_channels_last_and_results_changed_in_place(op, make):
    tensors, last = make(), torch.channels_last
    expected = with_grads(2 * op(*tensors), tensors)
    tensors[0] = tensors[0].detach().contiguous(memory_format=last).requires_grad_()
    output = op(*tensors, memory_format=torch.preserve_format)
    output *= 2
    got = with_grads(output, tensors)
    assert all(each.is_contiguous(memory_format=last) for each in got[:2])
    assert_all_close(got, expected)


@each_operator
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_the_float32_result_rounded_once(op, make, dtype):
    halves = make(dtype)
    wide = [each.detach().float().requires_grad_() for each in halves]
    results = [[op(*each), *torch.autograd.grad(op(*each).sum(), each)] for each in (halves, wide)]
    assert_all_equal(results[0], [each.to(dtype) for each in results[1]])


@each_operator
def test_a_second_derivative_is_refused(op, make):
    tensors = make()
    grad, *_ = torch.autograd.grad(op(*tensors).sum(), tensors, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        grad.sum().backward()


@each_operator
def test_forward_mode_is_refused(op, make):
    input, offset, *rest = (each.detach() for each in make())
    with pytest.raises(NotImplementedError, match="offset: forward-mode"):
        torch.func.jvp(lambda moved: op(input, moved, *rest), (offset,), (offset,))


def test_empty_batches_stay_in_the_graph():
    for op, tensors in [
        (convolve, conv_leaves(images=0)),
        (lambda input, offset: pool(input, offset, ROIS[:0]), pool_leaves()),
    ]:
        output, *grads = with_grads(op(*tensors), tensors)
        assert len(output) == 0 and not any(grad.any() for grad in grads)


def test_an_error_names_the_argument():
    input, weight = torch.zeros(1, 2, 12, 12), torch.zeros(2, 2, 3, 3)
    with pytest.raises(ValueError, match=r"offset: .*20, 20.*10, 10"):
        roikit.torch.deform_conv2d(input, torch.zeros(1, 18, 20, 20), weight)
    with pytest.raises(ValueError, match="offset: is on meta"):
        roikit.torch.deform_conv2d(input, torch.zeros(1, 18, 10, 10, device="meta"), weight)
    with pytest.raises(TypeError, match="mask: expected a tensor"):
        roikit.torch.deform_conv2d(input, torch.zeros(1, 18, 10, 10), weight, mask=1)
    with pytest.raises(ValueError, match="groups: is 3"):
        roikit.torch.DeformConv2d(4, 6, 3, groups=3)
    with pytest.raises(ValueError, match="group_size"):
        roikit.torch.deform_psroi_pool(input, ROIS, None, 2, group_size=0)


@each_operator
def test_opcheck_in_both_directions(op, make):
    tensors = make()
    with Recorder() as recorder:
        with_grads(op(*tensors), tensors)
    forward, (backward, args) = recorder.calls
    constants = [each.detach() if isinstance(each, torch.Tensor) else each for each in args]
    for call in (forward, (backward, tuple(constants))):
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


@each_operator
@pytest.mark.parametrize("autocast", [False, True])
def test_compilation(op, make, autocast):
    tensors, compiled = make(), torch.compile(op, fullgraph=True, backend="aot_eager", dynamic=True)
    with torch.autocast("cpu", enabled=autocast):
        outputs = [each(*tensors) for each in (compiled, op)]
    assert_all_equal(*(with_grads(output, tensors) for output in outputs))


def test_symbolic_tracing():
    input, offset, _, _, mask = conv_leaves()
    for module, inputs in [
        (roikit.torch.DeformConv2d(6, 4, (3, 2), **STEPS), (input, offset, mask)),
        (roikit.torch.DeformPSRoIPool(2, 0.5), (input, ROIS, None)),
    ]:
        assert_all_equal(torch.fx.symbolic_trace(module)(*inputs), module(*inputs))
