"""MXNet's own operators under `install`, `convert` and `revert`. Runs under MXNet 1.9 and 2.0."""

import json

import mxnet as mx
import numpy as np
import pytest

import roikit
import roikit.mxnet as ours
from support import assert_close, inputs, noise_like, rotated, run_python
from support_deform_conv import conv_inputs
from support_deform_pool import SETTINGS, pool_inputs
from support_mxnet import (
    MXNET_2,
    PARAMS,
    assert_all_close,
    autograd,
    bound,
    builtin,
    fan_out,
    graph,
    hybridized,
    installed,
    kernels,
    nd,
)

DATA, ROIS = inputs()
CONVOLVED = conv_inputs(padding=1)
CONVOLUTION = {"kernel": (3, 3), "pad": (1, 1), "num_filter": 4, "num_deformable_group": 2}

# By roikit's name for each built-in operator: its inputs in order, and its attributes.
CASES = {
    "ROIAlign": ({"data": DATA, "rois": ROIS}, PARAMS),
    "ROIAlignRotated": (
        {"data": DATA, "rois": rotated(ROIS)},
        {"pooled_size": (3, 2), "spatial_scale": 0.5},
    ),
    "DeformablePSROIPooling": (
        dict(zip(("data", "rois", "trans"), pool_inputs())),
        {"pooled_size": 4, "spatial_scale": 0.5, "output_dim": 4, **SETTINGS},
    ),
    "DeformableConvolution": (
        {name: CONVOLVED[name] for name in ("data", "offset", "weight", "bias")},
        CONVOLUTION,
    ),
    "ModulatedDeformableConvolution": (
        {name: CONVOLVED[name] for name in ("data", "offset", "mask", "weight", "bias")},
        CONVOLUTION,
    ),
}
NUMPY_NAMES = {
    "DeformableConvolution": "deformable_convolution",
    "ModulatedDeformableConvolution": "modulated_deformable_convolution",
}
every_operator = pytest.mark.parametrize("name", CASES)


def theirs(name, *given):
    """A call of the built-in operator, on classic arrays or Symbols."""
    front = mx.sym if isinstance(given[0], mx.sym.Symbol) else mx.nd
    if MXNET_2 and name in NUMPY_NAMES:
        function = getattr(mx.sym.npx if front is mx.sym else mx.npx, NUMPY_NAMES[name])
        return function(*(each.as_np_ndarray() for each in given), **CASES[name][1]).as_nd_ndarray()
    function = getattr(front.contrib, "RROIAlign" if name == "ROIAlignRotated" else name)
    return function(*given, **CASES[name][1])


def arrays(name):
    return [nd(array) for array in CASES[name][0].values()]


def variables(name):
    return [mx.sym.var(key) for key in CASES[name][0]]


def evaluated(name, symbol):
    return symbol.eval(**dict(zip(CASES[name][0], arrays(name))))[0].asnumpy()


def trained(name, function):
    """The output, and the gradients, which are added to ones."""
    given = arrays(name)
    for array in given:
        array.attach_grad("add")
        array.grad[:] = 1
    with mx.autograd.record():
        output = function(*given)
    output.backward(nd(noise_like(output.asnumpy())))
    grads = [array.grad for key, array in zip(CASES[name][0], given) if key != "rois"]
    return [each.asnumpy() for each in (output, *grads)]


def operators(symbol):
    return [node["op"] for node in json.loads(symbol.tojson(remove_amp_cast=False))["nodes"]]


@every_operator
@pytest.mark.parametrize("route", ["imperative", "hybridized", "executor"])
def test_inference_has_the_builtins_values(route, name):
    expected = theirs(name, *arrays(name)).asnumpy()
    routes = {
        "imperative": lambda: theirs(name, *arrays(name)).asnumpy(),
        "hybridized": lambda: hybridized(lambda *a: theirs(name, *a))(*arrays(name)).asnumpy(),
        "executor": lambda: evaluated(name, theirs(name, *variables(name))),
    }
    with installed(), kernels() as ran:
        assert_close(routes[route](), expected)
    assert ran == {f"roikit_{name}"}


@every_operator
@pytest.mark.parametrize("flags", [{"active": False}, {}, {"static_alloc": True}], ids=str)
def test_training_adds_to_every_gradient(flags, name):
    expected = trained(name, lambda *given: getattr(ours, name)(*given, **CASES[name][1]))
    with installed(), kernels() as ran:
        got = trained(name, hybridized(lambda *given: theirs(name, *given), **flags))
    assert_all_close(got, expected)
    assert ran == {f"roikit_{name}", f"_backward_roikit_{name}"}


@pytest.mark.parametrize("route", ["hybridized", "executor"])
def test_a_map_that_feeds_nine_operators(route):
    function = fan_out(builtin, 9, inner=True)
    expected = autograd(function)[:2]
    with installed(), kernels() as ran:
        got = bound(graph(function)) if route == "executor" else autograd(hybridized(function))
    assert_all_close(got[:2], expected)
    assert ran == {"roikit_ROIAlign", "_backward_roikit_ROIAlign"}


def test_uninstall_reaches_a_block_that_has_run():
    block = hybridized(lambda *given: theirs("ROIAlign", *given))
    with installed(), kernels() as ran:
        ours.install()  # A second time changes nothing.
        block(*arrays("ROIAlign"))
    assert ran == {"roikit_ROIAlign"}
    for run in (
        lambda: block(*arrays("ROIAlign")),
        lambda: theirs("ROIAlign", *arrays("ROIAlign")),
        lambda: evaluated("ROIAlign", theirs("ROIAlign", *variables("ROIAlign"))),
    ):
        with kernels() as ran:
            run()
        assert ran == {"_contrib_ROIAlign"}


def test_a_model_is_saved_unchanged_and_a_loaded_one_is_switched(tmp_path):
    layers = mx.gluon.nn if MXNET_2 else mx.gluon.contrib.cnn
    data = nd(DATA).as_np_ndarray() if MXNET_2 else nd(DATA)
    layer = layers.DeformableConvolution(4, 3, offset_weight_initializer="normal", in_channels=5)
    layer.initialize()
    layer.hybridize()
    with installed():
        expected = layer(data).asnumpy()
        layer.export(str(tmp_path / "model"))
        files = [str(tmp_path / name) for name in ("model-symbol.json", "model-0000.params")]
        with kernels() as ran:
            got = mx.gluon.SymbolBlock.imports(files[0], "data", files[1])(data).asnumpy()
    np.testing.assert_array_equal(got, expected)
    assert ran == {"roikit_DeformableConvolution"}
    assert "roikit" not in (tmp_path / "model-symbol.json").read_text()


def test_what_roikit_cannot_compute_stays_with_mxnet():
    beyond = {**PARAMS, "sample_ratio": 257}
    symbol = graph(lambda *given: builtin(*given, **beyond))
    assert operators(ours.convert(symbol)) == operators(symbol)
    with installed(), kernels() as ran:
        imperative = builtin(nd(DATA), nd(ROIS[:1]), **beyond).asnumpy()
        assert_close(symbol.eval(data=nd(DATA), rois=nd(ROIS[:1]))[0].asnumpy(), imperative)
    assert ran == {"_contrib_ROIAlign"}


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [(DATA, {"alinged": True}, "Cannot find argument 'alinged'"), (DATA[0], {}, "4D tensor")],
)
def test_a_bad_call_raises_mxnets_own_error(data, changes, message):
    with installed(), pytest.raises(mx.MXNetError, match=message):
        builtin(nd(data), nd(ROIS), **PARAMS, **changes)


@pytest.mark.parametrize("route", ["imperative", "hybridized", "converted"])
@pytest.mark.parametrize(
    ("channels", "group_size", "parts"), [(4, 1, (2, 2)), (2, 1, (3, 3)), (11, 2, (1, 5))]
)
def test_pooling_reads_the_front_of_inputs_that_are_too_large(channels, group_size, parts, route):
    random = np.random.default_rng(0)
    given = {
        "data": random.normal(size=(2, channels, 8, 9)),
        "rois": [[1, 1, 1, 6, 6], [0, 0, 1, 5, 7]],
        "trans": random.normal(size=(2, 2, *parts)),
    }
    settings = {"output_dim": 2, "pooled_size": 3, "part_size": 2, "trans_std": 0.1}

    def pool(*given):
        front = mx.sym if isinstance(given[0], mx.sym.Symbol) else mx.nd
        operator = front.contrib.DeformablePSROIPooling
        return operator(*given, spatial_scale=1, group_size=group_size, **settings)

    def results(function):
        data, rois, trans = (mx.nd.array(each) for each in given.values())
        for array in (data, trans):
            array.attach_grad()
            array.grad[:] = 1
        with mx.autograd.record():
            output = function(data, rois, trans)
        output.backward(nd(noise_like(output.asnumpy())))
        return [each.asnumpy() for each in (output, data.grad, trans.grad)]

    expected = results(pool)
    assert all(each.any() for each in expected)
    if route == "converted":
        symbol = ours.convert(pool(*map(mx.sym.var, given)))
        with kernels() as ran:
            got = results(mx.nd.CachedOp(symbol))
    else:
        with installed(), kernels() as ran:
            got = results(hybridized(pool) if route == "hybridized" else pool)
    assert_all_close(got, expected)
    assert ran == {"roikit_DeformablePSROIPooling", "_backward_roikit_DeformablePSROIPooling"}


@pytest.mark.parametrize(
    ("channels", "parts", "message"), [(1, 2, "data: has 1 channels"), (2, 1, "offset: ")]
)
def test_pooling_refuses_inputs_that_are_too_small(channels, parts, message):
    shapes = [(1, channels, 8, 8), (1, 5), (1, 2, parts, parts)]
    with pytest.raises(mx.MXNetError, match=message):
        ours.DeformablePSROIPooling(
            *map(mx.nd.zeros, shapes), output_dim=2, pooled_size=2
        ).asnumpy()


def test_out_is_written():
    out = mx.nd.empty((6, 5, 3, 2))
    with installed():
        assert builtin(nd(DATA), nd(ROIS), **PARAMS, out=out) is out
    np.testing.assert_array_equal(out.asnumpy(), roikit.roi_align(DATA, ROIS, *PARAMS.values()))


@pytest.mark.parametrize("order", ["amp.init(); install()", "install(); amp.init()"])
def test_mixed_precision_in_either_order(order):
    """AMP widens half features to the dtype of the boxes, which roikit alone would not."""
    script = f"""
import mxnet as mx, numpy as np
from {"mxnet" if MXNET_2 else "mxnet.contrib"} import amp
from roikit.mxnet import install, uninstall
{order}
def pool(front, data, rois):
    # AMP's own casts fail on float16 in a graph on the CPU.
    data = data.astype("float16") if front is mx.nd else data
    return front.contrib.ROIAlign(data, rois, (1, 1), 1)
data, rois = mx.nd.full((1, 1, 4, 4), 3), mx.nd.array([[0, 0, 0, 2, 2], [7, 0, 0, 2, 2]])
symbol = pool(mx.sym, mx.sym.var("data"), mx.sym.var("rois"))
for run in (lambda r: pool(mx.nd, data, r), lambda r: symbol.eval(data=data, rois=r)[0]):
    output = run(rois[:1]).asnumpy()
    print(output.item(), output.dtype)
uninstall()
print("amp_" in pool(mx.sym, mx.sym.var("data"), mx.sym.var("rois")).tojson(False))
install()
for run in (lambda r: pool(mx.nd, data, r), lambda r: symbol.eval(data=data, rois=r)[0]):
    try:
        run(rois).asnumpy()
    except mx.MXNetError as error:
        print("roikit_ROIAlign" in str(error) and "row 1" in str(error))
"""
    result = run_python("-c", script)
    assert result.stdout.split() == ["3.0", "float32"] * 2 + ["True"] * 3, result.stderr


@every_operator
def test_revert_undoes_convert(name):
    with mx.AttrScope(ctx_group="head"):
        data, *others = variables(name)
        symbol = theirs(name, mx.sym.amp_cast(data, dtype="float32"), *others)
    converted = ours.convert(symbol)
    assert {f"roikit_{name}", "amp_cast"} <= set(operators(converted))
    assert converted.list_outputs() == symbol.list_outputs()
    with kernels() as ran:
        got = evaluated(name, converted)
    assert ran == {f"roikit_{name}"}
    assert_close(got, evaluated(name, symbol))
    assert ours.revert(converted).tojson(False) == symbol.tojson(False)


@every_operator
@pytest.mark.parametrize("bare", [False, True])
def test_revert_takes_a_graph_that_was_written_for_roikit(bare, name):
    ours.load()
    function = getattr(mx.sym, f"roikit_{name}") if bare else getattr(ours, name)
    symbol = function(*variables(name), **CASES[name][1], name="node")
    reverted = ours.revert(symbol)
    assert operators(reverted) == operators(theirs(name, *variables(name)))
    assert reverted.list_outputs() == ["node_output"]
    assert_close(evaluated(name, reverted), evaluated(name, symbol))


def test_revert_spells_out_roikits_defaults():
    ours.load()
    symbol = mx.sym.roikit_ROIAlign(*variables("ROIAlign"), pooled_size=2, sampling_ratio=1)
    assert_close(evaluated("ROIAlign", ours.revert(symbol)), evaluated("ROIAlign", symbol))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a, **k: ours.ROIAlign(a, a, 2, mode="max", **k), "mode=max"),
        (lambda a, **k: ours.ROIAlign(a, a, 2, rois_gradient=True, **k), "rois_gradient"),
        (lambda a, **k: ours.ROIAlignRotated(a, a, 2, aligned=True, **k), "aligned"),
        (lambda a, **k: ours.CropAndResize(a, a, a, 2, **k), "like roikit_CropAndResize"),
        (
            lambda a, **k: ours.DeformablePSROIPooling(a, a, pooled_size=2, no_trans=True, **k),
            "output_dim",
        ),
        (
            lambda a, **k: ours.DeformablePSROIPooling(
                a, a, pooled_size=(2, 3), no_trans=True, **k
            ),
            "pooled",
        ),
        (
            lambda a, **k: ours.ModulatedDeformableConvolution(
                a, a, kernel=1, num_filter=1, no_mask=True, **k
            ),
            "no_mask",
        ),
    ],
)
def test_revert_names_a_node_that_mxnet_cannot_compute(make, message):
    with pytest.raises(ValueError, match=f"head.*{message}"):
        ours.revert(make(mx.sym.var("input"), name="head"))
