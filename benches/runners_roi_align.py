"""ROIAlign in roikit and in each peer. Each imports its own library, in its own environment."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

import limit
from measure import CORES, Call, Job
from runtimes import OPENVINO_CONFIG, import_openvino, mxnet_run, onnx_call
from workloads import ROI_ALIGN, SWEEP, Pooling, pooling_inputs


class Inputs(NamedTuple):
    work: Pooling
    data: np.ndarray
    rois: np.ndarray
    grad: np.ndarray


@functools.lru_cache(maxsize=1)
def inputs(row: str) -> Inputs:
    work = {**ROI_ALIGN, **SWEEP}[row]
    shape = (work.num_rois, work.shape[1], work.pooled, work.pooled)
    grad = np.random.default_rng(1).standard_normal(shape, dtype=np.float32)
    return Inputs(work, *pooling_inputs(work), grad)


def stored(array: np.ndarray, layout: str, dtype: Any = np.float32) -> np.ndarray:
    """A copy that starts on a cache line, as every framework's own tensors do."""
    array = array.transpose(0, 2, 3, 1) if layout == "NHWC" else array
    copy = np.ndarray(array.shape, dtype, limit.lines(array.size * np.dtype(dtype).itemsize).data)
    copy[...] = array
    return copy


def blank(like: np.ndarray, layout: str, dtype: Any = np.float32) -> np.ndarray:
    """An output that no reference matches until all of it is written."""
    return stored(np.broadcast_to(np.float32("nan"), like.shape), layout, dtype)


def as_nchw(array: np.ndarray, layout: str) -> np.ndarray:
    return array.transpose(0, 3, 1, 2) if layout == "NHWC" else array


def memory_limit(job: Job) -> Call:
    _, data, _, grad = inputs(job.row)
    source, target = (data, grad) if job.direction == "forward" else (grad, data)
    return limit.read_and_write(source.nbytes, target.nbytes)


def roikit(job: Job, dtype: Any = None) -> Call:
    import roikit

    if dtype == "bfloat16":
        from ml_dtypes import bfloat16 as dtype
    work, data, rois, grad = inputs(job.row)
    forward, dtype = job.direction == "forward", dtype or work.dtype
    source = stored(data if forward else grad, job.layout, dtype)
    out = blank(grad if forward else data, job.layout, dtype)
    run = functools.partial(
        roikit.roi_align if forward else roikit.roi_align_backward,
        *(source, rois, (work.pooled, work.pooled) if forward else out.shape),
        *(work.spatial_scale, work.sampling_ratio),
        layout=job.layout,
        out=out,
    )
    version = "{version} ({isa})".format(**roikit.info())
    return Call(run, lambda: as_nchw(out, job.layout).astype(np.float32, copy=False), version)


def torchvision(job: Job) -> Call | None:
    import torch
    import torchvision

    if job.layout != "NCHW":
        return None
    torch.set_num_threads(CORES)
    work, *arrays = inputs(job.row)
    # Its halves round the boxes too, so it stays in f32 for them.
    dtype = np.promote_types(work.dtype, np.float32)
    data, rois, grad = (torch.from_numpy(array.astype(dtype, copy=False)) for array in arrays)
    bins = (work.spatial_scale, work.pooled, work.pooled)
    latest = [None]

    def run() -> None:
        ops, ratio = torch.ops.torchvision, work.sampling_ratio
        if job.direction == "forward":
            latest[0] = ops.roi_align(data, rois, *bins, ratio, False)
        else:
            latest[0] = ops._roi_align_backward(grad, rois, *bins, *work.shape, ratio, False)

    return Call(run, lambda: latest[0].numpy(), torchvision.__version__)


def onnxruntime(job: Job, mode: str = "avg") -> Call | None:
    if (job.direction, job.layout) != ("forward", "NCHW"):
        return None
    work, data, rois, grad = inputs(job.row)
    feed = {"data": data, "boxes": rois[:, 1:].copy(), "images": rois[:, 0].astype(np.int64)}
    attributes = {
        "mode": mode,
        "output_height": work.pooled,
        "output_width": work.pooled,
        "spatial_scale": work.spatial_scale,
        "sampling_ratio": work.sampling_ratio,
        "coordinate_transformation_mode": "output_half_pixel",
    }
    return onnx_call("RoiAlign", 16, feed, grad, attributes)


def mxnet(job: Job, operator: Any = None) -> Call | None:
    """The built-in operator, or else `operator`."""
    import mxnet as mx

    if job.layout != "NCHW":
        return None
    work, data, rois, grad = inputs(job.row)
    symbol = (operator or mx.sym.contrib.ROIAlign)(
        mx.sym.var("data"),
        mx.sym.var("rois"),
        *((work.pooled, work.pooled), work.spatial_scale, work.sampling_ratio),
    )
    run, results = mxnet_run(job, symbol, [data, rois], grad)
    return Call(run, lambda: results()[0], mx.__version__)


def caffe2(job: Job, engine: str = "", rotated: np.ndarray | None = None) -> Call | None:
    import torch
    from caffe2.python import core, workspace

    # The built-in gradient ignores `order`.
    if (job.direction, job.layout, engine) == ("backward", "NHWC", ""):
        return None
    torch.set_num_threads(CORES)
    work, data, rois, grad = inputs(job.row)
    workspace.ResetWorkspace()
    feed = {"data": stored(data, job.layout), "rois": rois if rotated is None else rotated}
    if job.direction == "backward":
        feed["grad"] = stored(grad, job.layout)
    for name, array in feed.items():
        workspace.FeedBlob(name, array)
    net = core.Net("roi_align")
    op = "RoIAlign" if rotated is None else "RoIAlignRotated"
    getattr(net, op if job.direction == "forward" else f"{op}Gradient")(
        list(feed),
        "out",
        engine=engine,
        order=job.layout,
        pooled_h=work.pooled,
        pooled_w=work.pooled,
        spatial_scale=work.spatial_scale,
        sampling_ratio=work.sampling_ratio,
    )
    workspace.CreateNet(net)
    return Call(
        lambda: workspace.RunNet(net.Name()),
        lambda: as_nchw(workspace.FetchBlob("out"), job.layout),
        torch.__version__,
    )


def openvino(job: Job) -> Call | None:
    """Its NHWC kernel runs only between convolutions, so the time is read from its profiler."""
    if job.direction != "forward":
        return None
    ov = import_openvino()
    ops = ov.opset13
    work, data, rois, _ = inputs(job.row)
    feed = [data, rois[:, 1:].copy(), rois[:, 0].astype(np.int32)]
    sources = [ops.parameter(array.shape, array.dtype) for array in feed]
    identity = np.eye(work.shape[1], dtype=np.float32)[:, :, None, None]

    def wrap(node: Any) -> Any:
        if job.layout == "NCHW":
            return node
        return ops.convolution(node, ops.constant(identity), [1, 1], [0, 0], [0, 0], [1, 1])

    pooled = ops.roi_align(
        *(wrap(sources[0]), *sources[1:], work.pooled, work.pooled),
        *(work.sampling_ratio, work.spatial_scale, "avg", "asymmetric"),
    )
    config = {**OPENVINO_CONFIG, "PERF_COUNT": True}
    model = ov.Core().compile_model(ov.Model([wrap(pooled)], sources), "CPU", config)
    facts = (op.get_rt_info() for op in model.get_runtime_model().get_ops())
    kernel = next(fact for fact in facts if fact["layerType"].astype(str) == "ROIAlign")
    if kernel["outputLayouts"].astype(str) != {"NCHW": "abcd", "NHWC": "acdb"}[job.layout]:
        return None
    request = model.create_infer_request()
    totals = [0.0]

    def run() -> float:
        request.infer(feed, share_inputs=True, share_outputs=True)
        node = next(node for node in request.profiling_info if node.node_type == "ROIAlign")
        # The counter is a mean over all calls so far, rounded down to a microsecond.
        totals.append(node.real_time.total_seconds() * len(totals))
        return totals[-1] - totals[-2]

    version = ov.__version__.split("-")[0]
    return Call(run, lambda: request.get_output_tensor().data, version, self_timed=True)
