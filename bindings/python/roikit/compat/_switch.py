"""What `python -m roikit.compat` does before a script runs, in its process and in its children."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from multiprocessing import spawn
from typing import Any

from . import install

_preparation_data = spawn.get_preparation_data


class _OnArrival:
    """Switches over the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return switch_over, (sys.path,)


def switch_over(path: list[str]) -> None:
    """Replace the packages, and the ROIAlign of a MobulaOP that is on `path`."""
    sys.path[:] = path
    install()
    # Another project has a package of this name, without `op`.
    if importlib.util.find_spec("mobula") and hasattr(importlib.import_module("mobula"), "op"):
        importlib.import_module("roikit.mobula").load()
    # A spawned child imports the script afresh, and runs nothing earlier but to unpickle this data.
    spawn.get_preparation_data = lambda name: {**_preparation_data(name), "roikit": _OnArrival()}
