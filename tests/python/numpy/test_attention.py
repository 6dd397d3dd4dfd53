"""Multi-scale deformable attention on arrays. tests/python/transformers has its oracle."""

import numpy as np
import pytest

import roikit
from support import assert_close, noise_like
from support_attention import NAMES, inputs

forward = roikit.multi_scale_deformable_attention
backward = roikit.multi_scale_deformable_attention_backward
ARRAYS = inputs(dtype=np.float64)
GRAD = noise_like(forward(*ARRAYS))


def test_lists_and_a_point_between_two_pixels():
    arrays = ([[[[2.0]], [[6.0]]]], [(1, 2)], [[[[[[0.375, 0.5]]]]]], [[[[[3.0]]]]])
    assert forward(*arrays).tolist() == [[[9]]]
    grads = {name: grad.ravel().tolist() for name, grad in backward([[[1.0]]], *arrays).items()}
    assert grads == {
        "value": [2.25, 0.75],
        "sampling_locations": [24, -9],
        "attention_weights": [3],
    }


@pytest.mark.parametrize("name", ["value", "sampling_locations", "attention_weights"])
def test_a_gradient_by_itself_is_the_slope_of_the_result(name):
    given = dict(zip(NAMES, ARRAYS))
    grads = backward(GRAD, **given, wrt=name)
    assert list(grads) == [name]
    step = 1e-7 * noise_like(given[name])
    above, below = (forward(**{**given, name: given[name] + sign * step}) for sign in (1, -1))
    assert np.vdot(above - below, GRAD) / 2 == pytest.approx(np.vdot(grads[name], step), rel=1e-6)


def test_results_are_written_or_added_to_arrays_of_any_strides():
    turned = [np.asfortranarray(array) for array in ARRAYS]
    out = np.full_like(GRAD, np.nan, order="F")
    assert forward(*turned, out=out) is out
    assert_close(forward(*ARRAYS, out=out, accumulate=True), 2 * forward(*ARRAYS))
    expected = backward(GRAD, *ARRAYS)
    outs = {name: np.ones_like(grad, order="F") for name, grad in expected.items()}
    backward(GRAD, *turned, out=outs, accumulate=True)
    for name, grad in outs.items():
        assert_close(grad, expected[name] + 1)


def test_a_half_value_keeps_float32_locations():
    value, *rest = inputs()
    half = value.astype(np.float16)
    expected = forward(half.astype(np.float32), *rest).astype(np.float16)
    assert forward(half, *rest).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"spatial_shapes": [(6, 7), (3, 4), (2, 2)]}, ValueError, "to 58 pixels, expected the 56"),
        ({"spatial_shapes": ARRAYS[1] * 1.0}, TypeError, "spatial_shapes: has dtype float64"),
        ({"sampling_locations": ARRAYS[3]}, ValueError, "sampling_locations: expected 6 dim"),
        ({"attention_weights": ARRAYS[3][:1]}, ValueError, "attention_weights: has shape"),
        ({"out": GRAD[0]}, ValueError, r"out: expected \(2, 5, 34\)"),
    ],
)
def test_an_error_names_the_argument(changes, error, message):
    with pytest.raises(error, match=message):
        forward(**{**dict(zip(NAMES, ARRAYS)), **changes})


def test_the_shapes_have_no_gradient():
    with pytest.raises(ValueError, match="wrt: names 'spatial_shapes'"):
        backward(GRAD, *ARRAYS, wrt="spatial_shapes")
