"""Deformable convolution on NumPy and DLPack arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ._arguments import flag, pair
from ._arrays import Call
from ._operator import Input, Operator

DEFORM_CONV = Operator(
    "deform_conv2d",
    inputs=[
        Input("data", 4, has_layout=True),
        Input("offset", 4, has_layout=True),
        Input("weight", 4),
        Input("bias", 1, optional=True),
        Input("mask", 4, has_layout=True, optional=True),
    ],
    fields={"stride": pair, "padding": pair, "dilation": pair},
    shape_from=("data", "weight"),
    workspace_from=("data", "offset", "weight"),
)


def deform_conv2d_workspace_size(
    data: Any,
    offset: Any,
    weight: Any,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    *,
    layout: str = "NCHW",
    backward: bool = False,
) -> int:
    """The bytes of `workspace` that `deform_conv2d`, or its backward, needs: 0 on the CPU."""
    params = DEFORM_CONV.params((stride, padding, dilation))
    inputs = Call(DEFORM_CONV, layout, accumulate=False).inputs((data, offset, weight), params)
    return DEFORM_CONV.workspace_size(inputs, params, flag(backward, "backward"))


def deform_conv2d(
    data: Any,
    offset: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    mask: Any = None,
    *,
    layout: str = "NCHW",
    out: Any = None,
    accumulate: bool = False,
    workspace: Any = None,
) -> Any:
    """A convolution whose every tap is moved by its own offset and scaled by its own mask.

    Each array is float32, float64, float16 or bfloat16, with any strides.

    Args:
        data: (N, C, H, W).
        offset: (N, offset groups * KH * KW * 2, OH, OW): for each group and tap, a shift in y
            and then in x.
        weight: (O, C / groups, KH, KW), in either layout.
        bias: (O,), or None.
        stride: Pixels from one output's kernel to the next, as (y, x) or one integer for both.
        padding: Zeros on each side of the map, likewise.
        dilation: Pixels from one tap to the next, likewise.
        mask: (N, offset groups * KH * KW, OH, OW), or None.
        layout: "NCHW" or "NHWC": the axis order of `data`, `offset`, `mask` and the result.
        out: An array to hold the result, in place of a new NumPy array.
        accumulate: Add to `out` rather than overwrite it.
        workspace: On a GPU, a one-dimensional array of `deform_conv2d_workspace_size` bytes, which
            is in use until the queued work has finished.

    Returns:
        (N, O, OH, OW), in the order of `layout`, with the dtype of `data`.
    """
    call = Call(DEFORM_CONV, layout, accumulate, workspace)
    return call.forward((data, offset, weight, bias, mask), (stride, padding, dilation), out)


def deform_conv2d_backward(
    grad_output: Any,
    data: Any,
    offset: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    mask: Any = None,
    *,
    wrt: str | Iterable[str] | None = None,
    layout: str = "NCHW",
    out: Mapping[str, Any] | None = None,
    accumulate: bool = False,
    workspace: Any = None,
) -> dict[str, Any]:
    """The gradients of `deform_conv2d`, by the name of each input, with its shape and dtype.

    Only those named in `wrt` are computed: by default those in `out`, a dict of arrays to hold
    them, or without it those of all the inputs given. The other arguments are those of
    `deform_conv2d`.
    """
    arrays = (data, offset, weight, bias, mask)
    call = Call(DEFORM_CONV, layout, accumulate, workspace)
    return call.gradients(grad_output, arrays, (stride, padding, dilation), wrt, out)
