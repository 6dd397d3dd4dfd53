"""The GPU paths of the Python package and the MXNet library, on device 1 of the stand-in."""

import ctypes as c
from pathlib import Path

import numpy as np
import pytest

import roikit

CUDA, DEVICE = 2, 1
DATA = np.random.default_rng(0).standard_normal((2, 8, 9, 11), dtype=np.float32)
ROIS = np.array([[1, 0.5, 1, 7, 8], [0, -2, 3, 6, 12]], np.float32)
POOLED = roikit.roi_align(DATA, ROIS, 3)
GRAD = roikit.roi_align_backward(POOLED, ROIS, DATA.shape)

capsule_pointer = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(
    ("PyCapsule_GetPointer", c.pythonapi)
)


class OnGpu:
    """A DLPack producer. The stand-in's memory is the host's, so `values` can look into it."""

    def __init__(self, values):
        self.values, self.streams = values.copy(), []

    def __dlpack_device__(self):
        return CUDA, DEVICE

    def __dlpack__(self, *, stream=None):
        self.streams.append(stream)
        capsule = self.values.__dlpack__()
        device = capsule_pointer(capsule, b"dltensor") + c.sizeof(c.c_void_p)
        (c.c_int32 * 2).from_address(device)[:] = self.__dlpack_device__()
        return capsule


def blank(like):
    return OnGpu(np.full_like(like, np.nan))


def assert_arrives(driver, stream, array, wanted):
    """The call has not waited, and its work is on `stream`."""
    assert np.isnan(array.values).all()
    assert driver.cuStreamSynchronize(stream) == 0
    np.testing.assert_allclose(array.values, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())


def test_dlpack_arrays_use_the_stream_that_their_producer_is_told(driver, context):
    data, rois, pooled, grad = OnGpu(DATA), OnGpu(ROIS), blank(POOLED), blank(DATA)
    assert roikit.roi_align(data, rois, 3, out=pooled) is pooled
    assert data.streams == rois.streams == pooled.streams == [1]
    assert_arrives(driver, c.c_void_p(1), pooled, POOLED)
    roikit.roi_align_backward(pooled, rois, DATA.shape, out=grad)
    assert_arrives(driver, c.c_void_p(1), grad, GRAD)
    assert roikit.info()["gpu"].startswith("available: 2 device")


def test_dlpack_arrays_use_the_stream_of_the_enclosing_block(driver, context):
    stream = c.c_void_p()
    assert driver.cuStreamCreate(c.byref(stream), 0) == 0
    data, rois, pooled = OnGpu(DATA), OnGpu(ROIS), blank(POOLED)
    with roikit.cuda_stream(stream.value):
        roikit.roi_align(data, rois, 3, out=pooled)
    assert data.streams == rois.streams == pooled.streams == [stream.value]
    assert_arrives(driver, stream, pooled, POOLED)


def test_an_argument_that_is_not_on_the_gpu_is_named(driver):
    with pytest.raises(TypeError, match="out: required"):
        roikit.roi_align(OnGpu(DATA), OnGpu(ROIS), 3)
    with pytest.raises(ValueError, match="rois: is on cpu, expected cuda:1"):
        roikit.roi_align(OnGpu(DATA), ROIS, 3, out=blank(POOLED))


def array_of(kind, items):
    return (kind * len(items))(*items)


def as_mxnet_passes(arrays):
    values, count = [array.values for array in arrays], len(arrays)
    return (
        array_of(c.POINTER(c.c_int64), [array_of(c.c_int64, v.shape) for v in values]),
        array_of(c.c_int, [v.ndim for v in values]),
        array_of(c.c_void_p, [v.ctypes.data for v in values]),
        array_of(c.c_int, [0] * count),
        None,
        array_of(c.c_char_p, [b"gpu"] * count),
        array_of(c.c_int, [DEVICE] * count),
        count,
    )


def test_the_mxnet_library_runs_on_the_stream_it_is_given(driver, context):
    """MXNet's GPU build needs a real driver, so its calls to the library are made here."""
    library = c.CDLL(str(Path(roikit.get_library()).with_name("libroikit_mxnet.so")))
    fields = [c.c_void_p() for _ in range(16)]
    library._opRegGet(0, *map(c.byref, fields))
    stream = c.c_void_p()
    assert driver.cuStreamCreate(c.byref(stream), 1) == 0

    def compute(contexts, kernels, inputs, outputs):
        index = c.cast(contexts, c.POINTER(c.c_char_p))[:2].index(b"gpu")
        kernel = c.c_void_p(c.cast(kernels, c.POINTER(c.c_void_p))[index])
        attributes = (array_of(c.c_char_p, [b"pooled_size"]), array_of(c.c_char_p, [b"(3, 3)"]), 1)
        arrays = (*as_mxnet_passes(inputs), *as_mxnet_passes(outputs))
        rest = (*[None] * 4, stream, *[None] * 14)
        assert library._opCallFCompute(kernel, *attributes, *arrays, *rest) == 1

    data, rois, pooled = OnGpu(DATA), OnGpu(ROIS), blank(POOLED)
    compute(*fields[2:4], [data, rois], [pooled])
    assert_arrives(driver, stream, pooled, POOLED)
    grads = [blank(DATA), blank(ROIS)]
    compute(*fields[5:7], [pooled, data, rois, pooled], grads)
    assert_arrives(driver, stream, grads[0], GRAD)
    assert not grads[1].values.any()
