"""Deformable position-sensitive ROI pooling on NumPy and DLPack arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ._arguments import flag, integer, pair, real, wanted_gradients
from ._ffi import ffi
from ._library import check, lib, new_struct, request
from ._stream import array_options
from ._tensor import Tensor, as_boxes, as_input, as_output, layout_axes


def make_params(
    pooled_size: int | Sequence[int],
    spatial_scale: float,
    output_dim: int,
    group_size: int,
    part_size: int,
    sample_per_part: int,
    trans_std: float,
) -> Any:
    """A `roikit_deform_psroi_pool_params`."""
    params = new_struct("roikit_deform_psroi_pool_params")
    params.pooled_size = pair(pooled_size, "pooled_size")
    params.spatial_scale = real(spatial_scale, "spatial_scale")
    params.output_dim = integer(output_dim, "output_dim")
    params.group_size = integer(group_size, "group_size")
    params.part_size = integer(part_size, "part_size")
    params.sample_per_part = integer(sample_per_part, "sample_per_part")
    params.trans_std = real(trans_std, "trans_std")
    return params


def output_shape(data_shape: Sequence[int], num_rois: int, params: Any) -> list[int]:
    shape = ffi.new("int64_t[4]")
    check(lib.roikit_deform_psroi_pool_output_shape(data_shape, num_rois, params, shape))
    return list(shape)


def _as_inputs(data: Any, offset: Any, axes: Sequence[int]) -> dict[str, Tensor]:
    moves = {} if offset is None else {"offset": as_input(offset, "offset", axes)}
    return {"data": as_input(data, "data", axes), **moves}


def _pointers(tensors: Mapping[str, Tensor]) -> list[Any]:
    return [tensors[name].c if name in tensors else ffi.NULL for name in ("data", "offset")]


def deform_psroi_pool(
    data: Any,
    rois: Any,
    offset: Any,
    pooled_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    *,
    output_dim: int = 0,
    group_size: int = 1,
    part_size: int = 0,
    sample_per_part: int = 1,
    trans_std: float = 0.0,
    layout: str = "NCHW",
    out: Any = None,
    accumulate: bool = False,
) -> Any:
    """Average samples over a grid of bins in each box, with each bin moved by a learned offset.

    Args:
        rois: As for `roi_align`, but boxes are rounded, and include their last pixel.
        offset: (boxes or more, 2 * classes, part rows, part columns), x before y. Each class moves
            an equal run of the output channels. None moves nothing, as MXNet's `no_trans` does.
        output_dim: Output channels; `data` has `group_size` squared times as many. With 0,
            whatever it has.
        group_size: The bins are cut into this many groups each way, each with its own channels.
        part_size: The bins are cut into this many parts each way, each with its own offset. With
            0, each bin is a part.
        sample_per_part: Samples along each side of a bin. Those off the map are left out.
        trans_std: An offset of 1 moves a bin by this share of the box's side.
        layout: "NCHW" or "NHWC": the axis order of `data`, `offset` and the result.

    The other arguments, and the result, are those of `roi_align`.
    """
    axes, accumulate = layout_axes(layout), flag(accumulate, "accumulate")
    settings = (output_dim, group_size, part_size, sample_per_part, trans_std)
    params = make_params(pooled_size, spatial_scale, *settings)
    inputs, boxes = _as_inputs(data, offset, axes), as_boxes(rois, "rois", 5)
    count = boxes.require_rank(2, "rois")[0]
    shape = output_shape(inputs["data"].require_rank(4, "data"), count, params)
    out, target = as_output(out, accumulate, inputs["data"], shape, axes)
    (maps, moves), req = _pointers(inputs), request(accumulate)
    check(
        lib.roikit_deform_psroi_pool(maps, boxes.c, moves, params, target.c, req, array_options())
    )
    return out


def deform_psroi_pool_backward(
    grad_output: Any,
    data: Any,
    rois: Any,
    offset: Any,
    spatial_scale: float = 1.0,
    *,
    output_dim: int = 0,
    group_size: int = 1,
    part_size: int = 0,
    sample_per_part: int = 1,
    trans_std: float = 0.0,
    wrt: str | Iterable[str] | None = None,
    layout: str = "NCHW",
    out: Mapping[str, Any] | None = None,
    accumulate: bool = False,
) -> dict[str, Any]:
    """The gradients of `deform_psroi_pool`, as "data" and "offset".

    The pooled size is that of `grad_output`. `wrt` and `out` are as for `deform_conv2d_backward`,
    and the other arguments are those of `deform_psroi_pool`.
    """
    axes, accumulate = layout_axes(layout), flag(accumulate, "accumulate")
    grad = as_input(grad_output, "grad_output", axes)
    settings = (output_dim, group_size, part_size, sample_per_part, trans_std)
    params = make_params(grad.require_rank(4, "grad_output")[2:], spatial_scale, *settings)
    inputs, boxes = _as_inputs(data, offset, axes), as_boxes(rois, "rois", 5)
    results, targets = wanted_gradients(wrt, out, inputs), {}
    for name, array in results.items():
        shape = inputs[name].require_rank(4, name)
        results[name], targets[name] = as_output(array, accumulate, inputs[name], shape, axes)
    (maps, moves), (grad_maps, grad_moves) = _pointers(inputs), _pointers(targets)
    req = request(accumulate)
    grads = (grad_maps, req, ffi.NULL, lib.ROIKIT_SKIP, grad_moves, req)
    check(
        lib.roikit_deform_psroi_pool_backward(
            grad.c, maps, boxes.c, moves, params, *grads, array_options()
        )
    )
    return results
