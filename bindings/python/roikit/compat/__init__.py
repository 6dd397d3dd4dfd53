"""Replacements for other projects' compiled code, so that programs which use it run unchanged."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from . import _finders

__all__ = ["install"]


def install() -> None:
    """Put roikit in place of DCNv2 and RoIAlign.pytorch, and under the hosts that it knows.

    Every later import of a replaced package gives roikit's, even if the original exists. Names
    that were imported from the original before this call stay the original's. The hosts are mmcv,
    detectron2, transformers and Deformable DETR's `MultiScaleDeformableAttention`. Each is served
    when the program imports it, or now if it already has.
    """
    if _finders.ALIASES in sys.meta_path:
        return
    sys.meta_path[:0] = [_finders.ALIASES, _finders.COPIES, _finders.HOSTS]
    for name in list(filter(_finders.is_replaced, sys.modules)):
        del sys.modules[name]
    _finders.serve_imported_hosts()


def __getattr__(name: str) -> ModuleType:
    if name in _finders.REPLACED:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
