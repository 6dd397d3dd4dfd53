"""Borrows an array from a DLPack producer, of version 1 or older."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from ._ffi import ffi
from ._library import lib
from ._stream import dlpack_stream

PINNED_CPU = 3
_MANAGED = 13

_READ_ONLY = 1
_IS_COPIED = 2

# Private prototypes: the attributes of ctypes.pythonapi are shared with every other package.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """What stands before the tensor in a `DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


class Borrowed(NamedTuple):
    # It is never marked as consumed, so its own destructor releases the array.
    capsule: Any
    # A `roikit_tensor *`, which has the layout of a `DLTensor`.
    tensor: Any
    # Whether writing to it is allowed, and reaches the producer's array.
    writable: bool


def _export(array: Any) -> Any:
    on_gpu = array.__dlpack_device__()[0] in (lib.ROIKIT_CUDA, _MANAGED)
    # The producer makes the call's stream wait for its own work.
    stream = {"stream": dlpack_stream()} if on_gpu else {}
    try:
        # Only version 1 can describe a read-only array.
        return array.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:  # The protocol's way to tell an older producer.
        return array.__dlpack__(**stream)


def borrow(array: Any, name: str) -> Borrowed:
    try:
        capsule = _export(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name}: cannot be shared through DLPack: {error}") from error
    if _capsule_name(capsule) == b"dltensor":
        return Borrowed(
            capsule, ffi.cast("roikit_tensor *", capsule_pointer(capsule, b"dltensor")), True
        )
    address = capsule_pointer(capsule, b"dltensor_versioned")
    header = _Header.from_address(address)
    if header.major != 1:
        raise TypeError(f"{name}: came as DLPack version {header.major}, expected version 1")
    tensor = ffi.cast("roikit_tensor *", address + ctypes.sizeof(header))
    return Borrowed(capsule, tensor, not header.flags & (_READ_ONLY | _IS_COPIED))
