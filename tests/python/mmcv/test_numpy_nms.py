"""roikit's functions for arrays against mmcv's own kernels, and against Shapely's geometry."""

import numpy as np
import pytest
import shapely
import torch
from shapely import affinity

import roikit
from support_nms import distinct_scores, rotated_boxes, upright_boxes


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("seed", [0, 1])
def test_nms(kernels, offset, seed):
    boxes, scores = upright_boxes(1000, seed), distinct_scores(1000)
    expected = kernels.nms(torch.from_numpy(boxes), torch.from_numpy(scores), 0.3, offset)
    kept = roikit.nms(boxes, scores, np.float32(0.3), offset=offset)
    assert kept.tolist() == expected.tolist()


@pytest.mark.parametrize(("code", "method"), list(enumerate(["hard", "linear", "gaussian"])))
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("seed", [0, 1])
def test_soft_nms_has_the_same_bits_and_ties(kernels, code, method, offset, seed):
    boxes, scores = upright_boxes(400, seed), distinct_scores(400).round(1)
    detections = torch.empty(400, 5)
    tensors = torch.from_numpy(boxes), torch.from_numpy(scores), detections
    expected = kernels.softnms(*tensors, 0.3, 0.4, 0.05, code, offset)
    options = {"method": method, "sigma": 0.4, "min_score": 0.05, "offset": offset}
    kept, new_scores = roikit.soft_nms(boxes, scores, 0.3, **options)
    assert kept.tolist() == expected.tolist()
    assert new_scores.tolist() == detections[: len(kept), 4].tolist()


@pytest.mark.parametrize("threshold", [0.1, 0.5])
def test_rotated_nms(kernels, threshold):
    boxes, scores = rotated_boxes(600), distinct_scores(600)
    unused = [torch.empty(0)] * 3
    tensors = torch.from_numpy(boxes), torch.from_numpy(scores), *unused
    expected = kernels.nms_rotated(*tensors, threshold, 0)
    kept = roikit.nms_rotated(boxes, scores, threshold, radians=True, clockwise=True)
    assert kept.tolist() == expected.tolist()


@pytest.mark.parametrize("over_first", [False, True])
def test_rotated_overlap(kernels, over_first):
    boxes = rotated_boxes(200)
    first, second, expected = boxes[:80], boxes[80:], torch.empty(80 * 120)
    kernels.box_iou_rotated(*map(torch.from_numpy, (first, second)), expected, over_first, False)
    got = roikit.box_iou_rotated(first, second, over_first=over_first, radians=True, clockwise=True)
    assert (got > 0.3).sum() > 100
    np.testing.assert_allclose(got.ravel(), expected, rtol=0, atol=1e-4)


def polygon(box, origin):
    x, y, w, h, degrees = map(float, box)
    turned = affinity.rotate(shapely.box(-w / 2, -h / 2, w / 2, h / 2), -degrees, origin=(0, 0))
    return affinity.translate(turned, x - float(origin[0]), y - float(origin[1]))


@pytest.mark.parametrize("distance", [0, 1e5])
def test_thin_and_nearly_parallel_boxes(distance):
    rng = np.random.default_rng(0)
    first = rotated_boxes(300) * np.float32([1, 1, 10, 0.003, 57])
    first[:, :2] += distance
    second = first + rng.normal(0, [0.02, 0.02, 1, 1e-3, 1e-3], first.shape).astype(np.float32)
    pairs = [(polygon(a, a), polygon(b, a)) for a, b in zip(first, second)]
    expected = [a.intersection(b).area / a.union(b).area for a, b in pairs]
    assert 0.2 < np.median(expected) < 0.9
    got = roikit.box_iou_rotated(first, second, aligned=True)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-6)
