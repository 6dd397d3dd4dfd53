"""Each backward function of the array API is the adjoint of its forward function."""

import numpy as np
import pytest

import roikit
from support import assert_close, crops, inputs, noise_like, rotated

DATA, ROIS = inputs(dtype=np.float64)
_, BOXES, INDICES = crops(dtype=np.float64)
SAMPLING = {"spatial_scale": 0.5, "sampling_ratio": 2, "aligned": True}

# Each takes the map or the gradient, and options; backward takes the map too.
PAIRS = {
    "nearest crop": (
        lambda x, **o: roikit.crop_and_resize(x, BOXES, INDICES, (3, 2), method="nearest", **o),
        lambda g, x, **o: roikit.crop_and_resize_backward(
            g, BOXES, INDICES, x.shape, method="nearest", **o
        ),
    ),
    "rotated": (
        lambda x, **o: roikit.roi_align_rotated(x, rotated(ROIS), (3, 2), **SAMPLING, **o),
        lambda g, x, **o: roikit.roi_align_rotated_backward(
            g, rotated(ROIS), x.shape, **SAMPLING, **o
        ),
    ),
    "max": (
        lambda x, **o: roikit.roi_align(x, ROIS, (3, 2), mode="max", **o),
        lambda g, x, **o: roikit.roi_align_backward(g, ROIS, x.shape, mode="max", data=x, **o),
    ),
}


def nhwc(array):
    return array.transpose(0, 2, 3, 1).copy()


@pytest.mark.parametrize("forward, backward", PAIRS.values(), ids=PAIRS)
def test_backward_is_the_adjoint_in_either_layout_and_can_accumulate(forward, backward):
    result = forward(DATA)
    grad = noise_like(result)
    pulled = backward(grad, DATA)
    assert np.vdot(result, grad) == pytest.approx(np.vdot(pulled, DATA), rel=1e-10)
    for function, arguments, expected in [
        (forward, [DATA], result),
        (backward, [grad, DATA], pulled),
    ]:
        out = np.ones_like(nhwc(expected))
        assert function(*map(nhwc, arguments), layout="NHWC", out=out, accumulate=True) is out
        assert_close(out, nhwc(expected) + 1)
