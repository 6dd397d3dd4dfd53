"""The public PyTorch API of roikit and of torchvision, allocation included."""

from __future__ import annotations

import importlib
import time
from collections import Counter
from typing import Any, Callable

import numpy as np

from harness.measure import CORES, Call, Job
from suites.roi_align.runners import inputs
from suites.roi_align.runners import roikit as roi_align
from workloads import HEADS, IMAGE, PYRAMID, PYRAMID_LEVELS, pyramid_inputs

# The operators that torchvision has, each as a row for a tiny call.
TINY = ("roi_align", "ps_roi_align", "deform_conv2d")
# Tiny calls in one timing, as one is too short for the clock alone.
REPEATS = 200
# The masks that Mask R-CNN pastes.
DETECTIONS = 100
# It pools for boxes and for masks, and suppresses proposals and detections.
MASK_RCNN_CALLS = {"roikit::multi_scale_roi_align": 2, "roikit::nms": 2, "roikit::paste_masks": 1}


def pooling(job: Job, ops: Any) -> tuple[Callable[[], Any], list[Any]]:
    """The forward call of a row, and its maps."""
    import torch

    work, maps, rois = (PYRAMID, *pyramid_inputs()) if job.row == "pyramid" else inputs(job.row)[:3]
    layout = torch.channels_last if job.layout == "NHWC" else torch.contiguous_format
    maps = [torch.from_numpy(each) for each in (maps if job.row == "pyramid" else [maps])]
    maps = [each.contiguous(memory_format=layout) for each in maps]
    maps = [each.requires_grad_(job.direction == "backward") for each in maps]
    rois = torch.from_numpy(rois)
    if job.row != "pyramid":
        settings = (work.pooled, work.spatial_scale, work.sampling_ratio)
        # As in the bare call, the result has the map's layout. torchvision's is always contiguous.
        options = {"memory_format": layout} if hasattr(ops, "convert") else {}
        return lambda: ops.roi_align(maps[0], rois, *settings, **options), maps
    names = [str(level) for level in range(PYRAMID_LEVELS)]
    pooler = ops.MultiScaleRoIAlign(names, work.pooled, work.sampling_ratio)
    return lambda: pooler(dict(zip(names, maps)), [rois[:, 1:]], [IMAGE]), maps


def operator(job: Job, ops: Any) -> Call:
    import torch

    forward, maps = pooling(job, ops)
    latest = []
    if job.direction == "backward":
        pooled = forward()
        grad = torch.empty_like(pooled).copy_(torch.randn(pooled.shape))

    def run() -> None:
        latest.clear()
        if job.direction == "forward":
            latest.append(forward())
        else:
            latest.extend(torch.autograd.grad(pooled, maps, grad, retain_graph=True))

    return Call(run, lambda: np.concatenate([each.clone().numpy().ravel() for each in latest]))


def tiny(job: Job, ops: Any) -> Call:
    """One box on one channel, or 6x6 pixels, so that the time is that of the call."""
    import torch

    shapes = {"roi_align": (1, 1, 50, 76), "ps_roi_align": (1, 49, 50, 76)}
    data = torch.randn(shapes.get(job.row, (1, 4, 8, 8)))
    rois = torch.tensor([[0.0, 16, 24, 200, 180]])
    offset, weight = torch.randn(1, 18, 6, 6), torch.randn(4, 4, 3, 3)
    is_trained = job.direction == "training"
    data.requires_grad_(is_trained)
    forward = {
        "roi_align": lambda: ops.roi_align(data, rois, 7, 1 / 16, 2),
        "ps_roi_align": lambda: ops.ps_roi_align(data, rois, 7, 1 / 16, 2),
        "deform_conv2d": lambda: ops.deform_conv2d(data, offset, weight),
    }[job.row]
    grad = torch.ones_like(forward())

    def call() -> Any:
        return torch.autograd.grad(forward(), data, grad)[0] if is_trained else forward()

    def run() -> float:
        start = time.perf_counter()
        for _ in range(REPEATS):
            call()
        return (time.perf_counter() - start) / REPEATS

    return Call(run, lambda: call().detach().numpy(), self_timed=True)


def timed_pooler(pooler: Any) -> tuple[list[float], list[Any]]:
    """Lists that receive the instants at which `pooler` starts and ends, and its results."""
    import torch

    instants, results = [], []

    def mark(*_: Any) -> None:
        instants.append(time.perf_counter())

    class Entrance(torch.autograd.Function):
        """Its backward runs once the gradients of all maps are complete."""

        @staticmethod
        def forward(ctx: Any, *maps: Any) -> Any:
            ctx.set_materialize_grads(False)
            return maps

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            mark()
            return grads

    def before(_: Any, args: Any) -> Any:
        maps = dict(zip(args[0], Entrance.apply(*args[0].values())))
        mark()
        return maps, *args[1:]

    def after(_: Any, args: Any, result: Any) -> None:
        mark()
        results.append(result.detach())
        if result.requires_grad:
            result.register_hook(mark)

    pooler.register_forward_pre_hook(before)
    pooler.register_forward_hook(after)
    return instants, results


def fit_statistics(model: Any, images: list[Any]) -> None:
    """Untrained running statistics would let the features vanish, and the proposals with them."""
    import torch

    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.backbone(model.transform(images)[0].tensors)


def detector(job: Job, ops: Any) -> Call:
    """One step of the whole model; `job.layout` says whether to report all of it or the pooler."""
    import torch
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn

    model = fasterrcnn_mobilenet_v3_large_fpn(weights=None, weights_backbone=None)
    if hasattr(ops, "convert"):
        ops.convert(model)
    images, boxes = [torch.rand(3, *IMAGE)], torch.from_numpy(pyramid_inputs()[1][:8, 1:])
    targets = [{"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.long)}]
    training = job.direction == "training"
    if not training:
        fit_statistics(model, images)
    model.train(training)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    instants, results = timed_pooler(model.roi_heads.box_roi_pool)

    def run() -> float:
        del instants[:], results[:]
        start = time.perf_counter()
        with torch.set_grad_enabled(training):
            output = model(images, targets if training else None)
        if training:
            optimizer.zero_grad()
            sum(output.values()).backward()
            optimizer.step()
        whole = time.perf_counter() - start
        assert (len(instants), len(results[0])) == ((4, 512) if training else (2, 1000))
        return whole if job.layout == "whole" else sum(instants[1::2]) - sum(instants[::2])

    return Call(run, lambda: results[0].numpy(), self_timed=True)


def computed_by_roikit() -> Counter[str]:
    """How many calls of each operator the library has computed in this process."""
    from roikit.torch import _layer

    count = _layer.native.roikit_torch_computed
    return Counter({schema.name: count(index) for index, schema in enumerate(_layer.SCHEMAS)})


def mask_rcnn(_: Job, served: bool) -> Call:
    """An inference of torchvision's unchanged model, from the image to the pasted masks."""
    import torch
    import torchvision

    import roikit.compat

    if served:
        roikit.compat.install()
    torch.set_num_threads(CORES)
    torch.manual_seed(0)
    # Random weights score all classes alike. With one and the background, the last NMS gets about
    # 1000 boxes; with COCO's classes it would get none, or without a threshold 90,000.
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=2)
    images = [torch.rand(3, *IMAGE)]
    fit_statistics(model, images)
    model.eval()
    latest: list[Any] = []

    def run() -> float:
        latest.clear()
        before, start = computed_by_roikit(), time.perf_counter()
        with torch.inference_mode():
            latest.extend(model(images))
        seconds = time.perf_counter() - start
        calls = computed_by_roikit() - before
        assert calls == (MASK_RCNN_CALLS if served else {}), f"roikit computed {calls}"
        assert latest[0]["masks"].shape == (DETECTIONS, 1, *IMAGE)
        return seconds

    # The scores are checked, as rounding may swap two boxes whose scores all but tie.
    return Call(run, lambda: latest[0]["scores"].numpy(), self_timed=True)


def pytorch(job: Job, module: str) -> Call:
    import torch

    torch.set_num_threads(CORES)
    torch.manual_seed(0)
    runner = {"detector": detector, **dict.fromkeys(TINY, tiny)}.get(job.row, operator)
    call = runner(job, importlib.import_module(module))
    return call._replace(version=importlib.import_module(module.split(".")[0]).__version__)


def under_install(job: Job) -> Call | None:
    import roikit.torch

    roikit.torch.install()
    return pytorch(job, "torchvision.ops") if job.row != "detector" else None


def into_reused_array(job: Job) -> Call | None:
    """What is left without PyTorch: the array function, on memory that is aligned as a tensor's."""
    if job.row not in HEADS:
        return None
    return roi_align(job, {"past_line": 0})._replace(result=None)


def torchvision(job: Job) -> Call | None:
    return None if job.layout == "NHWC" else pytorch(job, "torchvision.ops")
