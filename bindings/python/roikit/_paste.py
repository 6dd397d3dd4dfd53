"""Pasting masks into an image, for NumPy and DLPack arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arguments import choice, flag, integer, pair, real
from ._arrays import Call
from ._library import lib
from ._operator import Input, Operator
from ._tensor import CPU, NCHW, as_output

as_rule = choice(
    torchvision=lib.ROIKIT_PASTE_TORCHVISION,
    detectron2=lib.ROIKIT_PASTE_DETECTRON2,
    mmdetection=lib.ROIKIT_PASTE_MMDETECTION,
)


def as_threshold(value: Any, name: str) -> float:
    """The library takes 0 for none."""
    if value is None:
        return 0.0
    threshold = real(value, name)
    if threshold == 0:
        raise ValueError(f"{name}: is 0, expected a positive number or None")
    return threshold


PASTE = Operator(
    "paste_masks",
    inputs=[Input("masks", 3, gradient=None), Input("boxes", 2, columns=4, gradient=None)],
    fields={
        "image_size": pair,
        "rule": as_rule,
        "threshold": as_threshold,
        "padding": integer,
        "skip_empty": flag,
    },
    shape_from=("masks", "boxes"),
    output_rank=3,
)


def paste_masks(
    masks: Any,
    boxes: Any,
    image_size: int | Sequence[int],
    *,
    rule: str = "torchvision",
    threshold: float | None = None,
    padding: int = 1,
    skip_empty: bool = False,
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """Resize each mask to its box, in an image of its own that is zero elsewhere.

    Args:
        masks: (N, h, w).
        boxes: N rows of (x1, y1, x2, y2), in the image's pixels.
        image_size: The image's (H, W).
        rule: Whose way of fitting a mask to its box: "torchvision", "detectron2" or "mmdetection".
        threshold: If it is given, the result says where the pasted masks are at least this.
        padding: For torchvision's rule, the zeros on each side of a mask.
        skip_empty: For the other rules, whether a mask is cut off one pixel beyond its box, as
            those hosts do on the CPU.
        out: The array for the result. With a threshold it is bool or uint8.
        accumulate: Whether the result is added to `out`, which a threshold rules out.

    Returns:
        (N, H, W), with the dtype of `masks` or, with a threshold, bool.
    """
    call = Call(PASTE, "NCHW", accumulate)
    params = PASTE.params((image_size, rule, threshold, padding, skip_empty))
    inputs = call.inputs((masks, boxes), params)
    shape = PASTE.output_shape(inputs, params)
    is_bool = threshold is not None
    if is_bool and out is None and inputs[0].device == CPU and not call.accumulate:
        out = np.empty(shape, bool)
    out, output = as_output(out, call.accumulate, inputs[0], shape, NCHW, takes_bool=is_bool)
    call.run_forward(inputs, params, output)
    return out
