"""The method with which mmdetection's mask heads paste one image's masks.

Besides sampling, its time goes to a sigmoid of every class's mask, to zeros, and to a comparison
and an indexed copy for each chunk. So roikit stands in for all of it, and not only for its helper.
"""

from __future__ import annotations

import contextlib
import inspect
import warnings
from types import ModuleType, SimpleNamespace
from typing import Any, Callable

import torch

from ..torch import paste_masks
from ..torch._boxes_hosts import REFUSALS
from ..torch._paste_hosts import can_paste
from ..torch._replacing import standing_in

_METHOD = "_predict_by_feat_single"


def _paste(
    self: Any,
    mask_preds: torch.Tensor,
    bboxes: torch.Tensor,
    labels: torch.Tensor,
    img_meta: Any,
    rcnn_test_cfg: Any,
    rescale: bool = False,
    activate_map: bool = False,
) -> torch.Tensor | None:
    """Gives None for a call that is left to the original, with its arguments unchanged."""
    if not (can_paste(mask_preds, bboxes) and mask_preds.dim() == 4):
        return None
    if not self.class_agnostic:
        masks = mask_preds[torch.arange(len(mask_preds), device=mask_preds.device), labels]
    elif mask_preds.shape[1] > 0:
        masks = mask_preds[:, 0]
    else:
        return None
    masks = masks.to(bboxes) if activate_map else masks.sigmoid()

    # The factors are rounded to the boxes' dtype before they are used.
    factors = torch.tensor(img_meta["scale_factor"], dtype=bboxes.dtype, device="cpu").repeat(2)
    height, width = img_meta["ori_shape"][:2]
    if rescale:
        boxes = bboxes / factors.to(bboxes.device)
    else:
        across, down = factors[:2].tolist()
        boxes, height, width = bboxes, round(height * down), round(width * across)
    threshold = float(rcnn_test_cfg.mask_thr_binary)
    options = {"rule": "mmdetection", "threshold": threshold, "skip_empty": bboxes.is_cpu}
    pasted = paste_masks(masks.float(), boxes, (height, width), **options)  # type: ignore[arg-type]
    if rescale:  # The head's caller returns these boxes.
        bboxes.copy_(boxes)
    return pasted


def _predict(original: Callable[..., torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
    pasted = None
    with contextlib.suppress(*REFUSALS):
        pasted = _paste(*args, **options)
    return original(*args, **options) if pasted is None else pasted


def _is_as_expected(original: Callable[..., torch.Tensor]) -> bool:
    """Projects copy and alter mmdetection, so its method must agree with ours on an example."""

    def on_example(method: Callable[..., Any], rescale: bool) -> list[Any]:
        logits = (torch.arange(64, dtype=torch.float32) * 1.7).sin().view(2, 2, 4, 4) * 4
        boxes = torch.tensor([[1.3, 2.1, 17.2, 11.6], [8.4, 0.7, 21.9, 9.2]], dtype=torch.float32)
        head, config = SimpleNamespace(class_agnostic=False), SimpleNamespace(mask_thr_binary=0.4)
        image = {"ori_shape": (9, 12), "scale_factor": (2.0, 1.5)}
        pasted = method(head, logits, boxes, torch.tensor([1, 0]), image, config, rescale)
        return [pasted.tolist(), boxes.tolist()]

    if list(inspect.signature(original).parameters) != list(inspect.signature(_paste).parameters):
        return False
    try:
        with torch.autocast("cpu", enabled=False), torch.device("cpu"):
            return all(
                on_example(original, way) == on_example(_paste, way) for way in (False, True)
            )
    except Exception:  # Unknown code may fail in any way.
        return False


def serve(module: ModuleType) -> None:
    original = vars(module.FCNMaskHead).get(_METHOD)
    if original is None:  # Before mmdetection 3.
        return
    if _is_as_expected(original):
        setattr(module.FCNMaskHead, _METHOD, standing_in(original, _predict))
    else:
        message = f"{module.__name__} does not run on roikit: it pastes masks in an unknown way"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
