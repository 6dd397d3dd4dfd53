"""ROIAlign on rotated boxes, for NumPy and DLPack arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ._arguments import flag, integer, pair, real
from ._arrays import Call
from ._operator import Input, Operator

ROTATED = Operator(
    "roi_align_rotated",
    inputs=[Input("data", 4, has_layout=True), Input("rois", 2, columns=6, gradient="zeros")],
    fields={"pooled_size": pair, "spatial_scale": real, "sampling_ratio": integer, "aligned": flag},
    shape_from=("data", "rois"),
)


def roi_align_rotated(
    data: Any,
    rois: Any,
    pooled_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    *,
    aligned: bool = False,
    layout: str = "NCHW",
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """`roi_align` on boxes that are turned about their centers, as Caffe2's `RoIAlignRotated`.

    `rois` has rows of (image, cx, cy, w, h, degrees), or the same without the image for image 0.
    A positive angle turns the box anticlockwise, with y pointing down.
    """
    settings = (pooled_size, spatial_scale, sampling_ratio, aligned)
    return Call(ROTATED, layout, accumulate).forward((data, rois), settings, out)


def roi_align_rotated_backward(
    grad_output: Any,
    rois: Any,
    data_shape: Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    *,
    aligned: bool = False,
    layout: str = "NCHW",
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """The gradient of `roi_align_rotated` by `data`, as `roi_align_backward` gives its own."""
    settings = (spatial_scale, sampling_ratio, aligned)
    call = Call(ROTATED, layout, accumulate)
    return call.transpose(grad_output, (None, rois), data_shape, settings, out)
