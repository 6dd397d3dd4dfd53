"""ROIAlign over a feature pyramid, on NumPy and DLPack arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ._arguments import flag, integer, items, pair, real
from ._ffi import ffi
from ._library import check, lib, new_struct, request
from ._stream import array_options
from ._tensor import as_boxes, as_input, as_output, as_shape, layout_axes


def make_params(
    pooled_size: int | Sequence[int],
    spatial_scales: Sequence[float],
    sampling_ratio: int,
    aligned: bool,
    canonical_scale: float,
    canonical_level: int,
) -> Any:
    """A `roikit_multi_scale_roi_align_params`, which keeps its list of scales alive."""
    given = items(spatial_scales, "spatial_scales")
    scales = ffi.new("double[]", [real(scale, "spatial_scales") for scale in given])
    params = new_struct("roikit_multi_scale_roi_align_params")
    params.spatial_scales, params.num_maps = scales, len(scales)
    params.pooled_size = pair(pooled_size, "pooled_size")
    params.sampling_ratio = integer(sampling_ratio, "sampling_ratio")
    params.aligned = flag(aligned, "aligned")
    params.canonical_scale = real(canonical_scale, "canonical_scale")
    params.canonical_level = integer(canonical_level, "canonical_level", bits=32)
    return ffi.gc(params, lambda _, owned=scales: None)


def output_shape(data_shape: Sequence[int], num_rois: int, params: Any) -> list[int]:
    shape = ffi.new("int64_t[4]")
    check(lib.roikit_multi_scale_roi_align_output_shape(data_shape, num_rois, params, shape))
    return list(shape)


def for_each_map(values: Any, name: str, params: Any) -> list[Any]:
    """`values` as a list, of the length that the library will read."""
    listed = items(values, name)
    if len(listed) != params.num_maps:
        raise ValueError(
            f"{name}: has {len(listed)} maps, expected {params.num_maps} as spatial_scales has"
        )
    return listed


def multi_scale_roi_align(
    data: Sequence[Any],
    rois: Any,
    pooled_size: int | Sequence[int],
    spatial_scales: Sequence[float],
    sampling_ratio: int = 0,
    *,
    levels: Any = None,
    aligned: bool = False,
    canonical_scale: float = 224.0,
    canonical_level: int = 4,
    layout: str = "NCHW",
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """`roi_align` with each box on one map of a feature pyramid, in the boxes' order.

    Args:
        data: The maps, from fine to coarse. They share their images, channels and dtype.
        spatial_scales: The scale of each map.
        levels: Each box's index into `data`. Without it, a box takes the level
            `floor(canonical_level + log2(sqrt(area) / canonical_scale))` as in torchvision, where
            the map of level k has the scale 2^-k.

    The other arguments, and the result, are those of `roi_align`.
    """
    axes, accumulate = layout_axes(layout), flag(accumulate, "accumulate")
    rule = (canonical_scale, canonical_level)
    params = make_params(pooled_size, spatial_scales, sampling_ratio, aligned, *rule)
    data = for_each_map(data, "data", params)
    maps = [as_input(array, f"data[{index}]", axes) for index, array in enumerate(data)]
    boxes = as_boxes(rois, "rois", 5)
    chosen = None if levels is None else as_input(levels, "levels")
    count = boxes.require_rank(2, "rois")[0]
    shape = output_shape(maps[0].require_rank(4, "data[0]"), count, params)
    out, target = as_output(out, accumulate, maps[0], shape, axes)
    inputs = ([tensor.c for tensor in maps], boxes.c, chosen.c if chosen else ffi.NULL)
    req = request(accumulate)
    check(lib.roikit_multi_scale_roi_align(*inputs, params, target.c, req, array_options()))
    return out


def multi_scale_roi_align_backward(
    grad_output: Any,
    rois: Any,
    data_shapes: Sequence[Sequence[int]],
    spatial_scales: Sequence[float],
    sampling_ratio: int = 0,
    *,
    levels: Any = None,
    aligned: bool = False,
    canonical_scale: float = 224.0,
    canonical_level: int = 4,
    layout: str = "NCHW",
    out: Sequence[Any] | None = None,
    accumulate: bool = False,
) -> list[Any]:
    """The gradient of `multi_scale_roi_align` for each map, whose shapes were `data_shapes`.

    A map that no box reads gets zeros. `out` lists an array for each map.
    """
    axes, accumulate = layout_axes(layout), flag(accumulate, "accumulate")
    grad, boxes = as_input(grad_output, "grad_output", axes), as_boxes(rois, "rois", 5)
    chosen = None if levels is None else as_input(levels, "levels")
    pooled_size, rule = grad.require_rank(4, "grad_output")[2:], (canonical_scale, canonical_level)
    params = make_params(pooled_size, spatial_scales, sampling_ratio, aligned, *rule)
    shapes = for_each_map(data_shapes, "data_shapes", params)
    arrays = [None] * len(shapes) if out is None else for_each_map(out, "out", params)
    outputs = [
        as_output(array, accumulate, grad, as_shape(shape, f"data_shapes[{index}]", axes), axes)
        for index, (array, shape) in enumerate(zip(arrays, shapes))
    ]
    null, reqs = ffi.NULL, [request(accumulate)] * len(outputs)
    inputs = (grad.c, null, boxes.c, chosen.c if chosen else null)
    grads = ([tensor.c for _, tensor in outputs], reqs, null, lib.ROIKIT_SKIP)
    check(lib.roikit_multi_scale_roi_align_backward(*inputs, params, *grads, array_options()))
    return [array for array, _ in outputs]
