"""Rotated boxes in the array API. Their values are compared with Caffe2's in that host's tests."""

import numpy as np
import pytest

import roikit
from support import assert_close, inputs, rotated

DATA, ROIS = inputs(dtype=np.float64)
SAMPLING = {"spatial_scale": 0.5, "sampling_ratio": 2, "aligned": True}


def test_an_upright_rotated_box_is_an_ordinary_one():
    upright = rotated(ROIS[1::3]) * [1, 1, 1, 1, 1, 0]
    expected = roikit.roi_align(DATA, ROIS[1::3], (3, 2), **SAMPLING)
    assert_close(roikit.roi_align_rotated(DATA, upright, (3, 2), **SAMPLING), expected)


def test_an_empty_list_is_no_boxes():
    assert roikit.roi_align_rotated(DATA, [], 2).shape == (0, 5, 2, 2)


def test_boxes_without_an_angle_are_refused():
    with pytest.raises(ValueError, match=r"rois.*degrees"):
        roikit.roi_align_rotated(DATA, ROIS[:, 1:], 2)
