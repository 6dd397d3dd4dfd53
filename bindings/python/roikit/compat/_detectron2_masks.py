"""detectron2's `paste_masks_in_image`."""

from __future__ import annotations

import contextlib
from types import ModuleType
from typing import Any, Callable

import torch

from ..torch import paste_masks
from ..torch._boxes_hosts import REFUSALS
from ..torch._paste_hosts import can_paste
from ..torch._replacing import replace_function


def _paste_masks_in_image(
    original: Callable[..., torch.Tensor],
    masks: torch.Tensor,
    boxes: Any,
    image_shape: Any,
    threshold: float = 0.5,
) -> torch.Tensor:
    """A threshold that is not positive, as for showing the probabilities, is the original's."""
    corners = boxes if isinstance(boxes, torch.Tensor) else getattr(boxes, "tensor", None)
    if can_paste(masks, corners) and masks.dim() == 3 and masks.shape[1] == masks.shape[2]:
        with contextlib.suppress(*REFUSALS):
            return paste_masks(
                masks if masks.is_floating_point() else masks.float(),
                corners,  # type: ignore[arg-type]
                tuple(image_shape),
                rule="detectron2",
                threshold=float(threshold),
                skip_empty=masks.is_cpu,
            )
    return original(masks, boxes, image_shape, threshold)


def serve(module: ModuleType) -> None:
    replace_function(module, "paste_masks_in_image", _paste_masks_in_image)
