"""Outside projects against build/c, installed and then moved."""

import shutil

import pytest

import abi
from commands import EXAMPLE_OUTPUT, ROOT, WARNINGS, run


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tree")
    run("cmake", "--install", ROOT / "build/c", "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved")


@pytest.fixture(scope="module")
def lib(prefix):
    return next(prefix.rglob("libroikit.a")).parent


def dynamic_section(path):
    return run("readelf", "--dynamic", path)


def test_the_shared_library_has_a_soname_and_exports_only_the_header(lib):
    assert "soname: [libroikit.so.0]" in dynamic_section(lib / "libroikit.so")
    listing = run("nm", "--dynamic", "--defined-only", lib / "libroikit.so")
    exported = {line.split()[-1] for line in listing.splitlines()}
    assert exported == set(abi.functions(abi.HEADER.read_text()))


def test_the_mxnet_library_finds_the_library_beside_it(lib):
    assert f"libroikit.so.0 => {lib}/" in run("ldd", lib / "libroikit_mxnet.so")


def test_no_package_file_names_the_sources(lib):
    files = [*lib.glob("cmake/roikit/*"), lib / "pkgconfig/roikit.pc"]
    assert len(files) > 1 and not [path for path in files if str(ROOT) in path.read_text()]


def test_cmake(prefix, tmp_path):
    project, build = tmp_path / "project", tmp_path / "build"
    shutil.copytree(ROOT / "tests/packages/consumer", project)
    for language in ["c", "cc"]:
        shutil.copy(ROOT / f"examples/roi_align.{language}", project)
    flags = " ".join(WARNINGS)
    configure = ["cmake", "-G", "Ninja", "-S", project, "-B", build]
    run(*configure, f"-DCMAKE_PREFIX_PATH={prefix}", CFLAGS=flags, CXXFLAGS=flags)
    run("cmake", "--build", build)
    for name in ["c_roikit", "cc_roikit", "c_static", "cc_static"]:
        assert run(build / name) == EXAMPLE_OUTPUT
        assert ("libroikit" in dynamic_section(build / name)) == name.endswith("roikit")


@pytest.mark.parametrize(
    ("compiler", "source", "static"),
    [("cc", "roi_align.c", False), ("c++", "roi_align.cc", False), ("cc", "roi_align.c", True)],
)
def test_pkg_config(lib, tmp_path, compiler, source, static):
    query = ["pkg-config", "--cflags", "--libs", *["--static"] * static, "roikit"]
    flags = run(*query, PKG_CONFIG_PATH=lib / "pkgconfig").split() + ["-static"] * static
    program = tmp_path / "program"
    run(compiler, *WARNINGS, ROOT / "examples" / source, *flags, "-o", program)
    assert run(program, LD_LIBRARY_PATH=lib) == EXAMPLE_OUTPUT
    assert ("libroikit" in dynamic_section(program)) != static
