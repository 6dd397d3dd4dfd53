"""The import hooks. None imports anything until asked, as a program may lack any host."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_PACKAGE = __name__.rpartition(".")[0]

# The top-level modules that are replaced, each by the one of its name in this package.
REPLACED = ("_ext", "dcn_v2", "roi_align")

# Compiled modules, each with the module of this package whose `serve(module, compiled)` fills it
# in. An empty module takes the place of one that is missing or does not load.
_EXTENSIONS = {"mmcv._ext": "_mmcv", "MultiScaleDeformableAttention": "_deformable_detr"}
# Python modules, each with the module of this package whose `serve(module)` patches it. That one's
# `importing()` is a context manager, under which the host's code runs.
_SOURCES = {
    "detectron2.layers": "_detectron2",
    "mmcv.ops.multi_scale_deform_attn": "_mmcv.attention",
}
# The models of transformers are such modules too, if their source defines a layer of this kind.
_MODEL = re.compile(r"transformers\.models\.(\w+)\.modeling_\1")
_ATTENTION_LAYER = re.compile(rb"^class \w*Multi[Ss]caleDeformableAttention\b", re.MULTILINE)

# How DCNv2's edition for PyTorch 0.4 imports its kernels.
_FFI_IMPORT = re.compile(rb"^from \._ext import dcn_v2(_double)?\b", re.MULTILINE)


def _own(name: str) -> Any:
    return importlib.import_module(f"{_PACKAGE}.{name}")


def _adapter(host: str) -> Any:
    """The module that serves `host`, or None where it cannot, as under an old PyTorch."""
    try:
        return _own({**_EXTENSIONS, **_SOURCES}.get(host, "_transformers"))
    except ImportError as error:
        warnings.warn(f"{host} does not run on roikit: {error}", RuntimeWarning, stacklevel=1)
        return None


class _AliasLoader(Loader):
    """Gives a module of this package under another name."""

    def __init__(self, target: str) -> None:
        self.target = target

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _own(self.target)


def is_replaced(name: str) -> bool:
    return name.partition(".")[0] in REPLACED


class _Aliases(MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if is_replaced(name) and importlib.util.find_spec(f"{_PACKAGE}.{name}"):
            return ModuleSpec(name, _AliasLoader(name))
        return None


def _source_has(pattern: re.Pattern[bytes], spec: ModuleSpec | None) -> bool:
    if spec is None or not isinstance(spec.loader, SourceFileLoader):
        return False
    return bool(pattern.search(spec.loader.get_data(spec.loader.path)))


def _holds_dcn_v2(path: Sequence[str]) -> bool:
    return any(os.path.isfile(os.path.join(folder, "dcn_v2.py")) for folder in path)


class _Copies(MetaPathFinder):
    """Finds the parts that cannot run in a copy of DCNv2 inside another project's package."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is None:
            return None
        leaf = name.rpartition(".")[2]
        if leaf in ("dcn_v2", "dcn_v2_func"):
            if _source_has(_FFI_IMPORT, PathFinder.find_spec(name, path)):
                return ModuleSpec(name, _AliasLoader("_dcn_v2_ffi"))
        elif leaf == "_ext" and _holds_dcn_v2(path) and not PathFinder.find_spec(name, path):
            return ModuleSpec(name, _AliasLoader("_ext"))
        return None


class _ExtensionLoader(Loader):
    """Loads a host's compiled module if it can, and then serves it."""

    def __init__(self, original: ModuleSpec | None) -> None:
        self.original = original

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        if self.original is None or self.original.loader is None:
            return None
        try:
            module = importlib.util.module_from_spec(self.original)
            self.original.loader.exec_module(module)
        except ImportError as error:
            message = f"{spec.name} does not load, so only roikit's operators will work: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            self.original = None
            return None
        return module

    def exec_module(self, module: ModuleType) -> None:
        if self.original is None:
            _own(_EXTENSIONS[module.__name__]).serve(module, compiled=False)
        elif adapter := _adapter(module.__name__):
            adapter.serve(module, compiled=True)


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        adapter = _adapter(module.__name__)
        if adapter is None:
            super().exec_module(module)
            return
        with adapter.importing():
            super().exec_module(module)
        adapter.serve(module)


def _is_patched(name: str, spec: ModuleSpec | None) -> bool:
    return name in _SOURCES or bool(_MODEL.fullmatch(name) and _source_has(_ATTENTION_LAYER, spec))


class _Hosts(MetaPathFinder):
    def _find_original(self, name: str, path: Any) -> ModuleSpec | None:
        """Asks each later finder, as `pip install -e` adds its own and not a folder on the path."""
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
                return spec
        return None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in _EXTENSIONS:
            spec = self._find_original(name, path)
            return ModuleSpec(name, _ExtensionLoader(spec), origin=spec.origin if spec else None)
        if name not in _SOURCES and not _MODEL.fullmatch(name):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader) and _is_patched(name, spec):
            spec.loader = _PatchingLoader(name, spec.loader.path)
            return spec
        return None


def serve_imported_hosts() -> None:
    for name in _EXTENSIONS:
        if sys.modules.get(name) and (adapter := _adapter(name)):
            adapter.serve(sys.modules[name], compiled=True)
    for name in [*_SOURCES, *filter(_MODEL.fullmatch, list(sys.modules))]:
        module = sys.modules.get(name)
        if module and _is_patched(name, module.__spec__) and (adapter := _adapter(name)):
            adapter.serve(module)


ALIASES = _Aliases()
COPIES = _Copies()
HOSTS = _Hosts()
