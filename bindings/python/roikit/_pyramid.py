"""ROIAlign over a feature pyramid, on NumPy and DLPack arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ._arguments import flag, integer, pair, real, reals
from ._arrays import Call
from ._operator import Input, Operator

PYRAMID = Operator(
    "multi_scale_roi_align",
    inputs=[
        Input("data", 4, has_layout=True, per_map=True),
        Input("rois", 2, columns=5, gradient="zeros"),
        Input("levels", 1, optional=True, gradient=None),
    ],
    fields={
        "pooled_size": pair,
        "spatial_scales": reals,
        "sampling_ratio": integer,
        "aligned": flag,
        "canonical_scale": real,
        "canonical_level": functools.partial(integer, bits=32),
    },
    shape_from=("data", "rois"),
)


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
        data: The maps, in any order. They share their images, channels and dtype.
        spatial_scales: The scale of each map.
        levels: Each box's index into `data`. Without it, a box takes the map nearest the level
            `floor(canonical_level + log2(sqrt(area) / canonical_scale))`, or the coarser of two.
            The map of level k has the scale 2^-k.

    The other arguments, and the result, are those of `roi_align`.
    """
    rule = (canonical_scale, canonical_level)
    settings = (pooled_size, spatial_scales, sampling_ratio, aligned, *rule)
    return Call(PYRAMID, layout, accumulate).forward((data, rois, levels), settings, out)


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
    settings = (spatial_scales, sampling_ratio, aligned, canonical_scale, canonical_level)
    call = Call(PYRAMID, layout, accumulate)
    return list(call.transpose(grad_output, (None, rois, levels), data_shapes, settings, out))
