"""Python values to C scalars. Ranges are the library's to check; errors name the argument."""

from __future__ import annotations

import operator
from typing import Any


def integer(value: Any, name: str) -> int:
    try:
        result = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected an integer, got {value!r}") from None
    if not -(2**63) <= result < 2**63:
        raise ValueError(f"{name}: {result} does not fit in 64 bits")
    return result


def integers(values: Any, count: int, name: str) -> tuple[int, ...]:
    if not hasattr(values, "__len__"):
        raise TypeError(f"{name}: expected {count} integers, got {values!r}")
    if len(values) != count:
        raise ValueError(f"{name}: expected {count} integers, got {values!r}")
    return tuple([integer(value, name) for value in values])


def pair(value: Any, name: str) -> tuple[int, ...]:
    """(height, width), from a pair or from one integer for both."""
    if hasattr(value, "__len__") and getattr(value, "ndim", None) != 0:
        return integers(value, 2, name)
    return (integer(value, name),) * 2


def real(value: Any, name: str) -> float:
    if not isinstance(value, (str, bytes)):
        try:
            return float(value)
        except OverflowError:
            raise ValueError(f"{name}: {value} does not fit in a double") from None
        except TypeError:
            pass
    raise TypeError(f"{name}: expected a number, got {value!r}")


def flag(value: Any, name: str) -> bool:
    # Truthiness would read the string "False" as true.
    if value not in (False, True):
        raise TypeError(f"{name}: expected True or False, got {value!r}")
    return bool(value)
