"""How an operator's gradients follow from its backward operators, whose schemas share its names.

Forward     NAME(inputs..., settings..., channels_last) -> Tensor
Gradients   NAME(grad_output, inputs..., settings..., wanted) -> Tensor[]
Transpose   NAME(grad_output, other inputs..., shape, settings..., channels_last) -> Tensor
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable

import torch

from ._arguments import is_channels_last
from ._registry import Kernel, Named


def empty(like: torch.Tensor, shape: Sequence[int], channels_last: bool) -> torch.Tensor:
    """A fake result, which has the device and dtype of `like`, but float32 in place of integers."""
    dtype = like.dtype if like.is_floating_point() else torch.float32
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)


def empty_gradient(tensor: torch.Tensor) -> torch.Tensor:
    return empty(tensor, tensor.shape, is_channels_last(tensor))


class Forward(Kernel):
    """`shape` gives the result's shape, as the library cannot for a compiler's symbolic sizes."""

    def __init__(self, name: str, shape: Callable[..., Sequence[int]]) -> None:
        def fake(call: Named) -> torch.Tensor:
            first = call[self.names[0]]
            like = first[0] if isinstance(first, list) else first
            return empty(like, shape(**call), call.get("channels_last", False))

        super().__init__(name, fake)
        # Each `Backward` that is defined for this operator adds itself.
        self.backwards: list[Backward] = []

    def keep(self, call: Named) -> Named:
        return {name: each for way in self.backwards for name, each in way.arguments(call).items()}

    def gradients(self, grad: torch.Tensor, kept: Named, needed: Mapping[str, Any]) -> Named:
        kept["grad_output"] = grad
        grads: Named = {}
        for backward in self.backwards:
            grads.update(backward.differentiate(kept, needed))
        return grads


class Backward(Kernel):
    """Gives gradients of `forward`."""

    def __init__(self, forward: Forward, suffix: str = "backward") -> None:
        super().__init__(f"{forward.op._opname}_{suffix}", self.fake)
        self.forward = forward
        self._shared = [name for name in self.names if name in forward.names]
        forward.backwards.append(self)

    def fake(self, call: Named) -> Any:
        raise NotImplementedError

    def arguments(self, call: Named) -> Named:
        """What this operator needs of a forward call."""
        return {name: call[name] for name in self._shared}

    def differentiate(self, arguments: Named, needed: Mapping[str, Any]) -> Named:
        """Dispatch this operator for those of its gradients that are `needed`, and name them."""
        raise NotImplementedError


class Gradients(Backward):
    """`wanted` has a flag for each of the inputs `learned`, and the result lists those flagged."""

    def __init__(self, forward: Forward, *learned: str) -> None:
        super().__init__(forward)
        self.learned = learned

    def wanted(self, flags: Sequence[bool]) -> list[str]:
        return [name for name, is_wanted in zip(self.learned, flags) if is_wanted]

    def fake(self, call: Named) -> Any:
        return [empty_gradient(call[name]) for name in self.wanted(call["wanted"])]

    def differentiate(self, arguments: Named, needed: Mapping[str, Any]) -> Named:
        flags = [needed[name] and name != "rois" for name in self.learned]  # Boxes are constants.
        grads = self.call({**arguments, "wanted": flags}) if any(flags) else []
        return dict(zip(self.wanted(flags), grads))


class Transpose(Backward):
    """The gradient of a first input in which `forward` is linear, from that input's shape alone.

    Each of the two operators is the other's gradient, so there are derivatives of every order.
    """

    def __init__(self, forward: Forward) -> None:
        super().__init__(forward)
        self.first = forward.names[0]
        self._shape = f"{self.first}_shape"

    def fake(self, call: Named) -> Any:
        return empty(call["grad_output"], call[self._shape], call["channels_last"])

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
        arguments = {**self.forward.named(()), **kept, self.first: grad}
        return {"grad_output": self.forward.call(arguments)}
