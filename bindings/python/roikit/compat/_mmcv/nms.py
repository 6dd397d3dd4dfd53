"""The functions of `mmcv.ops.nms`, in eager mode. `batched_nms` is one call that compares classes.

The others only call a kernel, but take longer around it than a few hundred boxes do in it. For each
there is a function here with its settings, which gives the kept indices and their scores.
"""

from __future__ import annotations

import contextlib
import functools
from types import ModuleType
from typing import Any, Callable

import torch
from torch import Tensor

from ...torch import _boxes
from ...torch._arguments import is_eager
from ...torch._boxes_hosts import REFUSALS, as_classes, in_float32
from ...torch._replacing import replace_function
from .._calls import is_eager_and_served
from .boxes import keep_rotated, keep_soft


def _upright(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    iou_threshold: float,
    offset: Any = 0,
    score_threshold: float = 0,
    max_num: int = -1,
) -> tuple[Tensor, Tensor]:
    # mmcv compares in the dtype of the scores.
    lowest = (
        torch.tensor(score_threshold, dtype=scores.dtype).item() if score_threshold > 0 else None
    )
    kept = _boxes.nms(
        boxes,
        scores,
        in_float32(iou_threshold),
        classes=classes,
        limit=max_num if max_num > 0 else None,
        score_threshold=lowest,
        offset=offset,
    )
    return kept, scores.index_select(0, kept)


def _rotated(
    boxes: Tensor,
    scores: Tensor,
    classes: Any,
    iou_threshold: float,
    labels: Any = None,
    clockwise: bool = True,
) -> tuple[Tensor, Tensor]:
    """mmcv's kernels never read `labels`."""
    kept = keep_rotated(boxes, scores, iou_threshold, classes=classes, clockwise=clockwise)
    return kept, scores.index_select(0, kept)


_TYPES: dict[Any, Callable[..., tuple[Tensor, Tensor]]] = {
    "nms": _upright,
    "nms_rotated": _rotated,
    "soft_nms": keep_soft,
}


def _detections(boxes: Tensor, kept: Tensor, kept_scores: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([boxes.index_select(0, kept), kept_scores.unsqueeze(1)], 1), kept


def _unbatched(select: Any, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if len(args) >= 2 and is_eager_and_served(args[0]) and is_eager(args[1]) and args[0].numel():
        with contextlib.suppress(*REFUSALS):
            return _detections(args[0], *select(*args[:2], None, *args[2:], **options))
    return original(*args, **options)


def _batched_nms(
    original: Callable[..., Any],
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    nms_cfg: dict[str, Any] | None,
    class_agnostic: bool = False,
) -> Any:
    if nms_cfg is not None and is_eager_and_served(boxes) and is_eager(scores) and len(boxes):
        options = dict(nms_cfg)
        select = _TYPES.get(options.pop("type", "nms"))
        # From this many boxes mmcv loops over the classes, even if it was told to ignore them.
        is_split = boxes.shape[0] >= options.pop("split_thr", 10_000)
        is_agnostic = options.pop("class_agnostic", class_agnostic) and not is_split
        # In that loop soft-NMS keeps the best box of each class, however low its score.
        if select and not (is_split and select is keep_soft):
            with contextlib.suppress(*REFUSALS):
                classes = None if is_agnostic else as_classes(idxs, boxes)
                return _detections(boxes, *select(boxes, scores, classes, **options))
        if is_split:  # The loop needs no offsets.
            nms_cfg = {**nms_cfg, "class_agnostic": True}
    if boxes.dtype not in (torch.float16, torch.bfloat16):
        return original(boxes, scores, idxs, nms_cfg, class_agnostic)
    # mmcv's offsets would overflow in 16 bits.
    dtype = torch.promote_types(boxes.dtype, scores.dtype)
    wide = torch.promote_types(dtype, torch.float32)
    detections, kept = original(boxes.to(wide), scores.to(wide), idxs, nms_cfg, class_agnostic)
    return detections.to(dtype), kept


def serve(module: ModuleType) -> None:
    for name, select in _TYPES.items():
        replace_function(module, name, functools.partial(_unbatched, select))
    replace_function(module, "batched_nms", _batched_nms)
