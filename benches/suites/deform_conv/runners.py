"""Deformable convolution in roikit and in each peer. Backward computes all five gradients."""

from __future__ import annotations

import functools
from typing import Any, Iterable, NamedTuple

import numpy as np

from harness.measure import CORES, Call, Job
from harness.runtimes import OPENVINO_CONFIG, import_openvino, onnx_call
from random_workloads import random_conv
from suites.roi_align.runners import ROUNDING
from workloads import DEFORM_CONV, ODD_DEFORM_CONV, TENFOLD_CONV, Conv, conv_inputs

NAMES = ("data", "offset", "weight", "bias", "mask")
ONES = [1, 1]


class Inputs(NamedTuple):
    arrays: dict[str, np.ndarray]  # In the order of NAMES, which is torchvision's.
    grad: np.ndarray
    work: Conv

    @property
    def padding(self) -> int:
        return self.work.kernel // 2


@functools.lru_cache(maxsize=1)
def inputs(row: str) -> Inputs:
    work = {**DEFORM_CONV, **ODD_DEFORM_CONV, **TENFOLD_CONV}.get(row) or random_conv(row)
    data, offset, mask, weight, bias = conv_inputs(work)
    shape = (work.shape[0], work.out_channels, *work.shape[2:])
    grad = np.random.default_rng(1).standard_normal(shape, dtype=np.float32)
    # Peers compute halves in f32, but must sample at the same rounded offsets.
    real = np.promote_types(work.dtype, np.float32)
    *arrays, grad = (
        each.astype(work.dtype).astype(real) for each in (data, offset, weight, bias, mask, grad)
    )
    return Inputs(dict(zip(NAMES, arrays)), grad, work)


def joined(grads: Iterable[np.ndarray]) -> np.ndarray:
    """One array in which each gradient's error counts against its own magnitude.

    The scales are powers of two, so that a wrong factor is not scaled away unless it is one too;
    their exponents come last, to show that.
    """
    flat = [grad.ravel().astype(np.float32) for grad in grads]
    exponents = np.frexp([np.abs(grad).max() for grad in flat])[1]
    return np.concatenate([*map(np.ldexp, flat, -exponents), exponents / 64], dtype=np.float32)


def roikit(job: Job) -> Call:
    import roikit

    arrays, grad, work = inputs(job.row)
    arrays = {name: array.astype(work.dtype) for name, array in arrays.items()}
    grad = grad.astype(work.dtype)
    given = {**arrays, "padding": inputs(job.row).padding}
    version = "{version} ({isa})".format(**roikit.info())
    rounding = ROUNDING.get(work.dtype, 0)
    if job.direction == "forward":
        out = np.full_like(grad, np.nan)
        run = functools.partial(roikit.deform_conv2d, **given, out=out)
        return Call(run, lambda: out, version, rounding=rounding)
    grads = {name: np.full_like(array, np.nan) for name, array in arrays.items()}
    run = functools.partial(roikit.deform_conv2d_backward, grad, **given, out=grads)
    return Call(run, lambda: joined(grads.values()), version, rounding=rounding)


def torch_call(job: Job, operator: Any, names: Iterable[str], version: str) -> Call:
    import torch

    torch.set_num_threads(CORES)
    arrays, grad, _ = inputs(job.row)
    forward = job.direction == "forward"
    tensors = [torch.from_numpy(arrays[name]).requires_grad_(not forward) for name in names]
    latest = [None]
    output = None if forward else operator(*tensors)

    def run() -> None:
        if forward:
            latest[0] = operator(*tensors)
        else:
            source = torch.from_numpy(grad)
            latest[0] = torch.autograd.grad(output, tensors, source, retain_graph=True)

    def result() -> np.ndarray:
        return latest[0].numpy() if forward else joined(each.numpy() for each in latest[0])

    return Call(run, result, version)


def torchvision(job: Job) -> Call:
    import torchvision

    padding = inputs(job.row).padding

    def operator(*tensors: Any) -> Any:
        return torchvision.ops.deform_conv2d(*tensors[:4], padding=padding, mask=tensors[4])

    return torch_call(job, operator, NAMES, torchvision.__version__)


def ordinary(job: Job) -> Call:
    """PyTorch's convolution without offsets: the same products, and another result."""
    import torch

    given = inputs(job.row)
    operator = functools.partial(
        torch.nn.functional.conv2d, padding=given.padding, groups=given.work.groups
    )
    call = torch_call(job, operator, ("data", "weight", "bias"), torch.__version__)
    return call._replace(result=None)


def grid_sample(job: Job) -> Call | None:
    """A depthwise convolution by `grid_sample`, which is how DCNv3 runs without its CUDA kernel."""
    import torch

    work = inputs(job.row).work
    images, channels, height, width = work.shape
    if (work.groups, work.out_channels, work.kernel) != (channels, channels, 3):
        return None
    batch = images * work.offset_groups
    steps = torch.arange(-1.0, 2.0)
    rows = torch.arange(height)[:, None] + steps.repeat_interleave(3)[:, None, None]
    columns = torch.arange(width) + steps.repeat(3)[:, None, None]

    def operator(data: Any, offset: Any, weight: Any, bias: Any, mask: Any) -> Any:
        y, x = offset.view(batch, 9, 2, height, width).unbind(2)
        grid = [(2 * (x + columns) + 1) / width - 1, (2 * (y + rows) + 1) / height - 1]
        samples = torch.nn.functional.grid_sample(
            data.view(batch, -1, height, width),
            torch.stack(grid, -1).view(batch, 9, -1, 2),
            align_corners=False,
        )
        masked = (samples * mask.view(batch, 1, 9, -1)).view(images, channels, 9, -1)
        output = weight.view(channels, 1, 9) @ masked
        return output.view(work.shape) + bias[:, None, None]

    call = torch_call(job, operator, NAMES, torch.__version__)
    # Normalising a coordinate can round it across a pixel, where the offset's gradient jumps.
    return call if job.direction == "forward" else call._replace(result=None)


def onnxruntime(job: Job, plugin: bool = False) -> Call | None:
    if job.direction != "forward" or inputs(job.row).work.dtype == "float64":
        return None
    arrays, grad, work = inputs(job.row)
    feed = {name: arrays[name] for name in ("data", "weight", "offset", "bias", "mask")}
    attributes = {
        "pads": [inputs(job.row).padding] * 4,
        "group": work.groups,
        "offset_group": work.offset_groups,
    }
    return onnx_call("DeformConv", 19, feed, grad, attributes, ("weight", "bias"), plugin)


def openvino(job: Job) -> Call | None:
    if job.direction != "forward" or inputs(job.row).work.dtype == "float64":
        return None
    ov = import_openvino()
    ops = ov.opset13
    arrays, _, work = inputs(job.row)
    feed = [arrays[name] for name in ("data", "offset", "mask")]
    data, offset, mask = sources = [ops.parameter(array.shape, array.dtype) for array in feed]
    pads = [inputs(job.row).padding] * 2
    unbiased = ops.deformable_convolution(
        *(data, offset, ops.constant(arrays["weight"]), ONES, pads, pads, ONES, mask),
        group=work.groups,
        deformable_group=work.offset_groups,
        bilinear_interpolation_pad=True,
    )
    output = ops.add(unbiased, ops.constant(arrays["bias"][None, :, None, None]))
    model = ov.Core().compile_model(ov.Model([output], sources), "CPU", OPENVINO_CONFIG)
    request = model.create_infer_request()
    run = functools.partial(request.infer, feed, share_inputs=True, share_outputs=True)
    return Call(run, lambda: request.get_output_tensor().data, ov.__version__.split("-")[0])
