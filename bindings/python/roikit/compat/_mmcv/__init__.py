"""`mmcv._ext`, the compiled module that mmcv-lite lacks.

mmcv's own layers and autograd functions stay in use. The functions here have the names and the
arguments of its kernels, and most of them write to tensors that the caller has allocated.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any, Callable, NoReturn

from ...torch._layer import serves
from .._calls import as_compiled, in_place_of, is_eager_and_served, is_on_cpu, with_fallback
from . import attention, boxes, deform_conv, deform_roi_pool, focal_loss, roi_align

_KERNELS: list[Callable[..., Any]] = [
    attention.ms_deform_attn_backward,
    attention.ms_deform_attn_forward,
    deform_conv.deform_conv_backward_input,
    deform_conv.deform_conv_backward_parameters,
    deform_conv.deform_conv_forward,
    deform_conv.modulated_deform_conv_backward,
    deform_conv.modulated_deform_conv_forward,
    deform_roi_pool.deform_roi_pool_backward,
    deform_roi_pool.deform_roi_pool_forward,
    focal_loss.sigmoid_focal_loss_backward,
    focal_loss.sigmoid_focal_loss_forward,
    roi_align.roi_align_backward,
    roi_align.roi_align_forward,
    roi_align.roi_align_rotated_backward,
    roi_align.roi_align_rotated_forward,
]
_BOX_KERNELS: list[Callable[..., Any]] = [
    boxes.box_iou_rotated,
    boxes.nms,
    boxes.nms_rotated,
    boxes.softnms,
]

# The columns of a box, for the kernels that take boxes and that mmcv has on the CPU too.
_BOX_COLUMNS = {
    "roi_align_backward": 5,
    "roi_align_forward": 5,
    "roi_align_rotated_backward": 6,
    "roi_align_rotated_forward": 6,
}


def _missing(name: str) -> Callable[..., NoReturn]:
    """mmcv looks up every kernel when it is imported, so only a call may fail."""
    if name.startswith("_"):
        raise AttributeError(f"module 'mmcv._ext' has no attribute {name!r}")

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(
            f"mmcv's {name} needs a compiled mmcv. roikit supplies only RoIAlign, RoIAlignRotated, "
            "DeformConv2d, ModulatedDeformConv2d, DeformRoIPool, MultiScaleDeformableAttention, "
            "nms, soft_nms, nms_rotated, box_iou_rotated and sigmoid_focal_loss."
        )

    return refuse


def serve(module: ModuleType, compiled: bool) -> None:
    """Fill in an empty `mmcv._ext`. Of a compiled one, take the CPU calls, attention and NMS."""
    names = vars(module)
    for kernel in _KERNELS:
        name, ours = kernel.__name__, as_compiled(kernel)
        if name in names and name in _BOX_COLUMNS:
            ours = with_fallback(ours, names[name], _BOX_COLUMNS[name])
        if name in names:
            ours = in_place_of(names[name], ours, serves if "attn" in name else is_on_cpu)
        names[name] = ours
    for kernel in _BOX_KERNELS:
        name, ours = kernel.__name__, as_compiled(kernel)
        names[name] = in_place_of(names[name], ours, is_eager_and_served) if name in names else ours
    if not compiled:
        # For the report of the environment, with which a training run begins.
        names["get_compiler_version"] = lambda: "n/a (roikit)"
        names["get_compiling_cuda_version"] = lambda: "n/a (roikit)"
        names["__getattr__"] = _missing
