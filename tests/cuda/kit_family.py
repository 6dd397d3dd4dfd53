"""The GPU kit's rows for pyramids, crops, maxima, rotated boxes and the gradient of boxes."""

from __future__ import annotations

import ctypes as c
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from kit_common import Problem, Tensors, call, report, sized, view, written

import workloads

SKIPPED = (None, 0)


class Pooling:
    """For C functions that take a map and rows, and give gradients for the map and the boxes."""

    name = "roi_align"
    params: bytes

    def __init__(self, work: workloads.Pooling) -> None:
        data, rois = map(torch.from_numpy, workloads.pooling_inputs(work))
        # The rows are the inputs that have no gradient, and keep their dtype.
        self.inputs, self.rows = [data], [rois]
        self.bins = (work.pooled, work.pooled)
        self.sampling = (*self.bins, float(work.spatial_scale), work.sampling_ratio)
        # Small enough that a box's gradient does not overflow float16.
        self.grad = torch.randn(work.num_rois, work.shape[1], *self.bins) / 64

    def sources(self, tensors: Tensors) -> list[Any]:
        return list(map(view, tensors))

    def gradients(self, results: Tensors) -> list[Any]:
        return [*written(results), *SKIPPED][:4]

    def ours(self, inputs: Tensors, grad: torch.Tensor | None, results: Tensors) -> Any:
        tensors = [*inputs, *(rows.to(inputs[0].device) for rows in self.rows)]
        arguments = (*self.sources(tensors), self.params)
        if grad is None:
            run = partial(call, self.name, *arguments, *written(results), None)
        else:
            name = f"{self.name}_backward"
            run = partial(call, name, view(grad), *arguments, *self.gradients(results), None)
        return lambda alive=tensors: run()


class Maximum(Pooling):
    """Whole numbers at quarter pixels add up exactly, so no rounding decides which sample wins."""

    def __init__(self, work: workloads.Pooling, mode: int) -> None:
        super().__init__(work)
        self.inputs[0] = (self.inputs[0] * 30).round()
        rois, step = self.rows[0], work.pooled / work.spatial_scale
        rois[:, 1:] = (rois[:, 1:] / step).round() * step
        self.params = sized(*self.sampling, 0, mode)


class MovingBoxes(Pooling):
    def __init__(self, work: workloads.Pooling) -> None:
        super().__init__(work)
        self.inputs.append(self.rows.pop())
        # `mode` and `rois_gradient` are the halves of the last field.
        self.params = sized(*self.sampling, 0, 1 << 32)


class Rotated(Pooling):
    name = "roi_align_rotated"

    def __init__(self, work: workloads.Pooling) -> None:
        super().__init__(work)
        image, low, high = self.rows[0].split([1, 2, 2], 1)
        self.rows = [
            torch.cat([image, (low + high) / 2, high - low, 360 * torch.rand(image.shape)], 1)
        ]
        self.params = sized(*self.sampling, 0)


class Crop(Pooling):
    name = "crop_and_resize"

    def __init__(self, work: workloads.Pooling) -> None:
        super().__init__(work)
        rois, last = self.rows[0], torch.tensor(work.shape[2:] * 2) - 1
        self.inputs.append(rois[:, [2, 1, 4, 3]] * work.spatial_scale / last)
        self.rows = [rois[:, 0].int()]
        self.params = sized(*self.bins, 0.0, 0)


def listed(tensors: Tensors) -> Any:
    views = list(map(view, tensors))
    return (type(views[0]) * len(views))(*views)


class Pyramid(Pooling):
    name = "multi_scale_roi_align"

    def __init__(self, work: workloads.Pooling) -> None:
        super().__init__(work)
        (*outer, height, width), levels = work.shape, range(workloads.PYRAMID_LEVELS)
        self.inputs = [torch.randn(*outer, height >> k, width >> k) for k in levels]
        self.scales = (c.c_double * len(levels))(*(work.spatial_scale / 2**k for k in levels))
        scales = (c.addressof(self.scales), len(levels))
        self.params = sized(*scales, *self.bins, work.sampling_ratio, 224.0, 4)

    def sources(self, tensors: Tensors) -> list[Any]:
        return [listed(tensors[:-1]), view(tensors[-1]), None]

    def gradients(self, results: Tensors) -> list[Any]:
        return [listed(results), None, *SKIPPED]


def problems(small: bool) -> Iterator[tuple[str, Problem]]:
    def fitted(work: workloads.Pooling) -> workloads.Pooling:
        if not small:
            return work
        shape = (1, min(work.shape[1], 4), *work.shape[2:])
        return work._replace(shape=shape, num_rois=8, pooled=min(work.pooled, 14))

    box = fitted(workloads.ROI_ALIGN["box"])
    yield "pyramid", Pyramid(fitted(workloads.PYRAMID))
    for name in workloads.CROP_AND_RESIZE:
        yield f"crop {name}", Crop(fitted(workloads.ROI_ALIGN[name]))
    yield "max box", Maximum(box, 1)
    yield "onnx_max box", Maximum(box, 2)
    yield "rotated box", Rotated(box)
    yield "moving box", MovingBoxes(box)


def run(device: str) -> bool:
    return report("other forms", problems(small=device == "cpu"), device, has_peer=False)
