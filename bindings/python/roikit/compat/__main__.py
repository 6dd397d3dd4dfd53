"""Run a script with roikit in place of the packages that it replaces, MobulaOP's ROIAlign too."""

from __future__ import annotations

import argparse
import os
import runpy
import sys

from ._switch import switch_over


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m roikit.compat", description=__doc__)
    parser.add_argument("script")
    parser.add_argument("arguments", nargs="*", default=[], help="for the script")
    script = parser.parse_args(sys.argv[1:2]).script
    if not os.path.isfile(script):
        parser.error(f"script: {script!r} is not a file")
    # As under `python script.py`, where `-m` has put the working folder instead.
    if sys.path[0] == os.getcwd():
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    del sys.argv[0]
    switch_over(sys.path)
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
