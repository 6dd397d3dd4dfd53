"""Deformable convolution in PyTorch, against torchvision."""

import copy

import onnx
import pytest
import torch
import torchvision.ops
from hypothesis import given, settings

import roikit.torch
from deformable_cases import (
    STEPS,
    conv_leaves,
    convolve,
    leaves,
    with_grads,
)
from support_deform_conv import conv_problems
from test_graphs import check_onnx, fresh_compiler  # noqa: F401
from torch_support import assert_all_close


@settings(max_examples=40)
@given(conv_problems())
def test_convolution_matches_torchvision(problem):
    arrays, steps = problem
    tensors = leaves(arrays.values())
    named = dict(zip(["input", *list(arrays)[1:]], tensors))
    ours, theirs = (ops.deform_conv2d(**named, **steps) for ops in (roikit.torch, torchvision.ops))
    assert_all_close(with_grads(ours, tensors), with_grads(theirs, tensors))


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
