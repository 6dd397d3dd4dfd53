"""detectron2's rotated ROIAlign and deformable convolutions.

With `detectron2._C` compiled, roikit takes the CPU calls that are within its limits, and leaves the
rest alone. Without it, roikit takes every call.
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
from ._calls import runtime_errors, take_cpu_calls, with_fallback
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
_BOX_COLUMNS = 6


@functools.lru_cache(maxsize=None)
def _register_rotated(compiled: bool) -> torch.library.Library:
    """Serve `torch.ops.detectron2`, for as long as the cache keeps the library."""
    library = torch.library.Library("detectron2", "FRAGMENT")
    kernel: Callable[..., Any]
    for kernel in _ROTATED:
        name = kernel.__name__
        if compiled:
            # The extension's kernel is registered as a composite, which `decompose` calls.
            original = getattr(torch.ops.detectron2, name).default.decompose
            kernel = with_fallback(kernel, original, _BOX_COLUMNS)
        else:
            library.define(torch.library.infer_schema(kernel, op_name=name, mutates_args=()))
        # The extension has one kernel for all devices, which that of a single device outranks.
        # Above autograd too: that and every tracer then see roikit's operator.
        for device in ("CPU",) if compiled else ("CPU", "CUDA"):
            library.impl(name, kernel, device)
            library.impl(name, kernel, f"Autograd{device}")
    return library


class _NotCompiled:
    """Takes the place of `detectron2._C` in `detectron2.layers`, and nowhere else."""

    roi_align_rotated_forward = staticmethod(roi_align_rotated_forward)
    roi_align_rotated_backward = staticmethod(roi_align_rotated_backward)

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
    finally:
        if isinstance(package.get("_C"), _NotCompiled):
            del package["_C"]


def serve(layers: ModuleType) -> None:
    """Patch `detectron2.layers`, which has been imported."""
    convolutions = sys.modules[f"{layers.__name__}.deform_conv"]
    extension = vars(convolutions).get("_C")
    compiled = isinstance(extension, ModuleType)

    # Release 0.6 has the rotated kernels in its extension; later code has them in `torch.ops`.
    if compiled and hasattr(extension, "roi_align_rotated_forward"):
        names = vars(extension)
        kernels = [with_fallback(ours, names[ours.__name__], _BOX_COLUMNS) for ours in _ROTATED]
        take_cpu_calls(extension, *kernels)
    else:
        _register_rotated(compiled)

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
