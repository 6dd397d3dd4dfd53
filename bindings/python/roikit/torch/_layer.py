"""Loads the native layer, `bindings/torch`, which has the schemas and all the kernels."""

from __future__ import annotations

import ctypes as c
import functools
import itertools
import os
import struct
import sys
import traceback
import weakref
from typing import Any, Callable

import torch
from torch._C import _aoti
from torch.utils._python_dispatch import _disable_current_modes

from .._dlpack import capsule_pointer
from .._library import EXCEPTIONS, bundled, version
from ._large_results import reuse_memory
from ._version import VERSION

# From this version the dispatcher calls the layer itself. Before it, `call` stands between them.
IS_NATIVE = VERSION >= (2, 10)
DECLINED = -1
_RUNTIME_ERROR = 6
# By status. The last is the layer's own, and torchvision's errors add theirs.
_CLASSES: Any = [*(EXCEPTIONS.get(each, RuntimeError) for each in range(7)), torch.OutOfMemoryError]
# The kernels that torchvision's operators had before `install`, by name and then by device.
originals: dict[str, dict[str, Callable[..., Any]]] = {}

_NAME = f"libroikit_torch-{version()}.so"
try:  # A C++ program may have loaded its copy of the layer.
    native = c.CDLL(_NAME, os.RTLD_NOLOAD)
except OSError:
    native = c.CDLL(bundled(_NAME))
native.roikit_torch_schema.restype = native.roikit_torch_message.restype = c.c_char_p
native.roikit_torch_computed.restype = c.c_uint64
SCHEMAS = [
    torch._C.parse_schema(text.decode())
    for text in itertools.takewhile(bool, map(native.roikit_torch_schema, itertools.count()))
]
_INDICES = {schema.name: index for index, schema in enumerate(SCHEMAS)}
_TYPES = [[str(each.type) for each in schema.arguments] for schema in SCHEMAS]
_GIVES_LIST = [str(schema.returns[0].type) != "Tensor" for schema in SCHEMAS]
_new_capsule = c.PYFUNCTYPE(c.py_object, *[c.c_void_p] * 3)(("PyCapsule_New", c.pythonapi))


def _tensor(handle: int) -> torch.Tensor:
    """It takes the handle over. PyTorch's function for a single one would leak it."""
    return _aoti.alloc_tensors_by_stealing_from_void_ptrs([_new_capsule(handle, None, None)])[0]


def _word(value: Any, alive: list[Any]) -> int:
    """`value` as the layer's `Value::take` reads it. What it points to is added to `alive`."""
    if value is None or isinstance(value, int):
        return value or 0
    if isinstance(value, float):
        return int.from_bytes(struct.pack("d", value), sys.byteorder)
    if isinstance(value, torch.Tensor):
        return int(capsule_pointer(_aoti.unsafe_alloc_void_ptr_from_tensor(value), None))
    if isinstance(value, str):
        alive.append(c.create_string_buffer(value.encode()))
    else:
        items = (len(value), *(_word(each, alive) for each in value))
        alive.append((c.c_uint64 * len(items))(*items))
    return c.addressof(alive[-1])


def call(name: str, *args: Any, only_checks: bool = False) -> Any:
    """Run a kernel without the dispatcher. It gives None for a call that is left to torchvision."""
    index = _INDICES[name]
    alive: list[Any] = []
    stack = (c.c_uint64 * len(_TYPES[index]))()
    stack[: len(args)] = [_word(each, alive) for each in args]
    # No operator has more results than five, and one for each item of its lists.
    handles = (c.c_void_p * (5 + sum(map(len, alive))))()
    status = native.roikit_torch_call(index, stack, only_checks, handles)
    if status == DECLINED:
        _take_arguments(index, stack)
        return None
    if status:
        raise _CLASSES[status](native.roikit_torch_message(None).decode())
    results = [_tensor(handle) for handle in handles[:] if handle]
    if only_checks or _GIVES_LIST[index]:
        return results
    return results[0] if len(results) == 1 else tuple(results)


_READERS: dict[str, Callable[[int], Any]] = {
    "Tensor": _tensor,
    "float": lambda word: struct.unpack("d", struct.pack("Q", word))[0],
    "int": lambda word: c.c_int64(word).value,
    "bool": lambda word: bool(word & 1),
}


def _take_arguments(index: int, stack: Any) -> list[Any]:
    """The arguments of one of torchvision's operators, which have no lists."""
    return [_READERS[kind](stack[at]) for at, kind in enumerate(_TYPES[index])]


def _run_original(index: int, address: int) -> int:
    try:
        stack = (c.c_uint64 * len(_TYPES[index])).from_address(address)
        args = _take_arguments(index, stack)
        device = "CUDA" if any(getattr(each, "is_cuda", False) for each in args) else "CPU"
        original = originals.get(SCHEMAS[index].name, {}).get(device)
        if original is None:
            return _RUNTIME_ERROR  # With the layer's own message.
        result = original(*args)
        for at, each in enumerate(result if isinstance(result, tuple) else [result]):
            stack[at] = _word(each, [])
    except BaseException as error:  # It cannot pass through the layer, which throws it anew.
        native.roikit_torch_message(str(error).encode())
        if type(error) not in _CLASSES[1:]:
            _CLASSES.append(type(error))
        return int(_CLASSES.index(type(error), 1))
    return 0


def _on_handle(function: Callable[..., Any]) -> Callable[..., int]:
    def run(handle: int, *others: Any) -> int:
        try:
            function(tensor := _tensor(handle), *others)
        except Exception:  # The layer reports that this step failed.
            traceback.print_exc()
            return 0
        return _word(tensor, [])

    return run


def _fill(tensor: torch.Tensor, counts: int) -> None:
    rows = tensor.flatten(1) if counts else tensor.zero_()
    if counts:
        rows.copy_(torch.arange(rows.shape[1], device=rows.device))


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if IS_NATIVE else matmul.allow_tf32)


def find(name: bytes) -> int | None:
    """A symbol, in the loader's own order: global ones, then the libraries that PyTorch links."""
    scopes = (c.CDLL(None), c.CDLL(torch._C.__file__))
    found = [getattr(scope, name.decode()) for scope in scopes if hasattr(scope, name.decode())]
    return c.cast(found[0], c.c_void_p).value if found else None


# In the order of `Callback`, in python_host.cc. Under `torch.compile`, any frame that an operator
# starts outside a graph would be traced.
_CALLBACKS: Any = [
    torch.compiler.disable(each)
    for each in [
        lambda name, _: find(c.string_at(name)) or 0,
        lambda *_: _allows_tf32(),
        _on_handle(_fill),
        _on_handle(lambda tensor, _: reuse_memory(tensor)),
        _run_original,
    ]
]
_host = c.CDLL(bundled("libroikit_python_host.so"))
for _name, _list in [("roikit_exception_classes", _CLASSES), ("roikit_callbacks", _CALLBACKS)]:
    c.pythonapi.Py_IncRef(c.py_object(_list))  # The layer outlives this module.
    c.py_object.in_dll(_host, _name).value = _list
_HOST = c.byref(c.c_void_p.in_dll(_host, "roikit_host"))


def load() -> None:
    if not native.roikit_torch_load(_HOST) & 1:
        raise ImportError(
            f"roikit.torch cannot find the C functions of PyTorch {torch.__version__}"
        )


load()


def register(space: str, device: str | None, is_wanted: bool = True) -> bool:
    """Add the layer's kernels or definitions to the dispatcher, or take them out.

    Returns whether they were there.
    """
    status = native.roikit_torch_register(space.encode(), device and device.encode(), is_wanted)
    if status < 0:
        raise RuntimeError(f"PyTorch refused roikit's operators for {space}")
    return bool(status)


def library(space: str) -> torch.library.Library:
    """One that outlives the program's `atexit` handlers, before which PyTorch would empty it."""
    made = torch.library.Library(space, "FRAGMENT")
    for reference in weakref.getweakrefs(made):
        reference.__callback__.atexit = False
    return made


@functools.lru_cache(maxsize=None)
def _try_card(index: int) -> bool:
    with _disable_current_modes():
        try:
            zeros = torch.zeros(1, 1, 1, 5, device=index)
            torch.ops.roikit.roi_align(zeros, zeros[0, 0], [1, 1], 1.0, 1, False, False, False)
        except torch.OutOfMemoryError:
            raise  # It says nothing of the card, and so is not remembered.
        except (AssertionError, RuntimeError, ValueError):
            return False
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_kernels(index: int) -> bool:
    return _try_card(index)


def serves(tensor: torch.Tensor) -> bool:
    """Whether roikit can compute on the tensor's device. A GPU needs a driver and kernels."""
    return bool(tensor.is_cpu or (tensor.is_cuda and _has_kernels(tensor.device.index)))
