"""Switches a model from torchvision's operators to roikit's."""

from __future__ import annotations

from typing import TypeVar

import torch

from ._deform_conv import DeformConv2d
from ._module import torchvision_module
from ._pyramid import MultiScaleRoIAlign
from ._roi_align import PSRoIAlign, RoIAlign

_Model = TypeVar("_Model", bound=torch.nn.Module)

_REPLACEMENTS = {
    torchvision_module(ours.__name__): ours
    for ours in (DeformConv2d, MultiScaleRoIAlign, PSRoIAlign, RoIAlign)
}
_REPLACEMENTS.pop(torch.nn.Module, None)  # Without torchvision there is nothing to replace.


def convert(model: _Model) -> _Model:
    """Turn each of torchvision's modules in `model` into roikit's, in place, and return `model`.

    The modules stay the same objects, so their settings, hooks and state are kept. Subclasses of
    torchvision's modules may compute something else, and are left alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        if type(module) in _REPLACEMENTS:
            module.__class__ = _REPLACEMENTS[type(module)]
    return model
