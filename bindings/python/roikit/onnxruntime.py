"""roikit's kernels in ONNX Runtime 1.17 and later. This module does not import ONNX Runtime."""

from __future__ import annotations

from typing import Protocol, TypeVar

from ._library import bundled

__all__ = ["library_path", "register"]


class _SessionOptions(Protocol):
    def register_custom_ops_library(self, path: str, /) -> None: ...


_Options = TypeVar("_Options", bound=_SessionOptions)


def library_path() -> str:
    """The path of the custom-op library, for `RegisterCustomOpsLibrary` in any language."""
    return bundled("libroikit_onnxruntime.so")


def register(session_options: _Options) -> _Options:
    """Add the library to an `onnxruntime.SessionOptions`, and return those options.

    A session made with them runs `RoiAlign` and `DeformConv` on roikit wherever it would have run
    them on the CPU, and has the operators of the domain `roikit`.
    """
    if not hasattr(session_options, "register_custom_ops_library"):
        kind = type(session_options).__name__
        raise TypeError(f"session_options: is a {kind}, expected an onnxruntime.SessionOptions")
    session_options.register_custom_ops_library(library_path())
    return session_options
