"""Switches a model from torchvision's operators to roikit's."""

from __future__ import annotations

import math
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


def _has_own_levels(module: torch.nn.Module) -> bool:
    """Whether a pooler's `map_levels`, which ours never reads, is not what its settings give."""
    mapper, scales = getattr(module, "map_levels", None), getattr(module, "scales", None)
    if mapper is None or scales is None:
        return False
    levels = (int(-math.log2(scale)) for scale in (scales[0], scales[-1]))
    rule = (module.canonical_scale, module.canonical_level)
    usual = torchvision_module("poolers").LevelMapper(*levels, *rule)
    return type(mapper) is not type(usual) or vars(mapper) != vars(usual)


def convert(model: _Model) -> _Model:
    """Turn each of torchvision's modules in `model` into roikit's, in place, and return `model`.

    The modules stay the same objects, so their settings, hooks and state are kept. Subclasses of
    torchvision's modules may compute something else, and are left alone, as is a pooler that was
    given its own `map_levels`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        if type(module) in _REPLACEMENTS and not _has_own_levels(module):
            module.__class__ = _REPLACEMENTS[type(module)]
    return model
