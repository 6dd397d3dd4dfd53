"""Deformable convolution on NumPy and DLPack arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ._arguments import flag, pair, wanted_gradients
from ._ffi import ffi
from ._library import check, lib, new_struct, request
from ._stream import array_options
from ._tensor import NCHW, Tensor, as_input, as_output, layout_axes

# In the order of the C functions' arguments.
INPUTS = ("data", "offset", "weight", "bias", "mask")
_OPTIONAL = ("bias", "mask")


def make_params(
    stride: int | Sequence[int], padding: int | Sequence[int], dilation: int | Sequence[int]
) -> Any:
    """A `roikit_deform_conv2d_params`."""
    params = new_struct("roikit_deform_conv2d_params")
    params.stride = pair(stride, "stride")
    params.padding = pair(padding, "padding")
    params.dilation = pair(dilation, "dilation")
    return params


def output_shape(data_shape: Sequence[int], weight_shape: Sequence[int], params: Any) -> list[int]:
    shape = ffi.new("int64_t[4]")
    check(lib.roikit_deform_conv2d_output_shape(data_shape, weight_shape, params, shape))
    return list(shape)


def _axes_of(name: str, axes: Sequence[int]) -> Sequence[int]:
    return NCHW if name in ("weight", "bias") else axes


def _as_inputs(arrays: Sequence[Any], axes: Sequence[int]) -> dict[str, Tensor]:
    given = [(n, a) for n, a in zip(INPUTS, arrays) if a is not None or n not in _OPTIONAL]
    return {name: as_input(array, name, _axes_of(name, axes)) for name, array in given}


def _pointers(tensors: Mapping[str, Tensor]) -> list[Any]:
    return [tensors[name].c if name in tensors else ffi.NULL for name in INPUTS]


def _options(workspace: Any, data: Tensor) -> tuple[Any, Tensor | None]:
    """The options that lend `workspace`, and what keeps it alive."""
    if workspace is None:
        return array_options(), None
    lent = as_input(workspace, "workspace")
    [length] = lent.require_rank(1, "workspace")
    if lent.device != data.device or (length > 1 and lent.c.strides[0] != 1):
        raise ValueError("workspace: expected a dense array on the device of data")
    address = int(ffi.cast("uintptr_t", lent.c.data))
    return array_options(address, length * lent.dtype[1] // 8), lent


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
    inputs = _as_inputs((data, offset, weight), layout_axes(layout))
    params, size = make_params(stride, padding, dilation), ffi.new("size_t *")
    pointers, backward = _pointers(inputs)[:3], flag(backward, "backward")
    check(lib.roikit_deform_conv2d_workspace_size(*pointers, params, backward, size))
    return int(size[0])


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
    axes, accumulate = layout_axes(layout), flag(accumulate, "accumulate")
    params = make_params(stride, padding, dilation)
    inputs = _as_inputs((data, offset, weight, bias, mask), axes)
    maps, kernels = inputs["data"], inputs["weight"]
    shape = output_shape(maps.require_rank(4, "data"), kernels.require_rank(4, "weight"), params)
    out, target = as_output(out, accumulate, maps, shape, axes)
    req, (options, _lent) = request(accumulate), _options(workspace, maps)
    check(lib.roikit_deform_conv2d(*_pointers(inputs), params, target.c, req, options))
    return out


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
    axes, accumulate = layout_axes(layout), flag(accumulate, "accumulate")
    params = make_params(stride, padding, dilation)
    grad = as_input(grad_output, "grad_output", axes)
    inputs = _as_inputs((data, offset, weight, bias, mask), axes)
    results, targets = wanted_gradients(wrt, out, inputs), {}
    for name, array in results.items():
        like, order = inputs[name], (0,) if name == "bias" else _axes_of(name, axes)
        shape = like.require_rank(len(order), name)
        results[name], targets[name] = as_output(array, accumulate, like, shape, order)
    grads = [each for pointer in _pointers(targets) for each in (pointer, request(accumulate))]
    options, _lent = _options(workspace, grad)
    check(lib.roikit_deform_conv2d_backward(grad.c, *_pointers(inputs), params, *grads, options))
    return results
