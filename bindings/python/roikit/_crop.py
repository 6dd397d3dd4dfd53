"""crop_and_resize on NumPy and DLPack arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arguments import choice, flag, pair, real
from ._ffi import ffi
from ._library import check, lib, new_struct, request
from ._stream import array_options
from ._tensor import CPU, Tensor, as_boxes, as_input, as_output, as_shape, layout_axes

_METHODS = {"bilinear": lib.ROIKIT_BILINEAR, "nearest": lib.ROIKIT_NEAREST}
_SKIPPED = (ffi.NULL, lib.ROIKIT_SKIP)


def make_params(
    crop_size: int | Sequence[int], method: str = "bilinear", extrapolation_value: float = 0.0
) -> Any:
    """A `roikit_crop_and_resize_params`."""
    params = new_struct("roikit_crop_and_resize_params")
    params.crop_size = pair(crop_size, "crop_size")
    params.method = choice(method, _METHODS, "method")
    params.extrapolation_value = real(extrapolation_value, "extrapolation_value")
    return params


def output_shape(image_shape: Sequence[int], num_boxes: int, params: Any) -> list[int]:
    shape = ffi.new("int64_t[4]")
    check(lib.roikit_crop_and_resize_output_shape(image_shape, num_boxes, params, shape))
    return list(shape)


def _as_rows(boxes: Any, box_indices: Any) -> tuple[Tensor, Tensor]:
    if isinstance(box_indices, (list, tuple)):
        box_indices = np.array(box_indices) if box_indices else np.empty(0, np.int32)
    return as_boxes(boxes, "boxes", 4), as_input(box_indices, "box_indices")


def crop_and_resize(
    image: Any,
    boxes: Any,
    box_indices: Any,
    crop_size: int | Sequence[int],
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
    layout: str = "NCHW",
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """Resample a box of an image to `crop_size`, for each box, as TensorFlow does.

    Args:
        image: A batch, in a floating-point type or in uint8, with any strides.
        boxes: Rows of (y1, x1, y2, x2), where 0 and 1 are the centers of the first and last
            pixels. A box with y1 > y2 or x1 > x2 is flipped.
        box_indices: Each box's image, in any integer type.
        crop_size: (height, width), or one integer for both.
        method: "bilinear" or "nearest".
        extrapolation_value: The value of a sample beyond the outermost pixels' centers.
        layout: "NCHW", or "NHWC" as in TensorFlow: the axis order of `image` and of the result.
        out: An array to hold the result, in place of a new NumPy array.
        accumulate: Add to `out` rather than overwrite it.

    Returns:
        (boxes, channels, height, width), in the order of `layout`. It has the dtype of `image`,
        or float32 for uint8.
    """
    axes, req = layout_axes(layout), request(flag(accumulate, "accumulate"))
    params = make_params(crop_size, method, extrapolation_value)
    maps, (rows, indices) = as_input(image, "image", axes), _as_rows(boxes, box_indices)
    shape = output_shape(maps.require_rank(4, "image"), rows.require_rank(2, "boxes")[0], params)
    widened = (maps.dtype, maps.device) == ((lib.ROIKIT_UINT, 8), CPU)
    like = as_input(np.empty(0, np.float32), "out") if widened else maps
    out, target = as_output(out, accumulate, like, shape, axes)
    check(
        lib.roikit_crop_and_resize(
            maps.c, rows.c, indices.c, params, target.c, req, array_options()
        )
    )
    return out


def crop_and_resize_backward(
    grad_output: Any,
    boxes: Any,
    box_indices: Any,
    image_shape: Sequence[int],
    *,
    method: str = "bilinear",
    layout: str = "NCHW",
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """The gradient of `crop_and_resize` with respect to `image`, which had `image_shape`.

    The crop size is that of `grad_output`. `layout` gives the order of `image_shape` too.
    """
    axes, req = layout_axes(layout), request(flag(accumulate, "accumulate"))
    grad, (rows, indices) = as_input(grad_output, "grad_output", axes), _as_rows(boxes, box_indices)
    params = make_params(grad.require_rank(4, "grad_output")[2:], method)
    out, target = as_output(out, accumulate, grad, as_shape(image_shape, "image_shape", axes), axes)
    inputs = (grad.c, ffi.NULL, rows.c, indices.c)
    check(
        lib.roikit_crop_and_resize_backward(
            *inputs, params, target.c, req, *_SKIPPED, array_options()
        )
    )
    return out


def crop_and_resize_backward_boxes(
    grad_output: Any,
    image: Any,
    boxes: Any,
    box_indices: Any,
    *,
    layout: str = "NCHW",
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """The gradient of `crop_and_resize` with respect to `boxes`, with their shape and dtype.

    As in TensorFlow, it is that of bilinear sampling for either method.
    """
    axes, req = layout_axes(layout), request(flag(accumulate, "accumulate"))
    grad, maps = as_input(grad_output, "grad_output", axes), as_input(image, "image", axes)
    params = make_params(grad.require_rank(4, "grad_output")[2:])
    rows, indices = _as_rows(boxes, box_indices)
    out, target = as_output(out, accumulate, rows, rows.require_rank(2, "boxes"), (0, 1))
    inputs = (grad.c, maps.c, rows.c, indices.c)
    check(
        lib.roikit_crop_and_resize_backward(
            *inputs, params, *_SKIPPED, target.c, req, array_options()
        )
    )
    return out
