"""The GPU kit's rows for deformable convolution and pooling."""

from __future__ import annotations

import ctypes as c
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

import torch
from kit_common import DTYPES, LAYOUTS, agrees, call, microseconds, view

import workloads

Tensors = list[torch.Tensor]


def sized(*values: float) -> Any:
    """A sized struct of the C interface whose fields are all `int64_t` or `double`."""
    fields = [(c.c_int64 if isinstance(v, int) else c.c_double)(v) for v in values]
    return b"".join(map(bytes, [c.c_size_t(8 + 8 * len(fields)), *fields]))


def written(tensors: Tensors) -> list[Any]:
    return [each for tensor in tensors for each in (view(tensor), 0)]


class Convolution:
    """Inputs are in the order of the C function's arguments, as are their gradients."""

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

    def torchvision(self, inputs: Tensors, grad: torch.Tensor | None) -> Tensors:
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

        def run() -> None:
            arguments = (view(inputs[0]), view(rois), view(inputs[1]), self.params)
            if grad is None:
                call("deform_psroi_pool", *arguments, *written(results), None)
            else:
                grads = (*written(results[:1]), None, 0, *written(results[1:]))
                call("deform_psroi_pool_backward", view(grad), *arguments, *grads, None)

        return run


def place(
    problem: Convolution | Pooling, backward: bool, device: str, layout: str, dtype: torch.dtype
) -> tuple[Tensors, torch.Tensor | None, Tensors]:
    """The inputs, the output's gradient if `backward`, and results that are all NaN."""
    moved = (t.to(device, dtype) for t in [*problem.inputs, problem.grad])
    order = LAYOUTS[layout]
    *inputs, grad = (t.contiguous(memory_format=order) if t.dim() == 4 else t for t in moved)
    results = [torch.full_like(t, math.nan) for t in (inputs if backward else [grad])]
    return inputs, grad if backward else None, results


def check(problem: Convolution | Pooling, backward: bool, device: str) -> Iterator[str]:
    """The types and layouts in which the device differs from the CPU, or from itself."""

    def results(*where: Any) -> Tensors:
        tensors = place(problem, backward, *where)
        problem.ours(*tensors)()
        return tensors[2]

    for dtype, tolerance in DTYPES.items():
        wanted = results("cpu", "NCHW", dtype)
        for layout in LAYOUTS:
            runs = zip(wanted, *(results(device, layout, dtype) for _ in range(2)))
            if not all(agrees(a, cpu, tolerance) and torch.equal(a, b) for cpu, a, b in runs):
                yield f"{dtype} {layout}"


def problems(small: bool) -> Iterator[tuple[str, Convolution | Pooling]]:
    for name, conv in workloads.DEFORM_CONV.items():
        if small:
            conv = conv._replace(shape=(conv.shape[0], 8, 9, 11), out_channels=6)
        yield f"conv {name}", Convolution(conv)
    for name in workloads.DEFORM_POOL:
        pool = workloads.ROI_ALIGN[name]
        if small:
            pool = pool._replace(shape=(1, 8, *pool.shape[2:]), num_rois=8)
        yield f"pool {name}", Pooling(pool)


def run(device: str, has_peer: bool) -> bool:
    """Prints a row for each workload, direction and layout, and tells whether all were right."""
    good = True
    print(f"{'deformable, microseconds':32}    roikit  torchvision  speed-up")
    for name, problem in problems(small=device == "cpu"):
        for backward, direction in [(False, "forward"), (True, "backward")]:
            wrong = list(check(problem, backward, device))
            for layout in LAYOUTS:
                *sources, results = place(problem, backward, device, layout, torch.float32)
                ours = microseconds(problem.ours(*sources, results), device)
                row = f"{name:15}{direction:10}{layout:7}{ours:10.1f}"
                if has_peer and isinstance(problem, Convolution):
                    theirs: Callable[[], Tensors] = partial(problem.torchvision, *sources)
                    peer = microseconds(theirs, device)
                    row += f"{peer:13.1f}{peer / ours:9.2f}x"
                    # Only to know that both did the same work.
                    if not all(agrees(a, b, 1e-2) for a, b in zip(results, theirs())):
                        wrong.append("torchvision's result")
                print(row, flush=True)
            if wrong:
                good = False
                print(f"{name} {direction}: WRONG for", ", ".join(wrong))
    return good
