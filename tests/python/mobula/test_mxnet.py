"""MobulaOP's ROIAlign on MXNet, against MXNet's built-in operator.

The route "alone" runs the same operator class under a plain `CustomOp`, so it needs no MobulaOP.
"""

import ctypes
import functools
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

import roikit.mobula
import roikit.mxnet
from support import ROOT, assert_close, import_mobula, inputs, noise_like, run_python
from support_mxnet import DATA, ROIS, assert_all_close, autograd, bound, builtin, fan_out, graph, nd

PARAMS = {"pooled_size": (3, 2), "spatial_scale": 0.5, "sampling_ratio": 2}


class Glued(roikit.mobula.ROIAlign, mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.req, (self.y,) = req, out_data
        super().forward(*in_data)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.req, self.X, self.dX = req, in_data, in_grad
        super().backward(*out_grad)


@mx.operator.register("alone")
class Alone(mx.operator.CustomOpProp):
    def list_arguments(self):
        return ["data", "rois"]

    def infer_shape(self, in_shape):
        return Glued(**PARAMS).infer_shape(in_shape)

    def create_operator(self, *_):
        return Glued(**PARAMS)


def front(array):
    return mx.nd if isinstance(array, mx.nd.NDArray) else mx.sym


def saved(data, rois, **_):
    """The node that MobulaOP puts in a graph without roikit."""
    mobula = import_mobula()
    mobula.op.ROIAlign(mx.sym.var("data"), mx.sym.var("rois"), **PARAMS)
    pars = mobula.glue.common.pars_encode([[], PARAMS])
    return front(data).Custom(data, rois, op_type="ROIAlign", mobula_pars=pars)


CUSTOM_ROUTES = {
    "alone": lambda data, rois, **_: front(data).Custom(data, rois, op_type="alone"),
    "saved": saved,
}
ROUTES = {
    **CUSTOM_ROUTES,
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


@pytest.mark.parametrize(("req", "old", "new"), [("write", 0, 1), ("add", 1, 1), ("null", 1, 0)])
def test_the_outputs_req(req, old, new):
    expected = reference(nd(DATA), nd(ROIS)).asnumpy()
    output = mx.nd.ones(expected.shape)
    Glued(**PARAMS).forward(False, [req], [nd(DATA), nd(ROIS)], [output], [])
    assert_close(output.asnumpy(), old + new * expected)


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
    # As the docs say, MXNet needs this before any `Custom` node. The others are fed straight.
    feed = mx.nd.identity if operator in CUSTOM_ROUTES.values() else lambda array: array
    data, rois = map(nd, inputs((2, 16, 24, 32), 12, 0.5))
    weight = nd(inputs((32, 16, 3, 3))[0])
    convolve = functools.partial(mx.nd.Convolution, kernel=(3, 3), num_filter=32, no_bias=True)
    unit = reference(nd(convolve(data, weight).asnumpy()), rois).asnumpy()
    for turn in range(1, 201):  # Each turn differs, so that a stale buffer shows.
        assert_close(operator(feed(convolve(data * turn, weight)), rois).asnumpy(), unit * turn)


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


def test_an_unknown_number_of_rows_stays_unknown():
    assert Glued(**PARAMS).infer_shape([DATA.shape, (-1, 5)])[1] == [[-1, 5, 3, 2]]


def test_shapes_are_checked():
    with pytest.raises(ValueError, match="data: expected 4 dimensions"):
        Glued(**PARAMS).infer_shape([(5, 11, 13), (6, 5)])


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
print(mobula.op.ROIAlign(*arrays, **params).sum().asscalar())
saved = mobula.glue.common.pars_encode([[], params])
print(mx.nd.Custom(*arrays, op_type="ROIAlign", mobula_pars=saved).sum().asscalar())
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
