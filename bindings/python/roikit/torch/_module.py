"""What the modules that stand in for torchvision's have in common."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

try:
    from torchvision import ops as _torchvision
except (ImportError, OSError, RuntimeError):  # Absent, or built for another PyTorch.
    _torchvision = None


def torchvision_module(name: str) -> Any:
    """The class to inherit from: torchvision's models check the type of a pooler they are given."""
    return getattr(_torchvision, name, torch.nn.Module)


class StandIn(torch.nn.Module):
    """Has the attributes of torchvision's module of the same name, which can so become this one."""

    # The attributes that `__init__` takes, in order.
    _settings: ClassVar[tuple[str, ...]] = ()
    memory_format = torch.contiguous_format

    def __init__(self, memory_format: torch.memory_format, *settings: Any) -> None:
        torch.nn.Module.__init__(self)  # Past torchvision's, which takes other arguments.
        self.memory_format = memory_format
        for name, value in zip(self._settings, settings):
            setattr(self, name, value)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in self._settings)
        return f"roikit.torch.{type(self).__name__}({settings})"
