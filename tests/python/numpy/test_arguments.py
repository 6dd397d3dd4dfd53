"""The forms in which every array function takes its arguments, and how it refuses others."""

import tracemalloc

import numpy as np
import pytest

import roikit
from support import assert_close, crops, inputs, noise_like, rotated
from support_deform_conv import conv_inputs

DATA, ROIS = inputs((2, 4, 11, 13))
TURNED, INDICES = rotated(ROIS), crops()[2]
BOXES = ROIS[:, 1:] / 10
CONV = conv_inputs(DATA.shape)
SCALES = [1, 0.5]

# Each operator's boxes, and its forward and backward calls.
POOLINGS = {
    "roi_align": (
        ROIS,
        lambda data, rois, size=2, **k: roikit.roi_align(data, rois, size, **k),
        lambda grad, rois, shape: roikit.roi_align_backward(grad, rois, shape),
    ),
    "rotated": (
        TURNED,
        lambda data, rois, size=2, **k: roikit.roi_align_rotated(data, rois, size, **k),
        lambda grad, rois, shape: roikit.roi_align_rotated_backward(grad, rois, shape),
    ),
    "pyramid": (
        ROIS,
        lambda data, rois, size=2, **k: roikit.multi_scale_roi_align([data], rois, size, [1], **k),
        lambda grad, rois, shape: roikit.multi_scale_roi_align_backward(grad, rois, [shape], [1])[
            0
        ],
    ),
    "deformable": (
        ROIS,
        lambda data, rois, size=2, **k: roikit.deform_psroi_pool(data, rois, None, size, **k),
        lambda grad, rois, shape: roikit.deform_psroi_pool_backward(
            grad, np.broadcast_to(grad.dtype.type(0), shape), rois, None
        )["data"],
    ),
    "crop": (
        BOXES,
        lambda data, rois, size=2, **k: roikit.crop_and_resize(data, rois, INDICES, size, **k),
        lambda grad, rois, shape: roikit.crop_and_resize_backward(grad, rois, INDICES, shape),
    ),
}


def each_pooling(*but):
    cases = {name: case for name, case in POOLINGS.items() if name not in but}
    return pytest.mark.parametrize(("rois", "forward", "backward"), cases.values(), ids=cases)


class Producer:
    """Offers an array through DLPack alone."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


class OldProducer(Producer):
    """Knows no version of DLPack."""

    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


def read_only(array):
    return Producer(np.broadcast_to(array, array.shape))


@each_pooling()
@pytest.mark.parametrize("producer", [Producer, OldProducer])
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_dlpack_arrays_of_both_versions(rois, forward, backward, producer, dtype):
    rois = np.asfortranarray(rois.astype(dtype))
    expected = forward(DATA, rois)
    out = np.full_like(expected, np.nan)
    forward(producer(DATA), producer(rois), out=producer(out))
    assert_close(out, expected)


@each_pooling()
def test_read_only_dlpack_arrays_are_read_and_never_written(rois, forward, backward):
    rois = rois.astype(np.int64)
    expected = forward(DATA, rois)
    if np.lib.NumpyVersion(np.__version__) < "2.1.0":  # It cannot share a read-only array.
        with pytest.raises(TypeError, match=r"^rois|^boxes"):
            forward(DATA, read_only(rois))
        return
    assert_close(forward(read_only(DATA), read_only(rois)), expected)
    out = np.zeros_like(expected)
    with pytest.raises(ValueError, match="out: is read-only"):
        forward(DATA, rois, out=read_only(out))
    assert not out.any()


@each_pooling("crop")
@pytest.mark.parametrize("empty", [[], np.array([]), np.int32([]), Producer(np.array([]))])
def test_an_empty_vector_is_no_boxes(rois, forward, backward, empty):
    result = forward(DATA, empty)
    assert result.shape == (0, 4, 2, 2)
    assert_close(backward(result, empty, DATA.shape), np.zeros_like(DATA))


def test_empty_vectors_of_crops_indices_and_levels():
    empty = np.array([])
    result = roikit.crop_and_resize(DATA, empty, empty, 2)
    assert result.shape == (0, 4, 2, 2)
    assert not roikit.crop_and_resize_backward(result, empty, empty, DATA.shape).any()
    assert roikit.crop_and_resize_backward_boxes(result, DATA, empty, empty).shape == (0, 4)
    assert roikit.roi_align_backward_rois(result, DATA, empty).shape == (0, 5)
    assert roikit.multi_scale_roi_align([DATA], empty, 2, [1], levels=empty).shape == result.shape


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
@pytest.mark.parametrize("kind", ["int", "uint"])
def test_a_crop_of_integers_is_that_of_their_floats(kind, bits):
    limits = np.iinfo(f"{kind}{bits}")
    image = np.random.default_rng(0).integers(limits.min, limits.max, DATA.shape, limits.dtype)
    expected = roikit.crop_and_resize(np.float32(image), BOXES, INDICES, 3)
    assert_close(roikit.crop_and_resize(image, BOXES, INDICES, 3), expected)
    assert_close(roikit.crop_and_resize(Producer(image), BOXES, INDICES, 3), expected)
    grad = noise_like(expected)
    assert_close(
        roikit.crop_and_resize_backward_boxes(grad, image, BOXES, INDICES),
        roikit.crop_and_resize_backward_boxes(grad, np.float32(image), BOXES, INDICES),
    )


@each_pooling("crop")
def test_a_fractional_image_index_is_refused(rois, forward, backward):
    rois = rois.copy()
    rois[1, 0] = 0.5
    with pytest.raises(ValueError, match="rois: row 1"):
        forward(DATA, rois)


def assert_refused_early(call, error, words):
    """Before NumPy has been asked for as much as a megabyte."""
    tracemalloc.start()
    try:
        with pytest.raises(error, match=words):
            call()
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@each_pooling()
@pytest.mark.parametrize("size", [2, 2**14])
def test_wrong_tensors_are_named_before_a_result_is_allocated(rois, forward, backward, size):
    for data in (DATA > 0, Producer(DATA.astype(np.complex64))):
        assert_refused_early(lambda data=data: forward(data, rois, size), TypeError, "^data|^image")
    assert_refused_early(lambda: forward(DATA, rois[:, :3], size), ValueError, "^rois|^boxes")
    assert_refused_early(lambda: forward(DATA, rois > 0, size), TypeError, "^rois|^boxes")


@each_pooling("deformable")
def test_a_wrong_shape_is_named_before_its_gradient_is_allocated(rois, forward, backward):
    grad, shape = forward(DATA, rois), (2, 5, 2**17, 2**17)
    assert_refused_early(lambda: backward(grad, rois, shape), ValueError, "^grad_output: has shape")


def huge_convolution(**arrays):
    offset = np.broadcast_to(np.float32(0), (2, 18, 9 + 2**18, 11 + 2**18))
    return roikit.deform_conv2d(DATA, offset, CONV["weight"], padding=2**17, **arrays)


def pyramid(*maps, **options):
    return roikit.multi_scale_roi_align(maps, ROIS, 2**14, SCALES, **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: roikit.roi_align(np.int32(DATA), ROIS, 2**14), TypeError, "^data"),
        (lambda: roikit.roi_align(DATA, ROIS, 2, aligned=np.ones(2)), TypeError, "^aligned"),
        (lambda: roikit.crop_and_resize(DATA, BOXES, [[0], 1], 2), ValueError, "^box_indices"),
        (lambda: roikit.crop_and_resize(DATA, BOXES, [0], 2**14), ValueError, "^box_indices"),
        (lambda: pyramid(DATA, DATA[:1]), ValueError, r"^data\[1\]"),
        (lambda: pyramid(DATA, DATA, levels=[0]), ValueError, "^levels"),
        (lambda: roikit.deform_conv2d(**CONV, padding=2**17), ValueError, "^offset"),
        (lambda: roikit.deform_conv2d(**CONV, padding=2**30), ValueError, "^padding"),
        (
            lambda: roikit.deform_conv2d_backward(DATA, **CONV, padding=2**30),
            ValueError,
            "^padding",
        ),
        (
            lambda: roikit.roi_align(np.broadcast_to(DATA[:, :1], (2, 2**40, 11, 13)), ROIS, 2**14),
            ValueError,
            "^data: with these boxes",
        ),
        (lambda: huge_convolution(bias=np.zeros(3)), ValueError, "^bias"),
        (lambda: huge_convolution(mask=CONV["mask"]), ValueError, "^mask"),
        (lambda: roikit.deform_psroi_pool(DATA, ROIS, DATA, 2**14), ValueError, "^offset"),
        (
            lambda: roikit.deform_psroi_pool(DATA[:, :3], ROIS, None, 2**14, group_size=2),
            ValueError,
            "^data: has 3 channels.*group_size",
        ),
        (
            lambda: roikit.roi_align_backward(DATA, ROIS[:2], (2, 4, 2**17, 2**17), data=DATA),
            ValueError,
            "^data_shape",
        ),
    ],
)
def test_other_arguments_are_named_before_a_result_is_allocated(call, error, words):
    assert_refused_early(call, error, words)
