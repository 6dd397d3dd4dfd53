"""Outside projects against build/c, installed and then moved."""

import re
import shutil

import pytest

import abi
from commands import EXAMPLE_OUTPUT, ROOT, WARNINGS, dynamic_section, exports, run


def test_the_shared_library_has_a_soname_and_exports_only_the_header(lib):
    assert "soname: [libroikit.so.0]" in dynamic_section(lib / "libroikit.so")
    assert exports(lib / "libroikit.so") == set(abi.functions(abi.HEADER.read_text()))


def test_the_mxnet_library_finds_the_library_beside_it(lib):
    assert f"libroikit.so.0 => {lib}/" in run("ldd", lib / "libroikit_mxnet.so")


def test_the_onnxruntime_library_stands_alone_and_exports_only_its_entry_points(lib):
    library = lib / "libroikit_onnxruntime.so"
    needed = [line for line in dynamic_section(library).splitlines() if "NEEDED" in line]
    assert needed and not [line for line in needed if "roikit" in line or "onnx" in line]
    assert exports(library) == {"RegisterCustomOps", "RoikitFoundFloat16", "RoikitWatchFloat16"}


def test_no_package_file_names_the_sources(lib):
    files = [*lib.glob("cmake/roikit/*"), lib / "pkgconfig/roikit.pc"]
    assert len(files) > 1 and not [path for path in files if str(ROOT) in path.read_text()]


def assert_holds_roikit_privately(plugin):
    assert exports(plugin) == {"plugin_get_threads", "plugin_set_threads"}
    assert " t roikit_set_num_threads\n" in run("nm", plugin)
    assert "NODELETE" in dynamic_section(plugin)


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
    assert_holds_roikit_privately(build / "libplugin.so")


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


def test_the_pkg_config_commands_in_the_manual(prefix, tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/c.md").read_text(), flags=re.DOTALL)
    (commands,) = [block for block in blocks if "pkg-config" in block]
    (tmp_path / ".local").symlink_to(prefix)
    shutil.copy(ROOT / "examples/roi_align.c", tmp_path / "app.c")
    shutil.copy(ROOT / "tests/packages/consumer/plugin.c", tmp_path)
    run("sh", "-ec", commands, cwd=tmp_path, HOME=tmp_path)
    assert run(tmp_path / "app") == run(tmp_path / "app-static") == EXAMPLE_OUTPUT
    assert "libroikit.so.0" in dynamic_section(tmp_path / "app")
    assert_holds_roikit_privately(tmp_path / "plugin.so")
