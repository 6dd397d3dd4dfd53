"""MXNet's ONNX exporter, which knows the built-in operators only."""

import mxnet as mx
import numpy as np
import onnx

import roikit.mxnet
from support_mxnet import DATA, PARAMS, ROIS, graph


def test_a_reverted_graph_exports(tmp_path):
    symbol = graph(lambda *given: roikit.mxnet.ROIAlign(*given, **PARAMS))
    path = mx.onnx.export_model(
        roikit.mxnet.revert(symbol),
        {},
        [DATA.shape, ROIS.shape],
        [np.float32] * 2,
        str(tmp_path / "model.onnx"),
    )
    [node] = [node for node in onnx.load(path).graph.node if node.op_type == "RoiAlign"]
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    expected = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": 2}
    assert expected.items() <= attributes.items()
