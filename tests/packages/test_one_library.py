"""A process has one roikit, whether it asks for libroikit.so or libroikit.so.0, from the wheel in
build/site or from build/c installed."""

import itertools
import sys

import pytest

import abi
from commands import EXAMPLE_OUTPUT, ROOT, WARNINGS, dynamic_section, exports, run

SITE = ROOT / "build/site"
WHEEL = SITE / "roikit/lib"
INCLUDE = f"-I{ROOT / 'include'}"
FUNCTIONS = set(abi.functions(abi.HEADER.read_text()))
# Loads its arguments in order. Each then sets the number of threads, and all must see it.
SHARING = """
import ctypes, sys
users = []
for name in sys.argv[1:]:
    if name == "python":
        import roikit
        users.append((roikit.get_num_threads, roikit.set_num_threads))
    else:
        plugin = ctypes.CDLL(name)
        users.append((plugin.plugin_get_threads, plugin.plugin_set_threads))
for count, (_, set_threads) in enumerate(users, start=5):
    set_threads(count)
    assert [get_threads() for get_threads, _ in users] == [count] * len(users)
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libroikit.so.0" in line})
"""


def stand_in(folder, soname):
    """A library in place of release 0.1.0. It gives that version, and aborts on any other call."""
    folder.mkdir()
    source = ["#include <stdlib.h>", 'const char* roikit_version(void) { return "0.1.0"; }']
    source += [f"void {name}(void) {{ abort(); }}" for name in FUNCTIONS - {"roikit_version"}]
    (folder / "released.c").write_text("\n".join(source))
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{soname}"]
    run("cc", *flags, folder / "released.c", "-o", folder / soname)
    return folder / soname


@pytest.fixture(scope="module")
def libraries(tmp_path_factory, lib):
    """What a user's code was linked against, by SONAME. That of the 0.1.0 wheel had no number."""
    released = stand_in(tmp_path_factory.mktemp("released") / "lib", "libroikit.so")
    return {"libroikit.so": released, "libroikit.so.0": lib / "libroikit.so"}


@pytest.fixture(scope="module")
def users(tmp_path_factory, libraries, lib):
    folder = tmp_path_factory.mktemp("plugins")
    source = ROOT / "tests/packages/consumer/plugin.c"
    for name, soname, home in [
        ("wheel", "libroikit.so", WHEEL),
        ("installed", "libroikit.so.0", lib),
    ]:
        flags = ["-shared", "-fPIC", INCLUDE, f"-Wl,-rpath,{home}"]
        run("cc", *flags, source, libraries[soname], "-o", folder / f"{name}.so")
    return {"python": "python", "wheel": folder / "wheel.so", "installed": folder / "installed.so"}


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["python", "wheel", "installed"])), ids="-".join
)
def test_python_and_plugins_share_the_first_library_loaded(users, lib, order):
    loaded = run(sys.executable, "-c", SHARING, *(users[name] for name in order), PYTHONPATH=SITE)
    first = (lib if order[0] == "installed" else WHEEL) / "libroikit.so.0"
    assert loaded.split() == [str(first.resolve())]


@pytest.mark.parametrize("soname", ["libroikit.so", "libroikit.so.0"])
def test_a_program_linked_against_either_name_runs_on_either_package(
    libraries, lib, tmp_path, soname
):
    run("cc", INCLUDE, ROOT / "examples/roi_align.c", libraries[soname], "-o", tmp_path / "app")
    assert f"Shared library: [{soname}]" in dynamic_section(tmp_path / "app")
    for folder in [WHEEL, lib]:
        assert run(tmp_path / "app", LD_LIBRARY_PATH=folder) == EXAMPLE_OUTPUT


def test_the_wheel_has_every_function_under_both_names():
    for name in ["libroikit.so", "libroikit.so.0"]:
        assert f"soname: [{name}]" in dynamic_section(WHEEL / name)
        assert exports(WHEEL / name) == FUNCTIONS


@pytest.mark.parametrize("source", ["test_roi_align.c", "test_pyramid.c", "test_deformable.c"])
def test_the_c_tests_pass_through_the_forwarder(tmp_path, source):
    flags = [INCLUDE, f"-L{WHEEL}", f"-Wl,-rpath,{WHEEL}", "-lroikit", "-lm", *WARNINGS]
    run("cc", ROOT / "tests/c" / source, *flags, "-o", tmp_path / "test")
    assert "[libroikit.so]" in dynamic_section(tmp_path / "test")
    run(tmp_path / "test")


def test_an_older_library_in_the_process_does_not_serve_python(tmp_path):
    older = stand_in(tmp_path / "older", "libroikit.so.0")
    assert "check    ok" in run(sys.executable, "-m", "roikit", PYTHONPATH=SITE, LD_PRELOAD=older)


def test_the_search_path_does_not_displace_the_wheels_library(lib):
    loaded = run(sys.executable, "-c", SHARING, "python", PYTHONPATH=SITE, LD_LIBRARY_PATH=lib)
    assert loaded.split() == [str(WHEEL / "libroikit.so.0")]


def test_an_older_library_in_the_process_does_not_serve_the_wheels_plugins(users, tmp_path):
    older = stand_in(tmp_path / "older", "libroikit.so.0")
    script = f"import ctypes; ctypes.CDLL('{older}')\n{SHARING}"
    loaded = run(sys.executable, "-c", script, users["wheel"], "python", PYTHONPATH=SITE)
    assert set(loaded.split()) == {str(older), str(WHEEL / "libroikit.so.0")}
    # MXNet's plugins ask for the library by the same name as the plugin above.
    for name in ["libroikit_mxnet.so", "libroikit_mxnet_inference.so"]:
        needed = dynamic_section(WHEEL / name)
        assert "[libroikit.so]" in needed and "[libroikit.so.0]" not in needed
