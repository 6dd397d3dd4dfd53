"""Rotated ROIAlign in roikit and in Caffe2."""

from __future__ import annotations

import numpy as np

from harness.measure import Call, Job
from suites.roi_align import runners as peers
from suites.roi_align.runners import inputs, pooling_call


def rotated_rois(row: str) -> np.ndarray:
    rois = inputs(row).rois
    near, far = rois[:, 1:3], rois[:, 3:]
    degrees = np.random.default_rng(2).uniform(-180, 180, (len(rois), 1))
    return np.hstack([rois[:, :1], (near + far) / 2, far - near, degrees]).astype(np.float32)


def roikit(job: Job) -> Call:
    import roikit

    work, rois = inputs(job.row).work, rotated_rois(job.row)
    sampling = (work.spatial_scale, work.sampling_ratio)
    return pooling_call(
        job,
        lambda data, size, **rest: roikit.roi_align_rotated(data, rois, size, *sampling, **rest),
        lambda grad, shape, **rest: roikit.roi_align_rotated_backward(
            grad, rois, shape, *sampling, **rest
        ),
    )


def caffe2(job: Job) -> Call | None:
    return peers.caffe2(job, rotated=rotated_rois(job.row))
