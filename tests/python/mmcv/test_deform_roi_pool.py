"""mmcv's DeformRoIPool. mmcv has no CPU kernel for it, so the oracle is its definition."""

import itertools
import math

import numpy as np
import pytest
import torch
from mmcv.ops import ModulatedDeformRoIPoolPack, RoIAlign, deform_roi_pool
from mmcv.ops.deform_roi_pool import DeformRoIPoolFunction

import support
from support_compat import assert_same, on_roikit, with_gradients

SIZE = (3, 2)
SCALE = 0.5
GAMMA = 0.3


def interpolation(start, side, ratio, pixels):
    """Each pixel's weight in the mean of one bin's samples along one axis."""
    count = ratio if ratio > 0 else max(math.ceil(side), 0)
    positions = start + (torch.arange(count) + 0.5).to(side.dtype) * side / count
    on_map = (positions >= -1) & (positions <= pixels)
    distances = positions.clamp(0, pixels - 1)[:, None] - torch.arange(pixels)
    return (on_map[:, None] * (1 - distances.abs()).relu()).sum(0) / max(count, 1)


def oracle(data, rois, offset, ratio):
    result = data.new_zeros(len(rois), data.shape[1], *SIZE)
    for box, row, column in itertools.product(range(len(rois)), *map(range, SIZE)):
        x1, y1, x2, y2 = rois[box, 1:] * SCALE - 0.5
        shift_x, shift_y = GAMMA * offset[box, :, row, column]
        bin_height = (y2 - y1) / SIZE[0]
        bin_width = (x2 - x1) / SIZE[1]
        top = y1 + shift_y * (y2 - y1) + row * bin_height
        left = x1 + shift_x * (x2 - x1) + column * bin_width
        down = interpolation(top, bin_height, ratio, data.shape[2])
        across = interpolation(left, bin_width, ratio, data.shape[3])
        result[box, :, row, column] = data[int(rois[box, 0])] @ across @ down
    return result


def case(dtype=np.float32):
    data, rois = map(torch.from_numpy, support.inputs((2, 5, 11, 13), 12, SCALE, dtype))
    # Bins of a whole number of pixels, where a rounding error would add a sample.
    rois[:4, 1:] = torch.tensor([[2, 1, 6, 7], [3, 2, 11, 14], [0, 0, 12, 18], [9, 5, 25, 11]])
    rois[4, 1:] = torch.tensor([9, 12, 3, 2])  # Inverted.
    rois[5, 1:] = torch.tensor([4.3, 4.3, 4.3, 4.3])  # Empty.
    return data, rois, torch.randn(len(rois), 2, *SIZE, dtype=data.dtype)


def pool(data, rois, offset, ratio=0):
    return deform_roi_pool(data, rois, offset, SIZE, SCALE, ratio, GAMMA)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("ratio", [0, 2])
def test_values_and_gradients(dtype, ratio):
    data, rois, offset = case(dtype)
    got = on_roikit("deform_psroi_pool", lambda x, shift: pool(x, rois, shift, ratio), data, offset)
    assert_same(got, with_gradients(lambda x, shift: oracle(x, rois, shift, ratio), data, offset))


@pytest.mark.parametrize("function", [deform_roi_pool, DeformRoIPoolFunction.apply])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_function_and_the_kernels_agree_for_either_sign_of_gamma(function, sign):
    data, rois, offset = case()

    def ours(x, shift):
        return function(x, rois, sign * shift, SIZE, SCALE, 2, sign * GAMMA)

    expected = with_gradients(lambda x, shift: oracle(x, rois, shift, 2), data, offset)
    assert_same(on_roikit("deform_psroi_pool", ours, data, offset), expected)


def test_without_offsets_it_is_mmcvs_roi_align(on_mmcv):
    data, rois, offset = case()
    rois = rois[6:]
    expected = on_mmcv(with_gradients, lambda x: RoIAlign(SIZE, SCALE)(x, rois), data)
    for still in (None, torch.zeros_like(offset[6:])):
        got = on_roikit("deform_psroi_pool", lambda x, still=still: pool(x, rois, still), data)
        assert_same(got, expected)


def test_an_offset_that_is_not_finite_reaches_only_its_bin():
    data, rois, offset = case()
    expected = pool(data, rois, offset)
    offset[0, 0, 1, 1] = math.inf
    offset[1, 1, 0, 0] = -1e30
    offset[2, 0, 2, 0] = math.nan
    expected[0, :, 1, 1] = 0
    expected[1, :, 0, 0] = 0
    expected[2, :, 2, 0] = math.nan
    result, *grads = with_gradients(lambda x, shift: pool(x, rois, shift), data, offset)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert all(grad.isfinite().all() for grad in grads)


def test_bad_arguments_are_named():
    data, rois, offset = case()
    with pytest.raises(RuntimeError, match=r"offset: has shape \(11, 2, 3, 2\)"):
        pool(data, rois, offset[1:])
    rois[7, 2] = math.nan
    with pytest.raises(RuntimeError, match=r"rois.*\b7\b"):
        pool(data, rois, offset)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_layer_learns_its_offsets(autocast):
    data, rois, _ = case()
    layer = ModulatedDeformRoIPoolPack(SIZE, 5, 8, SCALE)
    with torch.autocast("cpu", enabled=autocast):
        result = layer(data, rois)
    assert_same([result], [pool(data, rois, None) / 2])
    result.square().sum().backward()
    assert layer.offset_fc[-1].weight.grad.any()
