"""detectron2's rotated ROIAlign and deformable convolutions, and where its kernels are put.

With `detectron2._C` compiled, roikit takes NMS, rotated IoU, and the other CPU calls that are
within its limits. Without it, roikit takes every call.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, Callable, NoReturn, cast

import torch

from ..torch import roi_align_rotated
from ..torch._arguments import require_rank
from ..torch._layer import serves
from ..torch._replacing import replace_function
from . import _detectron2_boxes as boxes
from ._calls import in_place_of, is_on_cpu, runtime_errors, take_cpu_calls, with_fallback
from ._convolution import Convolution, Steps, convolve, require_groups


@runtime_errors
def roi_align_rotated_forward(
    input: torch.Tensor,
    rois: torch.Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
) -> torch.Tensor:
    size = (pooled_height, pooled_width)
    return roi_align_rotated(input, rois, size, spatial_scale, sampling_ratio, aligned=True)


@runtime_errors
def roi_align_rotated_backward(
    grad: torch.Tensor,
    rois: torch.Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
) -> torch.Tensor:
    shape, size = (batch_size, channels, height, width), (pooled_height, pooled_width)
    settings = (shape, size, spatial_scale, sampling_ratio, True, False)
    return cast(torch.Tensor, torch.ops.roikit.roi_align_rotated_backward(grad, rois, *settings))


@runtime_errors
def _convolve(geometry: Convolution, groups: int, *tensors: Any) -> torch.Tensor:
    input, offset, mask, weight, _ = tensors
    require_groups(input, weight, groups)
    geometry.require_exact(offset, mask)
    return convolve(geometry, *tensors)


@runtime_errors
def _geometry(input: torch.Tensor, weight: torch.Tensor, steps: Steps, groups: int) -> Convolution:
    return Convolution(input, weight, steps, groups)


def deform_conv(
    input: torch.Tensor,
    offset: torch.Tensor,
    weight: torch.Tensor,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    deformable_groups: int = 1,
    im2col_step: int = 64,
) -> torch.Tensor:
    # detectron2 makes this check and the next in Python, so they raise ValueError.
    require_rank(input, 4, "input")
    geometry = _geometry(input, weight, Steps.of(stride, padding, dilation), deformable_groups)
    if 0 in geometry.output_size:
        raise ValueError(f"input: has shape {tuple(input.shape)}, too small to give an output")
    return _convolve(geometry, groups, input, offset, None, weight, None)


def modulated_deform_conv(
    input: torch.Tensor,
    offset: torch.Tensor,
    mask: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
    deformable_groups: int = 1,
) -> torch.Tensor:
    geometry = _geometry(input, weight, Steps.of(stride, padding, dilation), deformable_groups)
    return _convolve(geometry, groups, input, offset, mask, weight, bias)


_ROTATED = (roi_align_rotated_forward, roi_align_rotated_backward)
_KERNELS = (*_ROTATED, boxes.box_iou_rotated, boxes.nms_rotated)
_BOX_COLUMNS = 6


def _over(original: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, with a compiled detectron2's `original` for the calls that stay with that."""
    if kernel in _ROTATED:
        return in_place_of(original, with_fallback(kernel, original, _BOX_COLUMNS), is_on_cpu)
    return in_place_of(original, kernel, serves)


@functools.lru_cache(maxsize=None)
def _register(kernel: Callable[..., Any], compiled: bool) -> torch.library.Library:
    """Serve one of `torch.ops.detectron2`, for as long as the cache keeps the library."""
    library, name = torch.library.Library("detectron2", "FRAGMENT"), kernel.__name__
    devices = ["CPU"] if compiled and kernel in _ROTATED else ["CPU", "CUDA"]
    if compiled:
        # The extension's kernel is registered as a composite, which `decompose` calls.
        kernel = _over(getattr(torch.ops.detectron2, name).default.decompose, kernel)
    else:
        library.define(torch.library.infer_schema(kernel, op_name=name, mutates_args=()))
    # The extension has one kernel for all devices, which that of a single device outranks.
    # Above autograd too: that and every tracer then see roikit's operator.
    for device in devices:
        library.impl(name, kernel, device)
        library.impl(name, kernel, f"Autograd{device}")
    return library


class _NotCompiled:
    """Takes the place of `detectron2._C` in `detectron2.layers`, and nowhere else."""

    roi_align_rotated_forward = staticmethod(roi_align_rotated_forward)
    roi_align_rotated_backward = staticmethod(roi_align_rotated_backward)
    box_iou_rotated = staticmethod(boxes.box_iou_rotated)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name} needs a compiled detectron2: roikit does not supply it")


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Let `detectron2.layers` import in full without the extension.

    The rest of detectron2 must still find the extension missing, as it then evaluates without it.
    """
    package = vars(sys.modules["detectron2"])
    try:
        importlib.import_module("detectron2._C")
    except ImportError:
        package["_C"] = _NotCompiled()
    try:
        yield
        importlib.import_module("detectron2.layers.rotated_boxes")  # The package leaves it out.
    finally:
        if isinstance(package.get("_C"), _NotCompiled):
            del package["_C"]


def serve(layers: ModuleType) -> None:
    """Patch `detectron2.layers`, which has been imported."""
    convolutions = sys.modules[f"{layers.__name__}.deform_conv"]
    extension = vars(convolutions).get("_C")
    compiled = isinstance(extension, ModuleType)

    # Release 0.6 has most kernels in its extension; later code has them all in `torch.ops`.
    kernel: Callable[..., Any]
    for kernel in _KERNELS:
        if compiled and (original := getattr(extension, kernel.__name__, None)):
            setattr(extension, kernel.__name__, _over(original, kernel))
        if not compiled or hasattr(torch.ops.detectron2, kernel.__name__):
            _register(kernel, compiled)
    nms = sys.modules[f"{layers.__name__}.nms"]
    replace_function(nms, "nms_rotated", boxes.call_nms_rotated)
    replace_function(nms, "batched_nms", boxes.batched_nms)
    replace_function(nms, "batched_nms_rotated", boxes.batched_nms_rotated)

    if extension is None:
        warnings.warn(
            "detectron2 is not compiled, and has discarded its deformable layers: call "
            "roikit.compat.install() before importing it",
            RuntimeWarning,
            stacklevel=1,
        )
    elif compiled:
        take_cpu_calls(convolutions, deform_conv, modulated_deform_conv)
    else:
        vars(convolutions).update(
            deform_conv=deform_conv, modulated_deform_conv=modulated_deform_conv
        )
