"""The array API's crops. Their values are compared with TensorFlow's in that host's tests."""

import numpy as np
import pytest

import roikit
from support import assert_close, crops, inputs

DATA, _ = inputs(dtype=np.float64)
_, BOXES, INDICES = crops(dtype=np.float64)


def test_crops_take_lists_and_uint8_and_any_integer_indices():
    ramp = np.broadcast_to(np.arange(7, dtype=np.uint8), (1, 1, 7, 7))
    for indices in [[0], np.uint8([0]), np.int64([0])]:
        crop = roikit.crop_and_resize(ramp, [[0, 0, 1 / 3, 1 / 3]], indices, 3)
        assert_close(crop, np.float32([[[[0, 1, 2]] * 3]]))
    assert roikit.crop_and_resize(ramp, [], [], (2, 3)).shape == (0, 1, 2, 3)


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: roikit.crop_and_resize(DATA, BOXES, INDICES, 2, method=1), ValueError, "method"),
        (lambda: roikit.crop_and_resize(DATA, BOXES, INDICES, 0), ValueError, "crop_size"),
        (lambda: roikit.crop_and_resize(DATA, BOXES, [0], 2), ValueError, "box_indices"),
        (lambda: roikit.crop_and_resize(DATA, BOXES, [0.5] * 6, 2), TypeError, "box_indices"),
    ],
)
def test_a_bad_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
