"""Registers the extension library's operators with MXNet.

`mx.library.load` would regenerate every function of `mx.nd` and `mx.sym`, which undoes `amp.init`
and any other patch. This takes the same steps for roikit's operators alone.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet.base import _LIB, check_call
from mxnet.ndarray.register import _make_ndarray_function
from mxnet.symbol.register import _make_symbol_function

from .._library import bundled
from ._attributes import COMMON_ARGUMENTS, GUARDED, OPERATORS, ArgumentTypeError, is_hint

_loading = threading.Lock()


def library_path() -> str:
    """The path of the extension library, for `mx.library.load`."""
    return bundled("libroikit_mxnet.so")


def load() -> None:
    """Register the operators with MXNet, once. Call it before loading a saved model."""
    with _loading:
        _register()


@functools.lru_cache(maxsize=None)
def _register() -> None:
    if not hasattr(mx.nd, "roikit_ROIAlign"):  # Or the user has called `mx.library.load`.
        # MXNet 2 returns the library's handle through a third argument, which 1.9 does not read.
        library = ctypes.c_void_p()
        check_call(_LIB.MXLoadLib(os.fsencode(library_path()), 0, ctypes.byref(library)))
    for name in OPERATORS:
        for front in (mx.nd, mx.sym):
            function = _checking_keywords(plain_function(front, name))
            setattr(front, name, function)
            setattr(front.op, name, function)


def operator_handle(name: str) -> int | None:
    """The address by which MXNet knows an operator, or None if this version has no such one."""
    handle = ctypes.c_void_p()
    failed = _LIB.NNGetOpHandle(name.encode(), ctypes.byref(handle))
    return None if failed else handle.value


@functools.lru_cache(maxsize=None)
def plain_function(front: Any, name: str) -> Any:
    """An operator as a function of `mx.nd` or `mx.sym`, free of AMP's casts and other patches."""
    make = _make_ndarray_function if front is mx.nd else _make_symbol_function
    return make(ctypes.c_void_p(operator_handle(name)), name, name)


def _checking_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse unknown keywords, but not the keys of `attr=`, which the library cannot tell apart."""
    attributes = OPERATORS[function.__name__].attributes
    # MXNet takes the device from the inputs, so `ctx` has no effect.
    known = {*attributes, *COMMON_ARGUMENTS, "ctx"}

    @functools.wraps(function)
    def operator(*inputs: Any, **kwargs: Any) -> Any:
        for key in kwargs:
            if key not in known and not is_hint(key):
                raise ArgumentTypeError(
                    f"{function.__name__}: has no attribute {key!r}; it takes its inputs by "
                    f"position, and {', '.join(attributes)}"
                )
        return function(*inputs, **{GUARDED: False, **kwargs})

    return operator
