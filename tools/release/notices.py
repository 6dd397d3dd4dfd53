"""The notices of the code of others that the released libraries hold."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def _output(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True)


def _section(title: str, files: list[Path]) -> str:
    if not files:
        raise RuntimeError(f"{title} has no licence file")
    texts = (f"--- {file.name} ---\n\n{file.read_text(encoding='utf-8')}" for file in files)
    return "\n".join([f"{'=' * 80}\n{title}\n{'=' * 80}\n", *texts])


def _crates(target: str) -> list[str]:
    """A section for each crate that is linked, which leaves out macros and build scripts."""
    tree = ["cargo", "tree", "--locked", "--workspace", "--edges=normal,no-proc-macro"]
    lines = _output(*tree, "--prefix=none", f"--target={target}").splitlines()
    linked = {tuple(line.split()[:2]) for line in lines}
    metadata = ["cargo", "metadata", "--locked", "--format-version=1"]
    packages = json.loads(_output(*metadata, f"--filter-platform={target}"))["packages"]
    return [
        _section(
            f"{package['name']} {package['version']} ({package['license']})",
            sorted(Path(package["manifest_path"]).parent.glob("LICENSE*")),
        )
        for package in packages
        if package["source"] and (package["name"], f"v{package['version']}") in linked
    ]


def write(folder: Path, target: str, toolchains: Path) -> list[Path]:
    """Writes the notices for one of Rust's targets, and returns their files."""
    exception = toolchains / "share/licenses/libstdc++/RUNTIME.LIBRARY.EXCEPTION"
    runtime = _section("libstdc++, in the MXNet libraries (GPL-3.0 with exception)", [exception])
    third_party = folder / "THIRD-PARTY.txt"
    third_party.write_text("\n".join([*_crates(target), runtime]), encoding="utf-8")
    rust = folder / "RUST-STANDARD-LIBRARY.html"
    rust.write_bytes((toolchains / "share/doc/rust/COPYRIGHT-library.html").read_bytes())
    return [third_party, rust]
