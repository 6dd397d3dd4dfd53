"""BasicSR's deformable convolutions on the CPU, which its Python refuses before any kernel."""

from __future__ import annotations

from types import ModuleType

import torch

from ._calls import take_cpu_calls
from ._detectron2 import deform_conv
from .dcn_v2 import dcn_v2_conv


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
    """The shapes tell the number of groups."""
    return dcn_v2_conv(
        input, offset, mask, weight, bias, stride, padding, dilation, deformable_groups
    )


def serve(module: ModuleType) -> None:
    take_cpu_calls(module, deform_conv, modulated_deform_conv)
