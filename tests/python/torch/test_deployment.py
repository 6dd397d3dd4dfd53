"""Exports of torchvision's operators work under `install` and after `revert`."""

import onnxruntime
import openvino
import ptflops
import pytest
import torch
import torchvision.ops as tv
from onnxscript import opset18

import roikit.torch
from roikit.torch import convert, revert
from support import assert_close
from torch_support import CASES, installed

onnxruntime.disable_telemetry_events()
_, (DATA,), ROIS = CASES["roi_align"]
INPUTS = (DATA, ROIS)


@pytest.fixture
def pooler():
    return convert(tv.RoIAlign(2, 0.5, 2)).eval()


def run_onnx(path):
    session = onnxruntime.InferenceSession(path)
    feed = {slot.name: each.numpy() for slot, each in zip(session.get_inputs(), INPUTS)}
    return session.run(None, feed)[0]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_onnx_opset_11(pooler, tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(ValueError, match=r"opset_version: is 11, expected 16.*install.*revert"):
        torch.onnx.export(pooler, INPUTS, path, dynamo=False, opset_version=11)
    with installed() as calls:
        torch.onnx.export(revert(pooler), INPUTS, path, dynamo=False, opset_version=11)
    assert calls == ["roi_align forward"]
    assert_close(run_onnx(path), pooler(*INPUTS).numpy())


def test_an_exported_program_to_onnx(pooler, tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(RuntimeError, match=r"roikit\.roi_align"):
        torch.onnx.export(torch.export.export(pooler, INPUTS), f=path, verbose=False)
    with installed() as calls:
        torch.onnx.export(torch.export.export(revert(pooler), INPUTS), f=path, verbose=False)
        expected = pooler(*INPUTS).numpy()
    assert calls == ["roi_align forward"]
    assert_close(run_onnx(path), expected)


def test_a_program_with_the_caller_s_own_translation_is_not_refused(pooler):
    def translation(input, rois, size, scale, ratio, aligned, sensitive, channels_last):
        return opset18.Slice(input, [0, 0], size, [2, 3])

    table = {torch.ops.roikit.roi_align.default: translation}
    program = torch.export.export(pooler, (DATA, ROIS[:2]))
    exported = torch.onnx.export(program, custom_translation_table=table, verbose=False)
    assert [node.op_type for node in exported.model.graph] == ["Slice"]


def test_an_exported_program_to_openvino(pooler):
    with pytest.raises(Exception, match=r"No conversion rule.*roikit\.roi_align"):
        openvino.convert_model(torch.export.export(pooler, INPUTS))
    with installed() as calls:
        model = openvino.convert_model(torch.export.export(revert(pooler), INPUTS))
        expected = pooler(*INPUTS).numpy()
    assert calls == ["roi_align forward"]
    compiled = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert_close(compiled([each.numpy() for each in INPUTS])[0], expected)


def test_an_operation_counter_counts_a_converted_convolution():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = tv.DeformConv2d(12, 5, 1)

        def forward(self, data):
            return self.convolution(data, data[:, :2])

    def count(model):
        options = {"as_strings": False, "print_per_layer_stat": False}
        return ptflops.get_model_complexity_info(model, (12, 7, 9), **options)[0]

    model = convert(Layer())
    assert type(model.convolution) is roikit.torch.DeformConv2d
    assert count(model) == count(Layer()) >= 12 * 5 * 7 * 9
