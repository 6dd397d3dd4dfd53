"""Deformable pooling's array API. Its values are compared with MXNet's in that host's tests."""

import numpy as np
import pytest

import roikit
from support import assert_close, noise_like
from support_deform_pool import SETTINGS, pool_inputs

DATA, ROIS, OFFSET = pool_inputs()


def forward(data=DATA, rois=ROIS, offset=OFFSET, size=(4, 3), **more):
    return roikit.deform_psroi_pool(data, rois, offset, size, 0.5, **{**SETTINGS, **more})


GRAD = noise_like(forward())


def backward(grad=GRAD, data=DATA, rois=ROIS, offset=OFFSET, **more):
    return roikit.deform_psroi_pool_backward(grad, data, rois, offset, 0.5, **SETTINGS, **more)


def test_an_offset_is_x_then_y_in_units_of_the_box():
    data = np.add.outer(10 * np.arange(8.0), np.arange(8.0))[None, None]
    offset = [[[[1, 0], [0, 0]], [[0, 2], [0, 0]]]]
    settings = {"sample_per_part": 2, "trans_std": 0.25}
    output = roikit.deform_psroi_pool(data, [[0, 1, 1, 4, 4]], offset, 2, **settings)
    assert output.tolist() == [[[[12, 33], [31, 33]]]]


def test_no_offsets_move_nothing():
    assert_close(forward(offset=None), forward(offset=0 * OFFSET))
    grads = backward(offset=None)
    assert list(grads) == ["data"]
    assert_close(grads["data"], backward(offset=0 * OFFSET)["data"])


def test_offsets_need_a_trans_std_which_may_be_zero():
    arguments = (DATA, ROIS, OFFSET)
    unmoved = roikit.deform_psroi_pool(DATA, ROIS, None, 3)
    assert_close(roikit.deform_psroi_pool(*arguments, 3, trans_std=0), unmoved)
    with pytest.raises(ValueError, match=r"^trans_std: is not set"):
        roikit.deform_psroi_pool(*arguments, 3)
    with pytest.raises(ValueError, match=r"^trans_std: is not set"):
        roikit.deform_psroi_pool_backward(unmoved, *arguments)


def test_spare_rows_of_offsets_get_zeros():
    longer = np.concatenate([OFFSET, OFFSET])
    assert_close(forward(offset=longer), forward())
    expected = np.concatenate([backward()["offset"], 0 * OFFSET])
    assert_close(backward(offset=longer)["offset"], expected)


def test_nhwc():
    grad, data, offset = (each.transpose(0, 2, 3, 1).copy() for each in (GRAD, DATA, OFFSET))
    assert_close(forward(data, offset=offset, layout="NHWC").transpose(0, 3, 1, 2), forward())
    grads = backward(grad, data, offset=offset, layout="NHWC")
    for name, expected in backward().items():
        assert_close(grads[name].transpose(0, 3, 1, 2), expected)


def test_outputs_are_chosen_and_added_to():
    out = np.ones_like(GRAD)
    assert forward(out=out, accumulate=True) is out
    assert_close(out, forward() + 1)
    for name, expected in backward().items():
        assert list(backward(wrt=name)) == [name]
        out = np.ones_like(expected)
        assert backward(out={name: out}, accumulate=True)[name] is out
        assert_close(out, expected + 1)


def test_each_gradient_has_the_dtype_of_its_input():
    grads = backward(GRAD.astype(np.float16), DATA.astype(np.float16))
    assert (grads["data"].dtype, grads["offset"].dtype) == (np.float16, np.float32)


def test_no_boxes():
    assert forward(rois=[], offset=OFFSET[:0]).shape == (0, 4, 4, 3)
    assert not any(grad.any() for grad in backward(GRAD[:0], rois=[]).values())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: forward(offset=OFFSET[:5]), ValueError, r"offset: has shape \[5, 4, 3, 3\]"),
        (lambda: forward(offset="x"), TypeError, "offset"),
        (lambda: forward(output_dim=5), ValueError, "16 channels, expected output_dim"),
        (lambda: forward(group_size=-1), ValueError, "group_size"),
        (lambda: forward(part_size=1.5), TypeError, "part_size"),
        (lambda: forward(rois=ROIS + np.float32(2)), ValueError, "rois: row 0"),
        (lambda: backward(offset=None, wrt="offset"), ValueError, "wrt: names 'offset'"),
        (lambda: backward(GRAD[:, :2]), ValueError, "grad_output"),
    ],
)
def test_an_error_names_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("samples", [2, 0, -1])
def test_an_aligned_bin_is_roi_aligns_on_a_shifted_box(samples):
    data, rois = np.float64(DATA), np.array([[1, 2.3, 3.1, 14.6, 12.2]])
    offset = np.broadcast_to(np.reshape([0.5, -1.0], (1, 2, 1, 1)), (1, 2, 3, 2))
    shifted = rois + np.append(0, np.tile(0.25 * (rois[0, 3:] - rois[0, 1:3]) * [0.5, -1], 2))
    settings = {"sample_per_part": samples, "trans_std": 0.25, "aligned": True}
    still = {"spatial_scale": 0.5, "sampling_ratio": samples, "aligned": True}
    output = roikit.deform_psroi_pool(data, rois, offset, (3, 2), 0.5, **settings)
    assert_close(output, roikit.roi_align(data, shifted, (3, 2), **still))
    grads = roikit.deform_psroi_pool_backward(output, data, rois, offset, 0.5, **settings)
    assert_close(grads["data"], roikit.roi_align_backward(output, shifted, data.shape, **still))
