"""Deformable pooling in roikit and in MXNet. Backward computes both gradients."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from harness.measure import Call, Job
from harness.runtimes import mxnet_run
from suites.deform_conv.runners import joined
from suites.roi_align.runners import ROUNDING, as_nchw, blank, inputs, stored
from workloads import DEFORM_POOL


def problem(row: str) -> tuple[dict[str, np.ndarray], np.ndarray, dict[str, Any]]:
    """The inputs, the output's gradient, and the settings other than the pooled size."""
    work, data, rois, grad = inputs(row)
    shape = (work.num_rois, 2 * work.classes, *work.bins)
    offset = np.random.default_rng(2).standard_normal(shape, dtype=np.float32)
    settings = {
        "spatial_scale": work.spatial_scale,
        "output_dim": work.output_shape[1],
        "group_size": work.pooled if work.position_sensitive else 1,
        "sample_per_part": 4 if row in DEFORM_POOL else work.sampling_ratio,
        "trans_std": 0.1,
    }
    return {"data": data, "rois": rois, "offset": offset}, grad, settings


def roikit(job: Job) -> Call:
    import roikit

    arrays, grad, settings = problem(job.row)
    work = inputs(job.row).work
    storage = job.layout, work.dtype, work.past_line
    maps = {
        "data": stored(arrays["data"], *storage),
        "offset": stored(arrays["offset"], job.layout),
    }
    given = {**arrays, **maps, **settings, "layout": job.layout}
    version = "{version} ({isa})".format(**roikit.info())
    rounding = ROUNDING.get(work.dtype, 0)
    if job.direction == "forward":
        out = blank(grad, *storage)
        run = functools.partial(roikit.deform_psroi_pool, pooled_size=work.bins, out=out, **given)
        return Call(run, lambda: as_nchw(out, job.layout), version, rounding=rounding)
    grads = {"data": blank(arrays["data"], *storage), "offset": blank(arrays["offset"], job.layout)}
    return Call(
        functools.partial(
            roikit.deform_psroi_pool_backward, stored(grad, *storage), out=grads, **given
        ),
        lambda: joined(as_nchw(each, job.layout) for each in grads.values()),
        version,
        rounding=rounding,
    )


def mxnet(job: Job) -> Call | None:
    import mxnet as mx

    if job.layout != "NCHW":
        return None
    arrays, grad, settings = problem(job.row)
    symbol = mx.sym.contrib.DeformablePSROIPooling(
        *map(mx.sym.var, arrays), pooled_size=grad.shape[2], **settings
    )
    run, results = mxnet_run(job, symbol, arrays.values(), grad)

    def result() -> np.ndarray:
        return results()[0] if job.direction == "forward" else joined(results()[::2])

    return Call(run, result, mx.__version__)
