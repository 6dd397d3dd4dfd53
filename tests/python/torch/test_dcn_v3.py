"""The extensions of InternImage and DCNv4, against their definition in pixels."""

import itertools
import math
from types import ModuleType

import pytest
import torch

from roikit.compat import _dcn_v3, _dcn_v4
from roikit.torch import multi_scale_deformable_attention
from support_attention import inputs, level_starts
from support_compat import assert_same, operator_calls, with_gradients

NAME = "multi_scale_deformable_attention"
GROUPS, CHANNELS = 3, 5
extension = ModuleType("extension")
_dcn_v3.serve(extension, compiled=False)
_dcn_v4.serve(extension, compiled=False)

# The kernel, stride, padding and dilation as h and w, the offsets' scale, and `remove_center`.
USUAL = ((3, 3), (1, 1), (1, 1), (1, 1), 1.0, 0)
WINDOWS = [
    USUAL,
    ((3, 3), (2, 2), (1, 1), (2, 2), 2.0, 1),
    ((2, 5), (1, 2), (0, 3), (3, 1), 0.75, 0),
    ((3, 5), (3, 1), (2, 0), (1, 2), 1.5, 1),
]


def definition(window, input, offset, mask):
    kernel, stride, padding, dilation, scale, remove_center = window
    taps = [(y, x) for x in range(kernel[1]) for y in range(kernel[0])]
    if remove_center:
        taps.remove((kernel[0] // 2, kernel[1] // 2))
    images, *sides, _ = input.shape
    offset = offset.unflatten(3, (GROUPS, len(taps), 2)).flip(-1)
    outputs = torch.meshgrid(*map(torch.arange, offset.shape[1:3]), indexing="ij")
    positions = []
    for axis in range(2):
        half = dilation[axis] * (kernel[axis] - 1) // 2
        center = outputs[axis] * stride[axis] - padding[axis] + half
        spread = torch.tensor([tap[axis] * dilation[axis] - half for tap in taps])
        positions.append(center[..., None, None] + scale * (spread + offset[..., axis]))
    is_read = (positions[0] > -1) & (positions[1] > -1)
    pixels = input.unflatten(3, (GROUPS, CHANNELS))
    image, group = torch.arange(images).view(-1, 1, 1, 1, 1), torch.arange(GROUPS)[:, None]
    total = 0
    for corner in itertools.product((0, 1), repeat=2):
        weight, indices = mask.view(is_read.shape) * is_read, []
        for position, step, side in zip(positions, corner, sides):
            index = position.floor().long() + step
            share = position - position.floor() if step else 1 - (position - position.floor())
            weight = weight * share * ((index >= 0) & (index < side))
            indices.append(index.clamp(0, side - 1))
        total = total + (weight[..., None] * pixels[image, indices[0], indices[1], group]).sum(4)
    return total.flatten(3)


def tensors_for(window, dtype=torch.float64, sides=(9, 14)):
    torch.manual_seed(0)
    size = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(sides, *window[:4])]
    points = GROUPS * (math.prod(window[0]) - window[5])
    shapes = [(2, *sides, GROUPS * CHANNELS), (2, *size, 2 * points), (2, *size, points)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def numbers(window):
    return (*itertools.chain(*window[:4]), GROUPS, CHANNELS, window[4])


def differentiable(forward, backward):
    """The projects call their extensions from such a function."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.save_for_backward(*tensors)
            return forward(*tensors)

        @staticmethod
        def backward(ctx, grad):
            return tuple(backward(grad, *ctx.saved_tensors))

    return Function.apply


def v3(window):
    last = (64, 1) if window[5] else (64,)  # Release 1.0 has no `remove_center`.
    return differentiable(
        lambda *tensors: extension.dcnv3_forward(*tensors, *numbers(window), *last),
        lambda grad, *tensors: extension.dcnv3_backward(*tensors, *numbers(window), grad, *last),
    )


def v4(window, softmax=False):
    first, last = (*numbers(window), 64), (window[5], 8, 256, softmax)
    function = differentiable(
        lambda *tensors: extension.dcnv4_forward(*tensors, *first, *last),
        lambda grad, *tensors: extension.dcnv4_backward(*tensors, *first, grad, *last),
    )

    def call(input, *points):
        packed = torch.cat([each.unflatten(3, (GROUPS, -1)) for each in points], 4).flatten(3)
        return function(input, torch.nn.functional.pad(packed, (0, 5), value=torch.nan))

    return call


each_version = pytest.mark.parametrize("version", [v3, v4])


def expected_for(window, *tensors):
    return with_gradients(lambda *leaves: definition(window, *leaves), *tensors)


@each_version
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_results_and_gradients(version, window, dtype):
    tensors = tensors_for(window, dtype)
    with operator_calls() as calls:
        got = with_gradients(version(window), *tensors)
    assert calls == {NAME: 1, f"{NAME}_backward": 1}
    assert_same(got, expected_for(window, *tensors))
    assert all(each.is_contiguous() for each in got[:2])


@pytest.mark.parametrize("sides", [(7, 14), (25, 38), (3, 334)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_zero_offsets_take_the_slope_towards_the_next_pixel(sides, dtype):
    input, offset, mask = tensors_for(USUAL, dtype, sides)
    tensors = (input, torch.zeros_like(offset), mask)
    assert_same(with_gradients(v3(USUAL), *tensors), expected_for(USUAL, *tensors))


@each_version
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_computed_in_float32(version, dtype):
    tensors = tensors_for(USUAL, dtype)
    expected = version(USUAL)(*(each.float() for each in tensors))
    got = with_gradients(version(USUAL), *tensors)
    assert torch.equal(got[0], expected.to(dtype))
    assert all(grad.dtype == dtype and grad.any() for grad in got)


@each_version
def test_an_offset_that_is_not_finite_is_skipped(version):
    input, wild, mask = tensors_for(USUAL)
    off = wild.clone()
    wild[0, 3, 3, :6:2], off[0, 3, 3, :6:2] = torch.tensor([torch.nan, torch.inf, -torch.inf]), 99
    got = with_gradients(version(USUAL), input, wild, mask)
    assert_same(got, expected_for(USUAL, input, off, mask))


def test_dcn_v4s_softmax():
    def expected(input, offset, mask):
        return definition(USUAL, input, offset, mask.unflatten(3, (GROUPS, -1)).softmax(4))

    tensors = tensors_for(USUAL)
    assert_same(with_gradients(v4(USUAL, True), *tensors), with_gradients(expected, *tensors))


def test_dcn_v4s_attention():
    value, shapes, locations, logits = map(torch.from_numpy, inputs())
    levels = (shapes, level_starts(shapes))
    ours = differentiable(
        lambda x, packed: extension.flash_deform_attn_forward(x, *levels, packed, 64, 3, 8, 256),
        lambda grad, x, y: extension.flash_deform_attn_backward(x, *levels, y, grad, 64, 3, 1, 256),
    )

    def expected(value, packed):
        weights = packed[..., 18:].softmax(3).view(logits.shape)
        points = packed[..., :18].reshape(locations.shape)
        return multi_scale_deformable_attention(value, shapes, points, weights)

    tensors = (value, torch.cat([locations.flatten(3), logits.flatten(3)], 3))
    assert_same(with_gradients(ours, *tensors), with_gradients(expected, *tensors))


def test_both_passes_compile_as_one_graph():
    def passes(input, offset, mask):
        output = extension.dcnv3_forward(input, offset, mask, *window, 64, 1)
        packed = torch.cat([offset, mask], 3)
        return [
            output,
            *extension.dcnv3_backward(input, offset, mask, *window, output, 64, 1),
            extension.dcnv4_forward(input, packed, *window, 64, 1, 8, 256, False),
            *extension.dcnv4_backward(input, packed, *window, 64, output, 1, 8, 256, False),
        ]

    window = numbers(WINDOWS[1])
    compiled = torch.compile(passes, backend="aot_eager", fullgraph=True)
    for sides in [(9, 14), (12, 7)]:
        tensors = tensors_for(WINDOWS[1], sides=sides)
        assert_same(compiled(*tensors), passes(*tensors))


@pytest.mark.parametrize(
    ("index", "message"),
    [(0, r"input: has shape \(2, 9, 14, 14\)"), (1, "offset: has shape"), (2, "mask: has shape")],
)
def test_a_wrong_shape_is_named(index, message):
    tensors = tensors_for(USUAL)
    tensors[index] = tensors[index][..., 1:]
    with pytest.raises(RuntimeError, match=message):
        v3(USUAL)(*tensors)


def test_a_compiled_extension_keeps_other_devices():
    compiled = ModuleType("DCNv3")
    compiled.dcnv3_forward = lambda *arguments: "the original's"
    _dcn_v3.serve(compiled, compiled=True)
    tensors, others = tensors_for(USUAL), (*numbers(USUAL), 64)
    assert torch.equal(compiled.dcnv3_forward(*tensors, *others), v3(USUAL)(*tensors))
    assert (
        compiled.dcnv3_forward(*(each.to("meta") for each in tensors), *others) == "the original's"
    )
