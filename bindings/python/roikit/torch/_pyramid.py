"""ROIAlign over a feature pyramid."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.fx

from .._arguments import flag, integer, items, pair, real, reals
from .._operator import for_each_map
from .._pyramid import PYRAMID
from . import _onnx
from ._arguments import (
    as_features,
    as_rois,
    as_sizes,
    as_tensor,
    wants_channels_last,
)
from ._kernels import Backward, Forward, Transpose
from ._module import StandIn, torchvision_module
from ._registry import Named
from ._tensors import Result, is_channels_last, require_rank

_SETTINGS = (
    "SymInt[2] pooled_size, float[] spatial_scales, int sampling_ratio, bool aligned,"
    " float canonical_scale, int canonical_level"
)


def _shape(inputs: list[torch.Tensor], rois: torch.Tensor, pooled_size: list[int]) -> Sequence[int]:
    count = require_rank(rois, 2, "rois")[0]
    return (count, require_rank(inputs[0], 4, "inputs[0]")[1], *pooled_size)


class _ByMaps(Transpose):
    """`input_shapes` has the four sizes of each map in turn, and `channels_last` a flag a map."""

    def results(self, call: Named, params: Any) -> list[Result]:
        layouts = enumerate(for_each_map(call["channels_last"], "channels_last", params))
        shapes = call["input_shapes"]
        return [Result(call["grad_output"], shapes[4 * i : 4 * i + 4], last) for i, last in layouts]

    def arguments(self, call: Named) -> Named:
        return {
            **Backward.arguments(self, call),
            "shapes": [each.shape for each in call["inputs"]],
            "channels_last": [is_channels_last(each) for each in call["inputs"]],
        }

    def differentiate(self, arguments: Named, needed: Mapping[str, Any]) -> Named:
        wanted = needed["inputs"]
        # An unwanted gradient gets no pixels, so it costs nothing in this pass or a later one.
        sizes = [
            size
            for shape, is_wanted in zip(arguments["shapes"], wanted)
            for size in (shape if is_wanted else (*shape[:2], 0, 0))
        ]
        grads = self.call({**arguments, "input_shapes": sizes})
        return {"inputs": [grad if is_wanted else None for grad, is_wanted in zip(grads, wanted)]}


_forward = Forward(
    PYRAMID,
    f"multi_scale_roi_align(Tensor[] inputs, Tensor rois, Tensor? levels, {_SETTINGS},"
    " bool channels_last) -> Tensor",
    _shape,
)
_ByMaps(
    _forward,
    "multi_scale_roi_align_backward(Tensor grad_output, Tensor rois, Tensor? levels,"
    f" SymInt[] input_shapes, {_SETTINGS}, bool[] channels_last) -> Tensor[]",
)


def multi_scale_roi_align(
    inputs: Sequence[torch.Tensor],
    boxes: torch.Tensor | Sequence[torch.Tensor],
    output_size: int | Sequence[int],
    spatial_scales: Sequence[float],
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    levels: torch.Tensor | None = None,
    canonical_scale: float = 224.0,
    canonical_level: int = 4,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> torch.Tensor:
    """`roi_align` with each box on one of the maps `inputs`, in the boxes' order.

    The map is chosen as by `roikit.multi_scale_roi_align`. The result has the dtype of the first
    map. A map that no box reads gets a gradient of zeros.
    """
    maps = [as_features(each, f"inputs[{i}]") for i, each in enumerate(items(inputs, "inputs"))]
    for index, each in enumerate(maps):
        if not each.is_floating_point():  # It would be promoted with the others.
            raise TypeError(f"inputs[{index}]: has dtype {each.dtype}, expected floating point")
    # Autocast can leave the maps of one pyramid with different dtypes.
    # PyTorch 2.6 cannot load a program that holds `promote_types`, so it is not called in vain.
    others = [each.dtype for each in maps if each.dtype != maps[0].dtype]
    dtype = functools.reduce(torch.promote_types, others, maps[0].dtype)
    args = (
        [each if each.dtype == dtype else each.to(dtype) for each in maps],
        as_rois(boxes),
        None if levels is None else as_tensor(levels, "levels"),
        as_sizes(output_size, "output_size"),
        reals(spatial_scales, "spatial_scales"),
        integer(sampling_ratio, "sampling_ratio"),
        flag(aligned, "aligned"),
        real(canonical_scale, "canonical_scale"),
        integer(canonical_level, "canonical_level"),
    )
    if _onnx.exporting():
        pooled = _onnx.multi_scale_roi_align(*args)
    else:
        pooled = _forward.op(*args, wants_channels_last(memory_format, maps[0]))
    return pooled if dtype == maps[0].dtype else pooled.to(maps[0].dtype)


def _nearest_power_of_two(rows: int, image_rows: int) -> float:
    """The one nearest to `rows / image_rows`, found by comparisons, which compilers can guard."""
    if rows <= 0 or image_rows <= 0:
        raise ValueError(
            f"cannot infer the scale of {rows} rows of a map to {image_rows} of images"
        )
    scale = 1.0
    # The square of the ratio that remains, as a fraction.
    above, below = rows * rows, image_rows * image_rows
    while 2 * above < below:
        scale, above = scale / 2, above * 4
    while above > 2 * below:
        scale, below = scale * 2, below * 4
    return scale


def _infer_scales(maps: list[torch.Tensor], image_shapes: Sequence[Sequence[int]]) -> list[float]:
    rows = max([shape[0] for shape in items(image_shapes, "image_shapes")])
    return [_nearest_power_of_two(each.shape[-2], rows) for each in maps]


def _named_maps(x: Mapping[str, torch.Tensor], names: list[str]) -> list[torch.Tensor]:
    maps = [tensor for name, tensor in x.items() if name in names]
    if not maps:
        raise ValueError(f"x: has the maps {list(x)}, expected some of {names}")
    return maps


# Leaves for torch.fx, which could trace neither the checks nor a loop over the maps.
torch.fx.wrap("_infer_scales")
torch.fx.wrap("_named_maps")
torch.fx.wrap("multi_scale_roi_align")


class MultiScaleRoIAlign(StandIn, torchvision_module("MultiScaleRoIAlign")):  # type: ignore[misc]
    """Stands in for `torchvision.ops.MultiScaleRoIAlign`.

    As there, the first call infers each map's scale from the images' heights, into `scales`.
    """

    _settings = (
        "featmap_names",
        "output_size",
        "sampling_ratio",
        "canonical_scale",
        "canonical_level",
    )

    def __init__(
        self,
        featmap_names: list[str],
        output_size: int | Sequence[int],
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(memory_format)
        self.featmap_names = featmap_names
        self.output_size = pair(output_size, "output_size")
        self.sampling_ratio = sampling_ratio
        self.canonical_scale = canonical_scale
        self.canonical_level = canonical_level
        self.scales: list[float] | None = None

    def forward(
        self,
        x: Mapping[str, torch.Tensor],
        boxes: Sequence[torch.Tensor],
        image_shapes: Sequence[Sequence[int]],
    ) -> torch.Tensor:
        """Pool each image's `boxes` from the maps in `x` that `featmap_names` lists."""
        maps = _named_maps(x, self.featmap_names)
        scales = _infer_scales(maps, image_shapes) if self.scales is None else self.scales
        if self.scales is None and not isinstance(scales, torch.fx.Proxy):
            self.scales = scales
        return multi_scale_roi_align(
            maps,
            boxes,
            self.output_size,
            scales,
            self.sampling_ratio,
            canonical_scale=self.canonical_scale,
            canonical_level=self.canonical_level,
            memory_format=self.memory_format,
        )
