"""`make demo`: roikit beside MXNet's own ROIAlign, inside MXNet, on the `box` workload."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np

import roikit.mxnet
import workloads

WORK = workloads.ROI_ALIGN["box"]
TOLERANCE = 1e-4  # Of the largest magnitude.
REPEATS = 3


def measure(operator: Callable[..., Any]) -> tuple[list[np.ndarray], np.ndarray]:
    """The output and the gradient, and the best time for each in milliseconds."""
    data, rois = map(mx.nd.array, workloads.pooling_inputs(WORK))
    shape = (WORK.num_rois, WORK.shape[1], WORK.pooled, WORK.pooled)
    grad = mx.nd.array(np.random.default_rng(1).standard_normal(shape, dtype=np.float32))
    data.attach_grad()
    times = []
    for _ in range(REPEATS):
        mx.nd.waitall()
        marks = [time.perf_counter()]
        with mx.autograd.record():
            output = operator(
                data,
                rois,
                pooled_size=shape[2:],
                spatial_scale=WORK.spatial_scale,
                sample_ratio=WORK.sampling_ratio,
            )
        mx.nd.waitall()
        marks.append(time.perf_counter())
        output.backward(grad)
        mx.nd.waitall()
        times.append(np.diff([*marks, time.perf_counter()]))
    return [output.asnumpy(), data.grad.asnumpy()], 1e3 * np.min(times, axis=0)


def main() -> None:
    print("roikit {version}, {isa}, {threads} threads".format(**roikit.info()), end=", ")
    print(f"in MXNet {mx.__version__}")
    print(f"{WORK.num_rois} boxes to {WORK.pooled}x{WORK.pooled} from a {WORK.shape} map\n")
    ours, our_times = measure(roikit.mxnet.ROIAlign)
    theirs, their_times = measure(mx.nd.contrib.ROIAlign)
    print(f"{'':8} {'MXNet':>10} {'roikit':>10} {'speed-up':>9} {'largest difference':>19}")
    agree = True
    for i, direction in enumerate(["forward", "backward"]):
        difference = np.abs(ours[i] - theirs[i]).max()
        agree &= difference <= TOLERANCE * np.abs(theirs[i]).max()
        print(
            f"{direction:8} {their_times[i]:7.1f} ms {our_times[i]:7.1f} ms"
            f" {their_times[i] / our_times[i]:8.1f}x {difference:19.1e}"
        )
    if not agree:
        sys.exit("the results differ by more than the tolerance")


if __name__ == "__main__":
    main()
