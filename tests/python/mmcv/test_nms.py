"""mmcv's NMS, rotated IoU and focal loss."""

import inspect
import math
import pickle

import pytest
import torch
import torchvision.ops
from mmcv import ops
from torch.fx.experimental.proxy_tensor import make_fx

from support_compat import assert_same, library_calls, with_gradients
from support_torch_boxes import assert_equal, detections, twins

BOXES, SCORES, CLASSES = detections()
TURNED = detections(rotated=True, unit=math.pi)[0]
# The IoU is 0.3 in float32, and that of the rotated pair exactly 0.5.
TIGHT = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]])
HALVED = torch.tensor([[0.0, 0, 4, 4, 0], [0, 0, 4, 2, 0]])
# Each has the name of roikit's operator.
CALLS = [
    ("nms", BOXES, SCORES, 0.3),
    ("nms", BOXES, SCORES, 0.3, 1, 0.2, 20),
    ("nms", BOXES.numpy(), SCORES.numpy(), 0.3),
    ("nms", TIGHT, SCORES[:2], 0.3),
    ("nms", BOXES[:0], SCORES[:0], 0.3),
    ("nms", BOXES, (50 * SCORES).sort().indices, 0.3),
    ("nms", BOXES, SCORES, math.nan),
    ("nms", BOXES[:0].long(), SCORES[:0].long(), 0.3),
    # In float16 the second score is the threshold itself, and in float32 it is above.
    ("nms", TIGHT, torch.tensor([0.9, 0.3]).half(), 0.5, 0, 0.3),
    ("soft_nms", BOXES, SCORES),
    ("soft_nms", BOXES, SCORES[:, None]),
    ("soft_nms", BOXES, SCORES, math.nan),
    ("soft_nms", BOXES[:0].long(), SCORES[:0].long()),
    ("soft_nms", BOXES, SCORES, 0.2, 0.5, 0.05, "naive", 1),
    ("soft_nms", BOXES, SCORES, 0.2, 0.3, 0.05, "gaussian"),
    ("soft_nms", BOXES[:0], SCORES[:0]),
    ("nms_rotated", TURNED, SCORES, 0.3),
    ("nms_rotated", TURNED, SCORES, 0.3, CLASSES, False),
    ("nms_rotated", HALVED, SCORES[:2], 0.5),
    ("box_iou_rotated", TURNED[:20], TURNED[20:50]),
    ("box_iou_rotated", TURNED[:20], TURNED[20:], "iof", True, False),
    ("box_iou_rotated", torch.cat([TURNED, BOXES], 1)[:9], TURNED[9:20]),
    ("box_iou_rotated", TURNED[:0], TURNED),
    ("box_iou_rotated", TURNED[:20, None], TURNED[20:50, None]),
]


@pytest.mark.parametrize("case", CALLS, ids=lambda case: case[0])
def test_a_function_has_the_results_of_mmcvs_kernel(case, on_mmcv):
    name, *args = case
    function = getattr(ops, name)
    # The second is mmcv's own Python, over roikit's kernel.
    for each in (function, inspect.unwrap(function)):
        with library_calls() as calls:
            got = each(*args)
        assert calls == {name: 1}
        torch.testing.assert_close(got, on_mmcv(function, *args))


def test_batched_soft_nms_takes_numpy_scores():
    args = (CLASSES, {"type": "soft_nms"})
    with library_calls() as calls:
        got = ops.batched_nms(BOXES.round(), SCORES.numpy(), *args)
    assert calls == {"soft_nms": 1}
    torch.testing.assert_close(got, ops.batched_nms(BOXES.round(), SCORES, *args))


@pytest.mark.parametrize(
    "config",
    [
        {"iou_threshold": 0.3},
        {"type": "nms", "iou_threshold": 0.3, "offset": 1, "score_threshold": 0.6},
        {"type": "nms", "iou_threshold": 0.3, "max_num": 9},
        {"type": "soft_nms", "iou_threshold": 0.2, "min_score": 0.05},
        {"type": "soft_nms", "method": "gaussian", "sigma": 0.3, "offset": 1},
        {"type": "nms_rotated", "iou_threshold": 0.3},
        {"type": "nms_rotated", "iou_threshold": 0.3, "clockwise": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("split_thr", [200, 201])
@pytest.mark.parametrize("class_agnostic", [False, True])
def test_batched_nms(config, split_thr, class_agnostic, on_mmcv):
    name = config.get("type", "nms")
    # Whole numbers, which mmcv's offsets do not round.
    boxes = TURNED if name == "nms_rotated" else BOXES.round()
    args = (boxes, SCORES, CLASSES, {**config, "split_thr": split_thr}, class_agnostic)
    with library_calls() as calls:
        got = ops.batched_nms(*args)
    assert calls == {name: 3 if (name, split_thr) == ("soft_nms", 200) else 1}
    torch.testing.assert_close(got, on_mmcv(lambda: ops.batched_nms(*args)))


@pytest.mark.parametrize("name", ["nms", "soft_nms", "nms_rotated"])
@pytest.mark.parametrize("split_thr", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_classes_are_compared(name, split_thr, dtype):
    boxes, scores, classes = twins(name == "nms_rotated")
    boxes, scores = boxes.to(dtype), scores.to(dtype)
    for threshold, is_whole in [(0.7, True), (0.5, False)]:
        config = {"type": name, "iou_threshold": threshold, "split_thr": split_thr}
        found, _ = ops.batched_nms(boxes, scores, classes, nms_cfg=config)
        assert found.dtype == dtype
        assert (found[:, -1].tolist() == [0.75, 0.5]) == is_whole


def test_the_kept_rows_carry_gradients(on_mmcv):
    def select(boxes, scores):
        return ops.batched_nms(boxes, scores, CLASSES, {"iou_threshold": 0.3})[0]

    expected = on_mmcv(with_gradients, select, BOXES, SCORES)
    assert_equal(with_gradients(select, BOXES, SCORES), expected)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: ops.batched_nms(BOXES, SCORES, CLASSES, {"iou": 0.3}), TypeError),
        (lambda: ops.batched_nms(BOXES, SCORES[1:], CLASSES, {"iou_threshold": 1}), AssertionError),
        (lambda: ops.batched_nms(BOXES, SCORES, CLASSES[1:], {"iou_threshold": 1}), RuntimeError),
        (lambda: ops.soft_nms(BOXES, CLASSES), RuntimeError),
        (lambda: ops.soft_nms(BOXES.long(), SCORES), RuntimeError),
        (lambda: ops.nms_rotated(TURNED, CLASSES, 0.3), RuntimeError),
    ],
)
def test_errors_have_mmcvs_types(call, error, on_mmcv):
    with pytest.raises(error):
        on_mmcv(call)
    with pytest.raises(error):
        call()


def test_a_graph_holds_torchvisions_nms_and_keeps_half_boxes_apart():
    def select(boxes, scores, classes):
        return ops.batched_nms(boxes, scores, classes, {"iou_threshold": 0.3})

    inputs = (50 * BOXES.half(), SCORES.half(), 40 * CLASSES)
    graph = make_fx(select)(*inputs)
    assert "torchvision.nms" in graph.code
    assert "roikit" not in graph.code
    assert_equal(graph(*inputs), select(*inputs))


def test_batched_nms_pickles():
    assert pickle.loads(pickle.dumps(ops.batched_nms)) is ops.batched_nms


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_focal_loss_is_torchvisions(is_weighted):
    """mmcv has no kernel for the CPU. With weights, its kernel has no background."""
    target, weight = torch.arange(30) % (5 - is_weighted), torch.rand(4) if is_weighted else None
    columns = torch.nn.functional.one_hot(target, 5)[:, :4].float()

    def peer(logits):
        losses = torchvision.ops.sigmoid_focal_loss(logits, columns, 0.3, 1.5)
        return (losses * weight[target, None] if is_weighted else losses).sum() / 30

    layer, logits = ops.SigmoidFocalLoss(1.5, 0.3, weight), 3 * torch.randn(30, 4)
    assert_same(with_gradients(lambda x: layer(x, target), logits), with_gradients(peer, logits))


def test_the_focal_loss_of_a_certain_answer():
    layer, logits = ops.SigmoidFocalLoss(0.5, 0.25, reduction="sum"), torch.tensor([[200.0, 200]])
    loss = layer(logits.requires_grad_(), torch.tensor([0]))
    assert loss.item() == 150
    assert torch.autograd.grad(loss, logits)[0].tolist() == [[0, 0.75]]
