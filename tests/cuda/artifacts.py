"""Builds with Cargo and finds what it made."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def _cargo(*arguments: str) -> list[dict[str, Any]]:
    """Cargo's messages about this package."""
    command = ["cargo", *arguments, "--locked", "--message-format=json-render-diagnostics"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    messages = map(json.loads, lines)
    return [m for m in messages if m.get("package_id", "").startswith("path+")]


def release() -> tuple[Path, Path]:
    """The shared library, and the folder of what build.rs made for it."""
    messages = _cargo("build", "--release", "--lib")
    generated = next(Path(m["out_dir"]) for m in messages if "out_dir" in m)
    if ".fatbin" not in (generated / "fatbins.rs").read_text():
        raise RuntimeError("the library was built without GPU kernels: it needs nvcc")
    files = (Path(name) for m in messages for name in m.get("filenames", ()))
    return next(file for file in files if file.suffix == ".so"), generated


def tester() -> tuple[Path, Path]:
    """The executable of tests/ops, and the folder of what build.rs made for it."""
    messages = _cargo("test", "--no-run", "--test", "ops")
    generated = next(Path(m["out_dir"]) for m in messages if "out_dir" in m)
    return next(Path(m["executable"]) for m in messages if m.get("executable")), generated


def build_script() -> Path:
    """The executable of build.rs."""
    messages = _cargo("build", "--release", "--lib")
    script = next(m for m in messages if m.get("target", {}).get("kind") == ["custom-build"])
    return Path(script["filenames"][0])
