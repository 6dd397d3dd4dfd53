"""NMS, soft-NMS and the overlap of rotated boxes in roikit and in its peers.

A job's row names a scene and its number of boxes, and its direction names the operator.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np

from harness.measure import Call, Job
from harness.runtimes import onnx_session
from workloads import IMAGE

THRESHOLD = 0.5
OBJECTS = 50
CLASSES = 80
# The pairwise overlap is that of these many boxes with all, as when anchors are matched.
TRUTHS = 50
ANGLES = {"radians": True, "clockwise": True}


class Scene(NamedTuple):
    upright: np.ndarray
    rotated: np.ndarray
    # The box that each rotated one was drawn around.
    objects: np.ndarray
    scores: np.ndarray
    classes: np.ndarray


def size_of(row: str) -> int:
    return int(row.partition("_")[2])


def scene(row: str) -> Scene:
    """Crowded boxes lie around 50 objects in one image. Sparse ones are spread, and mostly kept."""
    count, rng = size_of(row), np.random.default_rng(0)
    is_crowded = row.startswith("crowded")
    distinct = min(OBJECTS, count // 5) if is_crowded else count
    extent = IMAGE[::-1] if is_crowded else [60 * count**0.5] * 2
    sides = np.exp2(rng.uniform(4.5, 7.5, (distinct, 1)) + rng.uniform(-0.5, 0.5, (distinct, 2)))
    angles = rng.uniform(-np.pi, np.pi, (distinct, 1))
    objects = np.hstack([rng.random((distinct, 2)) * extent, sides, angles])
    objects = objects[np.arange(count) % distinct]
    jitter = rng.normal(0, 0.1, (count, 5))
    centers, sides = objects[:, :2] + objects[:, 2:4] * jitter[:, :2], objects[:, 2:4]
    sides = sides * np.exp(jitter[:, 2:4])
    arrays = (
        np.hstack([centers - sides / 2, centers + sides / 2]),
        np.hstack([centers, sides, objects[:, 4:] + jitter[:, 4:]]),
        objects,
        # No two are equal, as the peers break ties in their own ways.
        (rng.permutation(count) + 1) / count,
    )
    return Scene(*(each.astype(np.float32) for each in arrays), rng.integers(0, CLASSES, count))


def keeping(function: Callable[[], Any], version: str = "") -> Call:
    latest = [None]

    def run() -> None:
        latest[0] = function()

    return Call(run, lambda: np.asarray(latest[0]), version)


def tensors(row: str) -> Scene:
    import torch

    return Scene(*map(torch.from_numpy, scene(row)))


def roikit(job: Job, on_tensors: bool) -> Call:
    import roikit

    ops, s = (roikit.torch, tensors(job.row)) if on_tensors else (roikit, scene(job.row))
    truths = s.objects[:TRUTHS]
    calls = {
        "nms": lambda: ops.nms(s.upright, s.scores, THRESHOLD),
        "classes": lambda: ops.nms(s.upright, s.scores, THRESHOLD, classes=s.classes),
        "soft": lambda: ops.soft_nms(s.upright, s.scores)[1],
        "rotated": lambda: ops.nms_rotated(s.rotated, s.scores, THRESHOLD, **ANGLES),
        "pairwise": lambda: ops.box_iou_rotated(truths, s.rotated, **ANGLES),
        "aligned": lambda: ops.box_iou_rotated(s.objects, s.rotated, aligned=True, **ANGLES),
    }
    # Only mmcv's overlaps, whose geometry is in float32, may differ at all.
    rounding = 1e-3 if job.direction in ("pairwise", "aligned") else 0
    return keeping(calls[job.direction])._replace(rounding=rounding)


def torchvision(job: Job) -> Call:
    import torchvision
    from torchvision.ops import batched_nms, nms

    s = tensors(job.row)
    calls = {
        "nms": lambda: nms(s.upright, s.scores, THRESHOLD),
        "classes": lambda: batched_nms(s.upright, s.scores, s.classes, THRESHOLD),
    }
    return keeping(calls[job.direction], torchvision.__version__)


def onnxruntime(job: Job) -> Call | None:
    """Its classes are another operator: there, every box has a score for each."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    if job.direction != "nms":
        return None
    s = scene(job.row)
    feed = {"boxes": s.upright[None], "scores": s.scores[None, None]}
    constants = {"limit": np.array([len(s.scores)]), "threshold": np.float32([THRESHOLD])}
    graph = helper.make_graph(
        [helper.make_node("NonMaxSuppression", [*feed, *constants], ["kept"])],
        "nms",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, feed[name].shape) for name in feed],
        [helper.make_tensor_value_info("kept", TensorProto.INT64, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=9)
    session = onnx_session(model.SerializeToString(), plugin=False)
    call = keeping(lambda: session.run(None, feed)[0], onnxruntime.__version__)
    return call._replace(result=lambda: call.result()[:, 2])


def mmcv(job: Job) -> Call | None:
    """The compiled package that the Makefile adds."""
    sys.path.insert(0, str(Path(sys.prefix, "compiled/lib/python3.11/site-packages")))
    import mmcv
    from mmcv import ops

    if (job.direction, job.row) == ("rotated", "sparse_100000"):  # It takes over an hour.
        return None
    s = tensors(job.row)
    truths = s.objects[:TRUTHS]
    calls = {
        "soft": lambda: ops.soft_nms(s.upright, s.scores)[0][:, 4],
        "rotated": lambda: ops.nms_rotated(s.rotated, s.scores, THRESHOLD)[1],
        "pairwise": lambda: ops.box_iou_rotated(truths, s.rotated),
        "aligned": lambda: ops.box_iou_rotated(s.objects, s.rotated, aligned=True),
    }
    return keeping(calls[job.direction], mmcv.__version__)
