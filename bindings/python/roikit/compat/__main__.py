"""Call roikit.compat.install(), and then run a script or a module as `python` does."""

from __future__ import annotations

import argparse
import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType

from ._switch import switch_over

# What the interpreter itself calls for `-m`.
_run_module = runpy._run_module_as_main  # type: ignore[attr-defined]


def _run(script: str, is_module: bool) -> None:
    """Not by `runpy.run_path`, which takes `__main__` away while threads and `atexit` need it."""
    # What a spawned child sends back names the script's classes by `multiprocessing`'s alias.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module = ModuleType("__main__")
    names = vars(module)
    names.update(__builtins__=builtins, __annotations__={})
    if is_module:
        _run_module(script)
        return
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        del sys.path[0]  # The working folder, which `-m` has put there.
        if not pkgutil.get_importer(script):
            sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    path = os.path.join(os.getcwd(), script) if sys.version_info >= (3, 9) else script
    if pkgutil.get_importer(script):  # A folder or a zip file.
        sys.path.insert(0, path)
        _run_module("__main__", alter_argv=False)
        return
    kind = SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader
    names.update(__file__=path, __cached__=None, __loader__=kind("__main__", path))
    with open(path, "rb") as file:
        code = pkgutil.read_code(file) or compile(Path(path).read_bytes(), path, "exec", 0, True)
    exec(code, names)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m roikit.compat", description=__doc__)
    parser.add_argument("-m", action="store_true", help="the script is the name of a module")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs="*", default=[], help="for the script")
    given = sys.argv[1:]
    end = 1 + next((i for i, each in enumerate(given) if not each.startswith("-")), len(given))
    # Distributed launchers put this one of the script's arguments first.
    rank = [each for each in given[:end] if each.startswith(("--local-rank=", "--local_rank="))]
    options = parser.parse_args([each for each in given[:end] if each not in rank])
    if not (options.m or os.path.exists(options.script)):
        parser.error(f"script: {options.script!r} does not exist")
    sys.argv[:] = ["-m" if options.m else options.script, *rank, *given[end:]]
    switch_over()
    _run(options.script, options.m)


if __name__ == "__main__":
    main()
