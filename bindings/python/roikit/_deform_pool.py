"""Deformable position-sensitive ROI pooling on NumPy and DLPack arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ._arguments import flag, integer, pair, real
from ._arrays import Call
from ._operator import Input, Operator

# The library's `trans_std` when none is given.
_UNSET = -1.0


DEFORM_POOL = Operator(
    "deform_psroi_pool",
    inputs=[
        Input("data", 4, has_layout=True),
        Input("rois", 2, columns=5, gradient="zeros"),
        Input("offset", 4, has_layout=True, optional=True),
    ],
    fields={
        "pooled_size": pair,
        "spatial_scale": real,
        "output_dim": integer,
        "group_size": integer,
        "part_size": integer,
        "sample_per_part": integer,
        "trans_std": lambda value, name: _UNSET if value is None else real(value, name),
        "aligned": flag,
    },
    shape_from=("data", "rois"),
)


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
    trans_std: float | None = None,
    aligned: bool = False,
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
        trans_std: An offset of 1 moves a bin by this share of the box's side. Offsets need it.
        aligned: Each bin is that of aligned `roi_align`, shifted by its offset, as in mmcv's
            `DeformRoIPool`. Boxes are not rounded, samples off the map count as zeros, a
            `sample_per_part` of 0 or less is adaptive, and a NaN offset makes its bin NaN.
        layout: "NCHW" or "NHWC": the axis order of `data`, `offset` and the result.

    The other arguments, and the result, are those of `roi_align`.
    """
    settings = (spatial_scale, output_dim, group_size, part_size, sample_per_part, trans_std)
    call = Call(DEFORM_POOL, layout, accumulate)
    return call.forward((data, rois, offset), (pooled_size, *settings, aligned), out)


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
    trans_std: float | None = None,
    aligned: bool = False,
    wrt: str | Iterable[str] | None = None,
    layout: str = "NCHW",
    out: Mapping[str, Any] | None = None,
    accumulate: bool = False,
) -> dict[str, Any]:
    """The gradients of `deform_psroi_pool`, as "data" and "offset".

    The pooled size is that of `grad_output`. `wrt` and `out` are as for `deform_conv2d_backward`,
    and the other arguments are those of `deform_psroi_pool`.
    """
    settings = (spatial_scale, output_dim, group_size, part_size, sample_per_part, trans_std)
    call = Call(DEFORM_POOL, layout, accumulate)
    return call.gradients(grad_output, (data, rois, offset), (*settings, aligned), wrt, out)
