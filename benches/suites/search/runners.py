"""What the search needs beside the other suites' runners."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from harness.measure import CORES, Call, Job
from suites.deform_conv.runners import joined
from suites.roi_align.runners import ROUNDING, as_nchw, blank, inputs, stored

SCALES = (1.0, 0.5, 0.25)


def in_nearest_layout(job: Job, module: str, name: str, *options: Any) -> Call | None:
    """Another runner's call, in NCHW if it does not have the job's layout."""
    runner = getattr(importlib.import_module(module), name)
    return runner(job, *options) or runner(job._replace(layout="NCHW"), *options)


def pyramid(row: str) -> tuple[list[np.ndarray], np.ndarray]:
    """The row's map and coarser ones, and a level for each box."""
    work, data, _, _ = inputs(row)
    maps = [data[..., :: int(1 / scale), :: int(1 / scale)].copy() for scale in SCALES]
    return maps, np.random.default_rng(2).integers(0, len(maps), work.num_rois)


def roikit_pyramid(job: Job) -> Call:
    import roikit

    work, _, rois, grad = inputs(job.row)
    storage = job.layout, work.dtype, work.past_line
    maps, levels = pyramid(job.row)
    settings = {"sampling_ratio": work.sampling_ratio, "levels": levels, "layout": job.layout}
    if job.direction == "forward":
        outs = [blank(grad, *storage)]
        arguments = [stored(each, *storage) for each in maps], rois, work.bins, SCALES
        function, out = roikit.multi_scale_roi_align, outs[0]
    else:
        outs = [blank(each, *storage) for each in maps]
        arguments = stored(grad, *storage), rois, [each.shape for each in outs], SCALES
        function, out = roikit.multi_scale_roi_align_backward, outs
    return Call(
        lambda: function(*arguments, **settings, out=out),
        lambda: joined(as_nchw(each, job.layout) for each in outs),
        rounding=ROUNDING.get(work.dtype, 0),
    )


def torchvision_pyramid(job: Job) -> Call:
    """One call for each level, on boxes that are already sorted by it."""
    import torch
    import torchvision  # noqa: F401  It registers the operators.

    torch.set_num_threads(CORES)
    work, _, rois, grad = inputs(job.row)
    maps, levels = pyramid(job.row)
    ops = torch.ops.torchvision
    shares = [
        [scale, *map(torch.from_numpy, (data, rois[levels == level], grad[levels == level]))]
        for level, (scale, data) in enumerate(zip(SCALES, maps))
    ]
    latest = []

    def run() -> None:
        latest.clear()
        for scale, data, boxes, gradient in shares:
            bins, sampling = (scale, *work.bins), (work.sampling_ratio, False)
            if job.direction == "forward":
                latest.append(ops.roi_align(data, boxes, *bins, *sampling))
            else:
                latest.append(
                    ops._roi_align_backward(gradient, boxes, *bins, *data.shape, *sampling)
                )

    def result() -> np.ndarray:
        if job.direction == "backward":
            return joined(each.numpy() for each in latest)
        places = np.argsort(np.argsort(levels, kind="stable"))
        return joined([torch.cat(latest).numpy()[places]])

    return Call(run, result)
