"""The operators without guards: they give no gradient, since it could be wrong."""

import contextlib
import json

import mxnet as mx
import pytest

import roikit.mxnet
from support import ROOT, assert_close, run_python
from support_mxnet import DATA, PARAMS, ROIS, autograd, bound, builtin, fan_out, graph, nd


def bare(data, rois, **params):
    roikit.mxnet.load()
    front = mx.nd if isinstance(data, mx.nd.NDArray) else mx.sym
    return front.roikit_ROIAlign(data, rois, **params)


def reloaded(symbol, folder):
    symbol.save(str(folder / "symbol.json"))
    return mx.sym.load(str(folder / "symbol.json"))


@pytest.mark.parametrize(("req", "count"), [("add", 1), ("write", 8)])
@pytest.mark.parametrize("route", ["imperative", "bound", "saved"])
def test_a_backward_pass_names_the_function_that_trains(route, req, count, tmp_path):
    function = fan_out(bare, count, inner=False)
    run = {
        "imperative": lambda: autograd(function, req=req),
        "bound": lambda: bound(graph(function), req),
        "saved": lambda: bound(reloaded(graph(function), tmp_path), req),
    }[route]
    with pytest.raises(mx.MXNetError, match=r"to train, call roikit\.mxnet\.ROIAlign"):
        run()
    with contextlib.suppress(mx.MXNetError):  # The engine holds the error for other arrays too.
        mx.nd.waitall()


def test_a_saved_bare_node_keeps_an_attribute_of_the_users(tmp_path):
    symbol = graph(lambda *given: bare(*given, **PARAMS, attr={"stage": "box"}))
    # As a release that made no marks saved it.
    saved = json.loads(symbol.tojson())
    saved["nodes"][-1]["attrs"].pop("__guarded__", None)
    (tmp_path / "symbol.json").write_text(json.dumps(saved))
    loaded = mx.sym.load(str(tmp_path / "symbol.json"))
    assert loaded.attr("stage") == "box"
    [output] = loaded.eval(data=nd(DATA), rois=nd(ROIS))
    assert_close(output.asnumpy(), builtin(nd(DATA), nd(ROIS), **PARAMS).asnumpy())


@pytest.mark.parametrize("text", [None, '{"roikit_'])
def test_a_missing_or_broken_file_is_mxnets_own_error(text, tmp_path):
    if text:
        (tmp_path / "symbol.json").write_text(text)
    with pytest.raises(mx.MXNetError):
        mx.sym.load(str(tmp_path / "symbol.json"))


def test_after_loading_the_library_by_hand():
    """A misspelling and a bare gradient are errors, and the first release's graph still trains."""
    script = f"""
import sys, mxnet as mx, numpy as np, roikit.mxnet
mx.library.load(roikit.mxnet.library_path(), False)
sys.path.append({str(ROOT / "tests/released")!r})
import mxnet_cases as cases
got = cases.flattened(cases.run(mx.sym.load(str(cases.HERE / "mxnet_wrapped-symbol.json")), "add"))
expected = np.load(cases.HERE / "mxnet_symbol_results.npz")["wrapped add"]
print(np.abs(got - expected).max() <= 1e-4 * np.abs(expected).max())

data, rois = mx.nd.ones((1, 1, 4, 4)), mx.nd.zeros((1, 5))
def train():
    data.attach_grad("add")
    with mx.autograd.record():
        output = mx.nd.roikit_ROIAlign(data, rois, pooled_size=2)
    output.backward()
    data.grad.asnumpy()
for call, message in [
    (lambda: mx.nd.roikit_ROIAlign(data, rois, pooled_size=2, alinged=True), "'alinged'"),
    (lambda: mx.sym.roikit_ROIAlign(mx.sym.var("x"), pooled_size=2, alinged=True), "'alinged'"),
    (train, "roikit.mxnet.ROIAlign"),
]:
    try:
        call()
    except mx.MXNetError as error:
        print(message in str(error))
"""
    result = run_python("-c", script)
    assert result.stdout.split() == ["True"] * 4, result.stderr
