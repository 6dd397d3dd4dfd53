"""roikit's kernels in ONNX Runtime 1.17 and later. Only `register` imports ONNX Runtime."""

from __future__ import annotations

import ctypes
import functools
import io
import os
from typing import IO, Any, Protocol, TypeVar

from ._library import bundled

__all__ = ["library_path", "register"]

# A ModelProto's field `opset_import`, with the standard domain at version 1000.
_IMPORT_OF_OPSET_1000 = b"\x42\x05\x0a\x00\x10\xe8\x07"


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
    _wrap_session_creation()
    return session_options


@functools.lru_cache(maxsize=None)
def _wrap_session_creation() -> None:
    """Do for the library what it cannot, since it sees neither the model nor the saved file."""
    from onnxruntime import InferenceSession

    library = ctypes.CDLL(library_path())
    library.RoikitWatchFloat16.argtypes = [ctypes.c_bool]
    library.RoikitFoundFloat16.restype = ctypes.c_bool
    # `set_providers` makes a session through this method too.
    create = InferenceSession._create_inference_session

    @functools.wraps(create)
    def creating(session: Any, *args: Any, **kwargs: Any) -> None:
        options = session._sess_options
        library.RoikitWatchFloat16(True)  # bindings/onnxruntime/src/float16.rs says why.
        try:
            create(session, *args, **kwargs)
            if library.RoikitFoundFloat16() and not _is_partitioned(session):
                # The first session is freed, and its copy of the options has no libraries.
                session._sess, session._sess_options = None, options
                create(session, *args, **kwargs)
        finally:
            library.RoikitWatchFloat16(False)
        if options is not None and os.path.isfile(options.optimized_model_filepath):
            _drop_opset_1000(options.optimized_model_filepath)

    InferenceSession._create_inference_session = creating


def _is_ort_format(file: IO[bytes]) -> bool:
    return file.read(8)[4:] == b"ORTM"


def _is_partitioned(session: Any) -> bool:
    """Whether the model is a `.ort` file, whose float16 nodes only the library can compute."""
    path = session._model_path
    with open(path, "rb") if path else io.BytesIO(session._model_bytes) as file:
        return _is_ort_format(file)


def _drop_opset_1000(path: str) -> None:
    """Make a saved model loadable without the library.

    If a model does not import the standard domain, ONNX Runtime adds the newest opset that it
    knows, and any library with kernels in that domain makes that 1000.
    """
    with open(path, "r+b") as file:
        if _is_ort_format(file):  # It loads as it is.
            return
        file.seek(0)
        while field := file.read(len(_IMPORT_OF_OPSET_1000)):
            start = file.tell() - len(field)
            if field == _IMPORT_OF_OPSET_1000:
                rest = file.read()
                file.seek(start)
                file.write(rest)
                file.truncate()
                return
            # Each field of a ModelProto is a key, and then a number or a length and so many bytes.
            file.seek(start)
            has_length = _read_varint(file) & 7 == 2
            number = _read_varint(file)
            file.seek(number if has_length else 0, os.SEEK_CUR)


def _read_varint(file: IO[bytes]) -> int:
    byte = int.from_bytes(file.read(1), "little")
    return byte if byte < 0x80 else byte & 0x7F | _read_varint(file) << 7
