"""Any array as a `roikit_tensor`, without a copy."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import _dlpack
from ._arguments import integers
from ._ffi import ffi
from ._library import lib

CPU = (lib.ROIKIT_CPU, 0)

# The kernels use non-temporal stores only if an output starts on a cache line.
_ALIGNMENT = 64

# For each layout, where N, C, H and W stand in the caller's order.
_AXES = {"NCHW": (0, 1, 2, 3), "NHWC": (0, 3, 1, 2)}
NCHW = _AXES["NCHW"]

_CODES = {"f": lib.ROIKIT_FLOAT, "i": lib.ROIKIT_INT, "u": lib.ROIKIT_UINT}
_KINDS = {code: kind for kind, code in _CODES.items()}
_INTEGERS = (lib.ROIKIT_INT, lib.ROIKIT_UINT)
_DLPACK_BOOL = 6
_TENSOR = ffi.typeof("roikit_tensor *")
_INT64S = ffi.typeof("int64_t[]")
_POINTER = ffi.typeof("void *")
_ZERO = ffi.new("int64_t *")


class Tensor:
    """A `roikit_tensor` (`c`), valid for as long as this object lives.

    `address` is an integer or a cffi pointer, `dtype` is (code, bits) and `device` is (type, id).
    `strides` are in elements, or None for a dense array. `axes` reorders a four-dimensional array
    to (N, C, H, W).
    """

    __slots__ = ("_dimensions", "c", "device", "dtype", "owner", "shape")

    def __init__(
        self,
        owner: Any,
        address: Any,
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
        self.owner = owner
        self.dtype = dtype
        self.device = device
        self.shape = shape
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


def outline(dtype: tuple[int, int], shape: Sequence[int]) -> Tensor:
    """A CPU tensor that stands for its dtype and shape alone: all its elements are one zero."""
    return Tensor(None, _ZERO, dtype, CPU, shape, [0] * len(shape))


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
    # `ctypes` takes a microsecond, but `from_buffer` takes only a dense array.
    address = ffi.from_buffer(array) if array.flags.c_contiguous else array.ctypes.data
    return Tensor(array, address, (code, 8 * size), CPU, array.shape, strides, axes)


def _from_dlpack(
    array: Any, name: str, axes: Sequence[int], written: bool = False, takes_bool: bool = False
) -> Tensor:
    capsule, t, writable = _dlpack.borrow(array, name)
    code = lib.ROIKIT_UINT if takes_bool and t.dtype_code == _DLPACK_BOOL else t.dtype_code
    if written and not writable:
        raise ValueError(f"{name}: is read-only, expected a writable array")
    if t.dtype_lanes != 1:
        raise TypeError(f"{name}: expected scalar elements, got {t.dtype_lanes} lanes")
    if code not in (*_KINDS, lib.ROIKIT_BFLOAT):
        dtype = getattr(array, "dtype", f"code {t.dtype_code}")
        raise TypeError(f"{name}: expected real numbers, got dtype {dtype}")
    on_host = t.device_type in (lib.ROIKIT_CPU, _dlpack.PINNED_CPU)
    return Tensor(
        capsule,
        int(ffi.cast("uintptr_t", t.data)) + t.byte_offset,
        (code, t.dtype_bits),
        CPU if on_host else (t.device_type, t.device_id),
        ffi.unpack(t.shape, t.ndim) if t.ndim else [],
        ffi.unpack(t.strides, t.ndim) if t.strides else None,
        axes,
    )


def _from_list(values: Sequence[Any], name: str, dtype: Any) -> np.ndarray:
    try:
        return np.array(values, dtype)
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{name}: expected a rectangular list of numbers: {error}") from None


def as_input(array: Any, name: str, axes: Sequence[int] = NCHW) -> Tensor:
    """A NumPy array or a DLPack producer in place; a list as float64."""
    if not isinstance(array, np.ndarray):
        if hasattr(array, "__dlpack__"):
            return _from_dlpack(array, name, axes)
        if not isinstance(array, (list, tuple)):
            raise TypeError(f"{name}: expected an array or a list, got {type(array).__name__}")
        array = _from_list(array, name, np.float64)
    elif not _addressable(array):
        array = array.astype(array.dtype.newbyteorder("="))
    return _from_numpy(array, name, axes)


@functools.lru_cache(maxsize=None)
def _numpy_dtype(dtype: tuple[int, int]) -> np.dtype:
    code, bits = dtype
    return np.dtype(f"{_KINDS[code]}{bits // 8}")


def _to_float64(tensor: Tensor) -> np.ndarray:
    """A copy of a CPU tensor. NumPy 1's `from_dlpack` would refuse a read-only one."""
    if 0 in tensor.shape:
        return np.empty(tensor.shape)
    dtype = _numpy_dtype(tensor.dtype)
    interface = {
        "data": (int(ffi.cast("uintptr_t", tensor.c.data)), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(tensor.c.strides[axis] * dtype.itemsize for axis in range(tensor.c.ndim)),
        "typestr": dtype.str,
        "version": 3,
    }
    return np.array(SimpleNamespace(__array_interface__=interface), np.float64)


def _is_empty_vector(tensor: Tensor) -> bool:
    """Whether it is like `np.array([])`, whose rank and dtype the caller never chose."""
    return len(tensor.shape) == 1 and tensor.shape[0] == 0


def as_boxes(array: Any, name: str, columns: int) -> Tensor:
    """As `as_input`, but integers become float64, and an empty vector has `columns` columns."""
    tensor = as_input(array, name)
    if tensor.dtype[0] in _INTEGERS and tensor.device == CPU:
        tensor = as_input(_to_float64(tensor), name)
    if _is_empty_vector(tensor):
        return Tensor(tensor.owner, 0, tensor.dtype, tensor.device, (0, columns), None)
    return tensor


def as_indices(array: Any, name: str) -> Tensor:
    """As `as_input`, but a list keeps its integers, and an empty vector counts as integers."""
    if isinstance(array, (list, tuple)):
        _from_list(array, name, np.float64)  # Without a dtype, NumPy 1 takes a ragged list.
        array = np.array(array)
    tensor = as_input(array, name)
    if _is_empty_vector(tensor):
        return Tensor(None, 0, (lib.ROIKIT_INT, 64), tensor.device, (0,), None)
    return tensor


def result_dtype(like: tuple[int, int]) -> tuple[int, int]:
    """The dtype of a result that follows a tensor's: the same, but float32 for integers."""
    return (lib.ROIKIT_FLOAT, 32) if like[0] in _INTEGERS else like


def _allocate(like: Tensor, shape: Sequence[int], axes: Sequence[int]) -> tuple[np.ndarray, Tensor]:
    if like.device != CPU:
        raise TypeError("out: required when the inputs are not on the CPU")
    result = result_dtype(like.dtype)
    if result[0] in _KINDS:
        dtype = _numpy_dtype(result)
    elif isinstance(like.owner, np.ndarray):
        dtype = like.owner.dtype
    else:
        raise TypeError("out: required when NumPy lacks the input's dtype, as with bfloat16")
    if axes is not NCHW:
        shape = [shape[axes.index(position)] for position in range(len(axes))]
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = int(ffi.cast("uintptr_t", ffi.from_buffer(memory)))
    skipped = -start % _ALIGNMENT
    array = np.ndarray(shape, dtype, memory, skipped)
    strides = [stride // dtype.itemsize for stride in array.strides]
    return array, Tensor(array, start + skipped, result, CPU, shape, strides, axes)


def as_target(
    array: Any, name: str, axes: Sequence[int] = NCHW, takes_bool: bool = False
) -> Tensor:
    """A NumPy array or a DLPack producer that the library is to write to.

    With `takes_bool`, the library sees an array of bool as uint8.
    """
    if isinstance(array, np.ndarray):
        if not (array.flags.writeable and _addressable(array)):
            raise ValueError(f"{name}: expected a writable, aligned array in native byte order")
        is_bool = takes_bool and array.dtype == bool
        return _from_numpy(array.view(np.uint8) if is_bool else array, name, axes)
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array, name, axes, written=True, takes_bool=takes_bool)
    raise TypeError(f"{name}: expected an array, got {type(array).__name__}")


def as_output(
    out: Any,
    accumulate: bool,
    like: Tensor,
    shape: Sequence[int],
    axes: Sequence[int],
    takes_bool: bool = False,
) -> tuple[Any, Tensor]:
    """`out`, or else a new array that follows the dtype of `like`; and its tensor.

    `shape` is in the library's order, and `axes` gives the array's.
    """
    if out is None:
        if accumulate:
            raise ValueError("accumulate: needs an array to add to, given as out")
        return _allocate(like, shape, axes)
    tensor = as_target(out, "out", axes, takes_bool)
    if list(tensor.shape) != list(shape):
        order = "(N, C, H, W) = " if len(shape) == 4 else ""
        raise ValueError(f"out: expected {order}{tuple(shape)}, got {tuple(tensor.shape)}")
    return out, tensor
