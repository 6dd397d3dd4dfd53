"""The array API for pyramids, against one `roi_align` for each level."""

import numpy as np
import pytest

import roikit
from support import PYRAMID_SCALES as SCALES
from support import assert_close, noise_like, pyramid

MAPS, ROIS = pyramid()
SHAPES = [each.shape for each in MAPS]


def by_rule(canonical_scale=224, canonical_level=4):
    side = np.sqrt(np.prod(ROIS[:, 3:] - ROIS[:, 1:3], axis=1))
    return np.floor(canonical_level + np.log2(side / canonical_scale)).clip(2, 5) - 2


@pytest.mark.parametrize(
    ("options", "levels"),
    [
        ({}, by_rule()),
        ({"canonical_scale": 56, "canonical_level": 3}, by_rule(56, 3)),
        ({"levels": np.arange(24, dtype=np.uint8) % 3}, np.arange(24) % 3),
        ({"levels": [3] * 24}, np.full(24, 3)),
    ],
)
def test_each_box_is_pooled_from_its_level(options, levels):
    result = roikit.multi_scale_roi_align(MAPS, ROIS, (3, 2), SCALES, 2, aligned=True, **options)
    grad = noise_like(result)
    grads = roikit.multi_scale_roi_align_backward(
        grad, ROIS, SHAPES, SCALES, 2, aligned=True, **options
    )
    for level, (data, scale) in enumerate(zip(MAPS, SCALES)):
        rows = levels == level
        expected = roikit.roi_align(data, ROIS[rows], (3, 2), scale, 2, aligned=True)
        assert_close(result[rows], expected)
        back = roikit.roi_align_backward(grad[rows], ROIS[rows], data.shape, scale, 2, aligned=True)
        assert_close(grads[level], back)


@pytest.mark.parametrize(
    ("order", "nearest"), [([0, 1, 3], [0, 1, 2, 2]), ([3, 2, 1, 0], [3, 2, 1, 0])]
)
def test_maps_may_skip_a_level_or_come_in_any_order(order, nearest):
    arguments = ([MAPS[i] for i in order], ROIS, 2, [SCALES[i] for i in order])
    levels = np.take(nearest, by_rule().astype(int))
    assert set(by_rule()) == {0, 1, 2, 3}
    expected = roikit.multi_scale_roi_align(*arguments, levels=levels)
    assert_close(roikit.multi_scale_roi_align(*arguments), expected)


def test_nhwc_and_accumulation():
    maps = [each.transpose(0, 2, 3, 1).copy() for each in MAPS]
    expected = roikit.multi_scale_roi_align(MAPS, ROIS, 2, np.array(SCALES))
    out = np.ones((24, 2, 2, 3), np.float32)
    options = {"layout": "NHWC", "accumulate": True}
    assert roikit.multi_scale_roi_align(maps, ROIS, 2, SCALES, out=out, **options) is out
    assert_close(out.transpose(0, 3, 1, 2), expected + 1)

    grads = roikit.multi_scale_roi_align_backward(expected + 1, ROIS, SHAPES, SCALES)
    shapes = [each.shape for each in maps]
    roikit.multi_scale_roi_align_backward(out, ROIS, shapes, SCALES, out=maps, **options)
    for total, before, grad in zip(maps, MAPS, grads):
        assert_close(total.transpose(0, 3, 1, 2), before + grad)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"data": MAPS[:3]}, ValueError, "data: has 3 maps, expected 4"),
        ({"data": MAPS[0]}, TypeError, "data: expected a list"),
        ({"data": [*MAPS[:2], MAPS[2][:, :2], MAPS[3]]}, ValueError, r"data\[2\]: has shape"),
        ({"data": [*MAPS[:3], MAPS[3].astype("f8")]}, TypeError, r"data\[3\]: has dtype"),
        ({"spatial_scales": []}, ValueError, "spatial_scales: is empty"),
        ({"spatial_scales": [1, -1, 1, 1]}, ValueError, r"spatial_scales\[1\]: is -1"),
        ({"levels": [0] * 23 + [4]}, ValueError, "levels: row 23 is 4"),
        ({"levels": [0]}, ValueError, "levels: has shape"),
        ({"canonical_scale": 0}, ValueError, "canonical_scale"),
        ({"canonical_level": 2**40}, ValueError, "canonical_level"),
    ],
)
def test_refusals(change, error, message):
    out = np.ones((24, 3, 2, 2), np.float32)
    arguments = {"data": MAPS, "rois": ROIS, "pooled_size": 2, "spatial_scales": SCALES}
    with pytest.raises(error, match=message):
        roikit.multi_scale_roi_align(**{**arguments, **change}, out=out)
    assert (out == 1).all()
