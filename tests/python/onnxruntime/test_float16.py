"""Float16 models, which ONNX Runtime computes in float32 with no rounding between nodes."""

import re

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import roikit.onnxruntime
from support import run_python
from support_onnxruntime import HAS_DEFORM_CONV, built_in, graph_model, run, session

RANDOM = np.random.default_rng(0)


def boxes_from_a_sum(dtype=np.float16, opset=16):
    """Float16 holds each term, but no fraction of their sum."""
    feed = {
        "X": RANDOM.standard_normal((1, 2, 8, 1200)).astype(dtype),
        "anchors": np.array([[1100, 1, 1110, 6]], dtype),
        "shifts": np.full((1, 4), 0.4, dtype),
        "images": np.zeros(1, np.int64),
    }
    nodes = [
        helper.make_node("Add", ["anchors", "shifts"], ["rois"]),
        helper.make_node("RoiAlign", ["X", "rois", "images"], ["out"], output_width=7),
    ]
    return graph_model(nodes, feed, opset), feed


def offsets_from_a_sum():
    feed = {
        "X": RANDOM.standard_normal((1, 1, 1, 1200)).astype(np.float16),
        "W": np.ones((1, 1, 1, 1), np.float16),
        "coarse": np.float16([0, 1100]).reshape(1, 2, 1, 1),
        "fine": np.float16([0, 0.4]).reshape(1, 2, 1, 1),
    }
    nodes = [
        helper.make_node("Add", ["coarse", "fine"], ["offset"]),
        helper.make_node("DeformConv", ["X", "W", "offset"], ["out"], strides=(1, 1200)),
    ]
    return graph_model(nodes, feed, 19), feed


MODELS = {f"RoiAlign-{opset}": boxes_from_a_sum(opset=opset) for opset in (11, 16)}
if HAS_DEFORM_CONV:
    MODELS["DeformConv"] = offsets_from_a_sum()
every_model = pytest.mark.parametrize(("model", "feed"), MODELS.values(), ids=MODELS)


@every_model
def test_the_library_costs_no_accuracy(model, feed, capfd):
    loaded = session(model)
    assert capfd.readouterr().err == ""
    expected = built_in(model, feed)
    np.testing.assert_array_equal(run(loaded, feed).outputs[0], expected, strict=True)
    loaded.set_providers(["CPUExecutionProvider"])
    np.testing.assert_array_equal(run(loaded, feed).outputs[0], expected, strict=True)


@every_model
@pytest.mark.parametrize("name", ["saved.onnx", "saved.ort"])
def test_a_saved_model_is_as_accurate_without_the_library(model, feed, name, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / name)
    session(model, options=options)
    np.testing.assert_array_equal(built_in(tmp_path / name, feed), built_in(model, feed))


def test_the_same_options_still_serve_float32_and_the_domain():
    options = onnxruntime.SessionOptions()
    model, feed = boxes_from_a_sum()
    own = helper.make_node("RoiAlign", ["X", "rois"], ["own"], domain="roikit", pooled_size=(1, 1))
    model.graph.node.append(own)
    model.graph.output.append(helper.make_empty_tensor_value_info("own"))
    assert run(session(model, options=options), feed).computed == ["RoiAlign"]
    model, feed = boxes_from_a_sum(np.float32)
    assert run(session(model, options=options), feed).computed == ["RoiAlign"]


def test_without_register_the_error_names_the_settings_that_work(tmp_path):
    model, _ = boxes_from_a_sum()
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    script = f"""
import onnxruntime
for setting in ["0", "all", "1"]:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("roikit.standard_operators", setting)
    options.register_custom_ops_library({roikit.onnxruntime.library_path()!r})
    onnxruntime.InferenceSession({str(tmp_path / "model.onnx")!r}, options)
    print("made with", setting)
"""
    result = run_python("-c", script)
    assert re.findall("made with (.*)", result.stdout) == ["0", "all"]
    assert "is float16" in result.stderr and "roikit.standard_operators" in result.stderr
