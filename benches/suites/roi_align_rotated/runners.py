"""Rotated ROIAlign in roikit and in Caffe2."""

from __future__ import annotations

from harness.measure import Call, Job
from suites.roi_align import runners as peers
from suites.roi_align.runners import inputs, pooling_call
from workloads import rotated_rois


def roikit(job: Job) -> Call:
    import roikit

    work, rois = inputs(job.row).work, rotated_rois(inputs(job.row).rois)
    sampling = (work.spatial_scale, work.sampling_ratio)
    return pooling_call(
        job,
        lambda data, size, **rest: roikit.roi_align_rotated(data, rois, size, *sampling, **rest),
        lambda grad, shape, **rest: roikit.roi_align_rotated_backward(
            grad, rois, shape, *sampling, **rest
        ),
    )


def caffe2(job: Job) -> Call | None:
    return peers.caffe2(job, rotated=rotated_rois(inputs(job.row).rois))
