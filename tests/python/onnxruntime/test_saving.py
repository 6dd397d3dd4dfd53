"""The optimised model that a session saves loads without the library."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from support import assert_close, inputs
from support_onnxruntime import built_in, node_model, on_roikit, session

every_format = pytest.mark.parametrize("name", ["saved.onnx", "saved.ort"])


def save(model, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    session(model, options=options)
    return path


@every_format
def test_a_standard_model(name, tmp_path):
    data, rois = inputs()
    feed = {"X": data, "rois": rois[:, 1:].copy(), "batch_indices": rois[:, 0].astype(np.int64)}
    model = node_model("RoiAlign", feed, output_height=3, output_width=2)
    assert_close(built_in(save(model, tmp_path / name), feed), on_roikit(model, feed))


@every_format
def test_a_model_that_imports_no_standard_opset(name, tmp_path):
    feed = {"X": np.float32([[-1, 2]])}
    model = node_model("Binarizer", feed, domain="ai.onnx.ml")
    model.opset_import.pop()
    model.opset_import[0].CopyFrom(helper.make_opsetid("ai.onnx.ml", 1))
    # The bytes of the import that must go, where they must stay.
    decoy = onnx.ModelProto(opset_import=[helper.make_opsetid("", 1000)]).SerializeToString()
    model.graph.node[0].doc_string = "a long text " * 100
    helper.set_model_props(model, {"after": "the imports"})
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(np.frombuffer(decoy, np.uint8), "b")
    )
    model.graph.output.append(helper.make_tensor_value_info("b", onnx.TensorProto.UINT8, [7]))
    loaded = session(save(model, tmp_path / name), plugin=False)
    output, constant = loaded.run(None, feed)
    assert (output.tolist(), constant.tobytes()) == ([[0, 1]], decoy)
    assert loaded.get_modelmeta().custom_metadata_map == {"after": "the imports"}
