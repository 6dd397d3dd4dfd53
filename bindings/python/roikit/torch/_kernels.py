"""The adapter for PyTorch: three kinds of schema, each of which runs any `Operator`.

Forward     NAME(inputs..., settings..., channels_last) -> Tensor
Gradients   NAME(grad_output, inputs..., settings..., wanted) -> Tensor[]
Transpose   NAME(grad_output, other inputs..., shape, settings..., channels_last) -> Tensor
"""

from __future__ import annotations

import abc
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import torch
from torch.utils._pytree import tree_leaves

from .._operator import CHECKED_FROM, Operand, Operator, for_each_map
from ._registry import Kernel, Named, getter
from ._tensors import Result, is_channels_last, outlined, view
from ._threads import options_for


def _is_symbolic(call: Named) -> bool:
    shapes = [list(each.shape) if torch.is_tensor(each) else each for each in tree_leaves(call)]
    return any(isinstance(each, torch.SymInt) for each in tree_leaves(shapes))


class Forward(Kernel):
    """The schema begins with the inputs of `operator`, in order. `channels_last` is optional.

    `shape` gives the result's shape from the arguments that its own signature names. The library
    cannot do this, as a compiler's sizes are symbolic.
    """

    op: Callable[..., torch.Tensor]

    def __init__(self, operator: Operator, schema: str, shape: Callable[..., Sequence[int]]):
        super().__init__(operator, schema)
        self.inputs = self.names[: len(operator.inputs)]
        # Each `Backward` that is defined for this operator adds itself.
        self.backwards: list[Backward] = []
        self._shape = shape
        self._shape_arguments = getter(list(inspect.signature(shape).parameters))

    def results(self, call: Named, params: Any) -> Result:
        first = call[self.inputs[0]]
        if isinstance(first, list):
            first = for_each_map(first, self.inputs[0], params)[0]
        shape = self._shape(*self._shape_arguments(call))
        return Result(first, shape, call.get("channels_last", False))

    def _check(self, result: Result, call: Named, params: Any) -> None:
        inputs = [outlined(call[name], name) for name in self.inputs]
        self.operator.check(result.outline(), inputs, params)

    def allocate(self, result: Result, call: Named, params: Any) -> torch.Tensor:
        if math.prod(result.shape) >= CHECKED_FROM:
            self._check(result, call, params)
        return result.allocate()

    def check_fake(self, result: Result, call: Named, params: Any) -> None:
        super().check_fake(result, call, params)
        if not _is_symbolic(call):
            self._check(result, call, params)

    def compute(self, output: torch.Tensor, call: Named, params: Any) -> None:
        inputs = [view(call[name], name) for name in self.inputs]
        options = options_for(output, self.operator.workspace_size(inputs, params, False))
        self.operator.forward(inputs, params, view(output, "output"), options)

    def keep(self, call: Named) -> Named:
        kept: Named = {}
        for backward in self.backwards:
            kept.update(backward.arguments(call))
        return kept

    def gradients(self, grad: torch.Tensor, kept: Named, needed: Mapping[str, Any]) -> Named:
        kept["grad_output"] = grad
        grads: Named = {}
        for backward in self.backwards:
            grads.update(backward.differentiate(kept, needed))
        return grads


class Backward(Kernel):
    """Gives gradients of `forward`, whose names its schema shares."""

    def __init__(self, forward: Forward, schema: str) -> None:
        super().__init__(forward.operator, schema)
        self.forward = forward
        self._shared = [name for name in self.names if name in forward.names]
        forward.backwards.append(self)

    def arguments(self, call: Named) -> Named:
        """What this operator needs of a forward call."""
        return {name: call[name] for name in self._shared}

    @abc.abstractmethod
    def differentiate(self, arguments: Named, needed: Mapping[str, Any]) -> Named:
        """Dispatch this operator for those of its gradients that are `needed`, and name them."""

    def run(self, grads: Mapping[str, Operand], call: Named, params: Any) -> None:
        """Call the library. `grads` has the names of the description, not of the schema."""
        grad = view(call["grad_output"], "grad_output")
        inputs = [view(call.get(name), name) for name in self.forward.inputs]
        workspace = self.operator.workspace_size(inputs, params, True)
        options = options_for(call["grad_output"], workspace)
        self.operator.backward(grad, inputs, params, grads, options)


class Gradients(Backward):
    """`wanted` has a flag for each gradient of the C function; the result lists those flagged."""

    def __init__(self, forward: Forward, schema: str) -> None:
        super().__init__(forward, schema)
        described = zip(forward.inputs, self.operator.inputs)
        self._inputs = {name: each for name, each in described if each.gradient}

    def _wanted(self, flags: Sequence[bool]) -> list[str]:
        return [name for name, wanted in zip(self._inputs, flags) if wanted]

    def results(self, call: Named, params: Any) -> list[Result]:
        wanted = self._wanted(call["wanted"])
        for index, name in enumerate(self._inputs):
            if name in wanted and call[name] is None:
                raise ValueError(f"wanted: asks for the gradient of input {index}, which is None")
        return [Result.gradient_of(call[name]) for name in wanted]

    def compute(self, output: list[torch.Tensor], call: Named, params: Any) -> None:
        named = zip(self._wanted(call["wanted"]), output)
        self.run({self._inputs[name].name: view(grad, name) for name, grad in named}, call, params)

    def differentiate(self, arguments: Named, needed: Mapping[str, Any]) -> Named:
        flags = [needed[name] and each.gradient != "zeros" for name, each in self._inputs.items()]
        grads = self.call({**arguments, "wanted": flags}) if any(flags) else []
        return dict(zip(self._wanted(flags), grads))


class Transpose(Backward):
    """The gradient of a first input in which `forward` is linear, from that input's shape alone.

    Each of the two operators is the other's gradient, so there are derivatives of every order.
    """

    def __init__(self, forward: Forward, schema: str) -> None:
        super().__init__(forward, schema)
        self.first = forward.inputs[0]
        self._shape = f"{self.first}_shape"

    def results(self, call: Named, params: Any) -> Result | list[Result]:
        return Result(call["grad_output"], call[self._shape], call["channels_last"])

    def compute(self, output: Any, call: Named, params: Any) -> None:
        self.run({self.operator.inputs[0].name: view(output, "output")}, call, params)

    def arguments(self, call: Named) -> Named:
        arguments = super().arguments(call)
        arguments[self._shape] = call[self.first].shape
        arguments["channels_last"] = is_channels_last(call[self.first])
        return arguments

    def differentiate(self, arguments: Named, needed: Mapping[str, Any]) -> Named:
        return {self.first: self.call(arguments)} if needed[self.first] else {}

    def keep(self, call: Named) -> Named:
        kept = {name: call[name] for name in self._shared}
        return {**kept, "channels_last": is_channels_last(call["grad_output"])}

    def gradients(self, grad: Any, kept: Named, needed: Mapping[str, Any]) -> Named:
        return {"grad_output": self.forward.call({**kept, self.first: grad})}
