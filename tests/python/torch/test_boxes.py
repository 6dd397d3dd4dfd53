"""NMS, soft-NMS and rotated IoU in `roikit.torch`. The NumPy functions give the values."""

import pytest
import torch
import torchvision.ops
from torch.utils._pytree import tree_leaves

import roikit.torch
from support_torch_boxes import assert_equal, detections
from torch_support import installed

BOXES, SCORES, CLASSES = detections(60)
TURNED = detections(60, rotated=True)[0]
# By name: the arguments, and options each of which changes the result.
GREEDY = {"classes": CLASSES, "limit": 5, "score_threshold": 0.5, "inclusive": True}
ANGLES = {"radians": True, "clockwise": True}
SOFT = {"method": "hard", "min_score": 0.2, "classes": CLASSES, "limit": 5, "offset": True}
CASES = {
    "nms": ((BOXES, SCORES, 0.0), {**GREEDY, "offset": True}),
    "nms_rotated": ((TURNED * torch.tensor([2, 2, 2, 0.3, 1]), SCORES, 0.0), {**GREEDY, **ANGLES}),
    "soft_nms": ((BOXES, SCORES, 0.2), SOFT),
    "box_iou_rotated": ((TURNED, TURNED.flip(0)), {"aligned": True, "over_first": True, **ANGLES}),
}
each_operator = pytest.mark.parametrize("name", CASES)


def through_numpy(name, *args, **options):
    def convert(value):
        return value.numpy() if isinstance(value, torch.Tensor) else value

    options = {key: convert(value) for key, value in options.items()}
    results = getattr(roikit, name)(*map(convert, args), **options)
    return [torch.from_numpy(each) for each in tree_leaves(results)]


@each_operator
def test_each_option_reaches_the_library(name):
    args, options = CASES[name]
    extra = [{"method": "gaussian", "sigma": 0.1}] if name == "soft_nms" else []
    seen = []
    for given in [{}, *({key: options[key]} for key in options), *extra]:
        got = tree_leaves(getattr(roikit.torch, name)(*args, **given))
        assert_equal(got, through_numpy(name, *args, **given))
        seen.append(got[-1].tolist())
    assert seen.count(seen[0]) == 1


@each_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_casts_nothing_and_no_result_has_a_gradient(name, dtype):
    first, second, *rest = CASES[name][0]
    first, second = first.to(dtype), second.to(dtype)
    function = getattr(roikit.torch, name)
    with torch.autocast("cpu"):
        got = tree_leaves(function(first.clone().requires_grad_(), second, *rest))
    assert not any(each.requires_grad for each in got)
    expected = tree_leaves(function(first.float(), second.float(), *rest))
    assert_equal(got, [each.to(dtype) if each.is_floating_point() else each for each in expected])


@each_operator
def test_no_boxes(name):
    results = getattr(roikit.torch, name)(torch.tensor([]), torch.tensor([]), *CASES[name][0][2:])
    assert {each.numel() for each in tree_leaves(results)} == {0}


def test_without_a_threshold_every_score_takes_part_and_a_graph_holds_no_infinity():
    def select(boxes, scores):
        return roikit.torch.nms(boxes, scores, 1.0)

    assert select(BOXES[:3], torch.tensor([-torch.inf, 0, torch.nan])).tolist() == [2, 1, 0]
    # AOTInductor could not load its own package.
    assert "inf" not in torch.fx.symbolic_trace(select).code


class Call(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.function, self.rest = getattr(roikit.torch, name), CASES[name][0][2:]

    def forward(self, first, second):
        results = self.function(first, second, *self.rest)
        return [each * 2 for each in (results if isinstance(results, tuple) else [results])]


@each_operator
def test_a_graph_takes_any_number_of_boxes(name):
    module, tensors = Call(name), CASES[name][0][:2]
    shapes = [{0: torch.export.Dim("boxes")}] * 2
    graphs = [
        torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True),
        torch.export.export(module, tensors, dynamic_shapes=shapes).module(),
        torch.fx.symbolic_trace(module),
    ]
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, error_on_recompile=True):
        for count in (60, 9):
            inputs = [each[:count].clone() for each in tensors]
            for graph in graphs:
                assert_equal(list(graph(*inputs)), module(*inputs))


def test_onnx_gets_torchvisions_batched_nms_as_before():
    class Select(torch.nn.Module):
        def forward(self, boxes, scores, classes):
            return torchvision.ops.batched_nms(boxes, scores, classes, 0.3)

    def nodes():
        program = torch.onnx.export(Select().eval(), (BOXES, SCORES, CLASSES), verbose=False)
        return [node.op_type for node in program.model_proto.graph.node]

    with installed():
        got = nodes()
    assert "NonMaxSuppression" in got
    assert got == nodes()


@pytest.mark.parametrize(
    ("name", "args", "options", "error", "words"),
    [
        ("nms", (TURNED, SCORES, 0.5), {}, ValueError, "boxes: has shape"),
        ("nms", (BOXES, SCORES[1:], 0.5), {}, ValueError, "scores:"),
        ("nms", (BOXES, SCORES, 0.5), {"classes": SCORES}, TypeError, "classes:"),
        ("nms", (BOXES, SCORES, 0.5), {"limit": -1}, ValueError, "limit:"),
        ("nms", (BOXES, SCORES.to("meta"), 0.5), {}, ValueError, "scores: is on meta"),
        ("soft_nms", (BOXES, SCORES), {"method": "naive"}, ValueError, "method:"),
        ("soft_nms", (BOXES, CLASSES), {}, TypeError, "scores:"),
        ("box_iou_rotated", (TURNED, TURNED[1:]), {"aligned": True}, ValueError, "boxes2:"),
    ],
)
def test_an_error_names_the_argument(name, args, options, error, words):
    with pytest.raises(error, match=words):
        getattr(roikit.torch, name)(*args, **options)
