"""crop_and_resize, the maximum modes and rotated boxes, in roikit and in each peer."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

import runners_roi_align
from measure import CORES, Call, Job
from runners_roi_align import as_nchw, blank, inputs, stored


def crop_rows(row: str) -> tuple[np.ndarray, np.ndarray]:
    """The row's boxes as normalised (y1, x1, y2, x2), and their images."""
    work, _, rois, _ = inputs(row)
    last = np.tile(np.array(work.shape[2:]) - 1, 2)
    # Just inside the image, so that rounding decides no sample on its border.
    boxes = np.clip(rois[:, [2, 1, 4, 3]] * work.spatial_scale / last, 1e-5, 1 - 1e-5)
    return boxes.astype(np.float32), rois[:, 0].astype(np.int32)


def rotated_rois(row: str) -> np.ndarray:
    rois = inputs(row).rois
    near, far = rois[:, 1:3], rois[:, 3:]
    degrees = np.random.default_rng(2).uniform(-180, 180, (len(rois), 1))
    return np.hstack([rois[:, :1], (near + far) / 2, far - near, degrees]).astype(np.float32)


def ours(job: Job, forward: Callable[..., Any], backward: Callable[..., Any] | None = None) -> Call:
    """Each function takes the source, and then the pooled size or the shape of the map."""
    import roikit

    work, data, _, grad = inputs(job.row)
    is_forward = job.direction == "forward"
    source = stored(data if is_forward else grad, job.layout)
    out = blank(grad if is_forward else data, job.layout)
    function, size = (forward, work.pooled) if is_forward else (backward, out.shape)
    return Call(
        lambda: function(source, size, layout=job.layout, out=out),
        lambda: as_nchw(out, job.layout),
        "{version} ({isa})".format(**roikit.info()),
    )


def roikit_crop(job: Job) -> Call:
    import roikit

    rows = crop_rows(job.row)
    return ours(
        job,
        lambda image, size, **rest: roikit.crop_and_resize(image, *rows, size, **rest),
        lambda grad, shape, **rest: roikit.crop_and_resize_backward(grad, *rows, shape, **rest),
    )


def roikit_max(job: Job, mode: str) -> Call:
    import roikit

    work, _, rois, _ = inputs(job.row)
    sampling = (work.spatial_scale, work.sampling_ratio)
    return ours(
        job, lambda x, size, **rest: roikit.roi_align(x, rois, size, *sampling, mode=mode, **rest)
    )


def roikit_rotated(job: Job) -> Call:
    import roikit

    work, rois = inputs(job.row).work, rotated_rois(job.row)
    sampling = (work.spatial_scale, work.sampling_ratio)
    return ours(
        job, lambda x, size, **rest: roikit.roi_align_rotated(x, rois, size, *sampling, **rest)
    )


def tensorflow(job: Job, threads: int = CORES) -> Call | None:
    import tensorflow as tf

    if job.layout != "NHWC":
        return None
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    work, *arrays = inputs(job.row)
    image, grad = (tf.constant(stored(array, "NHWC")) for array in arrays[::2])
    rows = dict(zip(["boxes", "box_ind"], map(tf.constant, crop_rows(job.row))))
    size, shape, latest = tf.constant([work.pooled] * 2), tf.shape(image), [None]

    def run() -> None:
        ops, latest[0] = tf.raw_ops, None  # Freed first, so that its memory can be reused.
        if job.direction == "forward":
            latest[0] = ops.CropAndResize(image=image, crop_size=size, **rows)
        else:
            latest[0] = ops.CropAndResizeGradImage(
                grads=grad, image_size=shape, T=tf.float32, **rows
            )

    # Its threads race to add to the gradient where boxes overlap, and lose some of the sums.
    racy = job.direction == "backward" and threads > 1
    return Call(run, None if racy else lambda: as_nchw(latest[0].numpy(), "NHWC"), tf.__version__)


def largest_sample(job: Job) -> Call:
    """No peer has this mode. Its result is a maximum over torchvision's bins of one sample each."""
    import torch
    import torchvision

    work, data, rois, _ = inputs(job.row)
    tensors, ratio = map(torch.from_numpy, (data, rois)), work.sampling_ratio
    samples = torchvision.ops.roi_align(*tensors, work.pooled * ratio, work.spatial_scale, 1)
    return Call(lambda: None, torch.nn.functional.max_pool2d(samples, ratio).numpy)


def caffe2_rotated(job: Job) -> Call | None:
    return runners_roi_align.caffe2(job, rotated=rotated_rois(job.row))
