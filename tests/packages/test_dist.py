"""The packages that `make dist` wrote. This is a step of a release, and not of `make test`."""

import re
import sys
import tarfile
import zipfile

import pytest

import abi
from commands import (
    ENVS,
    EXAMPLE_OUTPUT,
    ROOT,
    WARNINGS,
    dynamic_section,
    exports,
    files_in,
    run,
    run_on_arm,
)

DIST = ROOT / "dist"
VERSION = re.search(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.M)[1]
RELEASE = f"roikit-{VERSION}"
MACHINES = {"x86_64": "X86-64", "aarch64": "AArch64"}
SDIST = DIST / f"{RELEASE}.tar.gz"
WHEELS = {name: DIST / f"{RELEASE}-py3-none-manylinux_2_28_{name}.whl" for name in MACHINES}
ARCHIVES = {name: DIST / f"{RELEASE}-linux-{name}.tar.gz" for name in MACHINES}
LICENCES = {"LICENSE-APACHE", "LICENSE-MIT", "RUST-STANDARD-LIBRARY.html", "THIRD-PARTY.txt"}


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    """Each package unpacked: the folder that has include/, lib/ and share/."""
    folder = tmp_path_factory.mktemp("unpacked")
    found = {}
    for architecture in MACHINES:
        with tarfile.open(ARCHIVES[architecture]) as archive:
            archive.extractall(folder, filter="data")
        with zipfile.ZipFile(WHEELS[architecture]) as wheel:
            wheel.extractall(folder / architecture)
        found["archive", architecture] = folder / f"{RELEASE}-linux-{architecture}"
        found["wheel", architecture] = folder / architecture / "roikit"
    return found


def run_on_glibc_2_28(architecture, program):
    if architecture == "aarch64":
        return run_on_arm(program)
    libraries = ENVS / "cross/x86_64-conda-linux-gnu/sysroot/lib64"
    return run(libraries / "ld-2.28.so", "--library-path", libraries, program)


def test_the_folder_holds_the_release_and_its_metadata_is_valid():
    assert set(DIST.iterdir()) == {SDIST, *WHEELS.values(), *ARCHIVES.values()}
    run(ENVS / "dist/bin/twine", "check", "--strict", SDIST, *WHEELS.values())


@pytest.mark.parametrize("architecture", MACHINES)
def test_auditwheel_accepts_the_wheel(architecture):
    report = " ".join(run(ENVS / "dist/bin/auditwheel", "show", WHEELS[architecture]).split())
    tag = re.search(rf'following platform tag: "manylinux_2_(\d+)_{architecture}"', report)
    assert tag and int(tag[1]) <= 28, report


@pytest.mark.parametrize("architecture", MACHINES)
@pytest.mark.parametrize("kind", ["archive", "wheel"])
def test_the_contents(trees, kind, architecture):
    tree = trees[kind, architecture]
    assert files_in(tree / "include") == {"roikit.h", "roikit.hpp"}
    assert files_in(tree / "share/licenses/roikit") == LICENCES
    assert "\nrayon 1." in (tree / "share/licenses/roikit/THIRD-PARTY.txt").read_text()
    assert exports(tree / "lib/libroikit.so.0") == set(abi.functions(abi.HEADER.read_text()))
    plugins = ["mxnet", "mxnet_inference", "onnxruntime", f"torch-{VERSION}"]
    plugins += ["python_host"] if kind == "wheel" else []
    for name in ["libroikit.so.0", *(f"libroikit_{plugin}.so" for plugin in plugins)]:
        library = tree / "lib" / name
        assert MACHINES[architecture] in run("readelf", "--file-header", library)
        assert set(re.findall(r"path: \[(.*)\]", dynamic_section(library))) <= {"$ORIGIN"}
        # Its own libstdc++ must not take the place of the host's.
        assert not [symbol for symbol in exports(library) if symbol.startswith("__cxa")]
    for name in files_in(tree) - {"lib/libroikit.a"}:
        content = (tree / name).read_bytes()
        assert bytes(ROOT) not in content and b"/.cargo/" not in content, name


@pytest.mark.parametrize("architecture", MACHINES)
def test_a_cmake_project_on_the_archive(trees, tmp_path, architecture):
    tools = ENVS / f"cross/bin/{architecture}-conda-linux-gnu"
    project, build = tmp_path / "project", tmp_path / "build"
    project.mkdir()
    for file in [*ROOT.glob("tests/packages/consumer/*"), *ROOT.glob("examples/roi_align.c*")]:
        (project / file.name).write_bytes(file.read_bytes())
    options = [
        "-DCMAKE_SYSTEM_NAME=Linux",
        f"-DCMAKE_PREFIX_PATH={trees['archive', architecture]}",
    ]
    compilers = {"CC": f"{tools}-gcc", "CXX": f"{tools}-g++"}
    run("cmake", "-G", "Ninja", "-S", project, "-B", build, *options, **compilers)
    run("cmake", "--build", build)
    for name in ["c_roikit", "cc_roikit", "c_static", "cc_static"]:
        assert run_on_glibc_2_28(architecture, build / name) == EXAMPLE_OUTPUT


@pytest.mark.parametrize("architecture", MACHINES)
@pytest.mark.parametrize("kind", ["archive", "wheel"])
@pytest.mark.parametrize("source", ["test_roi_align.c", "test_pyramid.c", "test_deformable.c"])
def test_the_c_tests(trees, tmp_path, source, kind, architecture):
    tree = trees[kind, architecture]
    flags = [f"-I{tree}/include", tree / "lib/libroikit.so.0"]
    if kind == "archive":
        query = ["pkg-config", "--cflags", "--libs", "roikit"]
        flags = run(*query, PKG_CONFIG_PATH=tree / "lib/pkgconfig").split()
    flags += ["-lm", f"-Wl,-rpath,{tree}/lib", *WARNINGS]
    compiler = ENVS / f"cross/bin/{architecture}-conda-linux-gnu-gcc"
    run(compiler, ROOT / "tests/c" / source, *flags, "-o", tmp_path / "test")
    run_on_glibc_2_28(architecture, tmp_path / "test")


@pytest.mark.parametrize("kind", ["archive", "wheel"])
def test_the_x86_64_kernels_are_from_nvcc_12(trees, kind):
    library = (trees[kind, "x86_64"] / "lib/libroikit.so.0").read_bytes()
    assert b"CUDA 12.9 kernels for sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 and PTX" in library


def test_the_wheel_needs_no_compiler(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    path = tmp_path / "env/bin"
    bare = {"PATH": path, "cwd": tmp_path}
    run(path / "pip", "install", "--only-binary=:all:", "--no-compile", WHEELS["x86_64"], **bare)
    assert "check    ok" in run(path / "python", "-I", "-m", "roikit", **bare)


@pytest.mark.parametrize(
    ("env", "tests"),
    [
        ("mxnet", ["mxnet/test_roi_align.py", "mxnet/test_predict.py"]),
        ("torch", ["onnxruntime/test_roi_align.py", "onnxruntime/test_sessions.py"]),
        ("torch", ["torch/test_roi_align.py", "torch/test_install.py"]),
    ],
    ids=["mxnet", "onnxruntime", "torch"],
)
def test_the_wheels_plugins_in_their_hosts(trees, env, tests):
    files = [f"tests/python/{name}" for name in tests]
    site = trees["wheel", "x86_64"].parent
    run(ENVS / env / "bin/python", "-m", "pytest", "-q", *files, cwd=ROOT, PYTHONPATH=site)


def test_the_sdist_builds(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    # That the package is whole needs no optimiser, and the kernels for one GPU.
    quick = {"CARGO_PROFILE_RELEASE_OPT_LEVEL": 0, "ROIKIT_CUDA": 1, "ROIKIT_CUDA_ARCHS": 75}
    own = {"CARGO_TARGET_DIR": None, "ROIKIT_FALLBACK_NVCC": None}
    pip = [tmp_path / "env/bin/pip", "install", "--no-compile", "--no-cache-dir"]
    run(*pip, SDIST, cwd=tmp_path, **quick, **own)
    assert "check    ok" in run(tmp_path / "env/bin/python", "-I", "-m", "roikit", cwd=tmp_path)
