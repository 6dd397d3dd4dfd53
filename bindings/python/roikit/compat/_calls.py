"""What the stand-ins for compiled functions share. Each computes with `torch.ops.roikit`."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, TypeVar, cast

import torch

from ..torch._arguments import is_eager
from ..torch._layer import serves

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])
# How the library's errors begin for a call that is only beyond its limits.
_LIMITED = ("sampling_ratio", "spatial_scale", "pooled_size", "rois: row")


def _renamed(options: dict[str, Any]) -> dict[str, Any]:
    """mmcv 1.3 and 1.4 give their rotated kernels the sampling ratio as `sample_num`."""
    return {"sampling_ratio" if key == "sample_num" else key: options[key] for key in options}


def runtime_errors(kernel: _Kernel) -> _Kernel:
    """Raise a refusal as PyTorch's compiled extensions do."""

    @functools.wraps(kernel)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return kernel(*arguments, **_renamed(options))
        except (TypeError, ValueError) as error:
            raise RuntimeError(str(error)) from error

    return cast(_Kernel, call)


def as_compiled(kernel: _Kernel) -> _Kernel:
    """`runtime_errors`, and no result is part of a graph."""
    checked = runtime_errors(kernel)

    @functools.wraps(kernel)
    def call(*arguments: Any, **options: Any) -> Any:
        # In an autograd function gradients are off already, and an exporter would record a switch.
        if not torch.is_grad_enabled():
            return checked(*arguments, **options)
        with torch.no_grad():
            return checked(*arguments, **options)

    return cast(_Kernel, call)


def require_shape(tensor: torch.Tensor, shape: tuple[int, ...], name: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name}: has shape {tuple(tensor.shape)}, expected {tuple(shape)}")


def rotated_rows(boxes: torch.Tensor) -> torch.Tensor:
    """The hosts' kernels for rotated boxes read five numbers of a row, which may have more."""
    rows = boxes.flatten(1) if boxes.dim() > 2 else boxes
    return rows[:, :5] if rows.dim() == 2 and rows.shape[1] > 5 else rows


def score_list(scores: torch.Tensor) -> torch.Tensor:
    """The hosts' kernels for NMS take a column of scores too."""
    return scores[:, 0] if scores.dim() == 2 and scores.shape[1] == 1 else scores


def without_nan(iou_threshold: float) -> float:
    """No IoU passes a threshold of NaN, and none passes 2."""
    return 2.0 if iou_threshold != iou_threshold else iou_threshold


def _has_no_alias(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()  # This object is one use, and the tensor another.
    return torch._C._storage_Use_Count(storage._cdata) == 2 and storage.resizable()


def write(target: torch.Tensor, result: torch.Tensor) -> None:
    """Give the caller's tensor a result. One that owns its memory takes the result's instead."""
    require_shape(target, result.shape, "output")
    is_alike = target.dtype == result.dtype and target.stride() == result.stride()
    if is_eager(target) and is_alike and target.device == result.device and _has_no_alias(target):
        target.set_(result.untyped_storage(), 0, result.shape, result.stride())
    else:
        target.copy_(result)


def add(**pairs: tuple[torch.Tensor, torch.Tensor | None]) -> None:
    """Add each gradient that is not None to the caller's tensor of that name."""
    given = [(name, target, grad) for name, (target, grad) in pairs.items() if grad is not None]
    for name, target, grad in given:
        require_shape(target, grad.shape, name)
    for _, target, grad in given:
        target.add_(grad)


def with_fallback(ours: _Kernel, original: Callable[..., Any], columns: int) -> _Kernel:
    """`ours`, a kernel whose boxes have `columns` columns, with `original` for what it cannot do.

    The library refuses a call for the same reasons in both directions. So a backward pass runs on
    the same side as its forward pass, which mmcv's maximum mode relies on.
    """
    signature = inspect.signature(ours)

    def has_sound_rows(rois: torch.Tensor, spatial_scale: float, **call: Any) -> bool:
        """Whether the boxes are finite and name images of the batch. A host checks neither."""
        images = call.get("batch_size") or len(call.get("input", call.get("grad_input", ())))
        if rois.dim() != 2 or rois.shape[1] != columns:
            return False
        is_inside = (rois[:, 0] > -1) & (rois[:, 0] < images)
        return bool(is_inside.all() and (rois[:, 1:] * spatial_scale).isfinite().all())

    @functools.wraps(ours)
    def attempt(*arguments: Any, **options: Any) -> Any:
        try:
            return ours(*arguments, **options)
        except RuntimeError as error:
            call = signature.bind(*arguments, **_renamed(options)).arguments
            if not (str(error).startswith(_LIMITED) and has_sound_rows(**call)):
                raise
        return original(*arguments, **options)

    return cast(_Kernel, attempt)


def in_place_of(
    original: Callable[..., Any], ours: _Kernel, takes: Callable[[torch.Tensor], bool]
) -> _Kernel:
    """`ours` where it `takes` the first argument, and elsewhere a compiled host's own kernel."""

    @functools.wraps(ours)
    def choose(*arguments: Any, **options: Any) -> Any:
        is_ours = len(arguments) > 0 and takes(arguments[0])
        return (ours if is_ours else original)(*arguments, **options)

    return cast(_Kernel, choose)


def is_on_cpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def is_eager_and_served(tensor: torch.Tensor) -> bool:
    return is_eager(tensor) and serves(tensor)


def take_cpu_calls(module: Any, *kernels: Callable[..., Any]) -> None:
    """Put each kernel in `module`. One that is already there keeps the other devices."""
    for kernel in kernels:
        original = vars(module).get(kernel.__name__)
        vars(module)[kernel.__name__] = (
            in_place_of(original, kernel, is_on_cpu) if original else kernel
        )
