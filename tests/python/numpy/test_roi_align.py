import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import roikit
from support import ROOT, assert_close, inputs, noise_like, run_python

DATA, ROIS = inputs()
POOLED = roikit.roi_align(DATA, ROIS, (3, 2))
GRAD = noise_like(POOLED)
GRAD_DATA = roikit.roi_align_backward(GRAD, ROIS, DATA.shape)


@pytest.mark.parametrize(("aligned", "first"), [(True, 8.25), (False, 13.75)])
def test_known_values_from_lists(aligned, first):
    data = [[[[10 * y + x for x in range(6)] for y in range(6)]]]
    result = roikit.roi_align(data, [[0, 1, 1, 3, 3]], 4, aligned=aligned)
    assert_close(result[0, 0, 0], first + 0.5 * np.arange(4))


def test_a_uint8_frame_gives_the_float32_result():
    frame = np.random.default_rng(0).integers(0, 256, DATA.shape, np.uint8)
    result = roikit.roi_align(frame, ROIS, (3, 2))
    assert result.dtype == np.float32
    assert np.array_equal(result, roikit.roi_align(frame.astype(np.float32), ROIS, (3, 2)))


def test_nhwc_orders_data_result_and_shape():
    data, grad = (np.ascontiguousarray(a.transpose(0, 2, 3, 1)) for a in (DATA, GRAD))
    result = roikit.roi_align(data, ROIS, (3, 2), layout="NHWC")
    back = roikit.roi_align_backward(grad, ROIS, data.shape, layout="NHWC")
    assert result.flags.c_contiguous and back.flags.c_contiguous
    assert_close(result.transpose(0, 3, 1, 2), POOLED)
    assert_close(back.transpose(0, 3, 1, 2), GRAD_DATA)


def in_a_record(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda a: a[::-1, ..., ::-1].copy()[::-1, ..., ::-1],
        lambda a: a.repeat(2, axis=-1)[..., ::2],
        lambda a: np.broadcast_to(a[:1], a.shape),
        lambda a: a.astype(a.dtype.newbyteorder()),
        in_a_record,
    ],
)
def test_any_storage_is_as_its_copy(view):
    views = [view(a) for a in (DATA, ROIS, GRAD)]
    data, rois, grad = (np.ascontiguousarray(a, np.float32) for a in views)
    assert_close(roikit.roi_align(*views[:2], 3), roikit.roi_align(data, rois, 3))
    assert_close(
        roikit.roi_align_backward(views[2], views[1], DATA.shape),
        roikit.roi_align_backward(grad, rois, DATA.shape),
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.float16, np.float64])
def test_boxes_of_any_type(dtype):
    rois = np.array([[1, 2, 3, 9, 8]])
    expected = roikit.roi_align(DATA, rois.astype(np.float32), 2)
    assert_close(roikit.roi_align(DATA, rois.astype(dtype), 2), expected)


def test_halves_are_the_float_result_rounded_once():
    half = DATA.astype(np.float16)
    result = roikit.roi_align(half, ROIS, 3)
    assert result.dtype == np.float16
    expected = roikit.roi_align(half.astype(np.float32), ROIS, 3).astype(np.float16)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda **k: roikit.roi_align(DATA, ROIS, (3, 2), **k), POOLED),
        (lambda **k: roikit.roi_align_backward(GRAD, ROIS, DATA.shape, **k), GRAD_DATA),
    ],
)
def test_out_and_accumulate(call, expected):
    out = np.full_like(expected, np.nan)
    assert call(out=out) is out
    assert_close(out, expected)
    call(out=out, accumulate=True)
    assert_close(out, 2 * expected)


def test_results_start_on_a_cache_line():
    results = [roikit.roi_align(DATA, ROIS, size) for size in range(1, 9)]
    assert all(r.ctypes.data % 64 == 0 and r.flags.writeable for r in results)


@pytest.mark.parametrize("rois", [[], np.empty((0, 5), np.float32)])
def test_no_boxes(rois):
    result = roikit.roi_align(DATA, rois, 2)
    assert result.shape == (0, 5, 2, 2)
    assert_close(roikit.roi_align_backward(result, rois, DATA.shape), np.zeros_like(DATA))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rois": [[2, 0, 0, 4, 4]] * 6}, ValueError, "row 0"),
        ({"rois": [[0, np.nan, 0, 4, 4]] * 6}, ValueError, "row 0"),
        ({"rois": [0, 0, 0, 4, 4]}, ValueError, "rois"),
        ({"rois": [[0, 0], [1]]}, ValueError, "rois"),
        ({"rois": ROIS[:, :3]}, ValueError, "rois"),
        ({"rois": None}, TypeError, "rois"),
        ({"data": DATA[0]}, ValueError, "data"),
        ({"data": DATA.astype(np.int32)}, TypeError, "data"),
        ({"data": DATA.astype(np.complex64)}, TypeError, "data"),
        ({"pooled_size": 0}, ValueError, "pooled_size"),
        ({"pooled_size": 2**40}, ValueError, "pooled_size"),
        ({"pooled_size": 2**70}, ValueError, "pooled_size"),
        ({"pooled_size": 2.5}, TypeError, "pooled_size"),
        ({"pooled_size": (1, 2, 3)}, ValueError, "pooled_size"),
        ({"spatial_scale": "1"}, TypeError, "spatial_scale"),
        ({"sampling_ratio": 257}, ValueError, "sampling_ratio"),
        ({"aligned": "False"}, TypeError, "aligned"),
        ({"position_sensitive": True}, ValueError, "channels"),
        ({"layout": "CHWN"}, ValueError, "layout"),
        ({"out": None, "accumulate": True}, ValueError, "accumulate"),
        ({"out": POOLED.tolist()}, TypeError, "out"),
        ({"out": POOLED[1:].copy()}, ValueError, "out"),
        ({"out": POOLED.astype(np.float64)}, TypeError, "out"),
        ({"out": np.broadcast_to(POOLED, POOLED.shape)}, ValueError, "out"),
        ({"out": in_a_record(POOLED)}, ValueError, "out"),
    ],
)
def test_bad_arguments_are_named_and_write_nothing(change, error, message):
    out = np.full_like(POOLED, 7)
    with pytest.raises(error, match=message):
        roikit.roi_align(
            **{"data": DATA, "rois": ROIS, "pooled_size": (3, 2), "out": out, **change}
        )
    assert (out == 7).all()


@pytest.mark.parametrize("shape", [(2, 5, 11), (2, 5, -1, 13), 4])
def test_bad_data_shape(shape):
    with pytest.raises((TypeError, ValueError), match="data_shape"):
        roikit.roi_align_backward(GRAD, ROIS, shape)


def test_caller_threads_and_forked_children_get_the_same_bits():
    data, rois = inputs((1, 128, 40, 40), 200)
    expected = roikit.roi_align(data, rois, 7)

    def same(_=None):
        return np.array_equal(roikit.roi_align(data, rois, 7), expected)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(same, range(8)))
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.alarm(30)
            status = int(not same())
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_thread_setting():
    default = roikit.get_num_threads()
    roikit.set_num_threads(5)
    assert roikit.info()["threads"] == 5
    with pytest.raises(ValueError):
        roikit.set_num_threads(-1)
    roikit.set_num_threads(0)
    assert roikit.get_num_threads() == default


def test_the_package_ships_the_header():
    with open(os.path.join(roikit.get_include(), "roikit.h")) as header:
        assert header.read() == (ROOT / "include" / "roikit.h").read_text()


def test_command_line(monkeypatch):
    monkeypatch.setenv("ROIKIT_ISA", "portable")
    monkeypatch.setenv("ROIKIT_NUM_THREADS", "3")
    report = run_python("-m", "roikit").stdout
    assert re.match(r"version .+\nisa +portable\nthreads +3\ngpu .+\ncheck +ok\n", report)
    assert re.search(r"\nmmcv\._ext +compiled or missing +ROI, deformable, .+ kernels\n", report)
    monkeypatch.setenv("ROIKIT_ISA", "abacus")
    failure = run_python("-m", "roikit")
    assert failure.returncode == 1 and "abacus" in failure.stderr
    assert "Traceback" not in failure.stderr
