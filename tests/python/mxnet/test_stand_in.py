"""What MXNet's own operators take, roikit's take too. Runs under MXNet 1.9 and 2.0."""

import mxnet as mx
import numpy as np
import pytest

import roikit
import roikit.mxnet as ours
from support import assert_close, crops, inputs, rotated, run_python
from support_deform_conv import conv_inputs
from support_deform_pool import SETTINGS, pool_inputs
from support_mxnet import MXNET_2, hybridized

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
DATA, ROIS = inputs()
POOLED = dict(zip(("data", "rois", "trans"), pool_inputs()))
SAMPLING = {"pooled_size": (3, 2), "sampling_ratio": 2, "aligned": True}

# Each operator's inputs in order, and its attributes.
CASES = {
    "ROIAlign": ({"data": DATA, "rois": ROIS}, {**SAMPLING, "spatial_scale": 0.5}),
    "ROIAlignRotated": ({"data": DATA, "rois": rotated(ROIS)}, SAMPLING),
    "CropAndResize": (
        dict(zip(("image", "boxes", "box_indices"), crops())),
        {"crop_size": (3, 2), "method": "nearest", "extrapolation_value": -1.5},
    ),
    "MultiScaleROIAlign": ({"data": DATA, "rois": ROIS}, {**SAMPLING, "spatial_scales": (0.5,)}),
    "DeformablePSROIPooling": (
        POOLED,
        {"pooled_size": 4, "spatial_scale": 0.5, "output_dim": 4, **SETTINGS},
    ),
    "DeformableConvolution": (
        {name: conv_inputs()[name] for name in ("data", "offset", "weight", "bias")},
        {"kernel": (3, 3), "stride": (1, 1), "num_filter": 4, "num_deformable_group": 2},
    ),
    "ModulatedDeformableConvolution": (
        {name: conv_inputs()[name] for name in ("data", "offset", "mask", "weight", "bias")},
        {"kernel": (3, 3), "stride": (1, 1), "num_filter": 4, "num_deformable_group": 2},
    ),
}
every_operator = pytest.mark.parametrize("name", CASES)
with_rois = pytest.mark.parametrize("name", [name for name in CASES if "rois" in CASES[name][0]])


def nd(array):
    return mx.nd.array(array, dtype=array.dtype)


def call(name, first, *others, **changes):
    first = [first] if name == "MultiScaleROIAlign" else first
    return getattr(ours, name)(first, *others, **{**CASES[name][1], **changes})


def bare(front, name):
    ours.load()
    return getattr(front, f"roikit_{name}")


def arrays(name, **changes):
    return [nd(array) for array in {**CASES[name][0], **changes}.values()]


def variables(name):
    return [mx.sym.var(each) for each in CASES[name][0]]


def both_directions(function, given):
    """The output and the gradient of the first input."""
    given[0].attach_grad()
    with mx.autograd.record():
        output = function(*given)
    output.backward()
    return output.asnumpy(), given[0].grad.asnumpy()


def assert_equal(got, expected):
    for pair in zip(got, expected):
        np.testing.assert_array_equal(*pair)


AMP = f"""
import mxnet as mx, numpy as np, roikit.mxnet
from {"mxnet" if MXNET_2 else "mxnet.contrib"} import amp
def is_mixed():
    layer = mx.sym.FullyConnected(mx.sym.var("x"), num_hidden=1)
    return "amp_cast" in str(layer.get_internals().list_outputs())
"""


def test_loading_adds_our_operators_and_changes_nothing_else():
    script = """
import sys
amp.init("float16")
mx.nd.relu = mx.sym.contrib.ROIAlign = mx.nd._internal._copy = "patched"
def contents():
    modules = [module for name, module in sys.modules.items() if name.startswith("mxnet")]
    return {(m.__name__, key): value for m in modules for key, value in vars(m).items()}
before = contents()
roikit.mxnet.load()
print(*{key[1] for key, value in contents().items() if before.get(key) is not value})
print(is_mixed())
"""
    result = run_python("-c", AMP + script)
    assert result.returncode == 0, result.stderr
    changed, mixed = result.stdout.splitlines()
    assert set(changed.split()) == {f"roikit_{name}" for name in CASES}
    assert mixed == "True"
    assert "Exception ignored" not in result.stderr


# MXNet 2 fails in `amp.init("bfloat16")`.
@pytest.mark.parametrize(
    ("dtype", "loading"),
    [("float16", ""), ("float16" if MXNET_2 else "bfloat16", "roikit.mxnet.load()")],
    ids=["amp first", "roikit first"],
)
def test_graphs_built_under_mixed_precision(dtype, loading):
    half = BFLOAT16 if dtype == "bfloat16" else np.dtype(dtype)
    script = f"""
{loading}
amp.init("{dtype}")
data, rois, offset = (mx.sym.var(name) for name in ("data", "rois", "offset"))
convolved = roikit.mxnet.ModulatedDeformableConvolution(
    data, offset, kernel=1, num_filter=1, no_mask=True, name="conv"
)
pooled = roikit.mxnet.ROIAlign(mx.sym.amp_cast(convolved, dtype=np.{half!r}), rois, 1)
[output] = mx.sym.amp_cast(pooled, dtype="float32").eval(
    data=mx.nd.full((1, 2, 4, 4), 3),
    rois=mx.nd.zeros((1, 5)),
    offset=mx.nd.zeros((1, 2, 4, 4)),
    conv_weight=mx.nd.full((1, 2, 1, 1), 2),
    conv_bias=mx.nd.ones(1),
)
print(output.asnumpy().item())
print(is_mixed())
"""
    result = run_python("-c", AMP + script)
    assert result.stdout.split() == ["13.0", "True"], result.stderr


@with_rois
@pytest.mark.parametrize("error", [-0.00005, 0.5])
def test_the_image_index_is_truncated(name, error):
    rois = CASES[name][0]["rois"].copy()
    rois[:, 0] += error
    whole = rois.copy()
    whole[:, 0] = np.trunc(rois[:, 0])
    got, expected = (
        both_directions(lambda *given: call(name, *given), arrays(name, rois=each))
        for each in (rois, whole)
    )
    assert_equal(got, expected)
    assert expected[0].any()


def test_a_fractional_index_against_the_builtin():
    rois = ROIS.copy()
    rois[:, 0] = [-0.00005, 0.5, 0.99995, 1.00005, 1.9, -0.9]
    got, expected = (
        both_directions(lambda *given, op=op: op(*given, (3, 2), 0.5), [nd(DATA), nd(rois)])
        for op in (ours.ROIAlign, mx.nd.contrib.ROIAlign)
    )
    for pair in zip(got, expected):
        assert_close(*pair)


@every_operator
def test_attributes_may_be_text(name):
    texts = {key: str(value) for key, value in CASES[name][1].items()}
    assert_equal(
        [call(name, *arrays(name), **texts).asnumpy()], [call(name, *arrays(name)).asnumpy()]
    )


@pytest.mark.parametrize(
    "texts", [("(3, 2)", "0.5", "2", "False", "True"), (" [3L,2L]", "5e-1f", "+2", "0", "TRUE")]
)
def test_text_is_read_as_the_builtin_reads_it(texts):
    given = nd(DATA), nd(ROIS)
    expected = mx.nd.contrib.ROIAlign(*given, *texts).asnumpy()
    assert_close(ours.ROIAlign(*given, *texts).asnumpy(), expected)
    converted = ours.convert(mx.sym.contrib.ROIAlign(*variables("ROIAlign"), *texts))
    assert_close(converted.eval(data=given[0], rois=given[1])[0].asnumpy(), expected)


@every_operator
def test_hints_to_mxnet_are_kept(name):
    hints = {"lr_mult": 2, "wd_mult": 0, "ctx_group": "head", "__mood__": "calm"}
    theirs = mx.sym.contrib.ROIAlign(pooled_size=(2, 2), spatial_scale=1, **hints)
    for symbol in (
        call(name, *variables(name), **hints),
        bare(mx.sym, name)(*variables(name), **CASES[name][1], **hints),
    ):
        assert [symbol.attr(key) for key in hints] == [theirs.attr(key) for key in hints]


@pytest.mark.parametrize("hint", [{"lr_mult": 2}, {"attr": {"lr_mult": "2"}}])
def test_a_hint_reaches_the_parameters_that_are_left_out(hint):
    theirs = mx.sym.Convolution(kernel=(3, 3), num_filter=4, name="conv", **hint)
    symbol = ours.ModulatedDeformableConvolution(kernel=(3, 3), num_filter=4, name="conv", **hint)
    for parameter in ["conv_weight", "conv_bias"]:
        found = [each.attr_dict()[parameter]["__lr_mult__"] for each in (symbol, theirs)]
        assert found == ["2", "2"]


@every_operator
@pytest.mark.parametrize("front", [mx.nd, mx.sym], ids=["nd", "sym"])
def test_a_misspelt_attribute_is_refused(name, front):
    given = arrays(name) if front is mx.nd else variables(name)
    with pytest.raises(mx.MXNetError, match="alinged"):
        bare(front, name)(*given, **CASES[name][1], alinged=True)
    with pytest.raises(mx.MXNetError, match="alinged"):
        call(name, *given, alinged=True)


@pytest.mark.parametrize(
    ("size", "kind"), [("seven", ValueError), ((1, 2, 3), ValueError), (2.5, TypeError)]
)
def test_a_bad_attribute_is_mxnets_error_and_pythons(size, kind):
    for operator in (mx.nd.contrib.ROIAlign, ours.ROIAlign):
        with pytest.raises(mx.MXNetError, match="pooled_size") as error:
            operator(nd(DATA), nd(ROIS), size, 1.0)
    assert isinstance(error.value, kind)


@every_operator
def test_an_unknown_number_of_rows_stays_unknown(name):
    shapes = {key: array.shape for key, array in CASES[name][0].items()}
    rows = {"rois", "trans", "boxes", "box_indices"} & shapes.keys() or shapes.keys() - {
        "weight",
        "bias",
    }
    shapes.update({key: (-1, *shapes[key][1:]) for key in rows})
    with mx.np_shape():
        symbol = call(name, *variables(name))
        inferred, outputs, _ = symbol.infer_shape_partial(**shapes)
        assert outputs == [(-1, *call(name, *arrays(name)).shape[1:])]
        assert dict(zip(symbol.list_arguments(), inferred)) == shapes
        assert symbol.infer_shape(**shapes) == (None, None, None)


def test_a_converted_graph_keeps_an_unknown_number_of_rows():
    shapes = {"data": DATA.shape, "rois": (-1, 5)}
    with mx.np_shape():
        theirs = mx.sym.contrib.ROIAlign(*variables("ROIAlign"), (3, 2), 0.5)
        converted = ours.convert(theirs)
        assert converted.infer_shape_partial(**shapes)[0] == theirs.infer_shape_partial(**shapes)[0]
        assert converted.infer_shape(**shapes) == theirs.infer_shape(**shapes)
        [output] = converted.eval(data=nd(DATA), rois=nd(ROIS[:0]))
        mx.nd.waitall()  # Reading an empty array does not wait for it.
        assert output.shape == (0, 5, 3, 2)


@pytest.mark.parametrize(
    "shapes",
    [
        {"data": (1, 4, 8, 8), "rois": (-1, 5), "other": (3, 4, 2, 2)},
        {"data": (1, 4, 8, 8), "rois": (-1, 5)},
        {"data": (1, -1, 8, 8), "rois": (-1, 5), "other": (3, 4, 2, 2)},
        {"data": (1, 4, 8, 8), "rois": (0, 5)},
    ],
)
@pytest.mark.parametrize("numpy_shapes", [True] if MXNET_2 else [True, False])
def test_later_operators_see_the_shapes_that_the_builtin_gives(numpy_shapes, shapes):
    if not numpy_shapes:
        shapes = {key: tuple(max(size, 0) for size in shape) for key, shape in shapes.items()}
    with mx.np_shape(numpy_shapes):
        theirs, wrapped = (
            operator(*variables("ROIAlign"), (2, 2), 1.0) + mx.sym.var("other")
            for operator in (mx.sym.contrib.ROIAlign, ours.ROIAlign)
        )
        for symbol in (wrapped, ours.convert(theirs)):
            assert "roikit_ROIAlign" in symbol.tojson()
            assert symbol.infer_shape_partial(**shapes) == theirs.infer_shape_partial(**shapes)


@every_operator
def test_the_bare_operator_takes_a_context(name):
    given = arrays(name)
    if name == "CropAndResize":
        given[2] = given[2].astype("int64")
    output = bare(mx.nd, name)(*given, **CASES[name][1], ctx=mx.cpu())
    assert_equal([output.asnumpy()], [call(name, *arrays(name)).asnumpy()])


def on_bfloat16(name):
    """The operator on bfloat16 features, between casts from and to float32."""

    def function(first, *others):
        front = mx.nd if isinstance(first, mx.nd.NDArray) else mx.sym
        output = call(name, front.amp_cast(first, dtype=BFLOAT16), *others)
        return front.amp_cast(output, dtype="float32")

    return function


@every_operator
def test_bfloat16_in_a_graph(name):
    expected = both_directions(on_bfloat16(name), arrays(name))
    given = dict(zip(CASES[name][0], arrays(name)))
    grads = {key: mx.nd.zeros_like(array) for key, array in given.items()}
    symbol = on_bfloat16(name)(*variables(name))
    executor = (symbol._bind if MXNET_2 else symbol.bind)(mx.cpu(), given, grads)
    [output] = executor.forward(is_train=True)
    executor.backward(mx.nd.ones_like(output))
    assert_equal([output.asnumpy(), next(iter(grads.values())).asnumpy()], expected)


def test_bfloat16_in_a_hybridized_block():
    function = on_bfloat16("ROIAlign")
    got = both_directions(hybridized(function), arrays("ROIAlign"))
    assert_equal(got, both_directions(function, arrays("ROIAlign")))


@pytest.mark.parametrize(
    ("name", "argument"),
    [(name, key) for name in CASES for key in CASES[name][0] if key != "box_indices"],
)
def test_an_array_of_bools_is_named(name, argument):
    given = arrays(name, **{argument: CASES[name][0][argument] > 0})
    with pytest.raises(mx.MXNetError, match=rf"{argument}(\[0\])?: has dtype bool"):
        call(name, *given)


@pytest.mark.parametrize(
    ("name", "argument"),
    [(name, key) for name in CASES for key in ("rois", "boxes") if key in CASES[name][0]],
)
def test_boxes_of_the_wrong_width_are_named_when_shapes_are_inferred(name, argument):
    shapes = {key: array.shape for key, array in CASES[name][0].items()}
    with pytest.raises(mx.MXNetError, match=f"{argument}: has 3 columns"):
        call(name, *variables(name)).infer_shape(**{**shapes, argument: (6, 3)})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("ModulatedDeformableConvolution", {"pad": 2**17}, "offset: has shape"),
        ("DeformablePSROIPooling", {"group_size": 3, "output_dim": 0}, "group_size"),
    ],
)
def test_shapes_are_checked_before_the_output_is_made(name, changes, message):
    with pytest.raises(mx.MXNetError, match=message):
        call(name, *arrays(name), **changes)


def test_the_array_functions_still_refuse_a_fractional_index():
    with pytest.raises(ValueError, match="whole number"):
        roikit.roi_align(DATA, ROIS + 0.5, 2)
