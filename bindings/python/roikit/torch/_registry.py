"""Gives each of `torch.ops.roikit` what only Python can: fake tensors, autograd and vmap."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any, Callable, Dict

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from . import _layer
from ._arguments import is_eager
from ._batching import legacy_vmap_rule, vmap_rule

# Values by the names that a schema gives its arguments.
Named = Dict[str, Any]

_LIBRARY = _layer.library("roikit")
# Kernels take any strides, so a compiler need not copy inputs into the layout it first saw.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
_below_autograd = torch._C._AutoDispatchBelowAutograd

for _schema in _layer.SCHEMAS:
    _space, _name = _schema.name.split("::")
    if _space == "roikit" and not hasattr(torch.ops.roikit, _name):  # C++ may have defined it.
        _LIBRARY.define(str(_schema).partition("::")[2], tags=_TAGS)
for _device in ("CPU", "CUDA") if _layer.IS_NATIVE else ():
    _layer.register("roikit", _device)


class _Recorded(torch.autograd.Function):
    """Records a call. A first argument that is a list of `count` tensors comes spread out."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, count: int | None, *args: Any) -> Any:
        args = args if count is None else (list(args[:count]), *args[count:])
        with _below_autograd():
            result = kernel.op(*args)
        kept = kernel.keep(kernel.named(args))
        ctx.saved_names = names = [name for name in kernel.tensors if name in kept]
        ctx.save_for_backward(*map(kept.pop, names))
        ctx.kernel, ctx.count, ctx.kept = kernel, count, kept
        return tuple(result) if type(result) is list else result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        kernel, count, needed = ctx.kernel, ctx.count, ctx.needs_input_grad[2:]
        needed = needed if count is None else (needed[:count], *needed[count:])
        kept = dict(zip(ctx.saved_names, ctx.saved_tensors), **ctx.kept)
        grad = list(grads) if kernel.gives_list else grads[0]
        named = kernel.gradients(grad, kept, dict(zip(kernel.names, needed)))
        first, *rest = map(named.get, kernel.names[: len(needed)])
        return None, None, *([first] if count is None else first), *rest


class Kernel:
    """One operator. Its methods take the arguments of a call by name.

    `fake` makes the results from such a call, with sizes that may be symbolic. There is no autocast
    rule, so each argument keeps its dtype.
    """

    # Without one, a result is no part of autograd's graph, and a call does not pass through Python.
    has_gradient = True

    def __init__(self, name: str, fake: Callable[[Named], Any]) -> None:
        self.op: Any = getattr(torch.ops.roikit, name).default
        op, arguments = self.op, self.op._schema.arguments
        self._name = f"roikit::{name}"
        self.names: list[str] = [each.name for each in arguments]
        self.tensors = [e.name for e in arguments if str(e.type) in ("Tensor", "Optional[Tensor]")]
        self._most_tensors = len(self.tensors)  # They come first.
        self.gives_list = str(op._schema.returns[0].type) != "Tensor"
        self._results = fake
        self._recorded: Any = type(name.title().replace("_", ""), (_Recorded,), {})
        # Under `torch.compile`, any frame that an operator starts outside a graph would be traced.
        untraced: Any = torch.compiler.disable
        for device in () if _layer.IS_NATIVE else ("CPU", "CUDA"):
            _LIBRARY.impl(name, untraced(functools.partial(_layer.call, self._name)), device)
        rule = untraced(self._autograd) if self.has_gradient else torch.library.fallthrough_kernel
        _LIBRARY.impl(name, rule, "Autograd")
        _LIBRARY.impl(name, functools.partial(legacy_vmap_rule, op), "Batched")
        torch.library.register_fake(op, self._fake, lib=_LIBRARY)
        torch.library.register_vmap(op, functools.partial(vmap_rule, op), lib=_LIBRARY)

    def keep(self, call: Named) -> Named:
        """What `gradients` will need."""
        return {}

    def gradients(self, grad: Any, kept: Named, needed: Mapping[str, Any]) -> Named:
        """The gradient of each argument that has one. `needed` says which autograd wants."""
        raise RuntimeError("roikit has no second derivative of this operator")

    def named(self, args: Any) -> Named:
        """The dispatcher drops the last arguments where they have their default, False."""
        return dict(itertools.zip_longest(self.names, args, fillvalue=False))  # type: ignore[arg-type]

    def __call__(self, *args: Any) -> torch.Tensor:
        """The operator. A plain eager call skips the dispatcher's round trip to `_autograd`."""
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            return self.op(*args)  # type: ignore[no-any-return]
        first = args[0][0] if isinstance(args[0], list) else args[0]
        is_plain = is_eager(first) and not torch._C._are_functorch_transforms_active()
        is_plain = is_plain and not torch._C._functorch.is_legacy_batchedtensor(first)
        return (self._autograd if is_plain else self.op)(*args)  # type: ignore[no-any-return]

    def call(self, arguments: Named) -> Any:
        """The same, by name. It ignores the names that its schema lacks."""
        return self(*[arguments[name] for name in self.names])

    def _autograd(self, *args: Any) -> Any:
        if forward_ad._current_level >= 0:
            self.refuse_tangents(self.named(args))
        count = len(args[0]) if isinstance(args[0], list) else None
        spread = args if count is None else (*args[0], *args[1:])
        if torch.is_grad_enabled():
            for each in spread[: self._most_tensors + (count or 0)]:
                if getattr(each, "requires_grad", False):
                    return self._recorded.apply(self, count, *spread)
        with _below_autograd():
            return self.op(*args)

    def refuse_tangents(self, call: Named) -> None:
        """Without a rule for forward mode, the result would silently get no tangent."""
        for name, tensor in _tensors(call):
            is_constant = name == "rois" and not call.get("rois_gradient")
            if not is_constant and forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(f"{name}: forward-mode differentiation is not supported")

    def _fake(self, *args: Any) -> Any:
        call = self.named(args)
        (first, like), *others = tensors = _tensors(call)
        # One argument on the meta device sends a call here, past the library's check.
        for name, tensor in others:
            if tensor.device != like.device and not (name == "spatial_shapes" and tensor.is_cpu):
                raise ValueError(f"{name}: is on {tensor.device}, expected {first}'s {like.device}")
        symbolic = [each._has_symbolic_sizes_strides for _, each in tensors]
        symbolic += [isinstance(each, torch.SymInt) for each in tree_leaves(args)]
        if first != "grad_output" and not any(symbolic):
            _layer.call(self._name, *args, only_checks=True)
        return self._results(call)


class WithoutGradient(Kernel):
    has_gradient = False

    def __call__(self, *args: Any) -> Any:
        """Before PyTorch 2.10, the dispatcher's round trip would double a small call's time."""
        if not _layer.IS_NATIVE and _needs_no_dispatch(args[: self._most_tensors]):
            return _layer.call(self._name, *args)
        return self.op(*args)


def _needs_no_dispatch(tensors: tuple[Any, ...]) -> bool:
    for each in tensors:
        if each is not None and not (is_eager(each) and each.is_cpu and not each.is_neg()):
            return False
    return not torch._C._are_functorch_transforms_active()


def _tensors(call: Named) -> list[tuple[str, torch.Tensor]]:
    leaves = [(name, each) for name, value in call.items() for each in tree_leaves(value)]
    return [(name, each) for name, each in leaves if isinstance(each, torch.Tensor)]
