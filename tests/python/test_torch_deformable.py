"""The deformable operators in PyTorch: against torchvision, and the array API where it has none."""

import copy

import onnx
import pytest
import torch
import torchvision.ops
from hypothesis import given, settings

import roikit.torch
from support import noise_like
from support_deform_conv import conv_inputs, conv_problems
from support_deform_pool import SETTINGS, pool_inputs, pool_problems
from test_torch_graphs import Recorder, check_onnx, fresh_compiler  # noqa: F401
from torch_support import assert_all_close, assert_all_equal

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


each_operator = pytest.mark.parametrize(
    ("op", "make"), [(convolve, conv_leaves), (pool, pool_leaves)], ids=["convolution", "pooling"]
)


def with_grads(output, inputs):
    noise = torch.from_numpy(noise_like(torch.empty(output.shape).numpy())).to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, inputs, noise)]


@settings(max_examples=40)
@given(conv_problems())
def test_convolution_matches_torchvision(problem):
    arrays, steps = problem
    tensors = leaves(arrays.values())
    named = dict(zip(["input", *list(arrays)[1:]], tensors))
    ours, theirs = (ops.deform_conv2d(**named, **steps) for ops in (roikit.torch, torchvision.ops))
    assert_all_close(with_grads(ours, tensors), with_grads(theirs, tensors))


@settings(max_examples=30)
@given(pool_problems())
def test_pooling_matches_the_array_api(problem):
    (data, rois, offset), settings = problem
    size, tensors = (
        settings.pop("pooled_size"),
        leaves([data] if offset is None else [data, offset]),
    )
    module = roikit.torch.DeformPSRoIPool(size, **settings)
    output = module(tensors[0], torch.from_numpy(rois), *tensors[1:])
    expected = roikit.deform_psroi_pool(data, rois, offset, size, **settings)
    grad = noise_like(expected.astype("float32")).astype(expected.dtype)
    grads = roikit.deform_psroi_pool_backward(grad, data, rois, offset, **settings)
    expected = [torch.from_numpy(each) for each in (expected, *grads.values())]
    assert_all_equal(with_grads(output, tensors), expected)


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mixed", [False, True])
def test_autocast(dtype, mixed):
    tensors = conv_leaves()
    if mixed:
        tensors = [*conv_leaves(dtype)[:2], *tensors[2:4], conv_leaves(dtype)[4]]
    with torch.autocast("cpu", dtype):
        output = convolve(*tensors)
        assert convolve(*conv_leaves(torch.float64)).dtype == torch.float64
    wide = [tensors[0].to(dtype).float(), *(each.float() for each in tensors[1:])]
    expected = convolve(*wide, ops=torchvision.ops)
    torch.testing.assert_close(output, expected.to(dtype))
    grads = with_grads(output, tensors)[1:]
    assert [grad.dtype for grad in grads] == [each.dtype for each in tensors]
    for grad, wanted in zip(grads, with_grads(expected, tensors)[1:]):
        # The output's gradient is rounded to a half on our side alone.
        assert (grad - wanted).abs().max() <= 2 * torch.finfo(dtype).eps * wanted.abs().max()


@pytest.mark.parametrize("bias", [True, False])
def test_the_module_and_convert_match_torchvision(bias):
    def build(ops):
        torch.manual_seed(0)
        return ops.DeformConv2d(6, 4, (3, 2), groups=2, bias=bias, **STEPS)

    theirs, (input, offset, _, _, mask) = build(torchvision.ops), conv_leaves()
    converted = roikit.torch.convert(torch.nn.Sequential(copy.deepcopy(theirs)))[0]
    expected = with_grads(theirs(input, offset, mask), [input, *theirs.parameters()])
    for ours in (build(roikit.torch), converted):
        assert type(ours) is roikit.torch.DeformConv2d
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
        got = with_grads(ours(input, offset, mask), [input, *ours.parameters()])
        assert_all_close(got, expected)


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


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_onnx_runtime_runs_the_export(dynamo, masked, tmp_path):
    module = roikit.torch.DeformConv2d(6, 4, (3, 2), groups=2, bias=not masked, **STEPS)
    names = ["input", "offset", "mask"][: 2 + masked]
    first, second = (
        tuple(tensors[index].detach() for index in (0, 1, 4)[: len(names)])
        for tensors in (conv_leaves(), conv_leaves(images=3))
    )
    traced = {"input_names": names, "dynamic_axes": {name: {0: "images"} for name in names}}
    options = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}] * len(names)} if dynamo else traced
    path = tmp_path / "model.onnx"
    check_onnx(module, first, [second], path, dynamo=dynamo, **options)
    assert "DeformConv" in [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_an_opset_without_the_operator_is_refused(tmp_path):
    module, inputs = roikit.torch.DeformConv2d(6, 4, (3, 2), **STEPS), tuple(conv_leaves()[:2])
    with pytest.raises(ValueError, match="opset_version: is 18, expected 19"):
        torch.onnx.export(module, inputs, tmp_path / "model.onnx", dynamo=False, opset_version=18)
