"""Crops, maxima, rotated boxes and box gradients inside MXNet, against the array API."""

import mxnet as mx
import numpy as np
import pytest

import roikit
from roikit.mxnet import CropAndResize, ROIAlign, ROIAlignRotated
from support import assert_close, crops, inputs, noise_like, rotated

DATA, ROIS = inputs()
_, BOXES, INDICES = crops()
TURNED, SIZE, SHAPE = rotated(ROIS), (3, 2), DATA.shape
CROP = {"method": "nearest", "extrapolation_value": -1.5}
GRAD = noise_like(roikit.roi_align(DATA, ROIS, SIZE))


def maximum(mode):
    return (
        lambda *arrays: ROIAlign(*arrays, SIZE, mode=mode),
        [DATA, ROIS],
        roikit.roi_align(DATA, ROIS, SIZE, mode=mode),
        [roikit.roi_align_backward(GRAD, ROIS, SHAPE, mode=mode, data=DATA), 0 * ROIS],
    )


# The operator, its inputs, its result and each input's gradient.
CASES = {
    "max": maximum("max"),
    "onnx_max": maximum("onnx_max"),
    "rois_gradient": (
        lambda *arrays: ROIAlign(*arrays, SIZE, rois_gradient=True),
        [DATA, ROIS],
        roikit.roi_align(DATA, ROIS, SIZE),
        [
            roikit.roi_align_backward(GRAD, ROIS, SHAPE),
            roikit.roi_align_backward_rois(GRAD, DATA, ROIS),
        ],
    ),
    "rotated": (
        lambda *arrays: ROIAlignRotated(*arrays, SIZE, 0.5, 2, aligned=True),
        [DATA, TURNED],
        roikit.roi_align_rotated(DATA, TURNED, SIZE, 0.5, 2, aligned=True),
        [roikit.roi_align_rotated_backward(GRAD, TURNED, SHAPE, 0.5, 2, aligned=True), 0 * TURNED],
    ),
    "crop": (
        lambda *arrays: CropAndResize(*arrays, SIZE, **CROP),
        [DATA, BOXES, INDICES.astype(np.float32)],
        roikit.crop_and_resize(DATA, BOXES, INDICES, SIZE, **CROP),
        [
            roikit.crop_and_resize_backward(GRAD, BOXES, INDICES, SHAPE, method="nearest"),
            roikit.crop_and_resize_backward_boxes(GRAD, DATA, BOXES, INDICES),
            np.zeros(6, np.float32),
        ],
    ),
}


@pytest.mark.parametrize("operator, given, result, grads", CASES.values(), ids=CASES)
@pytest.mark.parametrize("req", ["write", "add"])
@pytest.mark.parametrize("hybrid", [False, True])
def test_both_directions(hybrid, req, operator, given, result, grads):
    block = mx.gluon.nn.HybridLambda(lambda F, *arrays: operator(*arrays))
    block.hybridize(hybrid)
    arrays = [mx.nd.array(each) for each in given]
    for array in arrays:
        array.attach_grad(req)
        array.grad[:] = 1
    with mx.autograd.record():
        output = block(*arrays)
    output.backward(mx.nd.array(GRAD))
    assert_close(output.asnumpy(), result)
    # A constant input passes through MXNet's BlockGrad or Cast, which may ignore "add".
    for array, grad in zip(arrays, grads):
        if grad.any() or req == "write":
            assert_close(array.grad.asnumpy(), grad + (req == "add"))


@pytest.mark.parametrize("kind", [mx.nd, mx.np], ids=["nd", "np"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
def test_an_integer_image_gives_float32(kind, dtype):
    image = (DATA * 40 % 256).astype(np.uint8).astype(dtype)
    arrays = [kind.array(each, dtype=each.dtype) for each in (image, BOXES, INDICES)]
    assert_close(
        CropAndResize(*arrays, 2).asnumpy(), roikit.crop_and_resize(image, BOXES, INDICES, 2)
    )


def test_a_bad_attribute_of_the_raw_operator_is_named():
    roikit.mxnet.load()
    with pytest.raises(mx.MXNetError, match="mode: expected avg or max or onnx_max, got 'mean'"):
        mx.sym.roikit_ROIAlign(mx.sym.var("data"), mx.sym.var("rois"), pooled_size=2, mode="mean")
