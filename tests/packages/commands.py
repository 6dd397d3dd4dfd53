"""Running the tools that a user would."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
# What examples/roi_align.c and examples/roi_align.cc print.
EXAMPLE_OUTPUT = "11 12 21 22\n"


def run(*command, cwd=None, **variables):
    """The standard output of a command that must succeed, with no search path of the caller's."""
    wanted = {**os.environ, "PYTHONPATH": None, "LD_LIBRARY_PATH": None, **variables}
    env = {name: str(value) for name, value in wanted.items() if value is not None}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout
