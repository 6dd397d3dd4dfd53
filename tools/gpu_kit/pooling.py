"""The GPU kit's rows for ROIAlign and the other operators that pool without offsets."""

from __future__ import annotations

import ctypes as c
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import workloads
from harness import (
    BACKWARD,
    FORWARD,
    Row,
    Target,
    Tensors,
    Timing,
    call,
    lend_map_copy,
    sampling_targets,
    sized,
    view,
    written,
)

SKIPPED = (None, 0)
# Microseconds forward and backward: for halves in NHWC, and for any type up to float32 in NCHW.
HEADS = {
    "box": ((52, 110), (129, 150)),
    "mask": ((31, 35), (54, 50)),
    "c4": ((100, 200), (205, 239)),
    "train": ((56, 100), (180, 165)),
    "pyramid-8": ((190, 400), (689, 650)),
}
# torchvision's microseconds, in float32 and NCHW, where it has been close.
BEATS_TORCHVISION = {
    name: [Target(Timing(way, "NCHW", torch.float32), most) for way, most in limits.items()]
    for name, limits in {
        "few": {"forward": 12, "backward": 31},
        "rgb": {"forward": 64, "backward": 124},
        "deep": {"forward": 38},
        "small-map": {"backward": 77},
        "crowded": {"backward": 619},
    }.items()
}


def head_targets(name: str) -> Iterator[Target]:
    for direction, in_nhwc, in_nchw in zip(FORWARD + BACKWARD, *HEADS.get(name, [()])):
        floats = Timing(direction, dtype=torch.float32)
        yield Target(floats, 1.5 * in_nhwc)
        for dtype in (torch.float16, torch.bfloat16):
            yield Target(Timing(direction, dtype=dtype), in_nhwc)
            yield Target(Timing(direction, dtype=dtype), 1, floats)
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            yield Target(Timing(direction, "NCHW", dtype), in_nchw)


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
        options, workspace = lend_map_copy(inputs[0], self.grad)
        if grad is None:
            run = partial(call, self.name, *arguments, *written(results), options)
        else:
            name = f"{self.name}_backward"
            run = partial(call, name, view(grad), *arguments, *self.gradients(results), options)
        return lambda alive=(tensors, workspace): run()


class RoiAlign(Pooling):
    def __init__(self, work: workloads.Pooling) -> None:
        super().__init__(work)
        self.work, self.params = work, sized(*self.sampling, 0, 0)

    def torchvision(self, inputs: Tensors, grad: torch.Tensor | None) -> Any:
        work, ops = self.work, torch.ops.torchvision
        common = (self.rows[0].to(inputs[0].device), work.spatial_scale, *self.bins)
        sampling = (work.sampling_ratio, False)
        if grad is None:
            return lambda: [ops.roi_align(inputs[0], *common, *sampling)]
        return lambda: [ops._roi_align_backward(grad, *common, *work.shape, *sampling)]


class ZeroRows(RoiAlign):
    """Half of the rows are zeros, as when a detector pads its boxes to a fixed number."""

    def __init__(self, work: workloads.Pooling) -> None:
        super().__init__(work)
        self.rows[0][work.num_rois // 2 :] = 0


class Crowded(RoiAlign):
    """All the boxes are proposals for one object."""

    def __init__(self, work: workloads.Pooling) -> None:
        super().__init__(work)
        self.rows[0][:, 1:] = self.rows[0][0, 1:] + 2 * torch.randn(work.num_rois, 4)


class Maximum(Pooling):
    """Whole numbers at quarter pixels add up exactly, so no rounding decides which sample wins."""

    def __init__(self, work: workloads.Pooling, mode: int) -> None:
        super().__init__(work)
        self.inputs[0] = (self.inputs[0] * 30).round()
        rois, step = self.rows[0], work.pooled / work.spatial_scale
        rois[:, 1:] = (rois[:, 1:] / step).round() * step
        self.params = sized(*self.sampling, 0, mode)


class BoxGradient(Pooling):
    def __init__(self, work: workloads.Pooling) -> None:
        super().__init__(work)
        self.inputs.append(self.rows.pop())
        # `mode` and `rois_gradient` are the halves of the last field.
        self.params = sized(*self.sampling, 0, 1 << 32)

    def gradients(self, results: Tensors) -> list[Any]:
        """The map's is skipped, and so is zeroed here for the comparison."""
        results[0].zero_()
        return [*SKIPPED, *written(results[1:])]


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


class CropImage(Crop):
    """The boxes are constants, as ROIAlign's are."""

    def __init__(self, work: workloads.Pooling) -> None:
        super().__init__(work)
        self.rows.insert(0, self.inputs.pop())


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


def fitted(work: workloads.Pooling, small: bool) -> workloads.Pooling:
    if not small:
        return work
    images, channels, *sides = work.shape
    shape = (min(images, 2), min(channels, 4), *sides)
    return work._replace(shape=shape, num_rois=8, pooled=min(work.pooled, 14))


def roi_align_rows(small: bool) -> Iterator[Row]:
    for name, work in workloads.ROI_ALIGN.items():
        targets = [*head_targets(name), *BEATS_TORCHVISION.get(name, [])]
        yield Row(name, partial(RoiAlign, fitted(work, small)), targets=targets)

    # Shapes that are hard for one direction of the GPU's kernels.
    box, train = workloads.ROI_ALIGN["box"], workloads.ROI_ALIGN["train"]
    small_object = workloads.Pooling((1, 256, 200, 304), 128, 14, 1 / 4, 2, (24, 32))
    batch = train._replace(shape=(16, *train.shape[1:]), num_rois=16 * 512)
    masks = workloads.Pooling((16, 1, 800, 1216), 128, 28, 1.0, 0, (64, 700))
    for name, kind, work, directions in [
        ("tiny-map", RoiAlign, workloads.SWEEP["map 7x7"], BACKWARD),
        ("small-map", RoiAlign, workloads.SWEEP["map 25x38"], BACKWARD),
        ("zero-rows", ZeroRows, box, BACKWARD),
        ("crowded", Crowded, small_object, BACKWARD),
        ("mask-targets", RoiAlign, masks, FORWARD),
        ("batch-16", RoiAlign, batch, BACKWARD),
    ]:
        make, targets = partial(kind, fitted(work, small)), BEATS_TORCHVISION.get(name, [])
        yield Row(name, make, directions, (torch.float32,), targets=targets)


def other_rows(small: bool) -> Iterator[Row]:
    box = fitted(workloads.ROI_ALIGN["box"], small)
    yield Row("pyramid", partial(Pyramid, fitted(workloads.PYRAMID, small)))
    batch = workloads.Pooling((8, 256, 200, 304), 4096, 7, 1 / 4, 2, (24, 700))
    make = partial(Pyramid, fitted(batch, small))
    yield Row("pyramid-8", make, dtypes=(torch.float16,), targets=[*head_targets("pyramid-8")])
    for name in workloads.CROP_AND_RESIZE:
        work = fitted(workloads.ROI_ALIGN[name], small)
        backward = Timing("backward", "NCHW", torch.float32)
        targets = [Target(backward, 1.3, backward._replace(row=name))]
        yield Row(f"crop {name}", partial(Crop, work), targets=targets)
        yield Row(f"crop {name} image", partial(CropImage, work), BACKWARD, targets=targets)
    yield Row("max", partial(Maximum, box, 1), targets=sampling_targets())
    yield Row("onnx_max", partial(Maximum, box, 2), targets=sampling_targets())
    yield Row("rotated", partial(Rotated, box), targets=sampling_targets())
    yield Row(
        "box-gradient", partial(BoxGradient, box), BACKWARD, targets=sampling_targets(BACKWARD)
    )
