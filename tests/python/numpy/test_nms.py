"""The arguments of NMS and of rotated overlap. The hosts' tests compare values with peers."""

import numpy as np
import pytest

import roikit

# The second box is half of the first, and the third is the first again.
BOXES = np.float32([[0, 0, 2, 1], [0, 0, 1, 1], [0, 0, 2, 1]])
TURNED = np.float32([[1, 0, 2, 1, 0], [0.5, 0, 1, 1, 90], [1, 0, 1, 2, 90]])
SCORES = np.float32([0.75, 0.5, 1])
GREEDY = [(roikit.nms, BOXES), (roikit.nms_rotated, TURNED)]


class Foreign:
    """An array that has only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(("function", "boxes"), GREEDY)
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [2, 1]),
        ({"inclusive": True}, [2]),
        ({"classes": [4, 4, -1]}, [2, 0, 1]),
        ({"classes": np.uint8([4, 4, 1]), "limit": 2}, [2, 0]),
        ({"limit": 0}, []),
        ({"limit": 2**62}, [2, 1]),
        ({"score_threshold": 0.5}, [2]),
    ],
)
def test_each_option_reaches_the_library(function, boxes, options, kept):
    indices = function(boxes, SCORES, 0.5, **options)
    assert (indices.tolist(), indices.dtype) == (kept, np.int64)


@pytest.mark.parametrize(("function", "boxes"), GREEDY)
def test_lists_views_and_dlpack(function, boxes):
    rows = np.hstack([boxes, SCORES[:, None]]).astype(np.float16)
    assert function(rows[:, :-1], rows[:, -1], 0.5).tolist() == [2, 1]
    assert function(boxes.tolist(), SCORES.tolist(), 0.5).tolist() == [2, 1]
    assert function([], [], 0.5, classes=[]).tolist() == []
    indices, count = np.zeros(4, np.int64), np.zeros(1, np.int64)
    out = Foreign(indices), Foreign(count)
    assert function(Foreign(boxes), Foreign(SCORES), 0.5, out=out) is out
    assert (indices.tolist(), count.tolist()) == ([2, 1, -1, -1], [2])


def test_the_cpu_needs_no_workspace():
    assert roikit.nms_workspace_size(BOXES) == roikit.nms_rotated_workspace_size(TURNED) == 0


def test_soft_nms_gives_scores_of_their_own_dtype():
    indices, scores = roikit.soft_nms(BOXES, SCORES.astype(np.float16), classes=[4, 4, -1], limit=3)
    assert (indices.tolist(), scores.tolist()) == ([2, 0, 1], [1, 0.75, 0.25])
    assert scores.dtype == np.float16
    out = np.zeros(3, np.int64), np.zeros(1, np.int64), np.ones(3, np.float32)
    roikit.soft_nms(BOXES, SCORES, out=out)
    assert [each.tolist() for each in out] == [[2, 1, -1], [2], [1, 0.25, 0]]


def test_overlaps_are_written_or_added():
    assert roikit.box_iou_rotated(TURNED[1:2], TURNED).tolist() == [[0.5, 1, 0.5]]
    assert roikit.box_iou_rotated([], TURNED).shape == (0, 3)
    out = np.ones((1, 3), np.float32)
    roikit.box_iou_rotated(TURNED[1:2], TURNED, over_first=True, out=out, accumulate=True)
    assert out.tolist() == [[2, 2, 2]]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"boxes": TURNED}, ValueError, r"boxes: has shape \[3, 5\]"),
        ({"boxes": np.float32(1)[...]}, ValueError, "boxes: expected 2 dimensions"),
        ({"scores": SCORES[:2]}, ValueError, r"scores: has shape \[2\]"),
        ({"classes": SCORES}, TypeError, "classes: has dtype float32"),
        ({"iou_threshold": "0.5"}, TypeError, "iou_threshold"),
        ({"iou_threshold": np.nan}, ValueError, "iou_threshold: is NaN"),
        ({"limit": -1}, ValueError, "limit: is -1"),
        ({"limit": 1.5}, TypeError, "limit"),
        ({"out": np.zeros(3, np.int64)}, TypeError, r"out: expected the arrays \(indices, count\)"),
        ({"out": (np.zeros(3, np.int64), None)}, TypeError, "count: expected an array"),
        ({"out": (SCORES, SCORES), "limit": 1}, ValueError, "limit: is given with out"),
    ],
)
@pytest.mark.parametrize("function", [roikit.nms, roikit.soft_nms])
def test_a_wrong_argument_is_named(function, options, error, words):
    if function is roikit.soft_nms and "out" in options:
        error, words = TypeError, r"out: expected the arrays \(indices, count, new_scores\)"
    with pytest.raises(error, match=words):
        function(**{"boxes": BOXES, "scores": SCORES, "iou_threshold": 0.5, **options})


def test_wrong_boxes_are_named_before_a_vast_result_is_allocated():
    many = np.broadcast_to(np.float32(1), (10**9, 4))
    with pytest.raises(ValueError, match="boxes1: has shape"):
        roikit.box_iou_rotated(many, many)
