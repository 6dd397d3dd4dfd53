"""The packaged crate, as the program in docs/rust.md uses it: without its default features."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / "target" / "crate"
# With the feature `cuda`, these settings would fail the build.
NO_NVCC = {"ROIKIT_CUDA": "1", "ROIKIT_NVCC": "/no/such/nvcc"}

GPU_CALL = """
use roikit::{DType, Device, ErrorKind, RoiAlignParams, Tensor, TensorMut};

fn main() -> roikit::Result<()> {
    let at = std::ptr::without_provenance_mut::<u8>;
    let gpu = Device::Cuda(0);
    // SAFETY: this build cannot reach a GPU, and so follows no address.
    let (map, rois, output) = unsafe {
        (
            Tensor::from_raw(at(0x1000), DType::F32, gpu, &[1, 1, 2, 2], None)?,
            Tensor::from_raw(at(0x2000), DType::F32, gpu, &[1, 5], None)?,
            TensorMut::from_raw(at(0x3000), DType::F32, gpu, &[1, 1, 1, 1], None)?,
        )
    };
    let params = RoiAlignParams::new([1, 1]);
    let error = roikit::roi_align(map, rois, &params, output, &Default::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    println!("{error}\\n{}", roikit::gpu_state());
    Ok(())
}
"""


def cargo(folder: Path, *arguments: str) -> str:
    environment = {**os.environ, **NO_NVCC, "CARGO_TARGET_DIR": str(TARGET)}
    return subprocess.check_output(["cargo", *arguments], cwd=folder, env=environment, text=True)


def first_block(language: str) -> str:
    page = (ROOT / "docs" / "rust.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)[0]


@pytest.fixture(scope="module")
def crate(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The unpacked crate. tests/packages has Cargo verify it with its default features."""
    cargo(ROOT, "package", "--locked", "--allow-dirty", "--no-verify", "--package", "roikit")
    packed = max(TARGET.glob("package/roikit-*.crate"), key=os.path.getmtime)
    folder = tmp_path_factory.mktemp("crate")
    with tarfile.open(packed) as archive:
        archive.extractall(folder)
    return (folder / packed.stem).rename(folder / "roikit")


@pytest.fixture(scope="module")
def program(crate: Path) -> Path:
    folder = crate.with_name("program")
    (folder / "src" / "bin").mkdir(parents=True)
    package = '[package]\nname = "program"\nedition = "2024"\n'
    profile = "[profile.dev]\ndebug = false\nincremental = false\n"
    (folder / "Cargo.toml").write_text(package + profile + first_block("toml"))
    (folder / "src" / "bin" / "example.rs").write_text(first_block("rust"))
    (folder / "src" / "bin" / "gpu_call.rs").write_text(GPU_CALL)
    shutil.copy(crate / "Cargo.lock", folder)
    cargo(folder, "build")
    return folder


def test_it_holds_only_what_the_build_needs(crate: Path) -> None:
    ours = {path.name for path in crate.iterdir() if not path.name.lower().startswith(".cargo")}
    manifests = {"Cargo.lock", "Cargo.toml", "Cargo.toml.orig"}
    texts = {"LICENSE-APACHE", "LICENSE-MIT", "README.md"}
    assert ours == {"build.rs", "cuda", "src", *manifests, *texts}


def test_the_example_runs(program: Path) -> None:
    assert subprocess.run([TARGET / "debug" / "example"]).returncode == 0


def test_nothing_for_cuda_is_a_dependency(program: Path) -> None:
    names = {line.split()[0] for line in cargo(program, "tree", "--prefix=none").splitlines()}
    assert {"rayon", "ndarray"} <= names
    assert not {"cudarc", "libloading", "cc"} & names


def test_a_gpu_call_is_refused(program: Path) -> None:
    reason = "this build has no GPU kernels, as the Cargo feature `cuda` is off"
    lines = subprocess.check_output([TARGET / "debug" / "gpu_call"], text=True).splitlines()
    assert lines == [f"cuda:0: {reason}", f"unavailable: {reason}"]


def test_no_c_function_is_defined(program: Path) -> None:
    library = max(TARGET.glob("debug/deps/libroikit*.rlib"), key=os.path.getmtime)
    symbols = subprocess.check_output(["nm", "--quiet", "--defined-only", library], text=True)
    assert "roi_align" in symbols
    assert not re.findall(r" roikit_\w+", symbols)
