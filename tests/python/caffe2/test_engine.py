"""The engine inside the real Caffe2, against its built-in operators."""

import itertools
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from caffe2.python import core, dyndep, gradient_checker, model_helper, workspace

import roikit.caffe2
from roikit.caffe2 import ENGINE, convert
from support import ROOT, assert_close, inputs, noise_like, rotated, run_python

DATA, ROIS = inputs()
PARAMS = {"pooled_h": 3, "pooled_w": 2, "spatial_scale": 0.5, "sampling_ratio": 2}
LOAD = "import roikit.caffe2; roikit.caffe2.load()"
ORDERS = ["NCHW", "NHWC"]


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    """The engine, compiled from nothing and loaded."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setenv("XDG_CACHE_HOME", str(folder))
        patch.setenv("CXXFLAGS", "-Wall -Wextra -Werror")
        roikit.caffe2.load()
        yield folder / "roikit"


def stored(array, order):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)) if order == "NHWC" else array


def run(engine, data=DATA, rois=ROIS, order=None, op="RoIAlign", **params):
    """The output and the gradient as NCHW, from a net with `AddGradientOperators`."""
    if order:
        params["order"] = order
    net = core.Net("net")
    output = getattr(net, op)(["X", "rois"], "Y", engine=engine, **params)
    workspace.ResetWorkspace()
    workspace.FeedBlob("X", stored(data, order))
    workspace.FeedBlob("rois", rois)
    workspace.RunNetOnce(net)

    def fetch(name):
        array = workspace.FetchBlob(name)
        return array.transpose(0, 3, 1, 2) if order == "NHWC" else array

    workspace.FeedBlob("Y_grad", stored(noise_like(fetch("Y")), order))
    workspace.FeedBlob("X_grad", np.full_like(stored(data, order), np.nan))
    net.AddGradientOperators({output: net.AddExternalInput("Y_grad")})
    workspace.RunNetOnce(net)
    return fetch("Y"), fetch("X_grad")


def assert_as_builtin(order, data=DATA, rois=ROIS, **params):
    # The built-in gradient ignores `order`, so NCHW is the oracle for both.
    for pair in zip(run(ENGINE, data, rois, order, **params), run("", data, rois, **params)):
        assert_close(*pair)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("aligned", [False, True])
def test_against_the_builtin(order, aligned):
    cases = itertools.product([1, 3, 17, 65], [(1, 1), (7, 7), (2, 5)], [1, 0.3], [-1, 0, 1, 2])
    for seed, (channels, (height, width), scale, ratio) in enumerate(cases):
        data, rois = inputs((2, channels, 11, 13), scale=scale, seed=seed)
        params = {"pooled_h": height, "pooled_w": width, "sampling_ratio": ratio}
        assert_as_builtin(order, data, rois, spatial_scale=float(scale), aligned=aligned, **params)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("aligned", [False, True])
def test_rotated_against_the_builtin(order, aligned):
    cases = itertools.product([1, 17], [(1, 1), (7, 7), (2, 5)], [1.0, 0.3], [-1, 1, 2], [0, 1])
    for seed, (channels, size, scale, ratio, first) in enumerate(cases):
        data, rois = inputs((2, channels, 11, 13), scale=scale, seed=seed)
        rois = rotated(rois)[:, first:].copy()
        params = {"pooled_h": size[0], "pooled_w": size[1], "sampling_ratio": ratio}
        params.update(spatial_scale=scale, aligned=aligned)
        workspace.FeedBlob("data", data)
        workspace.FeedBlob("rois", rois)
        builtin = core.CreateOperator("RoIAlignRotated", ["data", "rois"], "Y", **params)
        workspace.RunOperatorOnce(builtin)
        expected = workspace.FetchBlob("Y")
        output, grad = run(ENGINE, data, rois, order, "RoIAlignRotated", **params)
        assert_close(output, expected)
        # Caffe2 has no such gradient on the CPU, but its forward pass is the adjoint.
        pushed = expected.astype(np.float64) * noise_like(expected)
        assert abs(pushed.sum() - (grad * data).sum()) <= 1e-5 * np.abs(pushed).sum()


def test_the_defaults_are_caffe2s():
    assert_as_builtin(None)


@pytest.mark.parametrize("order", ORDERS)
def test_four_columns_mean_the_first_image(order):
    rois = ROIS.copy()
    rois[:, 0] = 0
    for pair in zip(run(ENGINE, DATA, rois[:, 1:], order, **PARAMS), run("", DATA, rois, **PARAMS)):
        assert_close(*pair)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("op", ["RoIAlign", "RoIAlignRotated"])
@pytest.mark.parametrize("shape", [(0,), (0, 4), (0, 5), (0, 6), (2, 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_boxes(order, op, shape, dtype):
    output, grad = run(ENGINE, DATA, np.zeros(shape, dtype), order, op, **PARAMS)
    assert output.shape == (0, 5, 3, 2)
    np.testing.assert_array_equal(grad, np.zeros_like(DATA))


@pytest.mark.parametrize("order", ORDERS)
def test_the_image_index_is_truncated(order):
    rois = ROIS.copy()
    rois[:, 0] = [-0.00005, 0.5, 0.99995, 1.00005, 1.9, -0.9]
    assert_as_builtin(order, DATA, rois, **PARAMS)
    whole = rois.copy()
    whole[:, 0] = [0, 0, 0, 1, 1, 0]
    turned = [run(ENGINE, DATA, rotated(r), order, "RoIAlignRotated") for r in (rois, whole)]
    for pair in zip(*turned):
        np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize("order", ORDERS)
def test_caffe2s_gradient_checker(order):
    data, rois = inputs((2, 3, 4, 5), scale=0.5)
    op = core.CreateOperator("RoIAlign", ["X", "rois"], "Y", engine=ENGINE, order=order, **PARAMS)
    checker = gradient_checker.GradientChecker(stepsize=0.05, threshold=0.005)
    passed, grad, _ = checker.CheckSimple(op, [stored(data, order), rois], 0, [0])
    assert passed and grad.any()


def refusal(op_type, blobs, **params):
    for name, array in blobs.items():
        workspace.FeedBlob(name, array)
    with pytest.raises(RuntimeError) as error:
        op = core.CreateOperator(op_type, list(blobs), "out", engine=ENGINE, **{**PARAMS, **params})
        workspace.RunOperatorOnce(op)
    return str(error.value)


@pytest.mark.parametrize("op_type", ["RoIAlign", "RoIAlignGradient"])
@pytest.mark.parametrize(
    ("blobs", "params", "message"),
    [
        # Only roikit can have said these, so they prove that the engine ran.
        ({"rois": np.float32([[2, 0, 0, 4, 4]] * 6)}, {}, "roikit: rois: row 0"),
        ({"rois": ROIS[:, :3]}, {}, "roikit: rois"),
        ({}, {"pooled_h": 0}, "roikit: pooled_size"),
        ({}, {"order": "CHWN"}, "order: is CHWN"),
        ({"X": DATA[0]}, {}, "X: has shape [5, 11, 13]"),
        ({"X": DATA > 0}, {}, "X: is bool"),
        ({"rois": ROIS.astype(np.float64)}, {}, "RoIs: is double"),
    ],
)
def test_errors_reach_python_and_the_next_call_works(op_type, blobs, params, message):
    extra = {"dY": np.ones((6, 5, 3, 2), np.float32)} if "Gradient" in op_type else {}
    assert message in refusal(op_type, {"X": DATA, "rois": ROIS, **extra, **blobs}, **params)
    assert_as_builtin("NCHW", **PARAMS)


@pytest.mark.parametrize(
    ("box", "changes"),
    [
        ([1e9, 1e9, 1e9, 1e9], {"sampling_ratio": 0}),
        ([1, 2, 1e9, 9], {}),
        ([1, 2, 8, 9], {"sampling_ratio": 257}),
        ([1, 2, 8, 9], {"spatial_scale": -0.5}),
    ],
)
def test_what_is_beyond_roikits_limits_runs_as_before(box, changes):
    rois = np.float32([ROIS[0], [1, *box]])
    params = {**PARAMS, **changes}
    for pair in zip(run(ENGINE, DATA, rois, **params), run("", DATA, rois, **params)):
        np.testing.assert_array_equal(*pair)
    outputs = []
    for engine in (ENGINE, ""):
        workspace.FeedBlob("rois", rotated(rois))
        op = core.CreateOperator("RoIAlignRotated", ["X", "rois"], "Y", engine=engine, **params)
        workspace.RunOperatorOnce(op)
        outputs.append(workspace.FetchBlob("Y"))
    np.testing.assert_array_equal(*outputs)


def test_a_box_with_more_samples_than_caffe2_can_count_is_refused():
    blobs = {"X": DATA, "rois": np.float32([[0, 0, 0, 1e9, 1e9]])}
    assert "roikit: rois: row 0" in refusal("RoIAlign", blobs, sampling_ratio=0)


def test_a_gradient_of_the_wrong_shape_is_refused():
    blobs = {"X": DATA, "rois": ROIS, "dY": np.ones((6, 5, 2, 3), np.float32)}
    assert "grad_output" in refusal("RoIAlignGradient", blobs)


@pytest.mark.parametrize("order", ORDERS)
def test_results_have_the_librarys_own_bits(order):
    output, grad = run(ENGINE, order=order, **PARAMS)
    ours = roikit.roi_align(stored(DATA, order), ROIS, (3, 2), 0.5, 2, layout=order)
    np.testing.assert_array_equal(stored(output, order), ours)
    dy = stored(noise_like(output), order)
    ours = roikit.roi_align_backward(dy, ROIS, stored(DATA, order).shape, 0.5, 2, layout=order)
    np.testing.assert_array_equal(stored(grad, order), ours)
    assert (grad != run("", **PARAMS)[1]).any(), "the built-in's rounding differs"


@pytest.mark.parametrize("view", [lambda m: m, lambda m: m.net, lambda m: m.net.Proto()])
def test_convert_switches_only_our_operators(view):
    model = model_helper.ModelHelper("model")
    pooled = model.net.RoIAlign([model.net.Relu("X", "relu"), "rois"], "Y", **PARAMS)
    model.net.AddGradientOperators([model.net.SumElements(pooled, "loss")])
    given = view(model)
    assert convert(given) is given
    engines = {op.type: op.engine for op in model.net.Proto().op if op.engine}
    assert engines == {"RoIAlign": ENGINE, "RoIAlignGradient": ENGINE}


def test_convert_reaches_inner_nets():
    inner, outer = core.Net("inner"), core.Net("outer")
    inner.RoIAlign(["X", "rois"], "Y", **PARAMS)
    outer.If(["go"], ["Y"], then_net=inner.Proto())
    for name, array in {"go": np.array(True), "X": DATA, "rois": ROIS * np.nan}.items():
        workspace.FeedBlob(name, array)
    with pytest.raises(RuntimeError, match="roikit: rois: row 0"):
        workspace.RunNetOnce(convert(outer))
    with pytest.raises(TypeError, match="net: expected"):
        convert("outer")


def test_a_second_process_uses_the_cache_and_runs_the_example(cache):
    (library,) = cache.iterdir()
    assert str(library) in dyndep.GetImportedOpsLibraries()
    before = library.stat().st_mtime_ns
    result = run_python(ROOT / "examples/caffe2_roi_align.py")
    assert result.stdout == "[ 7.  8. 13. 14.]\n4.0\n", result.stderr
    assert [path.stat().st_mtime_ns for path in cache.iterdir()] == [before]


def test_a_library_that_registers_nothing_is_an_error(cache, tmp_path, monkeypatch):
    (library,) = cache.iterdir()
    (tmp_path / "roikit").mkdir()
    shutil.copy(roikit.get_library(), tmp_path / "roikit" / library.name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "did not register ['RoIAlign', 'RoIAlignGradient'" in run_python("-c", LOAD).stderr


@pytest.mark.parametrize(
    ("variable", "message"), [("CXX", "needs a C++ compiler"), ("CXXFLAGS", "did not compile")]
)
def test_a_failed_build_says_why_and_caches_nothing(cache, monkeypatch, variable, message):
    monkeypatch.setenv(variable, "--no-such-thing")
    stderr = run_python("-c", LOAD).stderr
    assert message in stderr and "no-such-thing" in stderr
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("present", [[], ["google"]], ids=["protobuf", "mkl"])
def test_missing_headers_are_one_sentence(tmp_path, present):
    # PyPI's PyTorch is like this one with neither of the two in its environment.
    (tmp_path / "include").mkdir()
    for name in present:
        (tmp_path / "include" / name).symlink_to(Path(sys.base_prefix, "include", name))
    script = f"import sys, roikit.caffe2; sys.base_prefix = {str(tmp_path)!r}; {LOAD}"
    stderr = run_python("-c", script).stderr
    [message] = stderr.partition("RuntimeError: ")[2].splitlines()
    assert "headers of the protobuf and MKL" in message and "conda-forge" in message


@pytest.mark.skipif(not workspace.has_cuda_support, reason="needs a GPU and a Caffe2 built for it")
@pytest.mark.parametrize("order", ORDERS)
def test_the_cuda_context(order):
    expected = run("", **PARAMS)
    with core.DeviceScope(core.DeviceOption(workspace.GpuDeviceType, 0)):
        got = run(ENGINE, order=order, **PARAMS)
    for pair in zip(got, expected):
        assert_close(*pair)
