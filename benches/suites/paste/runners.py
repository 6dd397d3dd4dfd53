"""Each host's pasting, as its detectors call it, with and without roikit."""

from __future__ import annotations

import importlib.metadata
from types import SimpleNamespace
from typing import Any, Callable

import numpy as np

from harness.measure import Call, Job
from workloads import PASTING, pasting_inputs

CLASSES = 80


def pasted_by_roikit() -> int:
    from roikit.torch import _layer

    index = [each.name for each in _layer.SCHEMAS].index("roikit::paste_masks")
    return _layer.native.roikit_torch_computed(index)


def timed(paste: Callable[[], Any], package: str, served: bool) -> Call:
    """The latest result lives on during the next call, as in a loop over images."""
    before = served and pasted_by_roikit()
    latest = [paste()]
    assert not served or pasted_by_roikit() == before + 1, "roikit did not do the pasting"

    def result() -> np.ndarray:
        pasted = np.asarray(latest[0])
        if pasted.dtype != bool:
            return pasted.reshape(-1, *pasted.shape[-2:])
        # Rounding decides a pixel that is at the threshold, so each row and column is counted.
        return np.hstack([pasted.sum(axis) for axis in (1, 2)])

    return Call(lambda: latest.__setitem__(0, paste()), result, importlib.metadata.version(package))


def tensors(job: Job) -> tuple[Any, Any, tuple[int, int]]:
    import torch

    work = PASTING[job.row]
    return *map(torch.from_numpy, pasting_inputs(work)), work.image


def torchvision(job: Job, served: bool) -> Call:
    from torchvision.models.detection import transform

    if served:
        import roikit.torch

        roikit.torch.install()
    masks, boxes, size = tensors(job)
    paste = transform.paste_masks_in_image
    return timed(lambda: paste(masks[:, None], boxes, size), "torchvision", served)


def detectron2(job: Job, served: bool) -> Call:
    if served:
        import roikit.compat

        roikit.compat.install()
    from detectron2.structures import ROIMasks

    masks, boxes, size = tensors(job)
    return timed(lambda: ROIMasks(masks).to_bitmasks(boxes, *size).tensor, "detectron2", served)


def mmdet(job: Job, served: bool) -> Call:
    """From the logits of every class."""
    import roikit.compat

    roikit.compat.install()  # mmcv-lite does not import without it.
    import torch
    from mmdet.models.roi_heads.mask_heads import FCNMaskHead

    masks, boxes, size = tensors(job)
    logits = masks.logit()[:, None].repeat(1, CLASSES, 1, 1)
    labels = torch.arange(len(masks)) % CLASSES
    head, config = SimpleNamespace(class_agnostic=False), SimpleNamespace(mask_thr_binary=0.5)
    image = {"ori_shape": size, "scale_factor": (1.0, 1.0)}
    method = FCNMaskHead._predict_by_feat_single
    method = method if served else method.__wrapped__
    return timed(lambda: method(head, logits, boxes, labels, image, config, True), "mmdet", served)


def numpy(job: Job) -> Call:
    import roikit

    work = PASTING[job.row]
    masks, boxes = pasting_inputs(work)
    return timed(lambda: roikit.paste_masks(masks, boxes, work.image), "numpy", False)
