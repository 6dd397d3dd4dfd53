"""crop_and_resize on NumPy and DLPack arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ._arguments import choice, pair, real
from ._arrays import Call
from ._library import lib
from ._operator import Input, Operator

CROP = Operator(
    "crop_and_resize",
    inputs=[
        Input("image", 4, has_layout=True),
        Input("boxes", 2, columns=4),
        Input("box_indices", 1, indices=True, gradient=None),
    ],
    fields={
        "crop_size": pair,
        "method": choice(bilinear=lib.ROIKIT_BILINEAR, nearest=lib.ROIKIT_NEAREST),
        "extrapolation_value": real,
    },
    shape_from=("image", "boxes"),
)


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
        image: A batch, in a floating-point or integer type, with any strides.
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
        or float32 for integers.
    """
    settings = (crop_size, method, extrapolation_value)
    return Call(CROP, layout, accumulate).forward((image, boxes, box_indices), settings, out)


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
    call = Call(CROP, layout, accumulate)
    return call.transpose(grad_output, (None, boxes, box_indices), image_shape, (method,), out)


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
    arrays = (image, boxes, box_indices)
    call = Call(CROP, layout, accumulate)
    return call.gradients(grad_output, arrays, (), "boxes", {"boxes": out})["boxes"]
