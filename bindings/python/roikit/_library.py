"""The loaded C library: its location, its errors and its settings."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Any

from ._arguments import integer
from ._ffi import ffi

_PACKAGE = os.path.dirname(os.path.abspath(__file__))


def bundled(name: str) -> str:
    """The path of one of the shared libraries in the package."""
    return os.path.join(_PACKAGE, "lib", name)


def get_library() -> str:
    """The path of the shared C library."""
    return bundled("libroikit.dylib" if sys.platform == "darwin" else "libroikit.so.0")


def get_include() -> str:
    """The folder that holds `roikit.h`."""
    return os.path.join(_PACKAGE, "include")


def _release(library: Any) -> list[int]:
    return [int(part) for part in ffi.string(library.roikit_version()).split(b".")]


def _open() -> Any:
    """The library that the process already has, unless that is older than the package's own."""
    name = os.path.basename(get_library())
    try:
        # Not through cffi, which crashes if the library is on the search path but is not loaded.
        ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return ffi.dlopen(get_library())
    return max(ffi.dlopen(name), ffi.dlopen(get_library()), key=_release)


lib: Any = _open()

# The `req` of an output.
WRITE, ADD, SKIP = lib.ROIKIT_WRITE, lib.ROIKIT_ADD, lib.ROIKIT_SKIP

EXCEPTIONS = {
    lib.ROIKIT_INVALID_ARGUMENT: ValueError,
    lib.ROIKIT_INVALID_TYPE: TypeError,
    lib.ROIKIT_UNSUPPORTED: ValueError,  # By this build, or on this machine.
    lib.ROIKIT_OUT_OF_MEMORY: MemoryError,
}


def _text(pointer: Any) -> str:
    return str(ffi.string(pointer), "utf-8", "replace")


def check(status: int) -> None:
    """Raise the exception for a status that the library just returned on this thread."""
    if status:
        raise EXCEPTIONS.get(status, RuntimeError)(_text(lib.roikit_last_error()))


def version() -> str:
    return _text(lib.roikit_version())


def set_num_threads(n: int) -> None:
    """Limit every later call in this process to `n` threads; 0 restores the default."""
    check(lib.roikit_set_num_threads(integer(n, "n")))


def get_num_threads() -> int:
    """The most threads that a call may use."""
    return int(lib.roikit_get_num_threads())


def isa() -> str:
    name = lib.roikit_isa()
    if not name:
        check(lib.ROIKIT_INVALID_ARGUMENT)
    return _text(name)


def info() -> dict[str, Any]:
    """The `version`, the `isa` in use, the number of `threads` and the state of the `gpu`."""
    return {
        "version": version(),
        "isa": isa(),
        "threads": get_num_threads(),
        "gpu": _text(lib.roikit_gpu_state()),
    }
