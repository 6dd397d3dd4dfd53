"""crop_and_resize in roikit and in TensorFlow. The direction "boxes" is the boxes' gradient."""

from __future__ import annotations

import numpy as np

from harness.measure import CORES, Call, Job
from suites.roi_align.runners import ROUNDING, as_nchw, inputs, pooling_call, stored
from workloads import crop_rows


def roikit(job: Job) -> Call:
    import roikit

    work, image, rois, grad = inputs(job.row)
    rows = crop_rows(work, rois)
    if job.direction == "boxes":
        real = "float32" if work.dtype == "uint8" else work.dtype
        arrays = stored(grad, job.layout, real), stored(image, job.layout, work.dtype), *rows
        out = np.full_like(rows[0], np.nan)
        return Call(
            lambda: roikit.crop_and_resize_backward_boxes(*arrays, layout=job.layout, out=out),
            lambda: out,
            rounding=ROUNDING.get(real, 0),
        )
    return pooling_call(
        job,
        lambda image, size, **rest: roikit.crop_and_resize(image, *rows, size, **rest),
        lambda grad, shape, **rest: roikit.crop_and_resize_backward(grad, *rows, shape, **rest),
    )


def tensorflow(job: Job, threads: int = CORES) -> Call | None:
    import tensorflow as tf

    if job.layout != "NHWC":
        return None
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    work, image, rois, grad = inputs(job.row)
    image = tf.constant(stored(image, "NHWC", "uint8" if work.dtype == "uint8" else "float32"))
    grad = tf.constant(stored(grad, "NHWC"))
    rows = dict(zip(["boxes", "box_ind"], map(tf.constant, crop_rows(work, rois))))
    size, shape, latest = tf.constant(work.bins), tf.shape(image), [None]

    def run() -> None:
        ops, latest[0] = tf.raw_ops, None  # Freed first, so that its memory can be reused.
        if job.direction == "forward":
            latest[0] = ops.CropAndResize(image=image, crop_size=size, **rows)
        elif job.direction == "boxes":
            latest[0] = ops.CropAndResizeGradBoxes(grads=grad, image=image, **rows)
        else:
            latest[0] = ops.CropAndResizeGradImage(
                grads=grad, image_size=shape, T=tf.float32, **rows
            )

    def result() -> np.ndarray:
        return latest[0].numpy() if job.direction == "boxes" else as_nchw(latest[0].numpy(), "NHWC")

    # Its threads race to add to the gradient where boxes overlap, and lose some of the sums.
    racy = job.direction == "backward" and threads > 1
    return Call(run, None if racy else result, tf.__version__)
