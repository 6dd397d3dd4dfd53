"""mmcv's DeformConv2d and ModulatedDeformConv2d."""

import pytest
import torch
from mmcv.ops import deform_conv2d, modulated_deform_conv2d

import roikit.torch
from roikit.compat.dcn_v2 import dcn_v2_conv
from support_compat import assert_same, on_roikit, with_gradients

# The stride, padding and dilation, and the numbers of groups and of offset groups.
SETTINGS = [(1, 1, 1, 1, 1), ((2, 1), (0, 2), (1, 2), 2, 4), (2, 3, 2, 4, 2)]
each_setting = pytest.mark.parametrize("settings", SETTINGS, ids=str)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
# Whole offsets put many samples exactly at -1, where mmcv's gradient is not torchvision's.
each_offset = pytest.mark.parametrize(
    "shape_offset", [torch.clone, torch.round, torch.zeros_like], ids=["any", "whole", "zero"]
)


def tensors(settings, dtype=torch.float32, shape_offset=torch.clone):
    """The input, the offsets, the mask, the weights and the bias."""
    *steps, groups, offset_groups = settings
    input = torch.randn(2, 8, 7, 9)
    weight = torch.randn(4, 8 // groups, 3, 2)
    size = torch.conv2d(input, weight, None, *steps, groups).shape[2:]
    offset = shape_offset(2 * torch.randn(2, 12 * offset_groups, *size))
    mask = torch.rand(2, 6 * offset_groups, *size)
    return [each.to(dtype) for each in (input, offset, mask, weight, torch.randn(4))]


@each_setting
@each_dtype
@each_offset
def test_unmodulated(settings, dtype, shape_offset, on_mmcv):
    input, offset, _, weight, _ = tensors(settings, dtype, shape_offset)
    # With an `im2col_step` of 1, as mmcv's own backward needs for groups.
    run = (lambda *leaves: deform_conv2d(*leaves, *settings, False, 1), input, offset, weight)
    assert_same(on_roikit("deform_conv2d", *run), on_mmcv(with_gradients, *run))


@each_setting
@each_dtype
@each_offset
def test_modulated(settings, dtype, shape_offset, on_mmcv):
    given = tensors(settings, dtype, shape_offset)
    run = (lambda *leaves: modulated_deform_conv2d(*leaves, *settings), *given)
    assert_same(on_roikit("deform_conv2d", *run), on_mmcv(with_gradients, *run))


@each_offset
@pytest.mark.parametrize("bias", [True, False])
def test_offsets_of_a_larger_map_as_dyhead_passes_them(shape_offset, bias, on_mmcv):
    input = torch.randn(2, 4, 8, 8)
    offset = shape_offset(2 * torch.randn(2, 18, 16, 16))
    mask = torch.rand(2, 9, 16, 16)
    weight = torch.randn(3, 4, 3, 3)
    given = [input, offset, mask, weight] + [torch.randn(3)] * bias

    def by_mmcv(input, offset, mask, weight, bias=None):
        return modulated_deform_conv2d(input, offset, mask, weight, bias, 1, 1)

    def by_dcn_v2(input, offset, mask, weight, bias=None):
        return dcn_v2_conv(input, offset, mask, weight, bias, 1, 1, 1, 1)

    expected = on_mmcv(with_gradients, by_mmcv, *given)
    assert_same(on_roikit("deform_conv2d", by_mmcv, *given), expected)
    assert_same(on_roikit("deform_conv2d", by_dcn_v2, *given), expected)
    last = [each.to(memory_format=torch.channels_last) for each in given[:4]]
    assert_same(with_gradients(by_mmcv, *last, *given[4:]), expected)
    with pytest.raises(ValueError, match="offset"):
        roikit.torch.deform_conv2d(input, offset, weight, padding=1, mask=mask)


def test_what_mmcv_refuses_or_would_read_astray_is_a_runtime_error():
    input, offset, mask, weight, bias = tensors(SETTINGS[0])
    with pytest.raises(RuntimeError, match=r"offset: has shape \(2, 12, 14, 10\)"):
        deform_conv2d(input, offset.repeat(1, 1, 2, 1), weight, 1, 1)
    with pytest.raises(RuntimeError, match=r"offset: .* expected at least \(2, 24, 7, 10\)"):
        modulated_deform_conv2d(input, offset, mask, weight, bias, 1, 1, 1, 1, 2)
    with pytest.raises(RuntimeError, match=r"mask: has shape \(1, 6, 7, 10\)"):
        modulated_deform_conv2d(input, offset, mask[:1], weight, bias, 1, 1)
    with pytest.raises(RuntimeError, match="input: has 8 channels, expected 16"):
        modulated_deform_conv2d(input, offset, mask, weight, bias, 1, 1, 1, 2)
