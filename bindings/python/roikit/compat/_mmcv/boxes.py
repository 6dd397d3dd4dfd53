"""mmcv's kernels for NMS, soft-NMS and rotated IoU. Its angles are radians, clockwise."""

from __future__ import annotations

from typing import Any

import torch

from ...torch import _boxes
from ...torch._arguments import is_eager
from ...torch._boxes_hosts import in_float32
from .._calls import rotated_rows, score_list, without_nan, write

# In the order of mmcv's codes.
_METHODS = {"naive": "hard", "linear": "linear", "gaussian": "gaussian"}


def _typed(rows: torch.Tensor) -> torch.Tensor:
    """mmcv's kernels return before they look at the dtype of no boxes."""
    return rows if rows.numel() else rows.float()


def nms(boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float, offset: int) -> Any:
    if is_eager(boxes):
        ranks = scores if scores.is_floating_point() else scores.double()  # They are only sorted.
        threshold = in_float32(without_nan(iou_threshold))
        return _boxes.nms(_typed(boxes), ranks, threshold, offset=bool(offset))
    # A graph gets torchvision's operator, which exporters know.
    import torchvision.ops

    dtype = torch.promote_types(boxes.dtype, torch.float32)
    corners = boxes.to(dtype) + boxes.new_tensor([0, 0, offset, offset], dtype=dtype)
    return torchvision.ops.nms(corners, scores.to(dtype), iou_threshold)


def keep_soft(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    classes: torch.Tensor | None,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    offset: Any = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The kept indices and their lowered scores, which mmcv stores in the boxes' dtype."""
    if not boxes.is_floating_point():
        raise TypeError(f"boxes: expected floating point, got {boxes.dtype}")
    kept, lowered = _boxes.soft_nms(
        boxes.cpu(),
        score_list(scores).cpu(),
        without_nan(iou_threshold),
        method=_METHODS.get(method, ""),
        sigma=sigma,
        min_score=min_score,
        classes=None if classes is None else classes.cpu(),
        offset=offset,
    )
    return kept.to(boxes.device), lowered.to(boxes)


def softnms(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    dets: torch.Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> torch.Tensor:
    """The first rows of `dets` get the kept boxes, each with its lowered score."""
    settings = (iou_threshold, sigma, min_score, list(_METHODS)[method], bool(offset))
    kept, lowered = keep_soft(_typed(boxes), _typed(scores), None, *settings)
    dets[: kept.shape[0]] = torch.cat([boxes.index_select(0, kept), lowered.unsqueeze(1)], 1)
    return kept


def keep_rotated(
    boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float, **options: Any
) -> torch.Tensor:
    """Only mmcv's kernel for the CPU drops a box whose IoU equals the threshold."""
    threshold = in_float32(without_nan(iou_threshold))
    return _boxes.nms_rotated(
        rotated_rows(boxes), scores, threshold, inclusive=boxes.is_cpu, radians=True, **options
    )


def nms_rotated(dets: torch.Tensor, scores: torch.Tensor, *others: Any) -> torch.Tensor:
    """`others` end with the threshold and `multi_label`. mmcv's kernels never read the labels."""
    return keep_rotated(dets, scores, others[-2], clockwise=True)


def box_iou_rotated(
    boxes1: torch.Tensor, boxes2: torch.Tensor, ious: torch.Tensor, mode_flag: int, aligned: bool
) -> None:
    if aligned and boxes2.shape[0] > boxes1.shape[0]:
        boxes2 = boxes2[: boxes1.shape[0]]
    overlaps = _boxes.box_iou_rotated(
        rotated_rows(boxes1),
        rotated_rows(boxes2),
        aligned=bool(aligned),
        over_first=mode_flag == 1,
        radians=True,
        clockwise=True,
    )
    write(ious, overlaps.view(ious.shape))
