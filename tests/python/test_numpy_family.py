"""Crops, maxima, rotated boxes and box gradients in the array API."""

import numpy as np
import pytest

import roikit
from support import ROOT, assert_close, crops, inputs, noise_like, rotated, run_python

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


@pytest.mark.parametrize("sign, results", [(1, [2.5, 3.25, 2.25]), (-1, [-2.5, -1.75, -0.0625])])
def test_the_three_modes(sign, results):
    data = sign * np.float32([[[[1, 2], [3, 4]]]])
    for mode, result in zip(["avg", "max", "onnx_max"], results):
        assert roikit.roi_align(data, [[0, 0, 1, 1]], 1, 1, 2, mode=mode).item() == result


def test_an_upright_rotated_box_is_an_ordinary_one():
    upright = rotated(ROIS[1::3]) * [1, 1, 1, 1, 1, 0]
    expected = roikit.roi_align(DATA, ROIS[1::3], (3, 2), **SAMPLING)
    assert_close(roikit.roi_align_rotated(DATA, upright, (3, 2), **SAMPLING), expected)


def test_the_gradient_of_rois_follows_a_ramp():
    ramp = np.broadcast_to(np.add.outer(10.0 * np.arange(8), np.arange(8)), (1, 3, 8, 8))
    # The mean is the value at the center, which moves half as far as an edge.
    arguments = (np.ones((1, 2, 2, 3)), nhwc(ramp), np.float32([[0, 3, 3, 9, 11]]), 0.5)
    expected = np.float32([[0, 3, 30, 3, 30]])
    assert_close(roikit.roi_align_backward_rois(*arguments, layout="NHWC"), expected)


def test_crops_take_lists_and_uint8_and_any_integer_indices():
    ramp = np.broadcast_to(np.arange(7, dtype=np.uint8), (1, 1, 7, 7))
    for indices in [[0], np.uint8([0]), np.int64([0])]:
        crop = roikit.crop_and_resize(ramp, [[0, 0, 1 / 3, 1 / 3]], indices, 3)
        assert_close(crop, np.float32([[[[0, 1, 2]] * 3]]))
    assert roikit.crop_and_resize(ramp, [], [], (2, 3)).shape == (0, 1, 2, 3)
    assert roikit.roi_align_rotated(DATA, [], 2).shape == (0, 5, 2, 2)


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: roikit.roi_align(DATA, ROIS, 2, mode="mean"), ValueError, "mode.*'mean'"),
        (
            lambda: roikit.roi_align_backward(np.ones((6, 5, 2, 2)), ROIS, DATA.shape, mode="max"),
            ValueError,
            "data: is missing",
        ),
        (lambda: roikit.roi_align_rotated(DATA, ROIS[:, 1:], 2), ValueError, "rois.*degrees"),
        (lambda: roikit.crop_and_resize(DATA, BOXES, INDICES, 2, method=1), ValueError, "method"),
        (lambda: roikit.crop_and_resize(DATA, BOXES, INDICES, 0), ValueError, "crop_size"),
        (lambda: roikit.crop_and_resize(DATA, BOXES, [0], 2), ValueError, "box_indices"),
        (lambda: roikit.crop_and_resize(DATA, BOXES, [0.5] * 6, 2), TypeError, "box_indices"),
    ],
)
def test_a_bad_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_picture_of_coordinates_is_current():
    drawn = run_python(ROOT / "docs/coordinates.py")
    assert drawn.stdout == (ROOT / "docs/coordinates.svg").read_text(), drawn.stderr
