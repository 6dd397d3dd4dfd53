"""Takes the place of a host's Python function, for work that the host has no kernel for."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any, Callable

Function = Callable[..., Any]


def standing_in(original: Function, wrapper: Function) -> Function:
    """A function that calls `wrapper` with the original and the arguments.

    TorchScript compiles the original. Other tracers run `wrapper`, which must ask `is_eager`.
    """

    @functools.wraps(original)
    def wrapped(*args: Any, **options: Any) -> Any:
        return wrapper(original, *args, **options)

    wrapped.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return wrapped


def replace_function(module: ModuleType, name: str, wrapper: Function) -> None:
    """Put `standing_in` in `module`, and in each module that has imported the name from it."""
    original = getattr(module, name)
    wrapped = standing_in(original, wrapper)
    for each in list(sys.modules.values()):
        # A module of another type may be lazy, and load when it is looked at.
        if (each is module or type(each) is ModuleType) and vars(each).get(name) is original:
            setattr(each, name, wrapped)
