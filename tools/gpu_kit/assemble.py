"""Assembles the GPU kit: assemble.py WHEEL FOLDER. It needs uv, and tests/cuda on Python's path."""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path

import artifacts

HERE = Path(__file__).resolve().parent
# cffi is compiled for one version of Python, and the GPU machine's is not known.
PYTHONS = ("3.9", "3.10", "3.11", "3.12", "3.13", "3.14")


def make_kit(wheel: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    scripts = [file for file in HERE.glob("*.py") if file.name != "assemble.py"]
    for file in (*scripts, artifacts.ROOT / "benches/workloads.py", wheel):
        shutil.copy(file, folder)
    tester = ["-o", folder / "tester", artifacts.tester()[0]]
    subprocess.run(["strip", "--strip-debug", *tester], check=True)
    # The package needs only cffi's backend, and so not the parser that cffi depends on.
    install = ["uv", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", "cffi"]
    for python in PYTHONS:
        where = [f"--python-version={python}", f"--target={folder / 'cffi' / python}"]
        subprocess.run([*install, f"--python={sys.executable}", *where], check=True)


if __name__ == "__main__":
    make_kit(*map(Path, sys.argv[1:]))
