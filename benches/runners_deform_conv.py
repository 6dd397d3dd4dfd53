"""Deformable convolution in roikit and in each peer. Backward computes all five gradients."""

from __future__ import annotations

import functools
from typing import Any, Iterable, NamedTuple

import numpy as np

from measure import CORES, Call, Job
from runtimes import OPENVINO_CONFIG, import_openvino, onnx_call
from workloads import DEFORM_CONV, conv_inputs

NAMES = ("data", "offset", "weight", "bias", "mask")
ONES = [1, 1]


class Inputs(NamedTuple):
    arrays: dict[str, np.ndarray]  # In the order of NAMES, which is torchvision's.
    grad: np.ndarray
    offset_groups: int


@functools.lru_cache(maxsize=1)
def inputs(row: str) -> Inputs:
    work = DEFORM_CONV[row]
    data, offset, mask, weight, bias = conv_inputs(work)
    shape = (work.shape[0], work.out_channels, *work.shape[2:])
    grad = np.random.default_rng(1).standard_normal(shape, dtype=np.float32)
    return Inputs(dict(zip(NAMES, (data, offset, weight, bias, mask))), grad, work.offset_groups)


def joined(grads: Iterable[np.ndarray]) -> np.ndarray:
    """One array in which each gradient's error counts against its own magnitude.

    The scales are powers of two, so that a wrong factor is not scaled away unless it is one too;
    their exponents come last, to show that.
    """
    flat = [grad.ravel() for grad in grads]
    exponents = np.frexp([np.abs(grad).max() for grad in flat])[1]
    return np.concatenate([*map(np.ldexp, flat, -exponents), exponents / 64], dtype=np.float32)


def roikit(job: Job) -> Call:
    import roikit

    arrays, grad, _ = inputs(job.row)
    version = "{version} ({isa})".format(**roikit.info())
    if job.direction == "forward":
        out = np.full_like(grad, np.nan)
        return Call(
            lambda: roikit.deform_conv2d(**arrays, padding=1, out=out), lambda: out, version
        )
    grads = {name: np.full_like(array, np.nan) for name, array in arrays.items()}
    run = functools.partial(roikit.deform_conv2d_backward, grad, **arrays, padding=1, out=grads)
    return Call(run, lambda: joined(grads.values()), version)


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

    def operator(*tensors: Any) -> Any:
        return torchvision.ops.deform_conv2d(*tensors[:4], padding=1, mask=tensors[4])

    return torch_call(job, operator, NAMES, torchvision.__version__)


def ordinary(job: Job) -> Call:
    """PyTorch's convolution without offsets: the same products, and another result."""
    import torch

    operator = functools.partial(torch.nn.functional.conv2d, padding=1)
    call = torch_call(job, operator, ("data", "weight", "bias"), torch.__version__)
    return call._replace(result=None)


def onnxruntime(job: Job) -> Call | None:
    if job.direction != "forward":
        return None
    arrays, grad, offset_groups = inputs(job.row)
    feed = {name: arrays[name] for name in ("data", "weight", "offset", "bias", "mask")}
    attributes = {"pads": ONES * 2, "offset_group": offset_groups}
    return onnx_call("DeformConv", 19, feed, grad, attributes, constants=("weight", "bias"))


def openvino(job: Job) -> Call | None:
    if job.direction != "forward":
        return None
    ov = import_openvino()
    ops = ov.opset13
    arrays, _, offset_groups = inputs(job.row)
    feed = [arrays[name] for name in ("data", "offset", "mask")]
    data, offset, mask = sources = [ops.parameter(array.shape, array.dtype) for array in feed]
    unbiased = ops.deformable_convolution(
        *(data, offset, ops.constant(arrays["weight"]), ONES, ONES, ONES, ONES, mask),
        deformable_group=offset_groups,
        bilinear_interpolation_pad=True,
    )
    output = ops.add(unbiased, ops.constant(arrays["bias"][None, :, None, None]))
    model = ov.Core().compile_model(ov.Model([output], sources), "CPU", OPENVINO_CONFIG)
    request = model.create_infer_request()
    run = functools.partial(request.infer, feed, share_inputs=True, share_outputs=True)
    return Call(run, lambda: request.get_output_tensor().data, ov.__version__.split("-")[0])
