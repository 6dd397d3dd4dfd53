"""ROIAlign on rotated boxes, for NumPy and DLPack arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ._arguments import flag
from ._ffi import ffi
from ._library import check, lib, new_struct, request
from ._roi_align import set_sampling
from ._stream import array_options
from ._tensor import as_boxes, as_input, as_output, as_shape, layout_axes


def make_params(
    pooled_size: int | Sequence[int], spatial_scale: float, sampling_ratio: int, aligned: bool
) -> Any:
    """A `roikit_roi_align_rotated_params`."""
    params = new_struct("roikit_roi_align_rotated_params")
    set_sampling(params, pooled_size, spatial_scale, sampling_ratio, aligned)
    return params


def output_shape(data_shape: Sequence[int], num_rois: int, params: Any) -> list[int]:
    shape = ffi.new("int64_t[4]")
    check(lib.roikit_roi_align_rotated_output_shape(data_shape, num_rois, params, shape))
    return list(shape)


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
    axes, req = layout_axes(layout), request(flag(accumulate, "accumulate"))
    params = make_params(pooled_size, spatial_scale, sampling_ratio, aligned)
    maps, boxes = as_input(data, "data", axes), as_boxes(rois, "rois", 6)
    shape = output_shape(maps.require_rank(4, "data"), boxes.require_rank(2, "rois")[0], params)
    out, target = as_output(out, accumulate, maps, shape, axes)
    check(lib.roikit_roi_align_rotated(maps.c, boxes.c, params, target.c, req, array_options()))
    return out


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
    axes, req = layout_axes(layout), request(flag(accumulate, "accumulate"))
    grad, boxes = as_input(grad_output, "grad_output", axes), as_boxes(rois, "rois", 6)
    pooled_size = grad.require_rank(4, "grad_output")[2:]
    params = make_params(pooled_size, spatial_scale, sampling_ratio, aligned)
    out, target = as_output(out, accumulate, grad, as_shape(data_shape, "data_shape", axes), axes)
    grads = (target.c, req, ffi.NULL, lib.ROIKIT_SKIP)
    check(
        lib.roikit_roi_align_rotated_backward(
            grad.c, ffi.NULL, boxes.c, params, *grads, array_options()
        )
    )
    return out
