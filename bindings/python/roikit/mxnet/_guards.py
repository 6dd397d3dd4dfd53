"""Guards: the built-in operators that stand before and after each of roikit's in a graph.

MXNet does not tell an extension when to add to a gradient rather than overwrite it. It asks for
that under grad_req="add", and when it sums eight or more gradients in place. So in a graph each
input passes through a built-in operator whose backward does obey.

Nor can an extension answer that a size is unknown, since MXNet reads its sizes as unsigned. For an
input it says 0, and as the guards do not infer shapes backwards, that 0 stays between the two. For
the output it says 2^32 - 1, and a Reshape, which computes sizes as 32-bit integers, makes that -1.
"""

from __future__ import annotations

import ctypes
import itertools
import string
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, c_array, c_str_array

from ._graph import Node
from ._loading import plain_function

_BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
_FLOAT32_CODE = 0
_BFLOAT16_CODE = 12


class Step(NamedTuple):
    """An operator with one input. `role` ends its node's name."""

    op: str
    role: str
    settings: dict[str, Any]


def _identity(rank: int) -> Step:
    # MXNet's `identity` would not do: common subexpression elimination merges equal ones, whose
    # gradient is then summed in place again. It leaves stateful operators alone, such as Dropout.
    # `axes` shrinks its mask to one value.
    axes = str(tuple(range(rank)))
    return Step("Dropout", "guard", {"p": "0", "axes": axes, "cudnn_off": "True"})


_CONSTANT = [
    Step("BlockGrad", "guard", {}),
    Step("slice", "whole", {"begin": "(None,)", "end": "(None,)"}),
]
# The guard for each kind of input. A kind is the input's name in MXNet's own operators. "rois" are
# boxes with no gradient, and "boxes" have one.
STEPS = {
    **{kind: [_identity(4)] for kind in ("data", "trans", "offset", "mask", "weight")},
    "bias": [_identity(1)],
    "boxes": [_identity(2)],
    **dict.fromkeys(("rois", "levels", "box_indices"), _CONSTANT),
}

# MXNet's own operators take sparse boxes, and an extension does not.
DENSE = Step("cast_storage", "dense", {"stype": "default"})

# The output's guard works in place. It takes the operator's name, so that the graph's outputs keep
# theirs, and the operator's own node is named with the role. The mark tells the library of it,
# which then gives its output a fifth axis of size 1 for the guard to drop.
OUTPUT = Step("Reshape", "kernel", {"shape": "(0, 0, 0, 0)"})
OUTPUT_MARK = {"__output_guard__": "True"}

# A parameter's shape is inferred backwards, which a Dropout stops, and MXNet cannot safely
# show an extension an input of unknown rank. So in a graph a parameter's guard is a sum with
# zeros that have a rank but no size. A serial number keeps MXNet from merging two such sums.
PARAMETER_RANKS = {"weight": 4, "bias": 1}
ZEROS = "_zeros_without_dtype"
_serials = itertools.count()


def zeros_settings(kind: str) -> dict[str, str]:
    return {"shape": str((-1,) * PARAMETER_RANKS[kind]), "__serial__": str(next(_serials))}


def guard_steps(kind: str, bfloat16: bool) -> list[Step]:
    """`kind` may end in a number, as the maps of a pyramid do."""
    steps = STEPS[kind.rstrip(string.digits)]
    if not bfloat16:
        return steps
    # MXNet's Dropout has no bfloat16. The round trip through float32 is exact.
    widen = Step("Cast", "wide", {"dtype": "float32"})
    narrow = Step("Cast", "narrow", {"dtype": _BFLOAT16})
    return [widen, *steps, narrow]


def is_step(node: Node, step: Step) -> bool:
    settings = {key: value for key, value in step.settings.items() if key != "dtype"}
    return bool(node["op"] == step.op and settings.items() <= node.get("attrs", {}).items())


def is_guard(node: Node) -> bool:
    """Whether `node` is a whole guard by itself, as each was in roikit 0.1.0."""
    if node["op"] == "add_n":
        return bool(node["name"].endswith("_guard"))
    return any(is_step(node, steps[0]) for steps in STEPS.values())


def _is_bfloat16(symbol: Any) -> bool:
    """Whether `symbol` is, when variables that declare no dtype are float32 as in `simple_bind`."""
    declared = symbol.attr_dict()
    names = symbol.list_arguments()
    types = [int(declared.get(name, {}).get("__dtype__", _FLOAT32_CODE)) for name in names]
    outputs = ctypes.POINTER(ctypes.c_int)()
    count = ctypes.byref(ctypes.c_uint())
    unused = ctypes.byref(ctypes.POINTER(ctypes.c_int)())
    # `infer_type` makes this call too, but prints when the types conflict, as they may here.
    failed = _LIB.MXSymbolInferTypePartial(
        symbol.handle,
        *(len(names), c_str_array(names), c_array(ctypes.c_int, types)),
        *(count, unused),  # The arguments.
        *(count, ctypes.byref(outputs)),
        *(count, unused),  # The auxiliary states.
        ctypes.byref(ctypes.c_int()),
    )
    return not failed and outputs[0] == _BFLOAT16_CODE


def is_tracing() -> bool:
    """Whether Gluon 2 is making a graph of the calls on arrays."""
    tracer = getattr(mx, "_deferred_compute", None)
    return bool(tracer and tracer.is_deferred_compute())


def guard_array(kind: str, array: Any) -> Any:
    if is_tracing():
        for step in guard_steps(kind, array.dtype == _BFLOAT16):
            array = plain_function(mx.nd, step.op)(array, **step.settings)
        return array
    # Autograd merges nothing, and adds only to a leaf's gradient. So a leaf alone needs a guard,
    # and a reshape that keeps every axis will do. That is a view: only its backward copies.
    is_leaf = mx.autograd.is_recording() and array.grad is not None
    return array.reshape((0,) * array.ndim) if is_leaf else array


def guard_symbol(kind: str, symbol: Any, name: str) -> Any:
    if kind in PARAMETER_RANKS:
        zeros = plain_function(mx.sym, ZEROS)(name=f"{name}_zeros", **zeros_settings(kind))
        return plain_function(mx.sym, "add_n")(symbol, zeros, name=f"{name}_guard")
    for step in guard_steps(kind, _is_bfloat16(symbol)):
        function = plain_function(mx.sym, step.op)
        symbol = function(symbol, name=f"{name}_{step.role}", **step.settings)
    return symbol
