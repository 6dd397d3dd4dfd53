"""`roikit.compat.dcn_v2` and `_ext`, as the users of DCNv2 call them."""

import pytest
import torch
import torchvision.ops
from torch.autograd import gradcheck

import roikit.torch
from roikit.compat import _ext
from roikit.compat.dcn_v2 import DCN, DCNPooling, DCNv2, DCNv2Pooling, dcn_v2_conv, dcn_v2_pooling
from support_compat import (
    assert_every_tracer_follows,
    front,
    on_roikit,
    with_gradients,
    without_padding_slopes,
)
from torch_support import assert_all_close, assert_all_equal

ROIS = torch.tensor([[0, 1, 2, 11, 9], [1, 6, 0, 14, 13], [0, 9, 8, 22, 17], [1, 3, 5, 4, 12.0]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaves(*tensors, dtype=torch.float32):
    return [each.to(dtype).requires_grad_() for each in tensors]


def conv_leaves(dtype=torch.float32, magnitude=1.0):
    """Input, offset, mask, weight and bias. No offset is within 0.1 of a whole pixel."""
    offset = (2 * torch.randn(2, 18, 4, 4)).floor() + 0.1 + 0.8 * torch.rand(2, 18, 4, 4)
    input, mask = magnitude * torch.rand(2, 2, 4, 4), torch.rand(2, 9, 4, 4).sigmoid()
    return leaves(input, offset, mask, torch.randn(2, 2, 3, 3), torch.rand(2), dtype=dtype)


def shapes(module):
    return {name: tuple(each.shape) for name, each in module.state_dict().items()}


def randomised(module):
    """With a checkpoint loaded in which nothing is zero."""
    checkpoint = {name: torch.randn(shape) / 4 for name, shape in shapes(module).items()}
    module.load_state_dict(checkpoint, strict=True)
    return module


def test_zero_offsets_and_identity_weights_give_half_the_input_exactly():
    layer, input = DCN(5, 5, 3, stride=1, padding=1), torch.randn(2, 5, 9, 7)
    torch.nn.init.dirac_(layer.weight)
    output = layer(input)
    output *= 2
    assert torch.equal(output, input)


def test_gradcheck_of_convolution():
    assert gradcheck(dcn_v2_conv, (*conv_leaves(torch.float64), 1, 1, 1, 1))


@pytest.mark.filterwarnings("ignore:Input #")
def test_gradcheck_of_convolution_in_float32():
    inputs = (*conv_leaves(magnitude=0.01), 1, 1, 1, 1)
    assert gradcheck(dcn_v2_conv, inputs, eps=1e-3, atol=1e-4, rtol=1e-2)


def test_gradcheck_of_pooling():
    input, offset = leaves(torch.randn(2, 8, 5, 5), torch.randn(5, 4, 2, 2), dtype=torch.float64)
    inputs = (input, ROIS.double(), offset, 0.25, 3, 2, False, 2, 2, 4, 0.1)
    assert torch.autograd.grad(dcn_v2_pooling(*inputs).sum(), offset)[0].any()
    assert gradcheck(dcn_v2_pooling, inputs)


@pytest.mark.filterwarnings("ignore:Input #")
def test_gradcheck_of_pooling_in_float32():
    input, offset = leaves(0.01 * torch.randn(2, 3, 5, 5), torch.randn(4, 2, 3, 3))
    assert gradcheck(dcn_v2_pooling, (input, ROIS, offset, 0.25, 3, 3, 0, 1, 3, 4, 0.0), eps=1e-4)


def test_parameter_names_and_initial_values():
    layer = DCN(8, 50, (3, 2), 1, 1, deformable_groups=2)
    own = {"weight": (50, 8, 3, 2), "bias": (50,)}
    assert shapes(DCNv2(8, 50, (3, 2), 1, 1)) == own
    predictor = {"conv_offset_mask.weight": (36, 8, 3, 2), "conv_offset_mask.bias": (36,)}
    assert shapes(layer) == {**own, **predictor}
    assert 0.99 < layer.weight.abs().max() * 48**0.5 <= 1
    assert [name for name, each in layer.named_parameters() if each.any()] == ["weight"]

    pooling = DCNPooling(0.25, 3, 4, False, deform_fc_dim=16)
    expected = {}
    for index, shape in {0: (16, 36), 2: (16, 16), 4: (27, 16)}.items():
        expected[f"offset_mask_fc.{index}.weight"] = shape
        expected[f"offset_mask_fc.{index}.bias"] = shape[:1]
    assert shapes(pooling) == expected
    assert [bool(each.any()) for each in pooling.parameters()] == [True] * 4 + [False] * 2
    assert (pooling.group_size, pooling.part_size, pooling.sample_per_part) == (1, 3, 4)
    assert shapes(DCNPooling(0.25, 3, 4, True)) == {}


@pytest.mark.parametrize("steps", [(1, 1, 1), (2, (0, 1), 1), (1, 2, 2)])
def test_dcn_is_torchvisions_convolution_of_its_predictions(steps):
    layer, input = randomised(DCN(4, 3, 3, *steps, deformable_groups=2)), torch.randn(3, 4, 8, 9)
    # The original's predictor is never dilated, and its kernel reads the front of the result.
    predictor = torch.nn.Conv2d(4, 54, 3, *steps[:2])
    predictor.weight, predictor.bias = layer.conv_offset_mask.parameters()
    size = layer(input).shape[2:]
    offset, mask = (front(each, *size) for each in predictor(input).split([36, 18], 1))
    expected = torchvision.ops.deform_conv2d(
        input, offset, layer.weight, layer.bias, *steps, mask.sigmoid()
    )
    got, expected = (
        [output, *torch.autograd.grad(output.square().sum(), layer.parameters())]
        for output in (layer(input), expected)
    )
    assert_all_close(got, expected)


def test_a_checkpoint_that_was_trained_with_a_dilated_predictor_can_have_one_again():
    layer, input = randomised(DCN(4, 3, 3, 1, 2, 2)), torch.randn(2, 4, 8, 9)
    layer.conv_offset_mask.dilation = layer.dilation
    predicted = torch.conv2d(input, *layer.conv_offset_mask.parameters(), 1, 2, 2)
    tensors = (input, predicted[:, :18], layer.weight, layer.bias)
    expected = torchvision.ops.deform_conv2d(*tensors, 1, 2, 2, predicted[:, 18:].sigmoid())
    assert_all_close([layer(input).detach()], [expected.detach()])


def test_offsets_must_have_the_groups_that_the_layer_has():
    with pytest.raises(ValueError, match="offset: has 18 channels, expected 36"):
        DCNv2(2, 2, 3, 1, 1, deformable_groups=2)(*conv_leaves()[:3])


def pool(input, offset):
    settings = {"sample_per_part": 4, "trans_std": 0.1}
    return roikit.torch.deform_psroi_pool(input, ROIS, offset, 3, 0.25, **settings)


@pytest.mark.parametrize("kind", [bool, int])
def test_pooling_takes_empty_offsets_or_too_many(kind):
    input, offset = torch.randn(2, 4, 6, 6), torch.randn(20, 2, 3, 3)
    still, moving = (DCNv2Pooling(0.25, 3, 4, kind(flag), trans_std=0.1) for flag in (1, 0))
    for ignored in (input.new(), offset):
        assert_all_equal(still(input, ROIS, ignored), pool(input, None))
    assert_all_equal(moving(input, ROIS, offset), pool(input, offset[:4]))
    with pytest.raises(ValueError, match="offset"):
        moving(input, ROIS, input.new())


def test_dcn_pooling_moves_and_masks_by_its_predictions():
    layer = DCNPooling(0.25, 3, 4, False, trans_std=0.1, deform_fc_dim=16)
    input = torch.randn(2, 4, 6, 6)
    plain = pool(input, None)
    assert_all_equal(DCNPooling(0.25, 3, 4, True)(input, ROIS), plain)
    assert_all_close([layer(input, ROIS)], [plain / 2])
    predicted = randomised(layer).offset_mask_fc(plain.view(4, 36)).view(4, 3, 3, 3)
    assert_all_equal(layer(input, ROIS), pool(input, predicted[:, :2]) * predicted[:, 2:].sigmoid())
    assert layer(input, ROIS[:0]).shape == (0, 4, 3, 3)


@pytest.mark.parametrize("autocast", [False, True])
def test_ext_convolution(autocast):
    input, offset, mask, weight, bias = tensors = conv_leaves()
    offset, mask = tensors[1:3] = leaves(offset[:, :, :2].detach(), mask[:, :, :2].detach())
    arguments, numbers = (input, weight, bias, offset, mask), (3, 3, 2, 1, 1, 2, 1, 2, 1)
    with torch.autocast("cpu", enabled=autocast):
        expected = dcn_v2_conv(*tensors, (2, 1), (1, 2), (1, 2), 1)
        output = _ext.dcn_v2_forward(*arguments, *numbers)
    assert not output.requires_grad
    grad = torch.randn_like(output)
    got = [output, *_ext.dcn_v2_backward(*arguments, grad, *numbers)]
    assert_all_equal(got, [expected, *torch.autograd.grad(expected, tensors, grad)])
    with pytest.raises(ValueError, match=r"expected a kernel of \(5, 3\)"):
        _ext.dcn_v2_forward(*arguments, 5, *numbers[1:])


def by_function(*tensors):
    return on_roikit("deform_conv2d", lambda *leaves: dcn_v2_conv(*leaves, 1, 1, 1, 1), *tensors)


def by_ext(input, offset, mask, weight, bias):
    arguments, numbers = (input, weight, bias, offset, mask), (3, 3, *[1] * 7)
    output = _ext.dcn_v2_forward(*arguments, *numbers)
    # The gradient that `with_gradients` uses.
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output, *_ext.dcn_v2_backward(*arguments, grad, *numbers)]


def by_torchvision(*tensors):
    def convolve(input, offset, mask, weight, bias):
        offset, mask = (front(each, *input.shape[2:]) for each in (offset, mask))
        return torchvision.ops.deform_conv2d(input, offset, weight, bias, padding=1, mask=mask)

    return with_gradients(convolve, *tensors)


@pytest.mark.parametrize("route", [by_function, by_ext])
def test_offsets_of_a_larger_map_are_read_from_the_front_of_each_image(route):
    input, _, _, weight, bias = conv_leaves()
    tensors = (input, torch.randn(2, 18, 8, 8), torch.rand(2, 9, 8, 8), weight, bias)
    assert_all_close(route(*tensors), by_torchvision(*tensors))
    with pytest.raises(ValueError, match=r"mask: .* expected at least \(2, 9, 4, 4\)"):
        route(*tensors[:2], torch.rand(2, 9, 3, 5), weight, bias)


@pytest.mark.parametrize("route", [by_function, by_ext])
def test_zero_offsets_have_no_gradient_in_the_padding(route):
    input, offset, *others = conv_leaves()
    tensors = (input, torch.zeros_like(offset), *others)
    expected = by_torchvision(*tensors)
    expected[2] = without_padding_slopes(expected[2])
    assert_all_close(route(*tensors), expected)


@pytest.mark.parametrize("no_trans", [0, 1])
def test_ext_pooling(no_trans):
    offset = torch.empty(0) if no_trans else torch.randn(6, 2, 5, 5)
    input, offset = tensors = leaves(torch.randn(2, 12, 6, 6), offset)
    expected = dcn_v2_pooling(input, ROIS, offset, 0.25, 4, 3, no_trans, 2, 5, 6, 0.1)
    numbers, grad = (no_trans, 0.25, 3, 2, 4, 5, 6, 0.1), torch.randn_like(expected)
    output, count = _ext.dcn_v2_psroi_pooling_forward(input, ROIS, offset, *numbers)
    grads = _ext.dcn_v2_psroi_pooling_backward(grad, input, ROIS, offset, count, *numbers)
    expected_grads = torch.autograd.grad(expected, tensors, grad, materialize_grads=True)
    assert_all_equal([output, *grads], [expected, *expected_grads])


def test_every_tracer_follows_a_layer_over_the_compiled_module():
    class Convolve(torch.autograd.Function):
        """Calls the module as a project's own copy of the layers does."""

        @staticmethod
        def forward(ctx, *tensors):
            ctx.save_for_backward(*tensors)
            return _ext.dcn_v2_forward(*tensors, 3, 3, 1, 1, 1, 1, 1, 1, 1)

        @staticmethod
        def backward(ctx, grad):
            grads = _ext.dcn_v2_backward(*ctx.saved_tensors, grad, 3, 3, 1, 1, 1, 1, 1, 1, 1)
            return tuple(grads[at] for at in (0, 3, 4, 1, 2))

    class Layer(torch.nn.Module):
        def forward(self, input, offset, mask, weight, bias):
            return Convolve.apply(input, weight, bias, offset, mask)

    assert_every_tracer_follows(Layer(), *(each.detach() for each in conv_leaves()))
