"""Runs MXNet's own operators on roikit, with no change to the model.

The swap is made at the last moment, where Python hands work to MXNet: an imperative call, a call of
a hybridized block, or the binding of an executor. So AMP, shape inference, files and exporters
all see the built-in operators, and the device is known, so that a GPU keeps MXNet's kernels.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mxnet as mx

from ._attributes import GUARDED, OPERATORS, UNSET, is_hint, replacements
from ._convert import Conversion
from ._graph import to_graph, to_symbol
from ._guards import guard_array, is_tracing
from ._loading import load, operator_handle

_installing = threading.Lock()
# What `install` replaced, by its owner and its name there.
_originals: dict[tuple[Any, str], Any] = {}


def install() -> None:
    """Run MXNet's own ROIAlign, RROIAlign and deformable operators on roikit, on the CPU.

    It reaches `mx.nd` and `mx.np` calls, hybridized blocks whose first call is still to come, and
    executors that are bound from now on.
    """
    load()
    hooks: dict[tuple[Any, str], Callable[[Any], Any]] = {
        (mx.nd.register, "_imperative_invoke"): _swapping_invoke,
        (mx.nd, "CachedOp"): _swapping_cached_op,
    }
    if hasattr(mx.sym.Symbol, "bind"):  # MXNet 2's executor is a CachedOp.
        hooks[mx.sym.Symbol, "bind"] = hooks[mx.sym.Symbol, "simple_bind"] = _swapping_bind
    with _installing:
        if _originals:
            return
        for (owner, name), hook in hooks.items():
            _originals[owner, name] = getattr(owner, name)
            setattr(owner, name, hook(getattr(owner, name)))


def uninstall() -> None:
    """Undo `install`. An executor of MXNet 1 that was bound meanwhile stays on roikit."""
    with _installing:
        for (owner, name), original in _originals.items():
            setattr(owner, name, original)
        _originals.clear()


def _on_cpu(contexts: Iterable[Any]) -> bool:
    return all(context.device_type != "gpu" for context in contexts)


def _swapped(symbol: Any, gradients: bool) -> Any:
    """`symbol` on roikit's operators, for the CPU; or itself, if it has none to replace."""
    conversion = Conversion(gradients=gradients, partial_shapes=False, gpu=False)
    graph = conversion.apply(to_graph(symbol))
    return to_symbol(graph, symbol) if conversion.replaced else symbol


def _swapping_invoke(invoke: Callable[..., Any]) -> Callable[..., Any]:
    """Every generated function of `mx.nd` ends in `invoke`, below any casts of AMP's."""
    ours = {operator_handle(builtin): name for builtin, name in replacements().items()}

    def swapping(
        handle: int, arrays: Sequence[Any], keys: Sequence[str], values: Sequence[Any], *rest: Any
    ) -> Any:
        # A traced graph keeps the built-in operator until it runs.
        if handle not in ours or is_tracing():
            return invoke(handle, arrays, keys, values, *rest)
        operator = OPERATORS[ours[handle]]
        classic = [array.as_nd_ndarray() for array in arrays]
        known = all(key in operator.attributes or is_hint(key) for key in keys)
        if known and _on_cpu(array.context for array in classic):
            guarded = [guard_array(*each) for each in zip(operator.inputs, classic)]
            attrs = {key: value for key, value in zip(keys, values) if str(value) not in UNSET}
            attrs[GUARDED] = True
            try:
                our_handle = operator_handle(ours[handle])
                return invoke(our_handle, guarded, list(attrs), list(attrs.values()), *rest)
            except mx.MXNetError:
                # Refused before anything ran. MXNet computes it, or raises its own error.
                pass
        return invoke(handle, arrays, keys, values, *rest)

    return swapping


def _swapping_cached_op(cached_op: Any) -> Any:
    class CachedOp:
        """Stands for up to three of MXNet's, each made when it is first needed.

        One runs the graph as it is, for a GPU and after `uninstall`. On roikit, inference has its
        own, which saves the guards' copies.
        """

        def __init__(self, sym: Any, *args: Any, **kwargs: Any) -> None:
            self._symbol = sym
            self._make: Callable[[Any], Any] = lambda symbol: cached_op(symbol, *args, **kwargs)
            self._swapped: dict[bool, Any] = {}  # By whether gradients are wanted.
            self._monitor: tuple[Any, bool] | None = None
            self._latest: Any = None

        @functools.cached_property
        def _unchanged(self) -> Any:
            return self._make(self._symbol)

        def _on_roikit(self, gradients: bool) -> Any:
            if gradients not in self._swapped:
                symbol = _swapped(self._symbol, gradients)
                is_same = symbol is self._symbol
                self._swapped[gradients] = self._unchanged if is_same else self._make(symbol)
            return self._swapped[gradients]

        def __call__(self, *arrays: Any, **kwargs: Any) -> Any:
            # MXNet requires all the inputs to be on one device.
            first = [array.as_nd_ndarray().context for array in arrays[:1] if array is not None]
            swap = _originals and _on_cpu(first)
            chosen = self._on_roikit(mx.autograd.is_recording()) if swap else self._unchanged
            if self._monitor:
                chosen._register_op_hook(*self._monitor)
            self._latest = chosen
            return chosen(*arrays, **kwargs)

        def _register_op_hook(self, callback: Any, monitor_all: bool = False) -> None:
            self._monitor = (callback, monitor_all)

        def get_optimized_symbol(self) -> Any:
            """MXNet 2 only."""
            return (self._latest or self._unchanged).get_optimized_symbol()

    return CachedOp


def _swapping_bind(bind: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(bind)

    @functools.wraps(bind)
    def swapping(symbol: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(symbol, *args, **kwargs)
        call.apply_defaults()
        contexts = [call.arguments["ctx"], *(call.arguments["group2ctx"] or {}).values()]
        if all(isinstance(each, mx.Context) for each in contexts) and _on_cpu(contexts):
            swapped = _swapped(symbol, _wants_gradients(call.arguments))
            if swapped is not symbol and "kwargs" in call.arguments:
                kwargs.update(_inferred_shapes(symbol, call.arguments["kwargs"]))
            symbol = swapped
        return bind(symbol, *args, **kwargs)

    return swapping


def _inferred_shapes(symbol: Any, given: dict[str, Any]) -> dict[str, Any]:
    """What follows from the shapes given to `simple_bind`. An extension cannot wait for a size."""
    try:
        shapes = symbol.infer_shape_partial(**given)[0] or ()
    except (mx.MXNetError, TypeError):  # `simple_bind` reports a bad argument.
        return {}
    names = symbol.list_arguments()
    return {name: shape for name, shape in zip(names, shapes) if shape and min(shape) > 0}


def _wants_gradients(arguments: dict[str, Any]) -> bool:
    """From the arguments of `bind`, or of `simple_bind`, which has no `args_grad`."""
    if "args_grad" in arguments and arguments["args_grad"] is None:
        return False
    requests = arguments["grad_req"]
    if isinstance(requests, dict):
        requests = list(requests.values())
    return any(each != "null" for each in ([requests] if isinstance(requests, str) else requests))
