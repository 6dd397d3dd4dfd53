"""The layers of mmcv and detectron2, on their own CPU kernels or on roikit.

Each runner takes a job, the layer's name and whether roikit is installed.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Callable

import numpy as np

from harness.measure import CORES, Call, Job
from suites.deform_conv import runners as convolutions
from suites.roi_align.runners import inputs
from workloads import rotated_rois


def prepare(on_roikit: bool) -> None:
    import torch

    import roikit.compat

    torch.set_num_threads(CORES)
    if on_roikit:
        roikit.compat.install()


def pooling_call(job: Job, layer: Callable[..., Any], rois: np.ndarray, *others: Any) -> Call:
    import torch

    _, data, _, grad = inputs(job.row)
    forward = job.direction == "forward"
    features = torch.tensor(data, requires_grad=not forward)
    arguments = (features, torch.tensor(rois), *others)
    output = None if forward else layer(*arguments)
    source = torch.tensor(grad)
    latest = [None]

    def run() -> None:
        if forward:
            latest[0] = layer(*arguments)
        else:
            (latest[0],) = torch.autograd.grad(output, features, source, retain_graph=True)

    return Call(run, lambda: latest[0].numpy())


def convolution_call(job: Job, function: Callable[..., Any]) -> Call:
    """Both hosts order the arguments alike."""
    offset_groups = convolutions.inputs(job.row).work.offset_groups

    def operator(data: Any, offset: Any, weight: Any, bias: Any, mask: Any) -> Any:
        return function(data, offset, mask, weight, bias, 1, 1, 1, 1, offset_groups)

    return convolutions.torch_call(job, operator, convolutions.NAMES, "")


def mmcv(job: Job, layer: str, on_roikit: bool) -> Call:
    """Under roikit it is mmcv-lite; otherwise the compiled package that the Makefile adds."""
    prepare(on_roikit)
    if not on_roikit:
        sys.path.insert(0, str(Path(sys.prefix, "compiled/lib/python3.11/site-packages")))
    import torch
    from mmcv import ops

    if layer == "ModulatedDeformConv2d":
        return convolution_call(job, ops.modulated_deform_conv2d)
    work, _, rois, _ = inputs(job.row)
    module = getattr(ops, layer)(work.pooled, work.spatial_scale, work.sampling_ratio)
    if layer == "RoIAlignRotated":
        rois = rotated_rois(inputs(job.row).rois)
        rois[:, 5] = np.radians(rois[:, 5])
    if layer == "DeformRoIPool":
        # With offsets of zero, as a model begins, RoIAlign can check the result.
        return pooling_call(job, module, rois, torch.zeros(len(rois), 2, work.pooled, work.pooled))
    return pooling_call(job, module, rois)


def detectron2(job: Job, layer: str, on_roikit: bool) -> Call:
    prepare(on_roikit)
    from detectron2 import layers

    if layer == "ModulatedDeformConv":
        return convolution_call(job, layers.deform_conv.modulated_deform_conv)
    work = inputs(job.row).work
    module = layers.ROIAlignRotated((work.pooled,) * 2, work.spatial_scale, work.sampling_ratio)
    return pooling_call(job, module, rotated_rois(inputs(job.row).rois))
