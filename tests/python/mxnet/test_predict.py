"""Saved models from C, through MXLoadLib and the predict API."""

import subprocess
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

import roikit
import roikit.mxnet as ours
from support import assert_close, inputs, rotated, run_python

DATA, ROIS = inputs()
INFERENCE = Path(ours.library_path()).with_name("libroikit_mxnet_inference.so")
SETTINGS = ((3, 2), 0.5, 2)
# The rows of each built-in operator, and the same operator in the array API.
CASES = {
    "ROIAlign": (ROIS, roikit.roi_align),
    "RROIAlign": (rotated(ROIS), roikit.roi_align_rotated),
}


@pytest.fixture(scope="module")
def predict(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    package = Path(mx.__file__).parent
    subprocess.check_call(
        [
            *("cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "-o", folder / "predict"),
            *("-isystem", package / "include", Path(__file__).with_name("predict.c")),
            *(f"-L{package}", "-lmxnet", f"-Wl,-rpath,{package}"),
        ]
    )
    mx.nd.save(str(folder / "parameters"), {"arg:scale": mx.nd.array([2])})

    def run(symbol, rois, *library):
        symbol.save(str(folder / "symbol"))
        command = ["./predict", "symbol", "parameters", str(rois.shape[1]), *library]
        given = DATA.tobytes() + rois.tobytes()
        return subprocess.run(command, cwd=folder, input=given, capture_output=True, timeout=120)

    return run


def model(name):
    data = mx.sym.broadcast_mul(mx.sym.var("data"), mx.sym.var("scale", shape=(1,)))
    return getattr(mx.sym.contrib, name)(data, mx.sym.var("rois"), *SETTINGS)


def output(result):
    assert result.returncode == 0, result.stderr
    return np.frombuffer(result.stdout, np.float32)


@pytest.mark.parametrize("name", CASES)
def test_an_unchanged_file_runs_on_the_inference_library(predict, name):
    rois, function = CASES[name]
    expected = function(2 * DATA, rois, *SETTINGS).ravel()
    np.testing.assert_array_equal(output(predict(model(name), rois, INFERENCE)), expected)
    # The ordinary library replaces nothing: these are MXNet's values, which round differently.
    builtin = output(predict(model(name), rois, ours.library_path()))
    assert_close(builtin, expected)
    assert (builtin != expected).any()


def test_a_converted_file_runs_on_the_ordinary_library(predict):
    got = output(predict(ours.convert(model("ROIAlign")), ROIS, ours.library_path()))
    np.testing.assert_array_equal(got, roikit.roi_align(2 * DATA, ROIS, *SETTINGS).ravel())


def test_a_bad_row_is_an_error(predict):
    rois = ROIS.copy()
    rois[3, 0] = 2
    result = predict(model("ROIAlign"), rois, INFERENCE)
    assert result.returncode == 1
    assert b"row 3" in result.stderr


def test_the_inference_library_refuses_to_train():
    script = f"""
import mxnet as mx
mx.base.check_call(mx.base._LIB.MXLoadLib({bytes(INFERENCE)}, 0))
for name, columns in [("ROIAlign", 5), ("RROIAlign", 6)]:
    data = mx.nd.ones((1, 1, 4, 4))
    data.attach_grad()
    with mx.autograd.record():
        output = getattr(mx.nd.contrib, name)(data, mx.nd.zeros((1, columns)), (1, 1), 1)
    print(output.asnumpy().item())
    try:
        output.backward()
        data.grad.asnumpy()
    except mx.MXNetError as error:
        print("for inference only" in str(error))
    try:
        mx.nd.waitall()
    except mx.MXNetError:
        pass  # The engine holds the same error for the other gradient.
"""
    result = run_python("-c", script)
    assert result.stdout.split() == ["1.0", "True"] * 2, result.stderr
