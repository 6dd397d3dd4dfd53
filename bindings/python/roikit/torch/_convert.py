"""Switches a model from the operators of torchvision and transformers to roikit's, and back."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from ._attention_hosts import METHOD, ConvertedAttention, is_as_expected, is_transformers_class
from ._deform_conv import DeformConv2d
from ._module import torchvision_module
from ._pyramid import MultiScaleRoIAlign, is_same_mapper, usual_mapper
from ._roi_align import PSRoIAlign, RoIAlign

_Model = TypeVar("_Model", bound=torch.nn.Module)

_REPLACEMENTS = {
    torchvision_module(ours.__name__): ours
    for ours in (DeformConv2d, MultiScaleRoIAlign, PSRoIAlign, RoIAlign)
}
_REPLACEMENTS.pop(torch.nn.Module, None)  # Without torchvision there is nothing to replace.
_ORIGINALS = {ours: theirs for theirs, ours in _REPLACEMENTS.items()}
# The settings that only roikit's modules have. Their classes hold the defaults.
_OWN_SETTINGS = ("memory_format", "mode", "rois_gradient")


def _modules(model: torch.nn.Module) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    return list(model.modules())


def _usual_levels(pooler: Any) -> Any:
    return usual_mapper(pooler.scales, pooler.canonical_scale, pooler.canonical_level)


def _has_own_levels(module: torch.nn.Module) -> bool:
    """Whether a pooler's `map_levels`, which ours never reads, is not what its settings give."""
    mapper, scales = getattr(module, "map_levels", None), getattr(module, "scales", None)
    return not (mapper is None or scales is None or is_same_mapper(mapper, _usual_levels(module)))


def convert(model: _Model) -> _Model:
    """Turn each of torchvision's modules in `model` into roikit's, in place, and return `model`.

    The modules stay the same objects, so their settings, hooks and state are kept. Subclasses of
    torchvision's modules may compute something else, and are left alone, as is a pooler that was
    given its own `map_levels`.

    Each `MultiScaleDeformableAttention` of transformers is converted too, or left alone with a
    warning if its code is not as expected.
    """
    modules = _modules(model)
    attentions = {
        kind
        for kind in {type(module) for module in modules}
        if is_transformers_class(kind)
        and is_as_expected(kind.forward, METHOD, f"{kind.__module__}.{kind.__name__}")
    }
    for module in modules:
        if type(module) in _REPLACEMENTS and not _has_own_levels(module):
            module.__class__ = _REPLACEMENTS[type(module)]
        elif type(module) in attentions:
            module.host_class = type(module)
            module.__class__ = ConvertedAttention
    return model


def revert(model: _Model) -> _Model:
    """Undo `convert`: turn roikit's modules in `model` into their hosts', and return `model`.

    Subclasses are left alone, as is a module whose `memory_format`, `mode` or `rois_gradient` is
    not the default, since torchvision's has no such setting.
    """
    for module in _modules(model):
        ours = type(module)
        if ours is ConvertedAttention:
            module.__class__ = vars(module).pop("host_class")
        if not any(ours is each for each in _ORIGINALS):
            continue
        settings = [name for name in _OWN_SETTINGS if hasattr(ours, name)]
        if any(getattr(module, name) != getattr(ours, name) for name in settings):
            continue
        for name in settings:
            vars(module).pop(name, None)
        if ours is MultiScaleRoIAlign:
            # With scales but no levels, torchvision would infer the scales again.
            module.map_levels = None if module.scales is None else _usual_levels(module)
        module.__class__ = _ORIGINALS[ours]
    return model
