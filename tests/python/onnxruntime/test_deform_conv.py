"""The standard `DeformConv`, which ONNX Runtime 1.17 itself lacks."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import roikit
from support import assert_close
from support_onnxruntime import (
    HAS_DEFORM_CONV,
    built_in,
    graph_model,
    known,
    node_model,
    on_roikit,
    run,
    session,
)


def feed_of(
    dtype=np.float32, pads=(0, 0, 0, 0), strides=(1, 1), dilations=(1, 1), group=1, offset_group=1
):
    sides = np.array([7, 6])
    kernel = np.array([3, 2])
    outputs = (sides + pads[:2] + pads[2:] - (kernel - 1) * dilations - 1) // strides + 1
    taps = offset_group * kernel.prod()
    shapes = {
        "X": (2, 4, *sides),
        "W": (2, 4 // group, *kernel),
        "offset": (2, 2 * taps, *outputs),
        "B": (2,),
        "mask": (2, taps, *outputs),
    }
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def on_a_padded_map(feed, pads=(0, 0, 0, 0), strides=1, dilations=1, **_):
    """ONNX defines padding as zeros around the map."""
    top, left, bottom, right = pads
    data = np.pad(feed["X"], [(0, 0), (0, 0), (top, bottom), (left, right)])
    return roikit.deform_conv2d(
        data, feed["offset"], feed["W"], feed["B"], strides, 0, dilations, feed["mask"]
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"pads": (1, 1, 1, 1), "group": 2},
        {"pads": (0, 2, 1, 0), "offset_group": 2},
        {"pads": (2, 0, 0, 3), "strides": (2, 3), "dilations": (2, 1)},
    ],
)
@pytest.mark.parametrize("opset", known(19, 22))
def test_values(opset, attributes, dtype):
    feed = feed_of(dtype, **attributes)
    model = node_model("DeformConv", feed, opset, **attributes)
    output = on_roikit(model, feed)
    assert_close(output, on_a_padded_map(feed, **attributes))
    if HAS_DEFORM_CONV:
        assert_close(output, built_in(model, feed))


@pytest.mark.parametrize("absent", [(), ("B",), ("mask",), ("B", "mask")])
def test_the_reference_with_and_without_the_optional_inputs(absent):
    attributes = {"pads": (0, 1, 1, 0), "strides": (2, 2)}
    feed = {**feed_of(**attributes), **dict.fromkeys(absent)}
    model = node_model("DeformConv", feed, 19, kernel_shape=(3, 2), **attributes)
    assert_close(on_roikit(model, feed), ReferenceEvaluator(model).run(None, feed)[0])


@pytest.mark.parametrize("opset", known(19, 22))
def test_float16_stays_with_onnx_runtime_if_that_has_a_kernel(opset):
    feed = feed_of(np.float16)
    wide = {name: array.astype(np.float32) for name, array in feed.items()}
    model = node_model("DeformConv", feed, opset)
    (output,), computed, _ = run(session(model), feed)
    assert computed == ([] if HAS_DEFORM_CONV else ["DeformConv"])
    rounded_once = on_a_padded_map(wide).astype(np.float16)
    expected = built_in(model, feed) if HAS_DEFORM_CONV else rounded_once
    np.testing.assert_array_equal(output, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_nan_offset_samples_zero(dtype):
    feed = feed_of(dtype)
    feed["offset"].flat[::7] = np.nan
    model = node_model("DeformConv", feed, 19)
    output = on_roikit(model, feed)
    assert np.isfinite(output).all()
    assert_close(output, on_a_padded_map({**feed, "offset": np.nan_to_num(feed["offset"], nan=99)}))
    if HAS_DEFORM_CONV:
        assert_close(output, built_in(model, feed))


def test_bfloat16_in_opset_22():
    feed = feed_of()
    for array in feed.values():  # Values that bfloat16 holds.
        array.view(np.uint32)[...] &= 0xFFFF0000
    nodes = [
        *(
            helper.make_node("Cast", [name], [f"{name}16"], to=TensorProto.BFLOAT16)
            for name in feed
        ),
        helper.make_node("DeformConv", [f"{name}16" for name in feed], ["result"]),
        helper.make_node("Cast", ["result"], ["out"], to=TensorProto.FLOAT),
    ]
    output = on_roikit(graph_model(nodes, feed, 22), feed)
    np.testing.assert_allclose(output, on_a_padded_map(feed), rtol=2**-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_what_roikit_refuses_runs_as_before(dtype):
    attributes = {"strides": (2**31, 1)}
    feed = {**feed_of(dtype, **attributes), "B": None}
    model = node_model("DeformConv", feed, 19, **attributes)
    if HAS_DEFORM_CONV:
        (output,), computed, left = run(session(model), feed)
        assert (computed, left) == ([], ["DeformConv"])
        np.testing.assert_array_equal(output, built_in(model, feed), strict=True)
    else:
        with pytest.raises(InvalidArgument, match="roikit: stride"):
            on_roikit(model, feed)


@pytest.mark.parametrize("wrong", [{"group": 2}, {"offset_group": 2}, {"kernel_shape": (2, 3)}])
def test_an_attribute_that_does_not_fit_the_shapes_is_an_error(wrong):
    feed = feed_of()
    with pytest.raises((InvalidArgument, Fail), match=r"(?i)group|kernel_shape"):
        on_roikit(node_model("DeformConv", feed, 19, **wrong), feed)
