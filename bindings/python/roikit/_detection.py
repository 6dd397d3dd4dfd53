"""NMS, soft-NMS and the overlap of rotated boxes, for NumPy and DLPack arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arguments import choice, flag, integer, real
from ._arrays import lend
from ._ffi import ffi
from ._in_flight import hold
from ._library import ADD, WRITE, check, lib
from ._operator import CHECKED_FROM, Parameters
from ._stream import array_options
from ._tensor import CPU, NCHW, Tensor, as_boxes, as_indices, as_input, as_output, as_target

_INT64 = (lib.ROIKIT_INT, 64)


def _score_threshold(value: Any, name: str) -> float:
    return -math.inf if value is None else real(value, name)


class _Selection(Parameters):
    """A kind of NMS, on boxes with so many `columns`."""

    def __init__(
        self, name: str, columns: int, outputs: Sequence[str], fields: dict[str, Any]
    ) -> None:
        super().__init__(name, fields)
        self.columns = columns
        self.outputs = outputs
        self._run = getattr(lib, f"roikit_{name}")

    def workspace_size(self, boxes: Any) -> int:
        tensor, size = as_boxes(boxes, "boxes", self.columns), ffi.new("size_t *")
        check(getattr(lib, f"roikit_{self.name}_workspace_size")(tensor.c, size))
        return int(size[0])

    def __call__(
        self, arrays: Sequence[Any], settings: Sequence[Any], limit: Any, out: Any, workspace: Any
    ) -> Any:
        params = self.params(settings)
        boxes, scores = as_boxes(arrays[0], "boxes", self.columns), as_input(arrays[1], "scores")
        classes = None if arrays[2] is None else as_indices(arrays[2], "classes")
        outputs = self._allocate(boxes, scores, limit) if out is None else self._given(out, limit)
        lent, options = lend(workspace, boxes, "boxes")
        inputs = boxes.c, scores.c, ffi.NULL if classes is None else classes.c
        check(self._run(*inputs, params, *[each.c for each in outputs], options))
        if boxes.device != CPU:
            hold((boxes, scores, classes, outputs, lent), boxes.device[1], options)
        if out is not None:
            return out
        count = outputs[1].owner[0]
        indices = outputs[0].owner[:count]
        return indices if len(outputs) == 2 else (indices, outputs[2].owner[:count])

    def _allocate(self, boxes: Tensor, scores: Tensor, limit: Any) -> list[Tensor]:
        if boxes.device != CPU:
            raise TypeError("out: required when the inputs are not on the CPU")
        room = boxes.require_rank(2, "boxes")[0]
        if limit is not None:
            room = min(room, integer(limit, "limit"))
            if room < 0:
                raise ValueError(f"limit: is {limit}, expected no negative number")
        indices, count = np.empty(room, np.int64), ffi.new("int64_t[1]")
        outputs = [
            Tensor(indices, ffi.from_buffer(indices), _INT64, CPU, (room,), (1,)),
            Tensor(count, count, _INT64, CPU, (1,), (1,)),
        ]
        if len(self.outputs) > len(outputs):
            outputs.append(as_output(None, False, scores, (room,), NCHW)[1])
        return outputs

    def _given(self, out: Any, limit: Any) -> list[Tensor]:
        if not isinstance(out, (list, tuple)) or len(out) != len(self.outputs):
            raise TypeError(f"out: expected the arrays ({', '.join(self.outputs)})")
        if limit is not None:
            raise ValueError("limit: is given with out, whose length is the limit")
        return [as_target(array, name) for array, name in zip(out, self.outputs)]


_THRESHOLDS = {"iou_threshold": real, "score_threshold": _score_threshold, "inclusive": flag}
_ANGLES = {"radians": flag, "clockwise": flag}
_METHODS = choice(
    hard=lib.ROIKIT_SOFT_NMS_HARD,
    linear=lib.ROIKIT_SOFT_NMS_LINEAR,
    gaussian=lib.ROIKIT_SOFT_NMS_GAUSSIAN,
)
_NMS = _Selection("nms", 4, ("indices", "count"), {**_THRESHOLDS, "offset": flag})
_ROTATED = _Selection("nms_rotated", 5, ("indices", "count"), {**_THRESHOLDS, **_ANGLES})
_SOFT = _Selection(
    "soft_nms",
    4,
    ("indices", "count", "new_scores"),
    {"method": _METHODS, "iou_threshold": real, "sigma": real, "min_score": real, "offset": flag},
)
_IOU = Parameters("box_iou_rotated", {"aligned": flag, "over_first": flag, **_ANGLES})


def nms(
    boxes: Any,
    scores: Any,
    iou_threshold: float,
    *,
    classes: Any = None,
    limit: int | None = None,
    score_threshold: float | None = None,
    inclusive: bool = False,
    offset: bool = False,
    out: Any = None,
    workspace: Any = None,
) -> Any:
    """Greedy non-maximum suppression: the indices of the kept boxes, by falling score.

    Ties go by index, and a NaN score ranks first. A box with a NaN coordinate is kept and
    suppresses none. An empty or inverted box overlaps no other.

    Args:
        boxes: (N, 4), with rows of (x1, y1, x2, y2).
        scores: (N), floating point.
        iou_threshold: A kept box suppresses those whose IoU with it is above this.
        classes: (N) integers. A box suppresses only those of its own class.
        limit: The most boxes to keep.
        score_threshold: Only boxes that score above this take part.
        inclusive: An IoU that equals the threshold suppresses too.
        offset: A box's width is `x2 - x1 + 1`, and its height likewise.
        out: Two int64 arrays, `(indices, count)`, which are then returned whole. The length of
            `indices` is the limit, and it is filled up with -1. `count` has the shape (1). A call
            on a GPU needs them, and does not wait.
        workspace: On a GPU, a one-dimensional array of `nms_workspace_size` bytes, which is in use
            until the queued work has finished.
    """
    settings = (iou_threshold, score_threshold, inclusive, offset)
    return _NMS((boxes, scores, classes), settings, limit, out, workspace)


def nms_workspace_size(boxes: Any) -> int:
    """The bytes of `workspace` that `nms` needs: 0 on the CPU."""
    return _NMS.workspace_size(boxes)


def nms_rotated(
    boxes: Any,
    scores: Any,
    iou_threshold: float,
    *,
    classes: Any = None,
    limit: int | None = None,
    score_threshold: float | None = None,
    inclusive: bool = False,
    radians: bool = False,
    clockwise: bool = False,
    out: Any = None,
    workspace: Any = None,
) -> Any:
    """`nms` of rotated boxes. They, their angles and their IoU are those of `box_iou_rotated`."""
    settings = (iou_threshold, score_threshold, inclusive, radians, clockwise)
    return _ROTATED((boxes, scores, classes), settings, limit, out, workspace)


def nms_rotated_workspace_size(boxes: Any) -> int:
    """The bytes of `workspace` that `nms_rotated` needs: 0 on the CPU."""
    return _ROTATED.workspace_size(boxes)


def soft_nms(
    boxes: Any,
    scores: Any,
    iou_threshold: float = 0.3,
    *,
    method: str = "linear",
    sigma: float = 0.5,
    min_score: float = 1e-3,
    classes: Any = None,
    limit: int | None = None,
    offset: bool = False,
    out: Any = None,
) -> Any:
    """Soft-NMS on the CPU, as mmcv's: the indices of the kept boxes, and their lowered scores.

    It keeps the best box, lowers the scores of those that overlap it, and repeats with the rest.
    The arguments that are not listed are those of `nms`.

    Args:
        method: What a score is multiplied by. For an IoU of at least `iou_threshold`, "linear"
            takes `1 - iou` and "hard" takes 0. For any, "gaussian" takes `exp(-iou**2 / sigma)`.
        min_score: A box is dropped once its score is below this. The best box never is.
        out: `(indices, count, new_scores)`. The last has the shape of the first and the dtype of
            `scores`, and is filled up with zeros.
    """
    settings = (method, iou_threshold, sigma, min_score, offset)
    return _SOFT((boxes, scores, classes), settings, limit, out, None)


def box_iou_rotated(
    boxes1: Any,
    boxes2: Any,
    *,
    aligned: bool = False,
    over_first: bool = False,
    radians: bool = False,
    clockwise: bool = False,
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """The intersection over union of rotated boxes, computed in float64.

    A box overlaps nothing if a side is not positive, or if a value is not finite.

    Args:
        boxes1: (N, 5), with rows of (cx, cy, w, h, angle).
        boxes2: (M, 5), likewise.
        aligned: Pair each box only with the one in the same row.
        over_first: Divide by the first box's area, and not by the union.
        radians: Angles are in radians, and not in degrees.
        clockwise: A positive angle turns a box clockwise, with y pointing down.
        out: An array to hold the result, in place of a new NumPy array.
        accumulate: Add to `out` rather than overwrite it.

    Returns:
        (N, M), or (N) if aligned, with the dtype of `boxes1`.
    """
    params = _IOU.params((aligned, over_first, radians, clockwise))
    accumulate = flag(accumulate, "accumulate")
    first, second = as_boxes(boxes1, "boxes1", 5), as_boxes(boxes2, "boxes2", 5)
    sides = [first.require_rank(2, "boxes1")[0], second.require_rank(2, "boxes2")[0]]
    shape = sides[:1] if params.aligned else sides
    if out is None and math.prod(shape) >= CHECKED_FROM:
        # Wrong boxes are named before a result is allocated that may not fit in memory.
        for name, boxes in [("boxes1", first), ("boxes2", second)]:
            if boxes.shape[1] != 5:
                raise ValueError(f"{name}: has shape {list(boxes.shape)}, expected 5 columns")
    out, output = as_output(out, accumulate, first, shape, NCHW)
    options = array_options()
    req = ADD if accumulate else WRITE
    check(lib.roikit_box_iou_rotated(first.c, second.c, params, output.c, req, options))
    if first.device != CPU:
        hold((first, second, output), first.device[1], options)
    return out
