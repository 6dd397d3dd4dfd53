"""ROIAlign in roikit and in each peer. Each imports its own library, in its own environment."""

from __future__ import annotations

import functools
from collections import ChainMap
from typing import Any, Callable, NamedTuple

import numpy as np

from harness import limit
from harness.measure import CORES, Call, Job
from harness.runtimes import OPENVINO_CONFIG, import_openvino, mxnet_run, onnx_call
from random_workloads import random_pooling
from workloads import ODD_POOLING, ROI_ALIGN, SWEEP, TENFOLD_POOLING, Pooling, pooling_inputs

NAMED = dict(ChainMap(ROI_ALIGN, SWEEP, TENFOLD_POOLING, *ODD_POOLING.values()))
# Against an f32 reference, the rounding of the inputs counts as well as that of the result.
ROUNDING = {"float16": 2e-3, "bfloat16": 1.6e-2}


class Inputs(NamedTuple):
    work: Pooling
    data: np.ndarray
    rois: np.ndarray
    grad: np.ndarray


def work_of(row: str) -> Pooling:
    return NAMED.get(row) or random_pooling(row)


@functools.lru_cache(maxsize=1)
def inputs(row: str) -> Inputs:
    work = work_of(row)
    grad = np.random.default_rng(1).standard_normal(work.output_shape, dtype=np.float32)
    return Inputs(work, *pooling_inputs(work), grad)


def stored(
    array: np.ndarray, layout: str, dtype: Any = np.float32, past_line: int | None = None
) -> np.ndarray:
    """A copy as NumPy allocates it, or else one that starts so many bytes past a cache line."""
    array = array.transpose(0, 2, 3, 1) if layout == "NHWC" else array
    if past_line is None:
        return np.array(array, dtype, order="C")
    memory = limit.lines(array.size * np.dtype(dtype).itemsize + past_line)
    copy = np.ndarray(array.shape, dtype, memory.data, past_line)
    copy[...] = array
    return copy


def blank(
    like: np.ndarray, layout: str, dtype: Any = np.float32, past_line: int | None = None
) -> np.ndarray:
    """An output that no reference matches until all of it is written."""
    return stored(np.broadcast_to(np.float32("nan"), like.shape), layout, dtype, past_line)


def as_nchw(array: np.ndarray, layout: str) -> np.ndarray:
    return array.transpose(0, 3, 1, 2) if layout == "NHWC" else array


def pooling_call(
    job: Job, forward: Callable[..., Any], backward: Callable[..., Any], **changes: Any
) -> Call:
    """Each function takes the source, and then the pooled size or the shape of the map.

    `changes` are to the row's workload.
    """
    import ml_dtypes  # noqa: F401  It gives NumPy bfloat16.

    import roikit

    work, data, _, grad = inputs(job.row)
    work = work._replace(**changes)
    is_forward = job.direction == "forward"
    real = "float32" if work.dtype == "uint8" else work.dtype
    source, dtype = (data, work.dtype) if is_forward else (grad, real)
    source = stored(source, job.layout, dtype, work.past_line)
    out = blank(grad if is_forward else data, job.layout, real, work.past_line)
    function, size = (forward, work.bins) if is_forward else (backward, out.shape)
    return Call(
        lambda: function(source, size, layout=job.layout, out=out),
        lambda: as_nchw(out, job.layout).astype(np.float32, copy=False),
        "{version} ({isa})".format(**roikit.info()),
        rounding=ROUNDING.get(real, 0),
    )


def is_plain(work: Pooling) -> bool:
    """Whether a peer that has only ordinary ROIAlign in f32 is a fair one."""
    return work.dtype != "float64" and not work.position_sensitive


def memory_limit(job: Job) -> Call:
    _, data, _, grad = inputs(job.row)
    source, target = (data, grad) if job.direction == "forward" else (grad, data)
    return limit.read_and_write(source.nbytes, target.nbytes)


def roikit(job: Job, changes: dict[str, Any] | None = None) -> Call:
    import roikit

    work, _, rois, _ = inputs(job.row)
    settings = {
        "spatial_scale": work.spatial_scale,
        "sampling_ratio": work.sampling_ratio,
        "position_sensitive": work.position_sensitive,
        # As torchvision's position-sensitive operator is.
        "aligned": work.position_sensitive,
    }
    return pooling_call(
        job,
        lambda data, size, **rest: roikit.roi_align(data, rois, size, **settings, **rest),
        lambda grad, shape, **rest: roikit.roi_align_backward(
            grad, rois, shape, **settings, **rest
        ),
        **changes or {},
    )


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
    ops, ratio = torch.ops.torchvision, work.sampling_ratio
    bins = (work.spatial_scale, *work.bins)
    if not work.position_sensitive:
        forward = functools.partial(ops.roi_align, data, rois, *bins, ratio, False)
        backward = functools.partial(
            ops._roi_align_backward, grad, rois, *bins, *work.shape, ratio, False
        )
    else:
        channels = ops.ps_roi_align(data, rois, *bins, ratio)[1]
        backward = functools.partial(
            ops._ps_roi_align_backward, grad, rois, channels, *bins, ratio, *work.shape
        )

        def forward() -> Any:
            return ops.ps_roi_align(data, rois, *bins, ratio)[0]

    latest = [None]

    def run() -> None:
        latest[0] = None  # Freed first, so that its memory can be reused.
        latest[0] = forward() if job.direction == "forward" else backward()

    return Call(run, lambda: latest[0].numpy(), torchvision.__version__)


def onnxruntime(job: Job, mode: str = "avg", plugin: bool = False) -> Call | None:
    if (job.direction, job.layout) != ("forward", "NCHW") or not is_plain(work_of(job.row)):
        return None
    work, data, rois, grad = inputs(job.row)
    feed = {"data": data, "boxes": rois[:, 1:].copy(), "images": rois[:, 0].astype(np.int64)}
    attributes = {
        "mode": mode,
        "output_height": work.bins[0],
        "output_width": work.bins[1],
        "spatial_scale": work.spatial_scale,
        "sampling_ratio": work.sampling_ratio,
        "coordinate_transformation_mode": "output_half_pixel",
    }
    return onnx_call("RoiAlign", 16, feed, grad, attributes, plugin=plugin)


def mxnet(job: Job, operator: Any = None) -> Call | None:
    """The built-in operator, or else `operator`."""
    import mxnet as mx

    if job.layout != "NCHW" or not is_plain(work_of(job.row)):
        return None
    work, data, rois, grad = inputs(job.row)
    symbol = (operator or mx.sym.contrib.ROIAlign)(
        mx.sym.var("data"),
        mx.sym.var("rois"),
        *(work.bins, work.spatial_scale, work.sampling_ratio),
    )
    run, results = mxnet_run(job, symbol, [data, rois], grad)
    return Call(run, lambda: results()[0], mx.__version__)


def caffe2(job: Job, engine: str = "", rotated: np.ndarray | None = None) -> Call | None:
    import torch
    from caffe2.python import core, workspace

    # The built-in gradient ignores `order`.
    if (job.direction, job.layout, engine) == ("backward", "NHWC", ""):
        return None
    if not is_plain(work_of(job.row)):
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
        pooled_h=work.bins[0],
        pooled_w=work.bins[1],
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
    if job.direction != "forward" or not is_plain(work_of(job.row)):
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
        *(wrap(sources[0]), *sources[1:], *work.bins),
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
