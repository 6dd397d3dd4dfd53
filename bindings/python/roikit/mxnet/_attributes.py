"""Declares the operators, and applies MXNet's conventions to their arguments."""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import mxnet as mx

_Function = TypeVar("_Function", bound="Callable[..., Any]")

# How MXNet writes an attribute that has its default.
UNSET = ("None", "()", "[]")
# The attribute that tells the library whether a node's inputs have guards, without which it refuses
# to train. With either value, the library leaves the checking of keys to this package.
GUARDED = "__guarded__"

_HINTS = ("ctx_group", "lr_mult", "wd_mult", "force_mirroring", "mirror_stage", "profiler_scope")
# The arguments whose value is text.
_TEXTS = ("name", "mode", "method", "layout")


class Operator(NamedTuple):
    """What the package needs to know about one of the extension library's operators."""

    inputs: tuple[str, ...]
    attributes: tuple[str, ...]
    replaces: tuple[str, ...]  # The built-in operators that `convert` swaps for it.


# By the operator's name in MXNet. `declare` fills it when the package is imported.
OPERATORS: dict[str, Operator] = {}
# The arguments that MXNet gives to every operator's function.
COMMON_ARGUMENTS = ("name", "attr", "out")


# These can be caught both as MXNet's errors and as those of roikit's other functions.
class ArgumentTypeError(mx.MXNetError, TypeError):  # type: ignore[misc]
    pass


class ArgumentValueError(mx.MXNetError, ValueError):  # type: ignore[misc]
    pass


def replacements() -> dict[str, str]:
    """The name of roikit's operator, by that of the built-in one that it stands in for."""
    return {builtin: name for name, op in OPERATORS.items() for builtin in op.replaces}


def is_hint(key: str) -> bool:
    """Whether this attribute is meant for MXNet itself, so that every operator accepts it."""
    return key in _HINTS or (len(key) > 4 and key.startswith("__") and key.endswith("__"))


def parse(text: str, name: str) -> Any:
    """The value of an attribute that is given as text, as in a saved graph."""
    if name in _TEXTS:
        return text
    # MXNet takes `7L` and `0.5f`, and `true` in any case.
    literal = re.sub(r"(?<=[\d.])[LfF]\b", "", text).strip().capitalize()
    try:
        return ast.literal_eval(literal)
    except (SyntaxError, ValueError):
        raise ValueError(f"{name}: expected a number, a tuple or a bool, got {text!r}") from None


def declare(
    *inputs: str, replaces: tuple[str, ...] = (), more_attributes: tuple[str, ...] = ()
) -> Callable[[_Function], _Function]:
    """Declare the decorated function `X` to be the wrapper of the library's `roikit_X`.

    Its arguments other than `inputs` are the operator's attributes. `more_attributes` are those
    that only the bare operator takes.
    """

    def decorator(function: _Function) -> _Function:
        arguments = inspect.signature(function).parameters
        own = [name for name in arguments if name not in (*inputs, *COMMON_ARGUMENTS)]
        attributes = (*own, *more_attributes)
        OPERATORS[f"roikit_{function.__name__}"] = Operator(inputs, attributes, replaces)
        return _with_conventions(function)

    return decorator


def _with_conventions(function: _Function) -> _Function:
    """Make `function` take attributes as text and hints as keywords, and raise MXNetError."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def operator(*args: Any, **kwargs: Any) -> Any:
        hints = {key: str(kwargs.pop(key)) for key in list(kwargs) if is_hint(key)}
        try:
            if not (hints or any(isinstance(value, str) for value in (*args, *kwargs.values()))):
                return function(*args, **kwargs)
            arguments = signature.bind(*args, **kwargs).arguments
            for name, value in arguments.items():
                if isinstance(value, str):
                    arguments[name] = parse(value, name)
            if hints:
                arguments["attr"] = {**hints, **(arguments.get("attr") or {})}
            return function(**arguments)
        except mx.MXNetError:
            raise
        except (TypeError, ValueError) as error:
            kind = ArgumentTypeError if isinstance(error, TypeError) else ArgumentValueError
            raise kind(*error.args).with_traceback(error.__traceback__) from None

    return cast(_Function, operator)
