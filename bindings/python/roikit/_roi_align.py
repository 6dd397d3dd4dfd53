"""ROIAlign on NumPy and DLPack arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ._arguments import choice, flag, integer, pair, real
from ._ffi import ffi
from ._library import check, lib, new_struct, request
from ._stream import array_options
from ._tensor import as_boxes, as_input, as_output, as_shape, layout_axes

_MODES = {"avg": lib.ROIKIT_AVG, "max": lib.ROIKIT_MAX, "onnx_max": lib.ROIKIT_ONNX_MAX}


def make_params(
    pooled_size: int | Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    position_sensitive: bool,
    mode: str = "avg",
    rois_gradient: bool = False,
) -> Any:
    """A `roikit_roi_align_params`."""
    params = new_struct("roikit_roi_align_params")
    set_sampling(params, pooled_size, spatial_scale, sampling_ratio, aligned)
    params.position_sensitive = flag(position_sensitive, "position_sensitive")
    params.mode = choice(mode, _MODES, "mode")
    params.rois_gradient = flag(rois_gradient, "rois_gradient")
    return params


def set_sampling(
    params: Any,
    pooled_size: int | Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> None:
    """Set the fields that upright and rotated boxes share."""
    params.pooled_size = pair(pooled_size, "pooled_size")
    params.spatial_scale = real(spatial_scale, "spatial_scale")
    params.sampling_ratio = integer(sampling_ratio, "sampling_ratio")
    params.aligned = flag(aligned, "aligned")


def output_shape(data_shape: Sequence[int], num_rois: int, params: Any) -> list[int]:
    shape = ffi.new("int64_t[4]")
    check(lib.roikit_roi_align_output_shape(data_shape, num_rois, params, shape))
    return list(shape)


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
    axes = layout_axes(layout)
    accumulate = flag(accumulate, "accumulate")
    settings = (spatial_scale, sampling_ratio, aligned, position_sensitive)
    params = make_params(pooled_size, *settings, mode)
    maps, boxes = as_input(data, "data", axes), as_boxes(rois, "rois", 5)
    shape = output_shape(maps.require_rank(4, "data"), boxes.require_rank(2, "rois")[0], params)
    out, target = as_output(out, accumulate, maps, shape, axes)
    check(
        lib.roikit_roi_align(
            maps.c, boxes.c, params, target.c, request(accumulate), array_options()
        )
    )
    return out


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
    axes = layout_axes(layout)
    accumulate = flag(accumulate, "accumulate")
    grad, boxes = as_input(grad_output, "grad_output", axes), as_boxes(rois, "rois", 5)
    pooled_size = grad.require_rank(4, "grad_output")[2:]
    settings = (spatial_scale, sampling_ratio, aligned, position_sensitive)
    params = make_params(pooled_size, *settings, mode)
    shape = as_shape(data_shape, "data_shape", axes)
    out, target = as_output(out, accumulate, grad, shape, axes)
    maps = None if data is None else as_input(data, "data", axes)
    null, req = ffi.NULL, request(accumulate)
    check(
        lib.roikit_roi_align_backward(
            grad.c,
            maps.c if maps else null,
            boxes.c,
            params,
            target.c,
            req,
            null,
            lib.ROIKIT_SKIP,
            array_options(),
        )
    )
    return out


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
    axes, accumulate = layout_axes(layout), flag(accumulate, "accumulate")
    grad, maps = as_input(grad_output, "grad_output", axes), as_input(data, "data", axes)
    settings = (spatial_scale, sampling_ratio, aligned, position_sensitive)
    params = make_params(grad.require_rank(4, "grad_output")[2:], *settings, rois_gradient=True)
    boxes = as_boxes(rois, "rois", 5)
    out, target = as_output(out, accumulate, boxes, boxes.require_rank(2, "rois"), (0, 1))
    grads = (ffi.NULL, lib.ROIKIT_SKIP, target.c, request(accumulate))
    check(lib.roikit_roi_align_backward(grad.c, maps.c, boxes.c, params, *grads, array_options()))
    return out
