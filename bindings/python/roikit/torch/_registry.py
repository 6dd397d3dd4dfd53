"""Registers a call into the C library with PyTorch's dispatcher, as `torch.ops.roikit.NAME`."""

from __future__ import annotations

import abc
import functools
import marshal
import weakref
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, Callable, Dict

import torch
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor

from .._operator import Operator
from ._batching import legacy_vmap_rule, vmap_rule
from ._limits import refuse_onnx_translation, refuse_tangent
from ._tensors import Result

_LIBRARY = torch.library.Library("roikit", "DEF")
# PyTorch would remove the operators at exit, before the program's own `atexit` handlers run.
for _reference in weakref.getweakrefs(_LIBRARY):
    _reference.__callback__.atexit = False
# Kernels take any strides, so a compiler need not copy inputs into the layout it first saw.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
# The types of the arguments that `save_for_backward` takes.
_TENSORS = ("Tensor", "Optional[Tensor]")
# Later versions give equal values different bytes, depending on which objects they share.
_MARSHAL_VERSION = 2

# Values by the names that a schema gives its arguments.
Named = Dict[str, Any]


def getter(names: Sequence[str]) -> Callable[[Named], Any]:
    """`itemgetter`, but it gives a sequence for fewer than two names too."""
    return itemgetter(*names) if len(names) > 1 else lambda call: [call[name] for name in names]


@functools.lru_cache(maxsize=1024)
def _params(operator: Operator, settings: bytes) -> Any:
    """The checked parameter struct. `settings` are marshalled, as their lists cannot be hashed."""
    params = operator.params(marshal.loads(settings))
    operator.check_params(params)
    return params


def _concrete(value: Any) -> Any:
    """With 1 for each symbolic size, so that the library can check the other parameters."""
    if isinstance(value, (list, tuple)):
        return [_concrete(each) for each in value]
    return 1 if isinstance(value, torch.SymInt) else value


def _check_devices(call: Named) -> None:
    """One argument on the meta device sends a call to the fake kernel, past the library's check."""
    devices = [
        (name, tensor.device)
        for name, value in call.items()
        for tensor in (value if isinstance(value, (list, tuple)) else [value])
        if isinstance(tensor, torch.Tensor)
    ]
    first, expected = devices[0]
    for name, device in devices:
        if device != expected:
            raise ValueError(f"{name}: is on {device}, expected {expected} where {first} is")


class Kernel(abc.ABC):
    """One schema over `operator`, with its CPU, CUDA, fake, autograd and vmap kernels.

    The methods take the arguments of a call by name. Those named like fields of `operator`, which
    must be its first fields, fill the parameter struct. A schema has no defaults, as the dispatcher
    drops arguments that equal theirs. There is no autocast rule, so each argument keeps its dtype.
    """

    def __init__(self, operator: Operator, schema: str) -> None:
        name = _LIBRARY.define(schema, tags=_TAGS)
        op = getattr(torch.ops.roikit, name).default
        self.op: Callable[..., Any] = op
        self.operator = operator
        self.names: list[str] = [argument.name for argument in op._schema.arguments]
        self._settings = getter([field for field in operator.fields if field in self.names])
        self._tensors = [each.name for each in op._schema.arguments if str(each.type) in _TENSORS]
        for device in ("CPU", "CUDA"):
            _LIBRARY.impl(name, self.execute, device)
        torch.library.register_fake(op, self._fake, lib=_LIBRARY)
        torch.library.register_autograd(op, self._backward, setup_context=self._save, lib=_LIBRARY)
        torch.library.register_vmap(op, functools.partial(vmap_rule, op), lib=_LIBRARY)
        _LIBRARY.impl(name, functools.partial(legacy_vmap_rule, op), "Batched")

    @abc.abstractmethod
    def results(self, call: Named, params: Any) -> Result | list[Result]:
        """Describe the output. Sizes may be symbolic, as this is all that compilers run."""

    @abc.abstractmethod
    def compute(self, output: Any, call: Named, params: Any) -> None:
        """Fill the tensor, or list of tensors, that `results` described."""

    def allocate(self, result: Any, call: Named, params: Any) -> Any:
        return result.allocate() if isinstance(result, Result) else [r.allocate() for r in result]

    def check_fake(self, result: Any, call: Named, params: Any) -> None:
        """Check a call on tensors without data, which never reaches `compute`."""
        _check_devices(call)

    def keep(self, call: Named) -> Named:
        """What `gradients` will need."""
        return {}

    def gradients(self, grad: Any, kept: Named, needed: Mapping[str, Any]) -> Named:
        """The gradient of each argument that has one. `needed` says which autograd wants."""
        raise RuntimeError("roikit has no second derivative of this operator")

    def call(self, arguments: Named) -> Any:
        """Dispatch the operator. It ignores the names that its schema lacks."""
        values = [arguments[name] for name in self.names]
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return self.op(*values)
        # An ordinary backward pass records no graph, and the autograd kernel would only redispatch.
        with torch._C._AutoDispatchBelowAutograd():
            return self.op(*values)

    def execute(self, *arguments: Any) -> Any:
        """The kernel for tensors with data, which takes the schema's arguments."""
        call = dict(zip(self.names, arguments))
        params = _params(self.operator, marshal.dumps(self._settings(call), _MARSHAL_VERSION))
        output = self.allocate(self.results(call, params), call, params)
        self.compute(output, call, params)
        return output

    def _fake(self, *arguments: Any) -> Any:
        refuse_onnx_translation(str(self.op))
        call = dict(zip(self.names, arguments))
        settings = _concrete(self._settings(call))
        params = _params(self.operator, marshal.dumps(settings, _MARSHAL_VERSION))
        results = self.results(call, params)
        self.check_fake(results, call, params)
        return [each.empty() for each in results] if isinstance(results, list) else results.empty()

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        kept = self.keep(dict(zip(self.names, inputs)))
        ctx.saved_names = names = [name for name in self._tensors if name in kept]
        ctx.save_for_backward(*map(kept.pop, names))
        ctx.kept = kept

    def _backward(self, ctx: Any, grad: Any) -> tuple[Any, ...]:
        for each in grad if isinstance(grad, (list, tuple)) else [grad]:
            # PyTorch cannot be asked for the tangent of a batch.
            if not (is_batchedtensor(each) or is_legacy_batchedtensor(each)):
                refuse_tangent(each, "grad_output")
        kept = dict(zip(ctx.saved_names, ctx.saved_tensors), **ctx.kept)
        grads = self.gradients(grad, kept, dict(zip(self.names, ctx.needs_input_grad)))
        return tuple(map(grads.get, self.names))
