"""MobulaOP's ROIAlign."""

from types import ModuleType

from ..mobula import load


def serve(module: ModuleType) -> None:
    if hasattr(module, "op"):  # Another project has a package of this name.
        load()
