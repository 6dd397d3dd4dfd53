"""The maximum modes and the gradient of the boxes, in the array API."""

import numpy as np
import pytest

import roikit
from support import assert_close, inputs

DATA, ROIS = inputs(dtype=np.float64)


@pytest.mark.parametrize("sign, results", [(1, [2.5, 3.25, 2.25]), (-1, [-2.5, -1.75, -0.0625])])
def test_the_three_modes(sign, results):
    data = sign * np.float32([[[[1, 2], [3, 4]]]])
    for mode, result in zip(["avg", "max", "onnx_max"], results):
        assert roikit.roi_align(data, [[0, 0, 1, 1]], 1, 1, 2, mode=mode).item() == result


def test_the_gradient_of_rois_follows_a_ramp():
    ramp = np.broadcast_to(np.add.outer(10.0 * np.arange(8), np.arange(8)), (1, 3, 8, 8))
    # The mean is the value at the center, which moves half as far as an edge.
    arguments = (
        np.ones((1, 2, 2, 3)),
        ramp.transpose(0, 2, 3, 1),
        np.float32([[0, 3, 3, 9, 11]]),
        0.5,
    )
    expected = np.float32([[0, 3, 30, 3, 30]])
    assert_close(roikit.roi_align_backward_rois(*arguments, layout="NHWC"), expected)


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: roikit.roi_align(DATA, ROIS, 2, mode="mean"), ValueError, "mode.*'mean'"),
        (
            lambda: roikit.roi_align_backward(np.ones((6, 5, 2, 2)), ROIS, DATA.shape, mode="max"),
            ValueError,
            "data: is missing",
        ),
    ],
)
def test_a_bad_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
