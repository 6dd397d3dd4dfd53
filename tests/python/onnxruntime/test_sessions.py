"""Registering the library, and the threads that it runs on."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import roikit.onnxruntime
from support import inputs
from support_onnxruntime import node_model, run, session

DATA, ROIS = inputs((1, 128, 50, 60), 400)
FEED = {"X": DATA, "rois": ROIS[:, 1:].copy(), "batch_indices": np.zeros(len(ROIS), np.int64)}
MODEL = node_model("RoiAlign", FEED, output_height=7, output_width=7)


def test_registering_twice_is_harmless_and_gives_the_options():
    options = onnxruntime.SessionOptions()
    assert roikit.onnxruntime.register(options) is options
    options.register_custom_ops_library(roikit.onnxruntime.library_path())
    assert run(session(MODEL, options=options), FEED).computed == ["RoiAlign"]


def test_register_takes_options_and_not_a_session():
    with pytest.raises(TypeError, match="session_options: is a InferenceSession"):
        roikit.onnxruntime.register(session(MODEL))


def test_other_sessions_are_left_alone():
    ours = session(MODEL)
    assert run(session(MODEL, plugin=False), FEED).computed == []
    session(MODEL)
    gc.collect()  # Unloads the library, as far as that session goes.
    assert run(ours, FEED).computed == ["RoiAlign"]


def with_standard_operators(value):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("roikit.standard_operators", value)
    return options


def test_the_domain_without_the_standard_operators():
    assert run(session(MODEL, options=with_standard_operators("0")), FEED).computed == []
    feed = {"data": DATA, "rois": ROIS}
    own = node_model("RoiAlign", feed, domain="roikit", pooled_size=(2, 2))
    assert run(session(own, options=with_standard_operators("0")), feed).computed == ["RoiAlign"]
    with pytest.raises((InvalidArgument, RuntimeError), match='standard_operators: is "no"'):
        session(MODEL, options=with_standard_operators("no"))


def nanoseconds_by_thread():
    times = {}
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/schedstat") as file:
            times[thread] = int(file.read().split()[0])
    return times


def test_work_goes_to_the_sessions_threads_and_none_is_started():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    gc.collect()
    others = set(nanoseconds_by_thread())
    loaded = session(MODEL, options=options)
    before = nanoseconds_by_thread()
    (worker,) = set(before) - others
    # A worker that is given nothing sleeps. One that the system is slow to wake gets more runs.
    for _ in range(500):
        assert run(loaded, FEED).computed == ["RoiAlign"]
        after = nanoseconds_by_thread()
        assert set(after) <= set(before)
        if after[worker] - before[worker] > 20e6:
            return
    pytest.fail("the session's worker did no work")


@pytest.mark.parametrize("threads", [1, 3])
def test_runs_at_once_give_the_same_bits_on_any_number_of_threads(threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    loaded = session(MODEL, options=options)
    assert run(loaded, FEED).computed == ["RoiAlign"]
    expected = roikit.roi_align(DATA, ROIS, 7, aligned=True)
    with ThreadPoolExecutor(4) as pool:
        for (output,) in pool.map(lambda _: loaded.run(None, FEED), range(8)):
            np.testing.assert_array_equal(output, expected)
