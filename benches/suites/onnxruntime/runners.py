"""Sessions of ONNX Runtime, with and without roikit's custom-op library."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from harness.measure import Call, Job
from harness.runtimes import onnx_session
from suites.deform_conv import runners as deform_conv
from suites.roi_align import runners as roi_align
from workloads import DEFORM_CONV, IMAGE, PYRAMID, PYRAMID_LEVELS, pyramid_inputs

# Boxes that the detector's mask head gets.
DETECTIONS = 100
SCALES = [PYRAMID.spatial_scale / 2**level for level in range(PYRAMID_LEVELS)]


def export_pooler(path: Path, arrays: list[np.ndarray], custom_ops: bool) -> None:
    import torch

    import roikit.torch

    class Pooler(torch.nn.Module):
        def forward(self, rois: Any, *maps: Any) -> Any:
            settings = (PYRAMID.pooled, SCALES, PYRAMID.sampling_ratio)
            return roikit.torch.multi_scale_roi_align(maps, rois, *settings)

    inputs = tuple(map(torch.from_numpy, arrays))
    shapes = ({0: torch.export.Dim.DYNAMIC}, (None,) * PYRAMID_LEVELS)
    with roikit.torch.onnx_custom_ops() if custom_ops else contextlib.nullcontext():
        torch.onnx.export(Pooler().eval(), inputs, path, dynamic_shapes=shapes, verbose=False)


def export_detector(path: Path, image: np.ndarray) -> None:
    """torchvision's own export, in which roikit has no part."""
    import torch
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, box_score_thresh=0.0)
    images = [torch.from_numpy(image)]
    # Untrained running statistics would let the features vanish, and the proposals with them.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.backbone(model.transform(images)[0].tensors)
        torch.onnx.export(model.eval(), (images,), path, opset_version=17, dynamo=False)


def model_call(path: Path, arrays: list[np.ndarray], plugin: bool, checked: int) -> Call:
    """A plain run, which allocates its outputs. The one numbered `checked` is the result."""
    import onnxruntime

    session = onnx_session(str(path), plugin)
    feed = {slot.name: array for slot, array in zip(session.get_inputs(), arrays)}
    latest: list[np.ndarray] = []

    def run() -> None:
        latest.clear()
        latest.extend(session.run(None, feed))

    return Call(run, lambda: latest[checked], onnxruntime.__version__)


def session(job: Job, folder: str, plugin: bool, custom_ops: bool) -> Call | None:
    """Models are exported once, into `folder`."""
    path = Path(folder, f"{job.row}-{custom_ops}.onnx")
    if job.row == "pyramid":
        maps, rois = pyramid_inputs()
        if not path.exists():
            export_pooler(path, [rois, *maps], custom_ops)
        return model_call(path, [rois, *maps], plugin, checked=0)
    if job.row == "mask_rcnn":
        image = np.random.default_rng(0).random((3, *IMAGE), dtype=np.float32)
        if not path.exists():
            export_detector(path, image)
        # The scores: rounding may swap two boxes whose scores all but tie.
        call = model_call(path, [image], plugin, checked=2)
        call.run()
        assert call.result().shape == (DETECTIONS,)
        return call
    if job.row in DEFORM_CONV:
        return deform_conv.onnxruntime(job, plugin=plugin)
    return roi_align.onnxruntime(job, plugin=plugin)


def eager(job: Job) -> Call:
    """The pooler as it was before the export."""
    import torch

    import roikit.torch

    maps, rois = pyramid_inputs()
    tensors = [torch.from_numpy(each) for each in maps]
    settings = (torch.from_numpy(rois), PYRAMID.pooled, SCALES, PYRAMID.sampling_ratio)
    latest: list[Any] = []

    def run() -> None:
        latest.clear()
        latest.append(roikit.torch.multi_scale_roi_align(tensors, *settings))

    return Call(run, lambda: latest[0].numpy())
