"""Running the tools that a user would."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
ENVS = Path(os.environ.get("ROIKIT_ENVS", ROOT / "build/envs"))
# What examples/roi_align.c and examples/roi_align.cc print.
EXAMPLE_OUTPUT = "11 12 21 22\n"


def run(*command, cwd=None, **variables):
    """The standard output of a command that must succeed, with no search path of the caller's."""
    wanted = {**os.environ, "PYTHONPATH": None, "LD_LIBRARY_PATH": None, **variables}
    env = {name: str(value) for name, value in wanted.items() if value is not None}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


def dynamic_section(path):
    return run("readelf", "--dynamic", path)


def exports(path):
    """The names that a shared object defines for others."""
    listing = run("nm", "--dynamic", "--defined-only", path)
    return {line.split()[-1] for line in listing.splitlines()}


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def run_on_arm(program):
    """Under qemu, with the libraries of glibc 2.28."""
    sysroot = ENVS / "cross/aarch64-conda-linux-gnu/sysroot"
    (gcc,) = ENVS.glob("cross/lib/gcc/aarch64-conda-linux-gnu/*")
    qemu = ENVS / "cross/bin/qemu-execve-aarch64"
    return run(qemu, "-L", sysroot, "-E", f"LD_LIBRARY_PATH={gcc}", program)
