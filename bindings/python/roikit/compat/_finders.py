"""The import hook. It imports nothing until asked, as a program may lack any host."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import re
import sys
import warnings
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from ._hosts import FILLED, HOSTS, PATCHED, SUPPLIED, Host

_PACKAGE = __name__.rpartition(".")[0]
_PATTERNS = [(re.compile(host.pattern), host) for host in HOSTS]
# Of kernels that were built with `torch.utils.ffi`, which PyTorch has dropped.
_FFI_IMPORT = re.compile(rb"^from \.?_ext import (dcn_v2(_double)?|crop_and_resize)\b.*", re.M)


def _own(name: str) -> Any:
    return importlib.import_module(f"{_PACKAGE}.{name}")


def _adapter(host: Host, name: str) -> Any:
    """The module that serves `host`, or None where it cannot, as under an old PyTorch."""
    try:
        return _own(host.adapter)
    except ImportError as error:
        warnings.warn(f"{name} does not run on roikit: {error}", RuntimeWarning, stacklevel=1)
        return None


def _rows(name: str) -> list[Host]:
    return [host for pattern, host in _PATTERNS if pattern.fullmatch(name)]


def _fits(host: Host, name: str, spec: ModuleSpec | None, path: Any = None) -> bool:
    """Whether the module `name`, which is missing if it has no `spec`, is that of `host`."""
    if host.how is FILLED:
        is_package = spec and spec.submodule_search_locations is not None
        return not (is_package or (spec and isinstance(spec.loader, SourceFileLoader)))
    if spec is None:
        # Many packages have an optional `_ext`. DCNv2's is beside its Python.
        if host.adapter == "_ext" and path is not None:
            return any(os.path.isfile(os.path.join(folder, "dcn_v2.py")) for folder in path)
        return host.how is SUPPLIED
    loader: Any = spec.loader
    kind = SourceFileLoader if host.how is PATCHED else ExtensionFileLoader
    if not (isinstance(loader, kind) and (host.mark or host.how is PATCHED)):
        return False
    return bool(re.search(host.mark, loader.get_data(loader.path)))


class _AliasLoader(Loader):
    """Gives a module of this package under another name."""

    def __init__(self, target: str) -> None:
        self.target = target

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        ours = sys.modules[name] = _own(self.target)
        for leaf, child in vars(ours).items():
            if isinstance(child, ModuleType) and child.__name__ == f"{ours.__name__}.{leaf}":
                sys.modules[f"{name}.{leaf}"] = child


class _ExtensionLoader(Loader):
    """Loads a host's compiled module if it can, and then serves it."""

    def __init__(self, host: Host, original: ModuleSpec | None) -> None:
        self.host = host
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
            _own(self.host.adapter).serve(module, compiled=False)
        elif adapter := _adapter(self.host, module.__name__):
            adapter.serve(module, compiled=True)


class _PatchingLoader(SourceFileLoader):
    host: Host

    def get_code(self, fullname: str) -> CodeType | None:
        source, removed = _FFI_IMPORT.subn(b"", self.get_data(self.path))
        return self.source_to_code(source, self.path) if removed else super().get_code(fullname)

    def exec_module(self, module: ModuleType) -> None:
        adapter = _adapter(self.host, module.__name__)
        with getattr(adapter, "importing", contextlib.nullcontext)():
            super().exec_module(module)
        if adapter:
            adapter.serve(module)


class _Finder(MetaPathFinder):
    def _find_original(self, name: str, path: Any) -> ModuleSpec | None:
        """Asks each later finder, as `pip install -e` adds its own and not a folder on the path."""
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
                return spec
        return None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        rows = _rows(name)
        spec: Any = self._find_original(name, path) if rows else None
        host = next((host for host in rows if _fits(host, name, spec, path)), None)
        if host is None:
            return None
        if host.how is SUPPLIED:
            return ModuleSpec(name, _AliasLoader(host.adapter))
        if host.how is FILLED:
            return ModuleSpec(name, _ExtensionLoader(host, spec), origin=spec and spec.origin)
        spec.loader = _PatchingLoader(name, spec.loader.path)
        spec.loader.host = host
        return spec  # type: ignore[no-any-return]


FINDER = _Finder()


def serve_imported_hosts() -> None:
    for name, module in list(sys.modules.items()):
        rows = _rows(name) if module else []
        host = next((host for host in rows if _fits(host, name, module.__spec__)), None)
        if host is None or not (adapter := _adapter(host, name)):
            continue
        if host.how is PATCHED:
            adapter.serve(module)
        elif host.how is FILLED:
            adapter.serve(module, compiled=True)
        elif module.__spec__:
            vars(module).update({each: getattr(adapter, each) for each in adapter.__all__})
