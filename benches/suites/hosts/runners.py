"""roikit's ROIAlign through each host, the bare C call, and each host's allocation of a result."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from harness.measure import Call, Job
from suites.roi_align import runners as peers
from suites.roi_align.runners import as_nchw, blank, inputs, stored


def settings(job: Job) -> tuple[tuple[int, int], float, int]:
    work = inputs(job.row).work
    return (work.pooled, work.pooled), work.spatial_scale, work.sampling_ratio


def result_shape(job: Job) -> tuple[int, ...]:
    _, data, _, grad = inputs(job.row)
    shape = (grad if job.direction == "forward" else data).shape
    return tuple(shape["NCHW".index(axis)] for axis in job.layout)


def bare(job: Job) -> Call:
    """One C function, on arguments that are ready and buffers that start on a cache line."""
    from roikit._ffi import ffi
    from roikit._library import check, lib
    from roikit._roi_align import ROI_ALIGN
    from roikit._tensor import as_input, layout_axes

    _, data, rois, grad = inputs(job.row)
    forward = job.direction == "forward"
    out = blank(grad if forward else data, job.layout)
    arrays = stored(data if forward else grad, job.layout), rois, out
    source, boxes, target = (as_input(a, "", layout_axes(job.layout)) for a in arrays)
    params, null, write = ROI_ALIGN.params(settings(job)), ffi.NULL, lib.ROIKIT_WRITE

    def run() -> None:
        if forward:
            check(lib.roikit_roi_align(source.c, boxes.c, params, target.c, write, null))
        else:
            grads = target.c, write, null, write
            check(lib.roikit_roi_align_backward(source.c, null, boxes.c, params, *grads, null))

    return Call(run, lambda: as_nchw(out, job.layout))


def allocation(job: Job, package: str, fresh: bool) -> Call:
    """Fills a `fresh` result or an old one: the difference is the allocation and its faults."""
    module = __import__(package)
    empty = functools.partial(getattr(module, "nd", module).empty, result_shape(job))
    if package == "numpy":
        empty = functools.partial(empty, np.float32)
    latest = [empty()]

    def run() -> None:
        if fresh:
            latest[0] = empty()
        latest[0][:] = 1
        if package == "mxnet":
            module.nd.waitall()

    return Call(run, None)


def gradient_copy(job: Job) -> Call | None:
    """MXNet's executor copies the output's gradient before any operator runs."""
    import mxnet as mx

    if job.direction == "forward":
        return None
    source, target = (mx.nd.array(inputs(job.row).grad) for _ in range(2))
    return Call(lambda: source.copyto(target).wait_to_read(), None)


def keeping(function: Any, result: Any) -> Call:
    """Calls `function`; `result` reads its latest value."""
    latest = [None]
    return Call(lambda: latest.__setitem__(0, function()), lambda: result(latest[0]))


def numpy(job: Job) -> Call:
    import roikit

    _, data, rois, grad = inputs(job.row)
    pooled, *rest = settings(job)
    if job.direction == "forward":
        arguments = roikit.roi_align, stored(data, job.layout), rois, pooled
    else:
        arguments = roikit.roi_align_backward, stored(grad, job.layout), rois, result_shape(job)
    function = functools.partial(*arguments, *rest, layout=job.layout)
    return keeping(function, lambda out: as_nchw(out, job.layout))


def operator(mobula: bool) -> Any:
    import roikit

    if not mobula:
        return roikit.mxnet.ROIAlign
    roikit.mobula.load()
    return __import__("mobula").op.ROIAlign


def mxnet_symbol(job: Job, mobula: bool) -> Call | None:
    return peers.mxnet(job, operator(mobula))


def mxnet_bare(job: Job) -> Call | None:
    """Without the guards that `roikit.mxnet.ROIAlign` puts on its inputs, as for inference."""
    import mxnet as mx

    import roikit.mxnet

    if job.direction != "forward":
        return None
    roikit.mxnet.load()
    params = dict(zip(["pooled_size", "spatial_scale", "sampling_ratio"], settings(job)))
    return peers.mxnet(job, lambda data, rois, *_: mx.sym.roikit_ROIAlign(data, rois, **params))


def mxnet_ndarray(job: Job, mobula: bool) -> Call:
    import mxnet as mx

    data, rois, grad = map(mx.nd.array, inputs(job.row)[1:])
    data.attach_grad()

    def forward() -> Any:
        with mx.autograd.record():
            output = operator(mobula)(data, rois, *settings(job))
        mx.nd.waitall()
        return output

    def backward(output: Any) -> Any:
        output.backward(grad, retain_graph=True)
        mx.nd.waitall()
        return data.grad

    function = forward if job.direction == "forward" else functools.partial(backward, forward())
    return keeping(function, lambda array: array.asnumpy())


def gluon(job: Job) -> Call:
    """MXNet's own operator in a hybridized block. The forward pass is inference."""
    import mxnet as mx

    import roikit.mxnet

    roikit.mxnet.install()
    data, rois, grad = map(mx.nd.array, inputs(job.row)[1:])
    block = mx.gluon.nn.HybridLambda(lambda F, *given: F.contrib.ROIAlign(*given, *settings(job)))
    block.hybridize()

    def forward() -> Any:
        output = block(data, rois)
        mx.nd.waitall()
        return output

    if job.direction == "forward":
        return keeping(forward, lambda array: array.asnumpy())
    data.attach_grad()
    with mx.autograd.record():
        output = forward()

    def backward() -> Any:
        output.backward(grad, retain_graph=True)
        mx.nd.waitall()
        return data.grad

    return keeping(backward, lambda array: array.asnumpy())


def caffe2(job: Job) -> Call | None:
    import roikit.caffe2

    roikit.caffe2.load()
    return peers.caffe2(job, roikit.caffe2.ENGINE)


def mobula_numpy(job: Job) -> Call:
    _, data, rois, grad = inputs(job.row)
    instance = operator(True)[np.ndarray](*settings(job))
    instance(data, rois)
    if job.direction == "forward":
        return keeping(lambda: instance(data, rois), np.asarray)
    return keeping(lambda: instance.backward(grad)[0], np.asarray)


def mobula_torch(job: Job) -> Call:
    import torch

    data, rois, grad = (torch.tensor(array) for array in inputs(job.row)[1:])
    function = functools.partial(operator(True), data.requires_grad_(), rois, *settings(job))
    if job.direction == "backward":
        output = function()
        return keeping(lambda: torch.autograd.grad(output, data, grad, True)[0], np.asarray)
    return keeping(function, lambda tensor: tensor.detach().numpy())
