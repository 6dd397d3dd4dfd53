"""Builds with Cargo and finds what it made. As a script, assembles the GPU kit in a folder."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def _cargo(*arguments: str) -> list[dict[str, Any]]:
    """Cargo's messages about this package."""
    command = ["cargo", *arguments, "--message-format=json-render-diagnostics"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    messages = map(json.loads, lines)
    return [m for m in messages if m.get("package_id", "").startswith("path+")]


def release() -> tuple[Path, Path]:
    """The shared library, and the folder of what build.rs made for it."""
    messages = _cargo("build", "--release", "--lib")
    generated = next(Path(m["out_dir"]) for m in messages if "out_dir" in m)
    if not (generated / "kernels.fatbin").stat().st_size:
        raise RuntimeError("the library was built without GPU kernels: it needs nvcc")
    files = (Path(name) for m in messages for name in m.get("filenames", ()))
    return next(file for file in files if file.suffix == ".so"), generated


def tester() -> Path:
    """The executable of tests/ops."""
    messages = _cargo("test", "--no-run", "--test", "ops")
    return next(Path(m["executable"]) for m in messages if m.get("executable"))


def make_kit(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    scripts = [HERE / "gpu_kit.py", *HERE.glob("kit_*.py"), ROOT / "benches/workloads.py"]
    for file in (*scripts, HERE / "gpu_tests.txt"):
        shutil.copy(file, folder)
    for name, binary in {"libroikit.so": release()[0], "tester": tester()}.items():
        subprocess.run(["strip", "--strip-debug", "-o", folder / name, binary], check=True)


if __name__ == "__main__":
    make_kit(Path(sys.argv[1]))
