"""NMS, soft-NMS and the IoU of rotated boxes. None of their results has a gradient."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.fx

from .._arguments import flag, real
from ._arguments import as_boxes, as_indices, as_size, as_tensor
from ._registry import Named, WithoutGradient

# As the schemas have it, since an AOTInductor package cannot hold an infinity.
_NO_THRESHOLD = -sys.float_info.max


def _kept(call: Named) -> torch.Tensor:
    count = torch.library.get_ctx().new_dynamic_size()
    indices: torch.Tensor = call["boxes"].new_empty(count, dtype=torch.int64)
    return indices


def _kept_with_scores(call: Named) -> tuple[torch.Tensor, torch.Tensor]:
    indices = _kept(call)
    return indices, call["scores"].new_empty(indices.shape)


def _overlaps(call: Named) -> Any:
    first, second = call["boxes1"], call["boxes2"]
    return first.new_empty(first.shape[:1] + (() if call["aligned"] else second.shape[:1]))


_nms = WithoutGradient("nms", _kept)
_nms_rotated = WithoutGradient("nms_rotated", _kept)
_soft_nms = WithoutGradient("soft_nms", _kept_with_scores)
_box_iou_rotated = WithoutGradient("box_iou_rotated", _overlaps)

# Makes them leaves for torch.fx, which could not trace the checks.
torch.fx.wrap("as_boxes")
torch.fx.wrap("as_indices")
torch.fx.wrap("as_tensor")


def _scored(
    boxes: Any, columns: int, scores: Any, classes: Any, iou_threshold: float, limit: int | None
) -> tuple[Any, ...]:
    """The arguments with which each kind of NMS begins."""
    if limit is not None and (limit := as_size(limit, "limit")) < 0:
        raise ValueError(f"limit: is {limit}, expected None or a number that is not negative")
    return (
        as_boxes(boxes, columns, "boxes"),
        as_tensor(scores, "scores"),
        None if classes is None else as_indices(classes, "classes"),
        real(iou_threshold, "iou_threshold"),
        -1 if limit is None else limit,
    )


def _greedy(score_threshold: float | None, inclusive: bool) -> tuple[float, bool]:
    lowest = _NO_THRESHOLD if score_threshold is None else real(score_threshold, "score_threshold")
    return lowest, flag(inclusive, "inclusive")


def nms(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    iou_threshold: float,
    *,
    classes: torch.Tensor | None = None,
    limit: int | None = None,
    score_threshold: float | None = None,
    inclusive: bool = False,
    offset: bool = False,
) -> torch.Tensor:
    """The int64 indices that `roikit.nms` keeps of (x1, y1, x2, y2) rows, by falling score.

    On a GPU it waits for the stream, as the size of its result depends on the data.
    """
    scored = _scored(boxes, 4, scores, classes, iou_threshold, limit)
    settings = (*_greedy(score_threshold, inclusive), flag(offset, "offset"))
    return _nms(*scored, *settings)  # type: ignore[no-any-return]


def nms_rotated(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    iou_threshold: float,
    *,
    classes: torch.Tensor | None = None,
    limit: int | None = None,
    score_threshold: float | None = None,
    inclusive: bool = False,
    radians: bool = False,
    clockwise: bool = False,
) -> torch.Tensor:
    """`nms` of (cx, cy, w, h, angle) rows. By default an angle is in degrees, anticlockwise."""
    scored = _scored(boxes, 5, scores, classes, iou_threshold, limit)
    angles = (flag(radians, "radians"), flag(clockwise, "clockwise"))
    settings = (*_greedy(score_threshold, inclusive), *angles)
    return _nms_rotated(*scored, *settings)  # type: ignore[no-any-return]


def soft_nms(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    iou_threshold: float = 0.3,
    *,
    method: str = "linear",
    sigma: float = 0.5,
    min_score: float = 1e-3,
    classes: torch.Tensor | None = None,
    limit: int | None = None,
    offset: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices that `roikit.soft_nms` keeps, and their lowered scores. It runs on the CPU."""
    if not isinstance(method, str):
        raise TypeError(f"method: expected a string, got {method!r}")
    scored = _scored(boxes, 4, scores, classes, iou_threshold, limit)
    settings = (real(sigma, "sigma"), real(min_score, "min_score"), flag(offset, "offset"))
    result = _soft_nms(*scored, method, *settings)
    return result[0], result[1]


def box_iou_rotated(
    boxes1: torch.Tensor,
    boxes2: torch.Tensor,
    *,
    aligned: bool = False,
    over_first: bool = False,
    radians: bool = False,
    clockwise: bool = False,
) -> torch.Tensor:
    """`roikit.box_iou_rotated` of (cx, cy, w, h, angle) rows: (N, M), or if `aligned` (N)."""
    return _box_iou_rotated(  # type: ignore[no-any-return]
        as_boxes(boxes1, 5, "boxes1"),
        as_boxes(boxes2, 5, "boxes2"),
        flag(aligned, "aligned"),
        flag(over_first, "over_first"),
        flag(radians, "radians"),
        flag(clockwise, "clockwise"),
    )
