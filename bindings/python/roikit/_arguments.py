"""Converts Python values to C scalars. Errors name the argument; the library checks ranges."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, Callable


def integer(value: Any, name: str, bits: int = 64) -> int:
    try:
        result = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected an integer, got {value!r}") from None
    limit = 1 << bits - 1
    if not -limit <= result < limit:
        raise ValueError(f"{name}: {result} does not fit in {bits} bits")
    return result


def items(values: Any, name: str) -> list[Any]:
    """A list, a tuple or a vector that is not empty."""
    if not isinstance(values, (list, tuple)) and getattr(values, "ndim", None) != 1:
        raise TypeError(f"{name}: expected a list, got {type(values).__name__}")
    if len(values) == 0:
        raise ValueError(f"{name}: is empty, expected at least one entry")
    return list(values)


def integers(values: Any, count: int, name: str) -> tuple[int, ...]:
    if not hasattr(values, "__len__") or getattr(values, "ndim", None) == 0:
        raise TypeError(f"{name}: expected {count} integers, got {values!r}")
    if len(values) != count:
        raise ValueError(f"{name}: expected {count} integers, got {values!r}")
    return tuple([integer(value, name) for value in values])


def pair(value: Any, name: str) -> tuple[int, int]:
    """(height, width), from a pair or from one integer for both."""
    if hasattr(value, "__len__") and getattr(value, "ndim", None) != 0:
        height, width = integers(value, 2, name)
        return height, width
    size = integer(value, name)
    return size, size


def real(value: Any, name: str) -> float:
    if not isinstance(value, (str, bytes)):
        try:
            return float(value)
        except OverflowError:
            raise ValueError(f"{name}: {value} does not fit in a double") from None
        except (RuntimeError, TypeError, ValueError):  # An array of several numbers, too.
            pass
    raise TypeError(f"{name}: expected a number, got {value!r}")


def flag(value: Any, name: str) -> bool:
    if isinstance(value, bool):
        return value
    # Truthiness would read the string "False" as true.
    if math.prod(getattr(value, "shape", ())) != 1 or value not in (False, True):
        raise TypeError(f"{name}: expected True or False, got {value!r}")
    return bool(value)


def reals(values: Any, name: str) -> list[float]:
    return [real(value, name) for value in items(values, name)]


def choice(**codes: int) -> Callable[[Any, str], int]:
    """The converter from each of these words to its code."""

    def convert(value: Any, name: str) -> int:
        if not isinstance(value, str) or value not in codes:
            raise ValueError(f"{name}: expected one of {list(codes)}, got {value!r}")
        return codes[value]

    return convert


def wanted_gradients(wrt: Any, out: Any, known: Iterable[str]) -> dict[str, Any]:
    """For each gradient to compute, its array or None."""
    if not (out is None or isinstance(out, Mapping)):
        raise TypeError(f"out: expected a dict of arrays, got {type(out).__name__}")
    if not (wrt is None or isinstance(wrt, Iterable)):
        raise TypeError(f"wrt: expected names of inputs, got {wrt!r}")
    known = list(known)
    out = out or {}
    names = list(out or known) if wrt is None else [wrt] if isinstance(wrt, str) else list(wrt)
    for argument, given, allowed in [
        ("out" if wrt is None else "wrt", names, known),
        ("out", out, names),
    ]:
        for name in given:
            if name not in allowed:
                raise ValueError(f"{argument}: names {name!r}, expected some of {allowed}")
    return {name: out.get(name) for name in names}
