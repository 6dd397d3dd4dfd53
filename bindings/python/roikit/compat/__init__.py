"""Replacements for other projects' compiled code, so that programs which use it run unchanged."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from . import _finders

__all__ = ["install"]


def install() -> None:
    """Put roikit under every host that `python -m roikit` lists, torchvision among them.

    Each is served when the program imports it, or now if it already has. A project's own Python
    stays in use: roikit supplies its compiled parts.
    """
    if _finders.FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _finders.FINDER)
        _finders.serve_imported_hosts()


def __getattr__(name: str) -> ModuleType:
    if name in ("_ext", "dcn_v2", "roi_align"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
