"""torchvision's operators, once the program has imported it."""

from __future__ import annotations

import sys
import warnings
from types import ModuleType


def serve(module: ModuleType) -> None:
    ours = sys.modules.get("roikit.torch")
    is_importing_us = ours is not None and not hasattr(ours, "__all__")
    if is_importing_us or not sys.modules.get("torchvision"):
        return
    try:
        from ..torch._install import ensure_installed
    except ImportError as error:
        warnings.warn(f"torchvision does not run on roikit: {error}", RuntimeWarning, stacklevel=1)
    else:
        ensure_installed()
