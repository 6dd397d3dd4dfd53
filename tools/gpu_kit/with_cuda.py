"""Runs the command in its arguments where that finds the driver and the cuBLAS that PyTorch does.

The tester has no PyTorch to load cuBLAS for it. Its own calls to the driver go through cudarc,
which opens libcuda.so: a toolkit's stub may have that name, or nothing may.
"""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

import torch


def main() -> None:
    links = Path(tempfile.mkdtemp(dir=os.environ["ROIKIT_KIT_SCRATCH"]))
    if torch.cuda.is_available():
        torch.cuda.current_blas_handle()
    lines = Path("/proc/self/maps").read_text().splitlines()
    files = sorted({Path(line.split(None, 5)[5]) for line in lines if "/libcu" in line})
    for driver in [file for file in files if file.name.startswith("libcuda.so")][:1]:
        (links / "libcuda.so").symlink_to(driver)
    folders = [links, *(file.parent for file in files if file.name.startswith("libcublas.so"))]
    path = filter(None, [*map(str, folders), os.environ.get("LD_LIBRARY_PATH")])
    os.execve(sys.argv[1], sys.argv[1:], {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(path)})


if __name__ == "__main__":
    main()
