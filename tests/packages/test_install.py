"""Each package, installed as a user would: outside the checkout, in an empty environment.

The wheel is the one in build/dist, which every other Python test runs on.
"""

import re
import sys
import tarfile
from pathlib import Path

import pytest

from commands import ENVS, EXAMPLE_OUTPUT, ROOT, WARNINGS, run


@pytest.fixture(scope="module")
def quick_build(tmp_path_factory):
    """Builds from source prove that a package is whole, which needs no optimiser.

    They share a new folder, so the dependencies compile once, and nothing is left from an old run.
    """
    return {
        "CARGO_TARGET_DIR": tmp_path_factory.mktemp("target"),
        "CARGO_INCREMENTAL": 0,
        "CARGO_PROFILE_RELEASE_OPT_LEVEL": 0,
        "CARGO_PROFILE_DEV_OPT_LEVEL": 0,
        "ROIKIT_CUDA_ARCHS": 75,
    }


def install(folder, package, interpreter=sys.executable, **variables):
    """The Python of a new environment, where `package` is installed and has computed a result."""
    run(interpreter, "-m", "venv", folder / "env")
    python = folder / "env/bin/python"
    # The build is tested, so pip must not answer from the wheels that it has built before.
    pip = [python, "-m", "pip", "install", "--no-compile", "--no-cache-dir"]
    run(*pip, package, cwd=folder, **variables)
    assert "check    ok" in run(python, "-I", "-m", "roikit", cwd=folder)
    plugin = "ctypes.CDLL(roikit.onnxruntime.library_path()).RegisterCustomOps"
    run(python, "-I", "-c", f"import ctypes, roikit.onnxruntime; {plugin}", cwd=folder)
    return python


@pytest.mark.parametrize(
    ("env", "version"), [("caffe2", "3.8."), ("tools", f"3.{sys.version_info.minor}.")]
)
def test_the_wheel_and_a_c_program_built_on_it(tmp_path, env, version):
    (wheel,) = ROOT.glob("build/dist/roikit-*-py3-none-*.whl")
    python = install(tmp_path, wheel, ENVS / env / "bin/python")
    assert run(python, "--version").startswith(f"Python {version}")

    script = "import roikit; print(roikit.get_include()); print(roikit.get_library())"
    include, library = map(Path, run(python, "-I", "-c", script).splitlines())
    assert library.is_relative_to(tmp_path)
    script = "import roikit; print(roikit.onnxruntime.library_path())"
    assert Path(run(python, "-I", "-c", script).strip()).parent == library.parent
    for compiler, source in [("cc", "roi_align.c"), ("c++", "roi_align.cc")]:
        flags = [f"-I{include}", library, f"-Wl,-rpath,{library.parent}", *WARNINGS]
        run(compiler, ROOT / "examples" / source, *flags, "-o", tmp_path / "program")
        assert run(tmp_path / "program") == EXAMPLE_OUTPUT


def test_the_sdist(tmp_path, quick_build):
    run("uv", "build", "--sdist", "--python", sys.executable, "--out-dir", tmp_path, ROOT)
    (sdist,) = tmp_path.glob("roikit-*.tar.gz")
    # With the nvcc that pip fetches for the build.
    install(tmp_path, sdist, ROIKIT_FALLBACK_NVCC=None, **quick_build)


def test_the_oldest_build_backend_that_is_allowed_reads_the_project(tmp_path):
    oldest = re.search(r'"scikit-build-core>=(.*?)"', (ROOT / "pyproject.toml").read_text())[1]
    (tmp_path / "oldest.txt").write_text(f"scikit-build-core=={oldest}")
    build = ["uv", "build", "--sdist", "--python", sys.executable, "--out-dir", tmp_path]
    run(*build, "--build-constraints", tmp_path / "oldest.txt", ROOT)
    assert len(list(tmp_path.glob("roikit-*.tar.gz"))) == 1


def test_the_last_commit_through_git(tmp_path, quick_build):
    # Git has every file, so this one tries the build for the CPU alone.
    install(tmp_path, f"git+{ROOT.as_uri()}", ROIKIT_CUDA=0, **quick_build)


def test_the_crate(quick_build):
    # The sdist has compiled the kernels, so here it is enough that they are all present.
    run("cargo", "package", "--locked", "--allow-dirty", cwd=ROOT, ROIKIT_CUDA=0, **quick_build)
    (crate,) = quick_build["CARGO_TARGET_DIR"].glob("package/roikit-*.crate")
    with tarfile.open(crate) as archive:
        packed = {Path(name).name for name in archive.getnames() if "/cuda/" in name}
    assert {file.name for file in ROOT.glob("cuda/*/*")} <= packed
