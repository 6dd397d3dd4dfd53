"""The extension library inside the real MXNet, against its built-in operator."""

import json

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import roikit
from roikit.mxnet import ROIAlign, convert
from support import ROOT, assert_close, problems, run_python
from support_deform_conv import conv_inputs
from support_mxnet import (
    DATA,
    MXNET_2,
    PARAMS,
    ROIS,
    assert_all_close,
    autograd,
    bound,
    builtin,
    fan_out,
    graph,
    nd,
)


# MXNet holds the scale as float32, so these are exact in it.
@given(st.data(), st.booleans())
def test_against_the_builtin(draw, position_sensitive):
    p = draw.draw(problems([1.0, 0.25, 0.375], position_sensitive))
    params = {
        "pooled_size": p.pooled,
        "spatial_scale": p.scale,
        "sample_ratio": p.ratio,
        "aligned": p.aligned,
        "position_sensitive": position_sensitive,
    }
    assert_all_close(
        autograd(lambda *a: ROIAlign(*a, **params), p.data, p.rois),
        autograd(lambda *a: builtin(*a, **params), p.data, p.rois),
    )


def numpy_style(function):
    """Gluon 2 deals in `mx.np` arrays. This gives `function` those, for a classic caller."""
    return lambda *arrays: function(*(a.as_np_ndarray() for a in arrays)).as_nd_ndarray()


def classic_style(function):
    return lambda data, rois, **params: function(
        data.as_nd_ndarray(), rois.as_nd_ndarray(), **params
    ).as_np_ndarray()


class Block(mx.gluon.HybridBlock):
    def __init__(self, function, **flags):
        super().__init__()
        self.function = function
        self.hybridize(**flags)

    if MXNET_2:

        def forward(self, data, rois):
            return classic_style(self.function)(data, rois)

        def __call__(self, *arrays):
            return numpy_style(super().__call__)(*arrays)
    else:

        def hybrid_forward(self, F, data, rois):
            return self.function(data, rois)


def imported(function):
    """One saved graph, used again and again: its copies are equal node for node."""
    saved = (mx.sym.fromjson if MXNET_2 else mx.sym.load_json)(graph(function).tojson())
    if MXNET_2:  # Its SymbolBlock takes no symbols.
        return lambda data, rois, **_: saved(data=data, rois=rois)
    block = mx.gluon.SymbolBlock(saved, [mx.sym.var("data"), mx.sym.var("rois")])
    return lambda data, rois, **_: block(data, rois)


STATIC = {"static_alloc": True, "static_shape": True}
MODES = {
    "imperative": lambda make, req: autograd(make(ROIAlign), req=req),
    "bound": lambda make, req: bound(graph(make(ROIAlign)), req),
    "converted": lambda make, req: bound(convert(graph(make(builtin))), req),
    "hybrid": lambda make, req: autograd(Block(make(ROIAlign)), req=req),
    "static": lambda make, req: autograd(Block(make(ROIAlign), **STATIC), req=req),
    "imported": lambda make, req: bound(graph(make(imported(fan_out(ROIAlign, 1, False)))), req),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("req", ["write", "add"])
@pytest.mark.parametrize("count", [1, 2, 8, 11])
@pytest.mark.parametrize("inner", [False, True])
def test_gradients_are_summed_and_added(mode, req, count, inner):
    output, grad, _ = autograd(fan_out(builtin, count, inner))
    before = np.float32(req == "add")
    assert_all_close(
        MODES[mode](lambda operator: fan_out(operator, count, inner), req),
        [output, grad + before, np.full_like(ROIS, before)],
    )


@pytest.mark.parametrize("wanted", [0, 1])
def test_a_null_gradient_leaves_the_other_right(wanted):
    expected = autograd(fan_out(builtin, 1, False))
    req = {"data": "null", "rois": "null", ["data", "rois"][wanted]: "write"}
    got = bound(graph(fan_out(ROIAlign, 1, False)), req)
    assert_all_close(got, [expected[0], expected[1 + wanted]])


def test_gluon_deferred_initialisation_export_and_import(tmp_path):
    class Head(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.conv, self.dense = mx.gluon.nn.Conv2D(16, 3), mx.gluon.nn.Dense(4)

        def layers(self, data, rois):
            return self.dense(self.operator(data=self.conv(data), rois=rois, **PARAMS))

        if MXNET_2:
            forward = layers
        else:

            def hybrid_forward(self, F, data, rois):
                return self.layers(data, rois)

    def run(block):
        return autograd(numpy_style(block) if MXNET_2 else block)

    head = Head()
    head.operator = ROIAlign
    head.initialize()
    head.hybridize()
    got = run(head)

    head.export(str(tmp_path / "head"))
    files = str(tmp_path / "head-symbol.json"), ["data0", "data1"], f"{tmp_path}/head-0000.params"
    assert_all_close(run(mx.gluon.SymbolBlock.imports(*files)), got)

    head.hybridize(False)
    head.operator = classic_style(builtin) if MXNET_2 else builtin
    assert_all_close(got, run(head))


def test_convert_finds_deformable_convolution_under_this_versions_name():
    arrays = conv_inputs(kernel=(3, 2), groups=(1, 1))
    inputs = [mx.sym.var(name) for name in ("data", "offset", "mask", "weight", "bias")]
    attributes = {"kernel": (3, 2), "num_filter": len(arrays["bias"]), "layout": "NCHW"}
    if MXNET_2:
        inputs = [each.as_np_ndarray() for each in inputs]
        symbol = mx.sym.npx.modulated_deformable_convolution(*inputs, **attributes)
    else:
        symbol = mx.sym.contrib.ModulatedDeformableConvolution(*inputs, **attributes)
    converted = convert(symbol)
    assert "roikit_ModulatedDeformableConvolution" in converted.tojson()
    [output] = converted.eval(**{name: nd(array) for name, array in arrays.items()})
    assert_close(output.asnumpy(), roikit.deform_conv2d(**arrays))


def test_numpy_style_arrays():
    output = ROIAlign(mx.np.array(DATA), mx.np.array(ROIS), **PARAMS)
    assert isinstance(output, mx.np.ndarray)
    assert_close(output.asnumpy(), builtin(nd(DATA), nd(ROIS), **PARAMS).asnumpy())


def test_numpy_style_arrays_in_a_hybridized_block():
    class Pool(mx.gluon.HybridBlock):
        def hybrid_forward(self, F, data, rois):
            return ROIAlign(data, rois, **PARAMS)

        if hasattr(mx, "_deferred_compute"):  # Gluon 2.
            del hybrid_forward

            def forward(self, data, rois):
                return ROIAlign(data, rois, **PARAMS)

    @mx.util.use_np
    def run():
        block = Pool()
        block.hybridize()
        return block(mx.np.array(DATA), mx.np.array(ROIS))

    output = run()
    assert isinstance(output, mx.np.ndarray)
    assert_close(output.asnumpy(), builtin(nd(DATA), nd(ROIS), **PARAMS).asnumpy())


def test_convert_keeps_names_and_leaves_the_original():
    data = mx.sym.BatchNorm(mx.sym.var("data"), name="norm")
    with mx.AttrScope(ctx_group="head", __mood__="calm"):
        pooled = mx.sym.contrib.ROIAlign(data, mx.sym.var("rois"), name="pool", **PARAMS)
    original = mx.sym.Group([mx.sym.FullyConnected(pooled, num_hidden=2), pooled])
    converted = convert(original)
    for names in ["list_arguments", "list_auxiliary_states", "list_outputs"]:
        assert getattr(converted, names)() == getattr(original, names)()
    shapes = {"data": DATA.shape, "rois": ROIS.shape}
    assert converted.infer_shape(**shapes) == original.infer_shape(**shapes)

    def pooling(symbol):
        return [n["op"] for n in json.loads(symbol.tojson())["nodes"] if "ROIAlign" in n["op"]]

    assert (pooling(original), pooling(converted)) == (["_contrib_ROIAlign"], ["roikit_ROIAlign"])


def test_symbols_are_named_as_the_builtin_names_them():
    with mx.name.Prefix("net_"), mx.AttrScope(__mood__="calm"):
        ours = ROIAlign(name="pool", attr={"__tag__": "x"}, **PARAMS)
        theirs = mx.sym.contrib.ROIAlign(name="pool", **PARAMS)
    assert ours.list_arguments() == theirs.list_arguments()
    assert ours.list_outputs() == theirs.list_outputs()
    assert (ours.attr("__mood__"), ours.attr("__tag__")) == ("calm", "x")


def test_partial_shapes_and_default_types():
    symbol = graph(lambda *a: ROIAlign(*a, 7))
    unknown = -1 if mx.is_np_shape() else 0
    assert symbol.infer_shape_partial(data=DATA.shape)[1] == [(unknown, 5, 7, 7)]
    assert symbol.infer_shape_partial(data=(0, 5, 9, 9), rois=(0, 5))[1] == [(0, 5, 7, 7)]
    assert symbol.infer_type(data=np.float16)[:2] == ([np.float16, np.float32], [np.float16])


def test_half_features_with_float_boxes_into_out():
    half, out = DATA.astype(np.float16), mx.nd.empty((6, 5, 2, 2), dtype=np.float16)
    ROIAlign(nd(half), nd(ROIS), 2, sampling_ratio=2, out=out)
    np.testing.assert_array_equal(out.asnumpy(), roikit.roi_align(half, ROIS, 2, 1.0, 2))


def test_padding_rows():
    rois = ROIS.copy()
    rois[3:, 0] = -1
    output, grad, _ = autograd(lambda *a: ROIAlign(*a, **PARAMS), rois=rois)
    expected = autograd(lambda *a: builtin(*a, **PARAMS), rois=ROIS[:3])
    assert_all_close([output[:3], grad], expected[:2])
    assert not output[3:].any()


@pytest.mark.parametrize("numpy_shapes", [True, False])
def test_no_boxes(numpy_shapes):
    with mx.np_shape(numpy_shapes or mx.is_np_shape()):
        # Where a size of 0 means unknown, MXNet cannot attach a gradient to the boxes.
        data = nd(DATA)
        data.attach_grad()
        data.grad[:] = 1
        with mx.autograd.record():
            output = ROIAlign(data, nd(ROIS[:0]), 2)
        output.backward()
        output, grad = output.asnumpy(), data.grad.asnumpy()
    assert output.shape == (0, 5, 2, 2)
    assert not grad.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rois": [[2, 0, 0, 4, 4]]}, "row 0"),
        ({"rois": [[0, 4, 4]]}, "rois"),
        ({"data": DATA[0]}, "data: expected 4 dimensions"),
        ({"pooled_size": "seven"}, "pooled_size: expected"),
        ({"pooled_size": (0, 7)}, "pooled_size"),
        ({"sampling_ratio": 2}, "not both"),
    ],
)
def test_errors_reach_python_and_the_next_call_works(change, message):
    roikit.mxnet.load()

    def call(data=DATA, rois=ROIS, **params):
        arrays = mx.nd.array(data), mx.nd.array(rois)
        return mx.nd.roikit_ROIAlign(*arrays, **{**PARAMS, **params}).asnumpy()

    with pytest.raises(mx.MXNetError, match=f"roikit_ROIAlign: .*{message}"):
        call(**change)
    assert_close(call(), builtin(nd(DATA), nd(ROIS), **PARAMS).asnumpy())


def test_wrong_kinds_of_argument():
    with pytest.raises(TypeError, match="rois: ndarray"):
        ROIAlign(nd(DATA), ROIS, 2)
    with pytest.raises(TypeError, match="not both"):
        ROIAlign(nd(DATA), nd(ROIS), 2, sampling_ratio=1, sample_ratio=1)


def test_loading_by_hand_shares_one_copy_of_the_library():
    script = """
import mxnet as mx, roikit.mxnet
mx.library.load(roikit.mxnet.library_path())
roikit.mxnet.ROIAlign(mx.nd.ones((1, 1, 2, 2)), mx.nd.zeros((1, 5)), 1).wait_to_read()
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libroikit.so.0" in line})
"""
    result = run_python("-c", script)
    assert result.stdout.strip() == roikit.get_library(), result.stderr


def test_the_example():
    result = run_python(ROOT / "examples" / "mxnet_roi_align.py")
    assert result.stdout == "[ 7.  8. 13. 14.] 4.0\n", result.stderr
