"""Saved models that name the operators of the domain `roikit`."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from support import assert_close
from support_onnxruntime import run, session

FOLDER = Path(__file__).resolve().parent / "onnx-models"


def test_each_model_gives_its_saved_outputs():
    paths = sorted(FOLDER.glob("*.onnx"))
    assert paths
    for path in paths:
        options = onnxruntime.SessionOptions()
        # Its inputs are constants, and would be folded before the run.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        loaded = session(path, options=options)
        result = run(loaded, {})
        assert sorted(result.computed) == sorted(
            node.op_type for node in onnx.load(path).graph.node
        )
        expected = np.load(path.with_suffix(".npz"))
        assert [slot.name for slot in loaded.get_outputs()] == expected.files
        for name, output in zip(expected.files, result.outputs):
            assert_close(output, expected[name])


def test_a_float16_ort_file_that_needs_the_library():
    feed = dict(np.load(FOLDER / "float16-0.1.1.npz"))
    expected = feed.pop("out")
    (output,), computed, _ = run(session(FOLDER / "float16-0.1.1.ort"), feed)
    assert computed == ["RoiAlign"]
    np.testing.assert_array_equal(output, expected, strict=True)
