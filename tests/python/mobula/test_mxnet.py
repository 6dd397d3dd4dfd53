"""MobulaOP's ROIAlign on MXNet, against MXNet's built-in operator."""

import ctypes
import functools
import json
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

import roikit.mobula
import roikit.mxnet
from support import ROOT, assert_close, import_mobula, inputs, noise_like, run_python
from support_mxnet import (
    DATA,
    ROIS,
    assert_all_close,
    autograd,
    bound,
    builtin,
    fan_out,
    graph,
    kernels,
    nd,
)

PARAMS = {"pooled_size": (3, 2), "spatial_scale": 0.5, "sampling_ratio": 2}
CONVOLUTION = {"kernel": (3, 3), "num_filter": 32, "no_bias": True}


def custom_json(op_type="ROIAlign", pars=((), PARAMS), convolved=False):
    """The graph that MobulaOP saves without roikit."""
    data = mx.sym.var("data")
    if convolved:
        data = mx.sym.Convolution(data, mx.sym.var("weight"), **CONVOLUTION)
    saved = json.loads(
        builtin(data, mx.sym.var("rois"), pooled_size=(1, 1), spatial_scale=1, name="pool").tojson()
    )
    encoded = import_mobula().glue.common.pars_encode(list(pars))
    saved["nodes"][-1].update(op="Custom", attrs={"op_type": op_type, "mobula_pars": encoded})
    return json.dumps(saved)


def saved(data, rois, **_):
    symbol = mx.sym.load_json(custom_json())
    if isinstance(data, mx.sym.Symbol):
        return symbol(data=data, rois=rois)
    return mx.nd.CachedOp(symbol)(data, rois)


ROUTES = {
    "saved": saved,
    "native": lambda data, rois, **_: roikit.mxnet.ROIAlign(data, rois, **PARAMS),
    "mobula": lambda data, rois, **_: import_mobula().op.ROIAlign(data=data, rois=rois, **PARAMS),
    "typed": lambda data, rois, **_: import_mobula().op.ROIAlign[type(data)](data, rois, **PARAMS),
}
every_route = pytest.mark.parametrize("operator", ROUTES.values(), ids=ROUTES)
reference = fan_out(builtin, 1, False)


@every_route
@pytest.mark.parametrize("req", ["write", "add"])
@pytest.mark.parametrize("count", [1, 9])
def test_ndarrays_and_symbols(operator, req, count):
    output, grad, _ = autograd(fan_out(builtin, count, False))
    before = np.float32(req == "add")
    expected = [output, grad + before, np.full_like(ROIS, before)]
    assert_all_close(autograd(fan_out(operator, count, False), req=req), expected)
    assert_all_close(bound(graph(fan_out(operator, count, False)), req), expected)


@every_route
@pytest.mark.parametrize("wanted", [0, 1])
def test_a_null_gradient_leaves_the_other_right(operator, wanted):
    expected = autograd(reference)
    req = {"data": "null", "rois": "null", ["data", "rois"][wanted]: "write"}
    assert_all_close(bound(graph(operator), req), [expected[0], expected[1 + wanted]])


@pytest.fixture
def freed_memory_is_spoiled():
    """By glibc. Otherwise a read of freed memory mostly finds the right values still there."""
    mallopt, perturb = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None), -6
    mallopt(perturb, 77)
    yield
    mallopt(perturb, 0)


@every_route
@pytest.mark.usefixtures("freed_memory_is_spoiled")
def test_fed_from_a_convolution(operator):
    data, rois = map(nd, inputs((2, 16, 24, 32), 12, 0.5))
    weight = nd(inputs((32, 16, 3, 3))[0])
    convolve = functools.partial(mx.nd.Convolution, **CONVOLUTION)
    unit = reference(nd(convolve(data, weight).asnumpy()), rois).asnumpy()
    for turn in range(1, 201):  # Each turn differs, so that a stale buffer shows.
        assert_close(operator(convolve(data * turn, weight), rois).asnumpy(), unit * turn)


@pytest.mark.parametrize("route", ["executor", "block"])
@pytest.mark.usefixtures("freed_memory_is_spoiled")
def test_a_saved_custom_node_after_a_convolution_runs_natively(route, tmp_path):
    import_mobula().op.ROIAlign(mx.sym.var("data"), mx.sym.var("rois"), **PARAMS)
    path = tmp_path / "model-symbol.json"
    path.write_text(custom_json(convolved=True))
    data, rois = map(nd, inputs((2, 16, 24, 32), 12, 0.5))
    weight = nd(inputs((32, 16, 3, 3))[0])
    unit = reference(nd(mx.nd.Convolution(data, weight, **CONVOLUTION).asnumpy()), rois).asnumpy()
    symbol = mx.sym.load(str(path))
    assert symbol.list_arguments() == ["data", "weight", "rois"]
    assert symbol.list_outputs() == ["pool_output"]
    block = mx.gluon.SymbolBlock.imports(str(path), ["data", "weight", "rois"])
    run = {
        "block": block,
        "executor": lambda *given: symbol.bind(mx.cpu(), list(given)).forward()[0],
    }[route]
    with kernels() as ran:
        for turn in range(1, 201):
            assert_close(run(data * turn, weight, rois).asnumpy(), unit * turn)
    assert ran == {"roikit_ROIAlign"}


@pytest.mark.parametrize("ratio", [2, 257])
def test_a_pickled_custom_node_with_its_parameters_by_position(ratio):
    symbol = mx.sym.Symbol(None)
    symbol.__setstate__({"handle": custom_json(pars=(([3, 2], np.float32(0.5), ratio), {}))})
    expected = builtin(
        nd(DATA), nd(ROIS[:1]), pooled_size=(3, 2), spatial_scale=0.5, sample_ratio=ratio
    )
    assert_close(symbol.eval(data=nd(DATA), rois=nd(ROIS[:1]))[0].asnumpy(), expected.asnumpy())


def test_another_custom_node_is_left_to_mxnet():
    with pytest.raises(mx.MXNetError, match="Cannot find custom operator Other"):
        mx.sym.load_json(custom_json("Other"))


@pytest.mark.skipif(not mx.context.num_gpus(), reason="needs a GPU and an MXNet built for it")
@every_route
def test_gpu_arrays(operator):
    expected = autograd(reference)
    with mx.gpu(0):
        assert_all_close(autograd(operator), expected)


@every_route
def test_the_image_index_is_truncated(operator):
    rois = ROIS.copy()
    rois[:, 0] = [-0.00005, 0.5, 0.99995, 1.00005, 1.9, -0.9]
    assert_all_close(autograd(operator, rois=rois), autograd(reference, rois=rois))


def test_the_image_index_of_a_numpy_array_is_truncated_for_this_operator_alone():
    rois = ROIS + np.float32([0.5, 0, 0, 0, 0])
    expected, grad, _ = autograd(reference, rois=rois)
    operator = roikit.mobula.ROIAlign(**PARAMS)
    operator.req, operator.X = ["write", "write"], [DATA, rois]
    operator.y, operator.dX = np.empty_like(expected), [np.empty_like(DATA), np.empty_like(rois)]
    operator.forward(DATA, rois)
    operator.backward(noise_like(expected))
    assert_all_close([operator.y, operator.dX[0]], [expected, grad])
    with pytest.raises(ValueError, match="whole number"):
        roikit.roi_align(DATA, rois, **PARAMS)


def test_shapes_are_checked():
    with pytest.raises(ValueError, match="data: expected 4 dimensions"):
        roikit.mobula.ROIAlign(**PARAMS).infer_shape([(5, 11, 13), (6, 5)])


def test_numpy_style_arrays():
    got = import_mobula().op.ROIAlign(mx.np.array(DATA), mx.np.array(ROIS), *PARAMS.values())
    assert_close(got.asnumpy(), reference(nd(DATA), nd(ROIS)).asnumpy())


def in_new_process(script, *arguments):
    import_mobula()
    prelude = "import mobula, mxnet as mx, roikit.mobula; mobula.config.CXX = 'false'\n"
    return run_python("-c", prelude + script, *arguments)


@pytest.mark.parametrize(
    "loading",
    [
        "mobula.op.load('ROIAlign', path=roikit.mobula.op_path())",
        "from mobula.op import load; roikit.mobula.load(); load('ROIAlign')",
        "mobula.op.load('ROIAlign'); mobula.op.ROIAlign(*[mx.sym.var('x')] * 2, (1, 1), 1.0, 1)\n"
        "roikit.mobula.load()",
    ],
)
def test_each_way_to_load_and_a_graph_saved_without_roikit(loading):
    result = in_new_process(f"""{loading}
arrays, params = [mx.nd.ones((1, 1, 2, 2)), mx.nd.zeros((1, 5))], {PARAMS}
print(mx.nd.CachedOp(mx.sym.load_json({custom_json()!r}))(*arrays).sum().asscalar())
print(mobula.op.ROIAlign(*arrays, **params).sum().asscalar())
print(mobula.op.ROIAlign[mx.nd.NDArray](*arrays, **params).sum().asscalar())
""")
    assert result.stdout.split() == ["6.0"] * 3, result.stderr
    assert "Duplicate" not in result.stderr


def test_an_operator_loaded_from_the_users_own_path_wins(tmp_path):
    (tmp_path / "ROIAlign").mkdir()
    source = "import mobula\n@mobula.op.register\nclass ROIAlign: 'mine'"
    (tmp_path / "ROIAlign/ROIAlign.py").write_text(source)
    script = f"roikit.mobula.load(); mobula.op.load('ROIAlign', {str(tmp_path)!r})\n"
    assert in_new_process(script + "print(mobula.op.ROIAlign.op.__doc__)").stdout == "mine\n"


def test_mobulaops_own_tests_pass_and_need_our_library(monkeypatch):
    tests = Path(import_mobula().__file__).parents[1] / "opzoo/ROIAlign/test_roialign.py"
    script = f"import runpy; roikit.mobula.load(); runpy.run_path({str(tests)!r}, None, '__main__')"
    result = in_new_process(script)
    assert result.returncode == 0, result.stderr
    monkeypatch.setenv("ROIKIT_ISA", "none")
    result = in_new_process(script)
    assert result.returncode and "ROIKIT_ISA" in result.stderr


def test_the_example():
    import_mobula()
    result = run_python(ROOT / "examples/mobula_roi_align.py")
    assert result.stdout == "[10.5 11.5 16.5 17.5]\n", result.stderr
