"""mmcv's functions `roi_align` and `deform_roi_pool`, each of which only calls its kernel.

They first fill a result with zeros, which takes longer than the pooling. So where they would end
on roikit, this calls its operator instead.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch.jit import is_tracing  # type: ignore[attr-defined]

from ...torch import roi_align as pool
from ...torch._arguments import as_sizes
from .deform_roi_pool import as_arguments


def roi_align(
    input: torch.Tensor,
    rois: torch.Tensor,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Any:
    if pool_mode != "avg":  # mmcv's backward pass allows a change to the input meanwhile.
        input, pool_mode = input.clone(), {"max": "max"}.get(pool_mode, "")
    return pool(input, rois, output_size, spatial_scale, sampling_ratio, aligned, mode=pool_mode)


def deform_roi_pool(input: Any, rois: Any, offset: Any, output_size: Any, *settings: Any) -> Any:
    arguments = as_arguments(input, rois, offset, as_sizes(output_size, "output_size"), *settings)
    return torch.ops.roikit.deform_psroi_pool(*arguments, False, True)


def serve(module: ModuleType) -> None:
    name = module.__name__.rpartition(".")[2]
    ours, original = globals()[name], getattr(module, name)
    kernels = module.ext_module
    is_compiled = hasattr(kernels, "__file__")

    def function(input: torch.Tensor, rois: torch.Tensor, *settings: Any) -> Any:
        is_ours = module.ext_module is kernels and (
            input.is_cpu or (input.is_cuda and not is_compiled)
        )
        # mmcv's own function has the rule for ONNX, and gives every gradient contiguous.
        is_plain = torch.compiler.is_compiling() or input.is_contiguous()
        if is_ours and is_plain and not is_tracing():
            try:
                return ours(input, rois, *settings)
            except (TypeError, ValueError):
                pass  # Its kernel raises as mmcv's would, or leaves the call to that.
        return original(input, rois, *settings)

    function.__module__, function.__qualname__ = module.__name__, name  # For pickle.
    vars(module)[name] = function
