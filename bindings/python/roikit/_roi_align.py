"""ROIAlign on NumPy and DLPack arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ._arguments import choice, flag, integer, pair, real
from ._arrays import Call
from ._library import lib
from ._operator import Input, Operator

ROI_ALIGN = Operator(
    "roi_align",
    inputs=[Input("data", 4, has_layout=True), Input("rois", 2, columns=5)],
    fields={
        "pooled_size": pair,
        "spatial_scale": real,
        "sampling_ratio": integer,
        "aligned": flag,
        "position_sensitive": flag,
        "mode": choice(avg=lib.ROIKIT_AVG, max=lib.ROIKIT_MAX, onnx_max=lib.ROIKIT_ONNX_MAX),
        "rois_gradient": flag,
    },
    shape_from=("data", "rois"),
)


def roi_align(
    data: Any,
    rois: Any,
    pooled_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    *,
    aligned: bool = False,
    position_sensitive: bool = False,
    mode: str = "avg",
    layout: str = "NCHW",
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """Pool bilinear samples of `data` over a grid of bins in each box.

    Args:
        data: Feature maps: float32, float64, float16 or bfloat16, with any strides.
        rois: Rows of (image, x1, y1, x2, y2), or (x1, y1, x2, y2) for image 0. A row with a
            negative image is padding, and gives zeros.
        pooled_size: Bins as (height, width), or one integer for both.
        spatial_scale: Multiplies the boxes' coordinates to give positions on the map.
        sampling_ratio: Samples along each side of a bin; 0 or less adapts to the box.
        aligned: Shift boxes by half a pixel, and do not widen small ones to one pixel.
        position_sensitive: Each bin reads its own group of channels.
        mode: "avg" for the mean of a bin's samples, "max" for the largest, or "onnx_max" for
            the largest of their weighted corners, as ONNX has it.
        layout: "NCHW" or "NHWC": the axis order of `data` and of the result.
        out: An array to hold the result, in place of a new NumPy array.
        accumulate: Add to `out` rather than overwrite it.

    Returns:
        (boxes, channels, height, width), in the order of `layout`, with the dtype of `data`.
    """
    settings = (pooled_size, spatial_scale, sampling_ratio, aligned, position_sensitive, mode)
    return Call(ROI_ALIGN, layout, accumulate).forward((data, rois), settings, out)


def roi_align_backward(
    grad_output: Any,
    rois: Any,
    data_shape: Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    *,
    aligned: bool = False,
    position_sensitive: bool = False,
    mode: str = "avg",
    data: Any = None,
    layout: str = "NCHW",
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """The gradient of `roi_align` with respect to `data`, which had the shape `data_shape`.

    The pooled size is that of `grad_output`. The other arguments are those of `roi_align`;
    `layout` gives the order of `data_shape` too. The maximum modes need `data` itself.
    """
    settings = (spatial_scale, sampling_ratio, aligned, position_sensitive, mode)
    call = Call(ROI_ALIGN, layout, accumulate)
    return call.transpose(grad_output, (data, rois), data_shape, settings, out)


def roi_align_backward_rois(
    grad_output: Any,
    data: Any,
    rois: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    *,
    aligned: bool = False,
    position_sensitive: bool = False,
    layout: str = "NCHW",
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """The gradient of average `roi_align` with respect to `rois`, with their shape and dtype.

    The image column is zero. The number of adaptive samples counts as a constant.
    """
    settings = (spatial_scale, sampling_ratio, aligned, position_sensitive, "avg", True)
    call = Call(ROI_ALIGN, layout, accumulate)
    return call.gradients(grad_output, (data, rois), settings, "rois", {"rois": out})["rois"]
