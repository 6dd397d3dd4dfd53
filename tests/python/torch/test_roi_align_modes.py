"""The maximum modes and the gradient of the boxes, in PyTorch."""

import io

import numpy as np
import onnxruntime
import pytest
import torch

import roikit.torch as ops
from module_cases import DATA, ROIS, SIZE, leaves
from support import assert_close, inputs

onnxruntime.disable_telemetry_events()


def test_boxes_are_constants_unless_asked_for():
    data, rois = leaves((DATA, ROIS), 2)
    for mode in ["avg", "max"]:
        ops.roi_align(data, rois, 2, mode=mode).sum().backward()
    assert rois.grad is None
    with pytest.raises(ValueError, match="rois_gradient"):
        ops.roi_align(data, rois, 2, mode="max", rois_gradient=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [0, 1, 2])
def test_onnx_max_is_onnx_runtimes(ratio, aligned):
    module, file = ops.RoIAlign(SIZE, 0.5, ratio, aligned, mode="onnx_max"), io.BytesIO()
    data, rois = inputs((2, 17, 11, 13), 60, 0.5)
    names = {"input_names": ["data", "rois"], "opset_version": 16}
    torch.onnx.export(module, tuple(leaves((data, rois), 0)), file, dynamo=False, **names)
    session = onnxruntime.InferenceSession(file.getvalue())
    for values in [data, -np.abs(data)]:
        [expected] = session.run(None, {"data": values, "rois": rois})
        assert_close(module(*leaves((values, rois), 0)).numpy(), expected)
