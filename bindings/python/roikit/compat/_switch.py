"""Carries `install` into the `multiprocessing` children that start a new interpreter."""

from __future__ import annotations

from multiprocessing import spawn
from typing import Any

from . import install

_preparation_data = spawn.get_preparation_data


class _OnArrival:
    """Switches over the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return switch_over, ()


def switch_over() -> None:
    install()
    # A spawned child imports the script afresh, and runs nothing earlier but to unpickle this data.
    spawn.get_preparation_data = lambda name: {**_preparation_data(name), "roikit": _OnArrival()}
