"""Writes the packages of a release to dist/: build.py ENVS, as `make dist` runs it.

The compilers are conda-forge's, with the headers and libraries of glibc 2.28. An architecture's
wheel and C archive are configured alike, so Cargo builds the library once for both.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import notices

ROOT = Path(__file__).resolve().parents[2]
DIST = ROOT / "dist"
WORK = ROOT / "build/packaging"
ARCHITECTURES = ("x86_64", "aarch64")


def run(*command: str | Path) -> None:
    subprocess.run(command, cwd=ROOT, check=True)


def set_environment(envs: Path) -> None:
    """Puts the pinned tools first, and drops the caller's settings for the compilers."""
    for name in list(os.environ):
        if name.startswith(("ROIKIT_", "NVCC_")) or name in ("CFLAGS", "CXXFLAGS", "LDFLAGS"):
            del os.environ[name]
    folders = [str(envs / name / "bin") for name in ("cross", "dist", "tools")]
    cargo_home = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
    os.environ.update(
        PATH=os.pathsep.join([*folders, os.environ["PATH"]]),
        ROIKIT_NVCC=str(envs / "nvcc12/bin/nvcc"),
        NVCC_CCBIN=str(envs / "cross/bin/x86_64-conda-linux-gnu-g++"),
        # Or the wheel's build would set it, and Cargo would compile again for the C archive.
        ROIKIT_FALLBACK_NVCC="",
        # Panic messages name the files of dependencies. This overrides RUSTFLAGS, too.
        CARGO_ENCODED_RUSTFLAGS=f"--remap-path-prefix={cargo_home}=cargo",
    )


def cmake_options(architecture: str, toolchains: Path, work: Path) -> list[str]:
    tools = toolchains / f"bin/{architecture}-conda-linux-gnu"
    target = f"{architecture}-unknown-linux-gnu"
    # conda-forge's GCC has a specs file that adds its own folder to every RPATH. The built-in
    # specs do not.
    specs = work / "gcc.specs"
    specs.write_bytes(subprocess.check_output([f"{tools}-gcc", "-dumpspecs"]))
    # The libstdc++ of a manylinux_2_28 system is too old for this compiler.
    own_runtime = "-static-libstdc++ -Wl,--exclude-libs,libstdc++.a"
    options = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": architecture,
        "CMAKE_C_COMPILER": f"{tools}-gcc",
        "CMAKE_CXX_COMPILER": f"{tools}-g++",
        "CMAKE_SHARED_LINKER_FLAGS": f"-specs={specs}",
        "CMAKE_MODULE_LINKER_FLAGS": f"-specs={specs} {own_runtime}",
        "CMAKE_INSTALL_LIBDIR": "lib",
        "ROIKIT_CARGO_TARGET_DIR": ROOT / "target/dist",
        "ROIKIT_RUST_TARGET": target,
        "ROIKIT_CUDA": "ON" if architecture == "x86_64" else "OFF",
        "ROIKIT_NOTICES": ";".join(map(str, notices.write(work, target, toolchains))),
    }
    return [f"-D{name}={value}" for name, value in options.items()]


def build_archive(architecture: str, options: list[str], work: Path, release: str) -> None:
    tree = work / f"{release}-linux-{architecture}"
    run("cmake", "-G", "Ninja", "-S", ROOT, "-B", work / "cmake", *options)
    run("cmake", "--build", work / "cmake")
    run("cmake", "--install", work / "cmake", "--prefix", tree)

    def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    with tarfile.open(DIST / f"{tree.name}.tar.gz", "w:gz") as archive:
        archive.add(tree, tree.name, filter=without_owner)


def build_wheel(architecture: str, options: list[str], work: Path) -> None:
    settings = [f"-Ccmake.define.{option[2:]}" for option in options]
    settings.append(f"-Cwheel.tags=py3-none-linux_{architecture}")
    run("uv", "build", "--wheel", "--python", sys.executable, "--out-dir", work, *settings)
    (wheel,) = work.glob("*.whl")
    # It finds the wheel's tag from the libraries: `--plat` takes no other machine's architecture.
    run("auditwheel", "repair", "--only-plat", "--wheel-dir", DIST, wheel)
    if not any(DIST.glob(f"*-manylinux_2_28_{architecture}.whl")):
        sys.exit(f"auditwheel did not tag {wheel.name} as manylinux_2_28")


def main(envs: Path) -> None:
    set_environment(envs)
    for folder in (DIST, WORK):
        shutil.rmtree(folder, ignore_errors=True)
    run("uv", "build", "--sdist", "--no-create-gitignore", "--python", sys.executable, "-o", DIST)
    (sdist,) = DIST.iterdir()
    release = sdist.name[: -len(".tar.gz")]
    for architecture in ARCHITECTURES:
        work = WORK / architecture
        work.mkdir(parents=True)
        options = cmake_options(architecture, envs / "cross", work)
        build_archive(architecture, options, work, release)
        build_wheel(architecture, options, work)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
