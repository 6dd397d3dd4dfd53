"""ROIAlign over a feature pyramid."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import torch
import torch.fx

from .._arguments import flag, integer, items, pair, real, reals
from . import _onnx
from ._arguments import (
    as_features,
    as_rois,
    as_sizes,
    as_tensor,
    is_channels_last,
    wants_channels_last,
)
from ._derivatives import Backward, Forward, Transpose, empty
from ._module import StandIn, torchvision_module
from ._registry import Named
from ._roi_align import pooled_shape


class _ByMaps(Transpose):
    """`input_shapes` has the four sizes of each map in turn, and `channels_last` a flag a map."""

    def fake(self, call: Named) -> list[torch.Tensor]:
        shapes, layouts = call["input_shapes"], enumerate(call["channels_last"])
        return [empty(call["grad_output"], shapes[4 * i : 4 * i + 4], last) for i, last in layouts]

    def arguments(self, call: Named) -> Named:
        keeps_layout = not call["contiguous_gradients"]
        return {
            **Backward.arguments(self, call),
            "shapes": [each.shape for each in call["inputs"]],
            "channels_last": [keeps_layout and is_channels_last(each) for each in call["inputs"]],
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


_forward = Forward("multi_scale_roi_align", lambda inputs, **call: pooled_shape(inputs[0], **call))
_ByMaps(_forward)


def _on_one_dtype(
    pool: Callable[..., torch.Tensor], maps: list[torch.Tensor], *args: Any
) -> torch.Tensor:
    """Autocast can leave a pyramid's maps with different dtypes. The result has the first."""
    others = [each.dtype for each in maps if each.dtype != maps[0].dtype]
    if not others:
        return pool(maps, *args)
    dtype = functools.reduce(torch.promote_types, others, maps[0].dtype)
    return pool([each.to(dtype) for each in maps], *args).to(maps[0].dtype)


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
    args = (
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
        return _on_one_dtype(_onnx.multi_scale_roi_align, maps, *args)
    return _on_one_dtype(_forward, maps, *args, wants_channels_last(memory_format, maps[0]))


def _end_levels(scales: Sequence[float]) -> tuple[int, int]:
    return int(-math.log2(scales[0])), int(-math.log2(scales[-1]))


def _has_each_level(scales: Sequence[float]) -> bool:
    """Whether torchvision, which counts levels from the first map, gives each box the nearest."""
    return all(2 * coarser == finer for finer, coarser in zip(scales, scales[1:]))


def usual_mapper(scales: Sequence[float], canonical_scale: float, canonical_level: int) -> Any:
    """The `map_levels` that torchvision derives from a pooler's settings."""
    mapper = torchvision_module("poolers").LevelMapper
    return mapper(*_end_levels(scales), canonical_scale, canonical_level)


def is_same_mapper(mapper: Any, usual: Any) -> bool:
    return type(mapper) is type(usual) and vars(mapper) == vars(usual)


def pool_for_torchvision(
    maps: list[torch.Tensor], boxes: Any, size: Any, ratio: int, scales: Any, mapper: Any
) -> torch.Tensor:
    """torchvision's loop over the levels as one call. It raises for what is the loop's to do."""
    rule: Any = (getattr(mapper, "s0", None), getattr(mapper, "lvl0", None))
    dtypes = {each.dtype for each in (*maps, *boxes)}
    is_taken = len(dtypes) == 1 and torch.bfloat16 not in dtypes
    if not (
        len(maps) > 1
        and _has_each_level(scales)
        and is_same_mapper(mapper, usual_mapper(scales, *rule))
        and (is_taken or torch.is_autocast_enabled(maps[0].device.type))
        and isinstance(rule[1], int)
        and not maps[0].is_quantized
    ):
        raise NotImplementedError
    settings = (size, scales, ratio, False, *rule, False, True)
    return _on_one_dtype(_forward, maps, as_rois(boxes), None, *settings)


def _pool_as_torchvision(
    maps: list[torch.Tensor], boxes: Any, size: Any, scales: Any, ratio: int, **options: Any
) -> torch.Tensor:
    """Where the scales skip a level, torchvision's count can name no map, which gives zeros."""
    if not _has_each_level(scales):
        boxes, (first, last) = as_rois(boxes), _end_levels(scales)
        rule = (options["canonical_scale"], options["canonical_level"])
        levels = _onnx.level_of(boxes, *rule).clamp(float(first), float(last)) - first
        has_none = ~((levels >= 0) & (levels < len(maps)))
        boxes, options["levels"] = (
            boxes.masked_fill(has_none[:, None], -1),
            levels.masked_fill(has_none, 0),
        )
    return multi_scale_roi_align(maps, boxes, size, scales, ratio, **options)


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
torch.fx.wrap("_pool_as_torchvision")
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
        return _pool_as_torchvision(
            maps,
            boxes,
            self.output_size,
            scales,
            self.sampling_ratio,
            canonical_scale=self.canonical_scale,
            canonical_level=self.canonical_level,
            memory_format=self.memory_format,
        )
