"""Pasting masks into an image."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.fx

from .._arguments import flag, integer
from .._paste import as_rule, as_threshold
from ._arguments import as_boxes, as_features, as_sizes, require_rank
from ._registry import Named, WithoutGradient


def _result(call: Named) -> torch.Tensor:
    masks: torch.Tensor = call["masks"]
    shape = (require_rank(masks, 3, "masks")[0], *call["image_size"])
    return masks.new_empty(shape, dtype=torch.bool if call["threshold"] else masks.dtype)


_forward = WithoutGradient("paste_masks", _result)


def _paste(
    masks: torch.Tensor,
    boxes: torch.Tensor,
    image_size: int | Sequence[int],
    rule: str,
    threshold: float | None,
    padding: int,
    skip_empty: bool,
) -> torch.Tensor:
    as_rule(rule, "rule")
    result: torch.Tensor = _forward(
        as_features(masks, "masks"),
        as_boxes(boxes, 4, "boxes"),
        as_sizes(image_size, "image_size"),
        rule,
        as_threshold(threshold, "threshold"),
        integer(padding, "padding"),
        flag(skip_empty, "skip_empty"),
    )
    return result


# Makes it a leaf for torch.fx, which could not trace the checks.
torch.fx.wrap("_paste")


def paste_masks(
    masks: torch.Tensor,
    boxes: torch.Tensor,
    image_size: int | Sequence[int],
    *,
    rule: str = "torchvision",
    threshold: float | None = None,
    padding: int = 1,
    skip_empty: bool = False,
) -> torch.Tensor:
    """Resize each of (N, h, w) masks to its box, in an image of its own that is zero elsewhere.

    The arguments are those of `roikit.paste_masks`. The result is (N, H, W), with the dtype of
    `masks` or, with a threshold, bool. It has no gradient.
    """
    return _paste(masks, boxes, image_size, rule, threshold, padding, skip_empty)
