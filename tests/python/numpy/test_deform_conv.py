"""The arguments and results of the array API's deformable convolution."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import roikit
from support import noise_like
from support_deform_conv import conv_inputs

ARRAYS = conv_inputs()
RESULT = roikit.deform_conv2d(**ARRAYS)
GRAD = noise_like(RESULT)
GRADS = roikit.deform_conv2d_backward(GRAD, **ARRAYS)


def test_lists_and_a_known_value():
    # Halfway between the two pixels, times a weight of 10, plus a bias of 1.
    offset = [[[[0, 0]], [[0.5, 0.5]]]]
    result = roikit.deform_conv2d([[[[2, 4]]]], offset, [[[[10]]]], [1])
    assert result.tolist() == [[[[31, 21]]]]


def test_nhwc_applies_to_all_but_the_weight_and_the_bias():
    def nhwc(array, name=None):
        return array if name in ("weight", "bias") else array.transpose(0, 2, 3, 1).copy()

    arrays = {name: nhwc(array, name) for name, array in ARRAYS.items()}
    assert_array_equal(roikit.deform_conv2d(**arrays, layout="NHWC"), nhwc(RESULT))
    grads = roikit.deform_conv2d_backward(nhwc(GRAD), **arrays, layout="NHWC")
    for name, expected in GRADS.items():
        assert_array_equal(grads[name], nhwc(expected, name))


def test_each_result_has_the_dtype_of_its_input():
    arrays = {**ARRAYS, "data": ARRAYS["data"].astype(np.float16)}
    arrays["mask"] = arrays["mask"].astype(np.float64)
    result = roikit.deform_conv2d(**arrays)
    assert result.dtype == np.float16
    for name, grad in roikit.deform_conv2d_backward(result, **arrays).items():
        assert (grad.shape, grad.dtype) == (arrays[name].shape, arrays[name].dtype)


@pytest.mark.parametrize("wrt", ["bias", ("mask", "data"), []])
def test_only_the_gradients_asked_for(wrt):
    grads = roikit.deform_conv2d_backward(GRAD, **ARRAYS, wrt=wrt)
    assert list(grads) == ([wrt] if isinstance(wrt, str) else list(wrt))
    for name, grad in grads.items():
        assert_array_equal(grad, GRADS[name])


def test_out_and_accumulate():
    out = np.ones_like(RESULT)
    assert roikit.deform_conv2d(**ARRAYS, out=out, accumulate=True) is out
    assert_array_equal(out, RESULT + 1)
    outs = {name: np.ones_like(ARRAYS[name]) for name in ("offset", "bias")}
    grads = roikit.deform_conv2d_backward(GRAD, **ARRAYS, out=outs, accumulate=True)
    assert grads.keys() == outs.keys()
    for name, out in outs.items():
        assert grads[name] is out
        assert_array_equal(out, GRADS[name] + 1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"stride": 0}, ValueError, "stride"),
        ({"padding": -1}, ValueError, "padding"),
        ({"dilation": 1.5}, TypeError, "dilation"),
        ({"padding": 1}, ValueError, r"offset: .*\[2, 36, 5, 7\].*\[2, 36, 7, 9\]"),
        ({"offset": None}, TypeError, "offset"),
        ({"weight": ARRAYS["weight"][0]}, ValueError, "weight"),
        ({"bias": np.arange(4)}, TypeError, "bias"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        roikit.deform_conv2d(**{**ARRAYS, **changes})
    with pytest.raises(error, match=message):
        roikit.deform_conv2d_backward(GRAD, **{**ARRAYS, **changes})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"wrt": ["input"]}, ValueError, "wrt: names 'input'"),
        ({"wrt": 1}, TypeError, "wrt"),
        ({"wrt": "mask", "mask": None}, ValueError, "wrt: names 'mask'"),
        ({"wrt": "mask", "out": {"data": GRADS["data"]}}, ValueError, "out: names 'data'"),
        ({"out": GRADS["data"]}, TypeError, "out"),
        ({"out": {"data": ARRAYS["data"]}}, ValueError, "grad_data: overlaps data"),
        ({"accumulate": True}, ValueError, "accumulate"),
    ],
)
def test_bad_requests_for_gradients(changes, error, message):
    with pytest.raises(error, match=message):
        roikit.deform_conv2d_backward(GRAD, **{**ARRAYS, **changes})
