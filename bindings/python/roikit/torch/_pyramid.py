"""ROIAlign over a feature pyramid."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.fx

from .._arguments import flag, integer, items, pair, real
from .._ffi import ffi
from .._library import check, lib
from .._pyramid import for_each_map, make_params, output_shape
from . import _onnx
from ._arguments import as_features, as_rois, as_tensor, wants_channels_last
from ._module import StandIn, torchvision_module
from ._registry import register
from ._tensors import Result, Views, is_channels_last, require_rank
from ._threads import options_for

# Both operators end with these, and then with the layout of their results.
_SETTINGS = (
    "int[2] pooled_size, float[] spatial_scales, int sampling_ratio, bool aligned,"
    " float canonical_scale, int canonical_level"
)


def _params(*settings: Any) -> Any:
    """Checked, so that no result is allocated for a size that would be refused."""
    params = make_params(*settings)
    output_shape((0, 0, 0, 0), 0, params)
    return params


class _Forward:
    @staticmethod
    def results(inputs: list[torch.Tensor], rois: torch.Tensor, *rest: Any) -> Result:
        _, *settings, channels_last = rest
        first = for_each_map(inputs, "inputs", _params(*settings))[0]
        count, channels = require_rank(rois, 2, "rois")[0], require_rank(first, 4, "inputs[0]")[1]
        return Result(first, (count, channels, *settings[0]), channels_last)

    @staticmethod
    def compute(output: torch.Tensor, inputs: list[torch.Tensor], *rest: Any) -> None:
        rois, levels, *settings, _ = rest
        view, params = Views(), make_params(*settings)
        sources = (view.each(inputs, "inputs"), view(rois, "rois"), view(levels, "levels"))
        target = (view(output, "output"), lib.ROIKIT_WRITE)
        check(lib.roikit_multi_scale_roi_align(*sources, params, *target, options_for(output)))

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        maps, rois, levels, *ctx.settings, _ = inputs
        ctx.save_for_backward(rois, levels)
        ctx.shapes = [tensor.shape for tensor in maps]
        ctx.layouts = [is_channels_last(tensor) for tensor in maps]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad[0]
        # A map with no pixels costs nothing, in this pass or in one of higher order.
        shapes = [
            size
            for shape, needed in zip(ctx.shapes, wanted)
            for size in (shape if needed else (*shape[:2], 0, 0))
        ]
        grads = _backward(grad, *ctx.saved_tensors, shapes, *ctx.settings, ctx.layouts)
        return [each if needed else None for each, needed in zip(grads, wanted)], *[None] * 9


class _Backward:
    @staticmethod
    def results(grad: torch.Tensor, *rest: Any) -> list[Result]:
        _, _, shapes, *settings, layouts = rest
        layouts = for_each_map(layouts, "channels_last", _params(*settings))
        return [Result(grad, shapes[4 * i : 4 * i + 4], last) for i, last in enumerate(layouts)]

    @staticmethod
    def compute(outputs: list[torch.Tensor], grad: torch.Tensor, *rest: Any) -> None:
        rois, levels, _, *settings, _ = rest
        view, params, null = Views(), make_params(*settings), ffi.NULL
        sources = (view(grad, "grad_output"), null, view(rois, "rois"), view(levels, "levels"))
        grads = (view.each(outputs, "grad_inputs"), null, null, lib.ROIKIT_SKIP)
        options = options_for(grad)
        check(lib.roikit_multi_scale_roi_align_backward(*sources, params, *grads, options))

    @staticmethod
    def save(ctx: Any, inputs: Sequence[Any], output: list[torch.Tensor]) -> None:
        grad, rois, levels, _, *settings, _ = inputs
        ctx.save_for_backward(rois, levels)
        ctx.rest = (*settings, is_channels_last(grad))

    @staticmethod
    def backward(ctx: Any, grads: list[torch.Tensor]) -> tuple[Any, ...]:
        # The two operators are linear, and each is the other's transpose.
        return _forward(grads, *ctx.saved_tensors, *ctx.rest), *[None] * 10


_forward = register(
    f"multi_scale_roi_align(Tensor[] inputs, Tensor rois, Tensor? levels, {_SETTINGS},"
    " bool channels_last) -> Tensor",
    _Forward,
)
_backward = register(
    "multi_scale_roi_align_backward(Tensor grad_output, Tensor rois, Tensor? levels,"
    f" SymInt[] input_shapes, {_SETTINGS}, bool[] channels_last) -> Tensor[]",
    _Backward,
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
    # Autocast can leave the maps of one pyramid with different dtypes.
    dtype = functools.reduce(torch.promote_types, [each.dtype for each in maps])
    args = (
        [each if each.dtype == dtype else each.to(dtype) for each in maps],
        as_rois(boxes),
        None if levels is None else as_tensor(levels, "levels"),
        pair(output_size, "output_size"),
        [real(scale, "spatial_scales") for scale in items(spatial_scales, "spatial_scales")],
        integer(sampling_ratio, "sampling_ratio"),
        flag(aligned, "aligned"),
        real(canonical_scale, "canonical_scale"),
        integer(canonical_level, "canonical_level"),
    )
    if _onnx.exporting():
        pooled = _onnx.multi_scale_roi_align(*args)
    else:
        pooled = _forward(*args, wants_channels_last(memory_format, maps[0]))
    return pooled if dtype == maps[0].dtype else pooled.to(maps[0].dtype)


def _nearest_power_of_two(rows: int, image_rows: int) -> float:
    """To `rows / image_rows`. Comparisons alone find it, which compilers can guard on."""
    if rows <= 0 or image_rows <= 0:
        raise ValueError(
            f"cannot infer the scale of {rows} rows of a map to {image_rows} of images"
        )
    scale, above, below = 1.0, rows * rows, image_rows * image_rows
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
        size, rule = pair(output_size, "output_size"), (canonical_scale, canonical_level)
        super().__init__(memory_format, featmap_names, size, sampling_ratio, *rule)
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
