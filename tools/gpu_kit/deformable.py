"""The GPU kit's rows for deformable convolution and pooling."""

from __future__ import annotations

import ctypes as c
from collections.abc import Iterator
from functools import partial
from types import MappingProxyType
from typing import Any

import torch

import workloads
from harness import (
    DTYPES,
    Row,
    Tensors,
    call,
    in_halves,
    lend_map_copy,
    sampling_targets,
    sized,
    view,
    written,
)

TARGETS = {
    "centernet-16": (workloads.Conv((16, 64, 128, 128), 64, 1), in_halves(220, 820)),
    "res3-8": (workloads.Conv((8, 128, 100, 152), 128, 1), in_halves(200, 720)),
    "res4-8": (workloads.Conv((8, 256, 50, 76), 256, 1), in_halves(125, 430)),
    "video": (workloads.Conv((1, 128, 180, 320), 64, 16), in_halves(300, 1200)),
}


class Convolution:
    """Inputs are in the order of the C function's arguments, as are their gradients."""

    # A GPU rounds the columns of halves, and the CPU does not.
    tolerances = MappingProxyType({torch.float16: 2e-3, torch.bfloat16: 1.6e-2})

    def __init__(self, work: workloads.Conv) -> None:
        data, offset, mask, weight, bias = map(torch.from_numpy, workloads.conv_inputs(work))
        self.work, self.inputs = work, [data, offset, weight, bias, mask]
        self.grad = torch.randn(work.shape[0], work.out_channels, *work.shape[2:])

    def ours(self, inputs: Tensors, grad: torch.Tensor | None, results: Tensors) -> Any:
        params, views, size = sized(*[1] * 6), list(map(view, inputs)), c.c_size_t()
        call("deform_conv2d_workspace_size", *views[:3], params, grad is not None, c.byref(size))
        workspace = torch.empty(size.value, dtype=torch.uint8, device=inputs[0].device)
        arguments = (*views, params, *written(results))

        def run() -> None:
            options = sized(0, workspace.data_ptr(), size.value)
            if grad is None:
                call("deform_conv2d", *arguments, options)
            else:
                call("deform_conv2d_backward", view(grad), *arguments, options)

        return run

    def torchvision(self, inputs: Tensors, grad: torch.Tensor | None) -> Any:
        return partial(self.theirs, inputs, grad)

    def theirs(self, inputs: Tensors, grad: torch.Tensor | None) -> Tensors:
        (data, offset, weight, bias, mask), ops = inputs, torch.ops.torchvision
        arguments = (data, weight, offset, mask, bias, *[1] * 7, self.work.offset_groups, True)
        if grad is None:
            return [ops.deform_conv2d(*arguments)]
        data, weight, offset, mask, bias = ops._deform_conv2d_backward(grad, *arguments)
        return [data, offset, weight, bias, mask]


class Pooling:
    """With four samples along a bin's side. torchvision has no such operator."""

    def __init__(self, work: workloads.Pooling) -> None:
        data, self.rois = map(torch.from_numpy, workloads.pooling_inputs(work))
        bins = (work.pooled, work.pooled)
        self.inputs = [data, torch.randn(work.num_rois, 2, *bins)]
        self.grad = torch.randn(work.num_rois, work.shape[1], *bins)
        self.params = sized(*bins, float(work.spatial_scale), 0, 1, 0, 4, 0.1)

    def ours(self, inputs: Tensors, grad: torch.Tensor | None, results: Tensors) -> Any:
        rois = self.rois.to(inputs[0].device)
        options, workspace = lend_map_copy(inputs[0], self.grad)

        def run(alive: Any = workspace) -> None:
            arguments = (view(inputs[0]), view(rois), view(inputs[1]), self.params)
            if grad is None:
                call("deform_psroi_pool", *arguments, *written(results), options)
            else:
                grads = (*written(results[:1]), None, 0, *written(results[1:]))
                call("deform_psroi_pool_backward", view(grad), *arguments, *grads, options)

        return run


def rows(small: bool) -> Iterator[Row]:
    plain = {name: (conv, ()) for name, conv in workloads.DEFORM_CONV.items()}
    for name, (conv, targets) in {**plain, **TARGETS}.items():
        if small:
            conv = conv._replace(shape=(conv.shape[0], 16, 9, 11), out_channels=6)
        dtypes = (torch.float16,) if targets else DTYPES
        yield Row(f"conv {name}", partial(Convolution, conv), dtypes=dtypes, targets=targets)
    for name in workloads.DEFORM_POOL:
        pool = workloads.ROI_ALIGN[name]
        if small:
            pool = pool._replace(shape=(1, 8, *pool.shape[2:]), num_rois=8)
        yield Row(f"pool {name}", partial(Pooling, pool), targets=sampling_targets())
