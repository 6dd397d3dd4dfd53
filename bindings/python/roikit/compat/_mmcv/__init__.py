"""`mmcv._ext`, the compiled module that mmcv-lite lacks.

mmcv's own layers and autograd functions stay in use. The functions here have the names and the
arguments of its kernels, and most of them write to tensors that the caller has allocated.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Callable, NoReturn

import torch

from .._calls import runtime_errors
from .._limits import renamed, with_fallback
from . import attention, deform_conv, deform_roi_pool, roi_align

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
    roi_align.roi_align_backward,
    roi_align.roi_align_forward,
    roi_align.roi_align_rotated_backward,
    roi_align.roi_align_rotated_forward,
]

# The columns of a box, for the kernels that take boxes and that mmcv has on the CPU too.
_BOX_COLUMNS = {
    "roi_align_backward": 5,
    "roi_align_forward": 5,
    "roi_align_rotated_backward": 6,
    "roi_align_rotated_forward": 6,
}


def _nms(
    boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float, offset: int
) -> torch.Tensor:
    """With an `offset` of 1, a box includes the pixels at its far edges."""
    import torchvision.ops

    dtype = torch.promote_types(boxes.dtype, torch.float32)
    corners = boxes.to(dtype) + boxes.new_tensor([0, 0, offset, offset], dtype=dtype)
    kept: torch.Tensor = torchvision.ops.nms(corners, scores.to(dtype), iou_threshold)
    return kept


def _missing(name: str) -> Callable[..., NoReturn]:
    """mmcv looks up every kernel when it is imported, so only a call may fail."""
    if name.startswith("_"):
        raise AttributeError(f"module 'mmcv._ext' has no attribute {name!r}")

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(
            f"mmcv's {name} needs a compiled mmcv. roikit supplies only RoIAlign, RoIAlignRotated, "
            "DeformConv2d, ModulatedDeformConv2d, DeformRoIPool, MultiScaleDeformableAttention "
            "and nms."
        )

    return refuse


def _is_on_cpu(arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    tensors = (each for each in (*arguments, *options.values()) if isinstance(each, torch.Tensor))
    return all(tensor.is_cpu for tensor in tensors)


def _in_place_of(
    original: Callable[..., Any] | None, kernel: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(kernel)
    def ours(*arguments: Any, **options: Any) -> Any:
        with runtime_errors(), torch.no_grad():
            return kernel(*arguments, **renamed(options))

    if original is None:
        return ours
    columns = _BOX_COLUMNS.get(kernel.__name__)
    on_cpu = with_fallback(ours, original, columns) if columns else ours

    @functools.wraps(kernel)
    def choose(*arguments: Any, **options: Any) -> Any:
        return (on_cpu if _is_on_cpu(arguments, options) else original)(*arguments, **options)

    return choose


def serve(module: ModuleType, compiled: bool) -> None:
    """Fill in an empty `mmcv._ext`, or take over the CPU calls of a compiled one."""
    names = vars(module)
    for kernel in _KERNELS:
        names[kernel.__name__] = _in_place_of(names.get(kernel.__name__), kernel)
    if not compiled:
        names["nms"] = _nms
        # For the report of the environment, with which a training run begins.
        names["get_compiler_version"] = lambda: "n/a (roikit)"
        names["get_compiling_cuda_version"] = lambda: "n/a (roikit)"
        names["__getattr__"] = _missing
