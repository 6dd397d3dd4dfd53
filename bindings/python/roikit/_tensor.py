"""Any array as a `roikit_tensor`, without a copy."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arguments import integers
from ._ffi import ffi
from ._library import lib
from ._stream import dlpack_stream

CPU = (lib.ROIKIT_CPU, 0)
_DLPACK_PINNED_CPU = 3
_DLPACK_MANAGED = 13

# The kernels write whole cache lines past the cache when an output starts on one.
_ALIGNMENT = 64

# For each layout, where N, C, H and W stand in the caller's order.
_AXES = {"NCHW": (0, 1, 2, 3), "NHWC": (0, 3, 1, 2)}
NCHW = _AXES["NCHW"]

_CODES = {"f": lib.ROIKIT_FLOAT, "i": lib.ROIKIT_INT, "u": lib.ROIKIT_UINT}
_KINDS = {code: kind for kind, code in _CODES.items()}
_TENSOR = ffi.typeof("roikit_tensor *")
_INT64S = ffi.typeof("int64_t[]")
_POINTER = ffi.typeof("void *")

# A private prototype: the attributes of ctypes.pythonapi are shared with every other package.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor:
    """A `roikit_tensor` (`c`), valid for as long as this object lives.

    `dtype` is (code, bits), `device` is (type, id), and `strides` are in elements, or None for a
    dense array. `axes` reorders a four-dimensional array to (N, C, H, W).
    """

    __slots__ = ("_dimensions", "c", "device", "dtype", "owner", "shape")

    def __init__(
        self,
        owner: Any,
        address: int,
        dtype: tuple[int, int],
        device: tuple[int, int],
        shape: Sequence[int],
        strides: Sequence[int] | None,
        axes: Sequence[int] = NCHW,
    ) -> None:
        rank = len(shape)
        if strides is None:
            strides = dense_strides(shape)
        if axes is not NCHW and rank == len(axes):
            shape, strides = reorder(shape, axes), reorder(strides, axes)
        self.owner, self.dtype, self.device, self.shape = owner, dtype, device, shape
        self._dimensions = dimensions = ffi.new(_INT64S, [*shape, *strides])
        pointer = ffi.cast(_POINTER, address)
        self.c = ffi.new(
            _TENSOR, (pointer, *device, rank, *dtype, 1, dimensions, dimensions + rank)
        )

    def require_rank(self, rank: int, name: str) -> Sequence[int]:
        """The shape, for a caller that must index it before the library has checked it."""
        if len(self.shape) != rank:
            raise ValueError(f"{name}: expected {rank} dimensions, got shape {tuple(self.shape)}")
        return self.shape


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def layout_axes(layout: str) -> Sequence[int]:
    if not isinstance(layout, str) or layout not in _AXES:
        raise ValueError(f"layout: expected 'NCHW' or 'NHWC', got {layout!r}")
    return _AXES[layout]


def reorder(values: Sequence[int], axes: Sequence[int]) -> list[int]:
    """From the caller's order to (N, C, H, W)."""
    return [values[axis] for axis in axes]


def as_shape(shape: Any, name: str, axes: Sequence[int]) -> list[int]:
    """Four sizes in the caller's order, as (N, C, H, W)."""
    sizes = reorder(integers(shape, 4, name), axes)
    if min(sizes) < 0:
        raise ValueError(f"{name}: expected no negative size, got {tuple(shape)}")
    return sizes


def _addressable(array: np.ndarray) -> bool:
    return array.flags.aligned and array.dtype.isnative


def _from_numpy(array: np.ndarray, name: str, axes: Sequence[int]) -> Tensor:
    dtype = array.dtype
    code = _CODES.get(dtype.kind)
    if code is None:
        if dtype.name != "bfloat16":  # From the ml_dtypes package.
            raise TypeError(f"{name}: expected real numbers, got dtype {dtype}")
        code = lib.ROIKIT_BFLOAT
    size = dtype.itemsize
    strides = [stride // size for stride in array.strides]
    return Tensor(array, array.ctypes.data, (code, 8 * size), CPU, array.shape, strides, axes)


def _from_dlpack(array: Any, name: str, axes: Sequence[int]) -> Tensor:
    try:
        if array.__dlpack_device__()[0] in (lib.ROIKIT_CUDA, _DLPACK_MANAGED):
            # The producer makes the call's stream wait for its own work.
            capsule = array.__dlpack__(stream=dlpack_stream())
        else:
            capsule = array.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name}: cannot be shared through DLPack: {error}") from error
    # The capsule is only borrowed, so its own destructor releases the array.
    t = ffi.cast(_TENSOR, _capsule_pointer(capsule, b"dltensor"))
    if t.dtype_lanes != 1:
        raise TypeError(f"{name}: expected scalar elements, got {t.dtype_lanes} lanes")
    on_host = t.device_type in (lib.ROIKIT_CPU, _DLPACK_PINNED_CPU)
    return Tensor(
        capsule,
        int(ffi.cast("uintptr_t", t.data)) + t.byte_offset,
        (t.dtype_code, t.dtype_bits),
        CPU if on_host else (t.device_type, t.device_id),
        ffi.unpack(t.shape, t.ndim) if t.ndim else [],
        ffi.unpack(t.strides, t.ndim) if t.strides else None,
        axes,
    )


def as_input(array: Any, name: str, axes: Sequence[int] = NCHW) -> Tensor:
    """A NumPy array or a DLPack producer in place; a list as float64."""
    if not isinstance(array, np.ndarray):
        if hasattr(array, "__dlpack__"):
            return _from_dlpack(array, name, axes)
        if not isinstance(array, (list, tuple)):
            raise TypeError(f"{name}: expected an array or a list, got {type(array).__name__}")
        try:
            array = np.array(array, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name}: expected a rectangular list of numbers: {error}") from None
    elif not _addressable(array):
        array = array.astype(array.dtype.newbyteorder("="))
    return _from_numpy(array, name, axes)


def as_boxes(array: Any, name: str, columns: int) -> Tensor:
    """As `as_input`, but integers become float64, and an empty list has `columns` columns."""
    if isinstance(array, (list, tuple)) and not array:
        array = np.empty((0, columns))
    tensor = as_input(array, name)
    if tensor.dtype[0] in (lib.ROIKIT_INT, lib.ROIKIT_UINT) and tensor.device == CPU:
        host = array if isinstance(array, np.ndarray) else np.from_dlpack(array)
        return as_input(host.astype(np.float64), name)
    return tensor


def _allocate(like: Tensor, shape: Sequence[int], axes: Sequence[int]) -> np.ndarray:
    code, bits = like.dtype
    if like.device != CPU:
        raise TypeError("out: required when the inputs are not on the CPU")
    if isinstance(like.owner, np.ndarray):
        dtype = like.owner.dtype
    elif code in _KINDS:
        dtype = np.dtype(f"{_KINDS[code]}{bits // 8}")
    else:
        raise TypeError("out: required when NumPy lacks the input's dtype, as with bfloat16")
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    shape = [shape[axes.index(position)] for position in range(len(axes))]
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def as_output(
    out: Any, accumulate: bool, like: Tensor, shape: Sequence[int], axes: Sequence[int]
) -> tuple[Any, Tensor]:
    """`out`, or else a new array with the dtype of `like`; and its tensor, of NCHW `shape`."""
    if out is None:
        if accumulate:
            raise ValueError("accumulate: needs an array to add to, given as out")
        out = _allocate(like, shape, axes)
    elif isinstance(out, np.ndarray):
        if not (out.flags.writeable and _addressable(out)):
            raise ValueError("out: expected a writable, aligned array in native byte order")
    elif not hasattr(out, "__dlpack__"):
        raise TypeError(f"out: expected an array, got {type(out).__name__}")
    tensor = as_input(out, "out", axes)
    if list(tensor.shape) != list(shape):
        raise ValueError(f"out: expected (N, C, H, W) = {tuple(shape)}, got {tuple(tensor.shape)}")
    return out, tensor
