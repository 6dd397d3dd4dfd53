"""Deformable pooling in roikit and in MXNet. Backward computes both gradients."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from measure import Call, Job
from runners_deform_conv import joined
from runners_roi_align import as_nchw, blank, inputs, stored
from runtimes import mxnet_run

SAMPLING = {"group_size": 1, "sample_per_part": 4, "trans_std": 0.1}


def problem(row: str) -> tuple[dict[str, np.ndarray], np.ndarray, dict[str, Any]]:
    """The inputs, the output's gradient, and the settings other than the pooled size."""
    work, data, rois, grad = inputs(row)
    shape = (work.num_rois, 2, work.pooled, work.pooled)
    offset = np.random.default_rng(2).standard_normal(shape, dtype=np.float32)
    settings = {"spatial_scale": work.spatial_scale, "output_dim": work.shape[1], **SAMPLING}
    return {"data": data, "rois": rois, "offset": offset}, grad, settings


def roikit(job: Job) -> Call:
    import roikit

    arrays, grad, settings = problem(job.row)
    size, grad = grad.shape[2:], stored(grad, job.layout)
    maps = {name: stored(arrays[name], job.layout) for name in ("data", "offset")}
    given = {**arrays, **maps, **settings, "layout": job.layout}
    version = "{version} ({isa})".format(**roikit.info())
    if job.direction == "forward":
        out = blank(as_nchw(grad, job.layout), job.layout)
        run = functools.partial(roikit.deform_psroi_pool, pooled_size=size, out=out, **given)
        return Call(run, lambda: as_nchw(out, job.layout), version)
    grads = {name: blank(arrays[name], job.layout) for name in maps}
    run = functools.partial(roikit.deform_psroi_pool_backward, grad, out=grads, **given)
    return Call(run, lambda: joined(as_nchw(g, job.layout) for g in grads.values()), version)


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
