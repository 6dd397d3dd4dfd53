"""torchvision's NMS under `roikit.torch.install`, against the same calls without it."""

import math
import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torchvision.ops import batched_nms, nms

from support_layer import library_calls
from support_torch_boxes import assert_equal, detections, twins
from torch_support import installed

BOXES, SCORES, CLASSES = detections()
ODD = BOXES.clone()
ODD[::7, 2], ODD[1::9, 0], ODD[2::11, 3] = ODD[::7, 0], math.nan, -math.inf
# The IoU is 0.3 in float32, which is a little more.
TIGHT = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]])
CALLS = {
    "float32": (nms, BOXES, SCORES, 0.3),
    "float64": (nms, BOXES.double(), SCORES.double(), 0.3),
    "strided": (nms, BOXES.T.contiguous().T[::2], SCORES[::2], 0.3),
    "ties and NaN scores": (nms, BOXES, (5 * SCORES - 1).floor().sqrt(), 0.3),
    "empty, NaN and inverted boxes": (nms, ODD, SCORES, 0.3),
    "at the threshold": (nms, TIGHT, SCORES[:2], 0.3),
    "a negative threshold": (nms, BOXES, SCORES, -1.0),
    "no boxes": (nms, BOXES[:0], SCORES[:0], 0.3),
    "a gradient": (nms, BOXES.clone().requires_grad_(), SCORES, 0.3),
    "classes": (batched_nms, BOXES, SCORES, CLASSES, 0.3),
    "float classes": (batched_nms, BOXES, SCORES, CLASSES.float(), 0.3),
    "bool classes": (batched_nms, BOXES, SCORES, CLASSES > 0, 0.3),
    "torchvision's loop": (batched_nms, *detections(1001), 0.3),
}


@pytest.mark.parametrize("case", CALLS.values(), ids=CALLS)
def test_roikit_keeps_torchvisions_boxes_in_one_call(case):
    function, *args = case
    with installed() as calls:
        got = function(*args)
    assert calls == ["nms forward"]
    with library_calls() as calls:
        assert_equal(got, function(*args))
    assert not calls


def test_classes_are_compared():
    with installed():
        assert batched_nms(*twins(), iou_threshold=0.7).tolist() == [1, 0]
        assert batched_nms(*twins(), iou_threshold=0.5).tolist() == [1]


def test_with_no_boxes_nothing_else_is_read():
    with installed():
        assert_equal(batched_nms(BOXES[:0], None, None, None), CLASSES[:0])


@pytest.mark.parametrize("classes", [(), (CLASSES,)])
def test_autocast(classes):
    function = batched_nms if classes else nms
    boxes, scores = BOXES.bfloat16(), SCORES.bfloat16()
    with installed() as calls, torch.autocast("cpu"):
        got = function(boxes, scores, *classes, 0.3)
    assert calls == ["nms forward"]
    assert_equal(got, function(boxes.float(), scores.float(), *classes, 0.3))


@pytest.mark.parametrize("classes", [(), (CLASSES,)])
@pytest.mark.parametrize(
    "args",
    [
        (BOXES.half(), SCORES.half()),
        (BOXES.half(), SCORES),
        (BOXES.bfloat16(), SCORES),
        (BOXES.long(), SCORES.long()),
        (BOXES, SCORES.double()),
        (BOXES[:, :3], SCORES),
        (BOXES[None], SCORES),
        (BOXES, SCORES[1:]),
    ],
)
def test_errors_are_torchvisions(args, classes):
    function = batched_nms if classes else nms
    with pytest.raises(RuntimeError) as expected:
        function(*args, *classes, 0.3)
    with installed(), pytest.raises(expected.type) as got:
        function(*args, *classes, 0.3)
    assert str(got.value) == str(expected.value)


class Select(torch.nn.Module):
    def forward(self, boxes, scores, classes):
        return batched_nms(boxes, scores, classes, 0.3)


def compiled(module, inputs):
    def backend(graph, _):
        function.graph = graph.graph
        return graph

    def function(*inputs):
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            return torch.compile(module, backend=backend, fullgraph=True)(*inputs)

    torch.compiler.reset()
    function(*inputs)
    return function


TRACERS = {
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
    "compile": compiled,
}
if hasattr(torch.jit, "trace"):  # Recent versions have no TorchScript.
    TRACERS |= {"trace": torch.jit.trace, "script": lambda module, _: torch.jit.script(module)}


def operators(graph):
    if hasattr(graph, "inlined_graph"):
        return re.findall(r"= (\w+::\w+)", str(graph.inlined_graph))
    return [str(node.target) for node in graph.graph.nodes if node.op.startswith("call")]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_a_graph_is_as_before_and_runs_on_roikit(tracer):
    inputs = (BOXES, SCORES, CLASSES)
    with installed():
        graph = tracer(Select(), inputs)
        with library_calls() as calls:
            got = graph(*inputs)
    assert calls == {"nms": 1}
    assert_equal(got, Select()(*inputs))
    assert operators(graph) == operators(tracer(Select(), inputs))
