"""A process has one roikit, from the wheel in build/site or from build/c installed."""

import itertools
import sys

import pytest

import abi
from commands import ROOT, dynamic_section, exports, run

SITE = ROOT / "build/site"
WHEEL = SITE / "roikit/lib"
SONAME = "libroikit.so.0"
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


@pytest.fixture(scope="module")
def users(tmp_path_factory, lib):
    folder = tmp_path_factory.mktemp("plugins")
    source = ROOT / "tests/packages/consumer/plugin.c"
    for name, home in [("wheel", WHEEL), ("installed", lib)]:
        flags = ["-shared", "-fPIC", INCLUDE, f"-Wl,-rpath,{home}"]
        run("cc", *flags, source, home / SONAME, "-o", folder / f"{name}.so")
    return {"python": "python", "wheel": folder / "wheel.so", "installed": folder / "installed.so"}


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["python", "wheel", "installed"])), ids="-".join
)
def test_python_and_plugins_share_the_first_library_loaded(users, lib, order):
    loaded = run(sys.executable, "-c", SHARING, *(users[name] for name in order), PYTHONPATH=SITE)
    first = (lib if order[0] == "installed" else WHEEL) / SONAME
    # Python opens the wheel's in any case, to compare their versions.
    assert set(loaded.split()) == {str(first.resolve()), str(WHEEL / SONAME)}


def test_the_wheel_has_one_library_which_its_plugins_link():
    assert [path.name for path in WHEEL.glob("libroikit.so*")] == [SONAME]
    assert f"soname: [{SONAME}]" in dynamic_section(WHEEL / SONAME)
    assert exports(WHEEL / SONAME) == FUNCTIONS
    for name in ["libroikit_mxnet.so", "libroikit_mxnet_inference.so"]:
        assert f"Shared library: [{SONAME}]" in dynamic_section(WHEEL / name)


def test_an_older_library_in_the_process_does_not_serve_python(tmp_path):
    """The stand-in gives the first release's version, and aborts on any other call."""
    source = ["#include <stdlib.h>", 'const char* roikit_version(void) { return "0.1.0"; }']
    source += [f"void {name}(void) {{ abort(); }}" for name in FUNCTIONS - {"roikit_version"}]
    (tmp_path / "older.c").write_text("\n".join(source))
    older = tmp_path / SONAME
    run("cc", "-shared", "-fPIC", f"-Wl,-soname,{SONAME}", tmp_path / "older.c", "-o", older)
    assert "check    ok" in run(sys.executable, "-m", "roikit", PYTHONPATH=SITE, LD_PRELOAD=older)


def test_the_search_path_does_not_displace_the_wheels_library(lib):
    loaded = run(sys.executable, "-c", SHARING, "python", PYTHONPATH=SITE, LD_LIBRARY_PATH=lib)
    assert loaded.split() == [str(WHEEL / SONAME)]
