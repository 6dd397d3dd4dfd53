"""What the modules that stand in for torchvision's have in common."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any, ClassVar, NoReturn

import torch

from . import _layer
from ._onnx import ADVICE

# A C++ program that links roikit defines torchvision's operators, which torchvision does again.
WAS_SERVED = bool(find_spec("torchvision")) and _layer.register("torchvision", None, False)
try:
    from torchvision import ops as _torchvision
except (ImportError, OSError, RuntimeError):  # Absent, or built for another PyTorch.
    _torchvision = None


def torchvision_module(name: str) -> Any:
    """The class to inherit from: torchvision's models check the type of a pooler they are given."""
    return getattr(_torchvision, name, torch.nn.Module)


class StandIn(torch.nn.Module):
    """Has the attributes of torchvision's namesake, so that `convert` only changes the class."""

    # The attributes that `repr` shows.
    _settings: ClassVar[tuple[str, ...]] = ()
    # The default, for a module that was torchvision's and so never ran this `__init__`.
    memory_format = torch.contiguous_format

    def __init__(self, memory_format: torch.memory_format) -> None:
        torch.nn.Module.__init__(self)  # Skips torchvision's, which takes other arguments.
        self.memory_format = memory_format

    def __prepare_scriptable__(self) -> NoReturn:
        """`torch.jit.script` calls this first, and would else fail on the syntax of `forward`."""
        raise RuntimeError(f"roikit.torch.{type(self).__name__} cannot be scripted. {ADVICE}")

    def __getstate__(self) -> dict[str, Any]:
        # A memory format cannot be pickled with protocol 2, which `torch.save` uses.
        name = str(self.memory_format).rpartition(".")[2]
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "memory_format": name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # Pickles from version 0.1.0 hold the memory format itself, or none.
        if isinstance(self.memory_format, str):
            self.memory_format = getattr(torch, self.memory_format)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in self._settings)
        return f"roikit.torch.{type(self).__name__}({settings})"
