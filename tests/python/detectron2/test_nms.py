"""detectron2's NMS and rotated IoU, against its own kernels in a process without roikit."""

import pytest
import torch
from detectron2 import layers
from detectron2.layers import batched_nms_rotated, rotated_boxes

import roikit.compat
import support
from support_layer import library_calls
from support_torch_boxes import assert_equal, detections, twins

roikit.compat.install()

BOXES, SCORES, CLASSES = detections()
TURNED = detections(rotated=True)[0]
# Their IoU is exactly 0.5.
HALVED = torch.tensor([[0.0, 0, 4, 4, 0], [0, 0, 4, 2, 0]])
# roikit's operator, detectron2's function and the arguments.
CALLS = [
    ("nms", "batched_nms", (BOXES, SCORES, CLASSES, 0.3)),
    ("nms", "batched_nms", (BOXES.half(), SCORES, CLASSES, 0.3)),
    ("nms_rotated", "nms_rotated", (TURNED, SCORES, 0.3)),
    ("nms_rotated", "nms_rotated", (TURNED.double(), SCORES.double(), 0.3)),
    ("nms_rotated", "nms_rotated", (TURNED, SCORES[:, None], 0.3)),
    ("nms_rotated", "nms_rotated", (TURNED, SCORES, float("nan"))),
    ("nms_rotated", "batched_nms_rotated", (TURNED, SCORES[:, None], CLASSES, 0.3)),
    ("nms_rotated", "nms_rotated", (HALVED, SCORES[:2], 0.5)),
    ("nms_rotated", "nms_rotated", (TURNED[:0], SCORES[:0], 0.3)),
    ("nms_rotated", "batched_nms_rotated", (TURNED, SCORES, CLASSES, 0.3)),
    ("box_iou_rotated", "pairwise_iou_rotated", (TURNED[:20], TURNED[20:50])),
    ("box_iou_rotated", "pairwise_iou_rotated", (TURNED[:0], TURNED)),
]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("detectron2") / "calls.pt"
    torch.save(CALLS, path)
    program = """
import sys, torch
from detectron2.layers import *
from detectron2.layers.rotated_boxes import *
torch.save([globals()[name](*args) for _, name, args in torch.load(sys.argv[1])], sys.argv[1])
"""
    result = support.run_python("-c", program, path)
    assert result.returncode == 0, result.stderr
    return torch.load(path)


@pytest.mark.parametrize("index", range(len(CALLS)))
def test_a_function_has_the_results_of_detectron2s_kernel(index, expected):
    operator, name, args = CALLS[index]
    with library_calls() as calls:
        got = getattr(rotated_boxes if "iou" in name else layers, name)(*args)
    assert calls == {operator: 1}
    torch.testing.assert_close(got, expected[index])


@pytest.mark.parametrize("rotated", [False, True])
def test_classes_are_compared(rotated):
    function = layers.batched_nms_rotated if rotated else layers.batched_nms
    assert function(*twins(rotated), iou_threshold=0.7).tolist() == [1, 0]
    assert function(*twins(rotated), iou_threshold=0.5).tolist() == [1]


def test_errors_have_detectron2s_types():
    with pytest.raises(AssertionError):
        layers.batched_nms_rotated(BOXES, SCORES, CLASSES, 0.3)
    with pytest.raises(RuntimeError, match="scores"):
        layers.nms_rotated(TURNED, CLASSES, 0.3)


def select(boxes, scores):
    return torch.ops.detectron2.nms_rotated(boxes, scores, 0.3)


def select_by_class(boxes, scores, classes):
    return batched_nms_rotated(boxes, scores, classes, torch.tensor(0.3))


def test_torchscript_sees_detectron2s_operators():
    for graph in (torch.jit.script(select), torch.jit.trace(select, (TURNED[:9], SCORES[:9]))):
        assert "detectron2::nms_rotated" in str(graph.graph)
        with library_calls() as calls:
            assert_equal(graph(TURNED, SCORES), select(TURNED, SCORES))
        assert calls == {"nms_rotated": 2}
    assert "detectron2::nms_rotated" in str(torch.jit.script(select_by_class).inlined_graph)
    scripted = torch.jit.script(layers.batched_nms)
    assert "torchvision::nms" in str(scripted.inlined_graph)
    assert_equal(scripted(BOXES, SCORES, CLASSES, 0.3), layers.batched_nms(*CALLS[0][2]))
