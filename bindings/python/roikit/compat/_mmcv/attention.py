"""mmcv's multi-scale deformable attention: its kernels, and the Python that it runs on a CPU."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from ...torch._attention_hosts import FUNCTION, replace
from .. import _deformable_detr
from .._calls import add


def ms_deform_attn_forward(*arguments: Any, im2col_step: int | None = None) -> Any:
    """The arguments are the value, the levels' shapes and starts, the locations and the weights."""
    return _deformable_detr.ms_deform_attn_forward(*arguments[:5], im2col_step)


def ms_deform_attn_backward(*tensors: torch.Tensor, im2col_step: int | None = None) -> None:
    """After those come the output's gradient, and the three to add to, which mmcv has zeroed."""
    grads = _deformable_detr.ms_deform_attn_backward(*tensors[:6], im2col_step)
    names = ("grad_value", "grad_sampling_loc", "grad_attn_weight")
    add(**dict(zip(names, zip(tensors[6:], grads))))


def serve(module: ModuleType) -> None:
    """Serves `mmcv.ops.multi_scale_deform_attn`, whose layer calls no kernel on a CPU."""
    replace(module, "multi_scale_deformable_attn_pytorch", FUNCTION)
