"""Hands a ROIAlign call that is beyond the library's limits back to the host's compiled kernel."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any, Callable

_MAX_SAMPLING_RATIO = 256
_MAX_POOLED_SIDE = 16_384
# Half the library's limit, so that rounding cannot hide a box which it has refused.
_FAR = 2.0**23

_POOLED_SIDES = ("pooled_height", "pooled_width", "aligned_height", "aligned_width")


def renamed(options: Mapping[str, Any]) -> dict[str, Any]:
    """mmcv 1.3 and 1.4 give their rotated kernels the sampling ratio as `sample_num`."""
    return {"sampling_ratio" if key == "sample_num" else key: options[key] for key in options}


def _has_sound_rows(call: Mapping[str, Any], columns: int) -> bool:
    """Whether the boxes are finite and name images of the batch. A host checks neither."""
    rois = call["rois"]
    if rois.dim() != 2 or rois.shape[1] != columns:
        return False
    if "batch_size" in call:
        images = call["batch_size"]
    else:
        images = len(call["input"] if "input" in call else call["grad_input"])
    index = rois[:, 0].trunc()
    scaled = rois[:, 1:] * call["spatial_scale"]
    return bool(((index >= 0) & (index < images)).all() and scaled.isfinite().all())


def _exceeds_a_limit(call: Mapping[str, Any]) -> bool:
    return bool(
        call["sampling_ratio"] > _MAX_SAMPLING_RATIO
        or call["spatial_scale"] < 0
        or any(call.get(side, 0) > _MAX_POOLED_SIDE for side in _POOLED_SIDES)
        or (call["rois"][:, 1:].abs() * call["spatial_scale"] > _FAR).any()
    )


def with_fallback(
    ours: Callable[..., Any], original: Callable[..., Any], columns: int
) -> Callable[..., Any]:
    """`ours`, a kernel whose boxes have `columns` columns, with `original` for what it cannot do.

    The library refuses a call before it writes anything, and for the same reasons in both
    directions. So a backward pass runs on the same side as its forward pass, which mmcv's maximum
    mode relies on, and a call that succeeds pays for no check.
    """
    signature = inspect.signature(ours)

    @functools.wraps(ours)
    def attempt(*arguments: Any, **options: Any) -> Any:
        try:
            return ours(*arguments, **options)
        except RuntimeError:
            call = signature.bind(*arguments, **renamed(options)).arguments
            if not (_has_sound_rows(call, columns) and _exceeds_a_limit(call)):
                raise
        return original(*arguments, **options)

    return attempt
