"""Errors for the routes through PyTorch that `roikit::*` do not take."""

from __future__ import annotations

import traceback

import torch

ADVICE = (
    "Use torchvision's modules under roikit.torch.install() instead; "
    "roikit.torch.revert(model) undoes convert."
)


def refuse_tangent(tensor: torch.Tensor, name: str) -> None:
    """torch.library has no rule for forward mode, and would silently give a tangent of zeros."""
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{name}: forward-mode differentiation is not supported")


def refuse_onnx_translation(name: str) -> None:
    """Raise if a program that already holds the operator `name` is being exported to ONNX."""
    if not torch.onnx.is_in_onnx_export():
        return
    # The exporter tells an operator nothing, not even that the caller has translations to offer.
    frames = (frame for frame, _ in traceback.walk_stack(None))
    if not any(frame.f_locals.get("custom_translation_table") for frame in frames):
        raise NotImplementedError(
            f"this program holds {name}, which has no translation to ONNX. Pass the module itself "
            f"to torch.onnx.export, or export it again without roikit's operators. {ADVICE}"
        )
