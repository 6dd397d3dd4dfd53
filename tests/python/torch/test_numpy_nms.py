"""`roikit.nms` keeps exactly what torchvision's own kernel does."""

import numpy as np
import pytest
import torch
import torchvision

import roikit
from support_layer import library_calls
from support_nms import distinct_scores, upright_boxes


def torchvision_nms(boxes, scores, threshold):
    with library_calls() as calls:
        kept = torchvision.ops.nms(torch.from_numpy(boxes), torch.from_numpy(scores), threshold)
    assert not calls
    return kept.numpy()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("threshold", [-0.1, 0, 0.1, 0.3, 1 / 3, 0.5, 0.7, 1, 2])
def test_with_ties_and_with_boxes_that_are_none(dtype, threshold):
    for seed, count in enumerate([10, 10, 200, 200, 1500, 1500]):
        rng = np.random.default_rng(seed)
        boxes, scores = upright_boxes(count, seed, dtype), distinct_scores(count, dtype).round(2)
        for array in (boxes.reshape(-1), scores):
            spoiled = rng.random(len(array)) < 0.02
            array[spoiled] = rng.choice([0, -0.0, 700, np.nan, np.inf, -np.inf], spoiled.sum())
        expected = torchvision_nms(boxes, scores, threshold)
        np.testing.assert_array_equal(roikit.nms(boxes, scores, threshold), expected)


def test_classes_are_each_on_their_own():
    boxes, scores = upright_boxes(3000), distinct_scores(3000)
    classes = np.random.default_rng(0).integers(-2, 3, 3000)
    members = [np.flatnonzero(classes == each) for each in range(-2, 3)]
    kept = np.hstack([rows[torchvision_nms(boxes[rows], scores[rows], 0.4)] for rows in members])
    expected = kept[np.argsort(-scores[kept])]
    np.testing.assert_array_equal(roikit.nms(boxes, scores, 0.4, classes=classes), expected)
