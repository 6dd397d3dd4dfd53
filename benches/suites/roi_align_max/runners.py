"""ROIAlign's maximum modes in roikit, and a reference for the one that no peer has."""

from __future__ import annotations

import functools

from harness.measure import Call, Job
from suites.roi_align.runners import inputs, pooling_call, stored


def roikit(job: Job, mode: str) -> Call:
    import roikit

    work, data, rois, _ = inputs(job.row)
    settings = {"spatial_scale": work.spatial_scale, "sampling_ratio": work.sampling_ratio}
    backward = functools.partial(
        roikit.roi_align_backward, data=stored(data, job.layout, work.dtype), **settings
    )
    return pooling_call(
        job,
        lambda data, size, **rest: roikit.roi_align(
            data, rois, size, mode=mode, **settings, **rest
        ),
        lambda grad, shape, **rest: backward(grad, rois, shape, mode=mode, **rest),
    )


def largest_sample(job: Job) -> Call:
    """No peer has this mode. Its result is a maximum over torchvision's bins of one sample each."""
    import torch
    import torchvision

    work, data, rois, _ = inputs(job.row)
    tensors, ratio = map(torch.from_numpy, (data, rois)), work.sampling_ratio
    samples = torchvision.ops.roi_align(*tensors, work.pooled * ratio, work.spatial_scale, 1)
    return Call(lambda: None, torch.nn.functional.max_pool2d(samples, ratio).numpy)
