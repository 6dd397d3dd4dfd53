"""A kernel for each of torchvision's schemas that `install` serves.

A kernel returns None to leave the call to the original, which then computes it or raises its own
error. It raises only where the original would crash or read outside a tensor. Results are
contiguous, as torchvision's fake kernels promise to compilers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from . import _deform_conv, _roi_align
from ._registry import Kernel

# torchvision has no kernels for bfloat16.
_DTYPES = (torch.float32, torch.float64, torch.float16)
# The original counts a box's samples in an int.
_MOST_SAMPLES = 2**31 - 1


class _Pooling(NamedTuple):
    """The settings of `roikit::roi_align`, in the order of its schema."""

    pooled_size: list[int]
    spatial_scale: float
    sampling_ratio: int
    aligned: bool
    position_sensitive: bool


def _compute(kernel: Kernel, *args: Any) -> Any:
    """The result, or None if roikit refuses the arguments."""
    try:
        return kernel.execute(*args)
    except (TypeError, ValueError):
        return None


def _refuse_rows(bad: Tensor, rois: Tensor, expected: str) -> None:
    if bad.any():
        row = int(bad.nonzero()[0])
        raise RuntimeError(f"rois: row {row} is {rois[row].tolist()}, expected {expected}")


def _sides(rois: Tensor, scale: float) -> Tensor:
    """Each box's width and height on the map, rounded as the original rounds them."""
    corners = rois[:, 1:] * scale - 0.5
    return corners[:, 2:] - corners[:, :2]


def _refuse_stray_boxes(rois: Tensor, images: int, pooling: _Pooling) -> None:
    """Raise for a box with which the original would index outside its memory."""
    indices = rois[:, 0]
    inside = (indices > -1) & (indices < images)
    _refuse_rows(~inside, rois, f"a batch index in [0, {images})")
    sides = _sides(rois, pooling.spatial_scale)
    _refuse_rows(~sides.isfinite().all(1), rois, "coordinates that are finite once scaled")
    if pooling.sampling_ratio <= 0:
        samples = (sides.double().clamp(min=0) + max(pooling.pooled_size)).prod(1)
        _refuse_rows(samples > _MOST_SAMPLES, rois, "a box of fewer than 2^31 samples")


def _pool(kernel: Kernel, first: Tensor, rois: Tensor, shape: Sequence[int], how: _Pooling) -> Any:
    """Either direction: `first` is the map or the result's gradient, and `shape` is the map's."""
    if first.dtype not in _DTYPES or first.dtype != rois.dtype:
        return None
    if len(shape) != 4 or rois.shape[1:] != (5,):
        return None
    if how.position_sensitive and 0 in how.pooled_size:  # The original divides by it.
        raise RuntimeError(f"output_size: is {how.pooled_size}, expected positive sizes")
    # The boxes on a GPU are not read here, as that would wait for the device.
    readable = rois.is_cpu and len(rois) > 0
    result = None
    if not (readable and _means_something_else(rois, how)):
        map_shape = () if kernel is _roi_align.average else (shape,)
        result = _compute(kernel, first, rois, *map_shape, *how, False)
    # With no elements to make, the original never looks at a box.
    if result is None and readable and shape[1] > 0 and min(how.pooled_size) > 0:
        _refuse_stray_boxes(rois, shape[0], how)
    return result


def _means_something_else(rois: Tensor, pooling: _Pooling) -> bool:
    """Whether roikit would give zeros for a row that torchvision refuses, or makes NaN."""
    if rois.select(1, 0).min().item() < 0:
        return True
    if pooling.position_sensitive and pooling.sampling_ratio <= 0:
        return bool((_sides(rois, pooling.spatial_scale) <= 0).any())
    return False


def _align(
    input: Tensor, rois: Tensor, scale: float, rows: int, columns: int, ratio: int, aligned: bool
) -> Any:
    pooling = _Pooling([rows, columns], scale, ratio, aligned, False)
    return _pool(_roi_align.average, input, rois, input.shape, pooling)


def _align_backward(
    grad: Tensor,
    rois: Tensor,
    scale: float,
    rows: int,
    columns: int,
    images: int,
    channels: int,
    height: int,
    width: int,
    ratio: int,
    aligned: bool,
) -> Any:
    shape = (images, channels, height, width)
    pooling = _Pooling([rows, columns], scale, ratio, aligned, False)
    return _pool(_roi_align.average_backward, grad, rois, shape, pooling)


def _ps_align(
    input: Tensor, rois: Tensor, scale: float, rows: int, columns: int, ratio: int
) -> Any:
    pooling = _Pooling([rows, columns], scale, ratio, True, True)
    pooled = _pool(_roi_align.average, input, rois, input.shape, pooling)
    if pooled is None:
        return None
    # The channel that each bin read, for the original's backward kernel.
    channels = torch.arange(input.shape[1], dtype=torch.int32, device=input.device)
    return pooled, channels.view(pooled.shape[1:]).repeat(len(pooled), 1, 1, 1)


def _ps_align_backward(
    grad: Tensor,
    rois: Tensor,
    channel_mapping: Tensor,
    scale: float,
    rows: int,
    columns: int,
    ratio: int,
    *shape: int,
) -> Any:
    pooling = _Pooling([rows, columns], scale, ratio, True, True)
    return _pool(_roi_align.average_backward, grad, rois, shape, pooling)


class _Convolution(NamedTuple):
    """The arguments of `torchvision::deform_conv2d`, in the order of its schema."""

    input: Tensor
    weight: Tensor
    offset: Tensor
    mask: Tensor
    bias: Tensor
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    groups: int
    offset_groups: int
    use_mask: bool


def _translate(call: _Convolution) -> tuple[Any, ...] | None:
    """The arguments of `roikit::deform_conv2d`, if they say the same as torchvision's."""
    input, weight, offset, bias = call.input, call.weight, call.offset, call.bias
    mask = call.mask if call.use_mask else None
    stride = [call.stride_h, call.stride_w]
    if 0 in stride:  # The original divides by these.
        raise RuntimeError(f"stride: is {stride}, expected positive steps")
    if call.offset_groups == 0:
        raise RuntimeError("offset_groups: is 0, expected at least 1")
    others = (each for each in (weight, offset, bias, mask) if each is not None)
    if input.dtype not in _DTYPES or any(each.dtype != input.dtype for each in others):
        return None
    if any(each.dim() != 4 for each in (input, weight, offset)):
        return None
    # roikit takes both numbers of groups from the shapes.
    _, channels, rows, columns = weight.shape
    if channels * call.groups != input.shape[1]:
        return None
    if 2 * rows * columns * call.offset_groups != offset.shape[1]:
        return None
    padding, dilation = [call.pad_h, call.pad_w], [call.dilation_h, call.dilation_w]
    return input, offset, weight, bias, mask, stride, padding, dilation


def _convolve(*args: Any) -> Any:
    ours = _translate(_Convolution(*args))
    return None if ours is None else _compute(_deform_conv.forward, *ours, False)


def _convolve_backward(grad: Tensor, *args: Any) -> Any:
    call = _Convolution(*args)
    ours = _translate(call)
    if ours is None:
        return None
    grads = _compute(_deform_conv.backward, grad, *ours, [True, True, True, True, call.use_mask])
    if grads is None:
        return None
    if not call.use_mask:
        grads.append(torch.zeros_like(call.mask))
    by_input, by_offset, by_weight, by_bias, by_mask = (each.contiguous() for each in grads)
    return by_input, by_weight, by_offset, by_mask, by_bias


KERNELS: dict[str, Callable[..., Any]] = {
    "roi_align": _align,
    "_roi_align_backward": _align_backward,
    "ps_roi_align": _ps_align,
    "_ps_roi_align_backward": _ps_align_backward,
    "deform_conv2d": _convolve,
    "_deform_conv2d_backward": _convolve_backward,
}
