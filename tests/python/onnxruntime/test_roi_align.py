"""The standard `RoiAlign`, against ONNX's reference and ONNX Runtime's own kernel."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import roikit
from support import assert_close, inputs
from support_onnxruntime import built_in, graph_model, known, node_model, on_roikit, run, session

SETTINGS = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}


def feed_of(dtype=np.float32, **sizes):
    data, rois = inputs(scale=0.5, dtype=dtype, **sizes)
    return {"X": data, "rois": rois[:, 1:].copy(), "batch_indices": rois[:, 0].astype(np.int64)}


def roikit_rois(feed):
    return np.column_stack([feed["batch_indices"], feed["rois"]])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("shift", [None, "half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("opset", known(16, 22))
def test_the_values_of_the_reference(opset, shift, mode, ratio, dtype):
    feed = feed_of(dtype)
    attributes = {"coordinate_transformation_mode": shift, "mode": mode, "sampling_ratio": ratio}
    model = node_model("RoiAlign", feed, opset, **SETTINGS, **attributes)
    assert_close(on_roikit(model, feed), ReferenceEvaluator(model).run(None, feed)[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("attributes", [{}, SETTINGS, {**SETTINGS, "mode": "max"}])
@pytest.mark.parametrize("opset", [10, 11, 15, 16, 18])
def test_the_values_and_defaults_of_the_built_in(opset, attributes, dtype):
    """With no attribute for it, boxes are shifted by half a pixel from opset 16 on."""
    feed = feed_of(dtype)
    model = node_model("RoiAlign", feed, opset, **attributes)
    assert_close(on_roikit(model, feed), built_in(model, feed))


def test_float16_in_opset_22_is_the_float32_result_rounded_once():
    """ONNX Runtime has no kernel there."""
    feed = feed_of(np.float16)
    model = node_model("RoiAlign", feed, 22, **SETTINGS)
    wide = roikit.roi_align(
        feed["X"].astype(np.float32), roikit_rois(feed), (3, 2), 0.5, aligned=True
    )
    np.testing.assert_array_equal(on_roikit(model, feed), wide.astype(np.float16), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("opset", [10, 16])
def test_a_maximum_over_a_nan_is_the_built_ins(opset, dtype):
    feed = feed_of(dtype)
    feed["X"][:, :, 2::3, 2::3] = np.nan
    model = node_model("RoiAlign", feed, opset, **SETTINGS, mode="max")
    (output,), _, left = run(session(model), feed)
    np.testing.assert_array_equal(output, built_in(model, feed), strict=True)
    assert left == ["RoiAlign"]


def test_bfloat16_in_opset_22():
    feed = feed_of()
    for name in ("X", "rois"):  # Values that bfloat16 holds.
        feed[name].view(np.uint32)[...] &= 0xFFFF0000
    nodes = [
        helper.make_node("Cast", ["X"], ["data"], to=TensorProto.BFLOAT16),
        helper.make_node("Cast", ["rois"], ["boxes"], to=TensorProto.BFLOAT16),
        helper.make_node("RoiAlign", ["data", "boxes", "batch_indices"], ["pooled"], **SETTINGS),
        helper.make_node("Cast", ["pooled"], ["out"], to=TensorProto.FLOAT),
    ]
    wide = roikit.roi_align(feed["X"], roikit_rois(feed), (3, 2), 0.5, aligned=True)
    np.testing.assert_allclose(on_roikit(graph_model(nodes, feed, 22), feed), wide, rtol=2**-8)


def test_no_boxes():
    feed = feed_of(num_rois=0)
    assert on_roikit(node_model("RoiAlign", feed, **SETTINGS), feed).shape == (0, 5, 3, 2)


def test_the_output_shape_is_still_inferred():
    (output,) = session(node_model("RoiAlign", feed_of(), **SETTINGS)).get_outputs()
    assert output.shape == [6, 5, 3, 2]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (11, {"sampling_ratio": 300}),
        (16, {"sampling_ratio": 300}),
        (16, {"output_width": 20_000, "sampling_ratio": 1}),
        (16, {"spatial_scale": -0.5, "sampling_ratio": 2}),
        (16, {"spatial_scale": 1e8, "sampling_ratio": 2}),
        (16, {"mode": "AVG"}),
    ],
)
def test_what_roikit_refuses_runs_as_before(opset, attributes, dtype):
    feed = feed_of(dtype, shape=(2, 2, 11, 13))
    model = node_model("RoiAlign", feed, opset, **attributes)
    (output,), computed, left = run(session(model), feed)
    assert (computed, left) == ([], ["RoiAlign"])
    np.testing.assert_array_equal(output, built_in(model, feed), strict=True)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("batch_indices", 2, "batch_indices: row 4 names image 2 of 2"),
        ("batch_indices", -1, "batch_indices: row 4 names image -1 of 2"),
        ("rois", np.nan, r"rois: row 4 is \[NaN"),
        ("rois", [0, 0, np.inf, 1], "rois: row 4 .* expected finite coordinates"),
        ("rois", [0, 0, 1e12, 1], "rois: row 4 .* too large to sample adaptively"),
    ],
)
def test_a_bad_row_is_named_and_the_session_goes_on(name, value, message):
    feed = feed_of()
    loaded = session(node_model("RoiAlign", feed, **SETTINGS))
    bad = feed[name].copy()
    bad[4] = value
    with pytest.raises(InvalidArgument, match=f"roikit: {message}"):
        run(loaded, {**feed, name: bad})
    assert run(loaded, feed).computed == ["RoiAlign"]


def test_boxes_of_the_wrong_shape():
    feed = feed_of()
    feed["rois"] = roikit_rois(feed).astype(np.float32)
    with pytest.raises(InvalidArgument, match=r"rois: has shape \[6, 5\], expected \[6, 4\]"):
        on_roikit(node_model("RoiAlign", feed), feed)
