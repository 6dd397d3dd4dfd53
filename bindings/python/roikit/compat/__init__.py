"""Replacements for other projects' packages, so that code which imports them runs unchanged."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__all__ = ["install"]

# The top-level modules that are replaced, each by the one of its name in this package.
_MODULES = ("_ext", "dcn_v2", "roi_align")


def _is_replaced(name: str) -> bool:
    return name.partition(".")[0] in _MODULES


class _Aliases(MetaPathFinder, Loader):
    """Imports nothing until asked, as a program may lack the host that a replacement needs."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if _is_replaced(name) and importlib.util.find_spec(f"{__name__}.{name}"):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"{__name__}.{module.__name__}")


_ALIASES = _Aliases()


def install() -> None:
    """Make every later import of a replaced package give roikit's, even if the original exists.

    Names that were imported from the original before this call stay the original's.
    """
    if _ALIASES not in sys.meta_path:
        sys.meta_path.insert(0, _ALIASES)
        for name in list(filter(_is_replaced, sys.modules)):
            del sys.modules[name]


def __getattr__(name: str) -> ModuleType:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
