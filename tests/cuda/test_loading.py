"""Which driver the library opens, and which cards the build is for."""

import json
import os
import subprocess
import sys

import artifacts
import pytest

STUB_LIBRARY = 34
# roikit starts first, and then a host does as the CUDA runtime would.
PROGRAM = """
import ctypes, json, sys
state = ctypes.CDLL(sys.argv[1]).roikit_gpu_state
state.restype = ctypes.c_char_p
found = {"state": state().decode(), "stub": "/stubs/" in open("/proc/self/maps").read()}
print(json.dumps({**found, "host": ctypes.CDLL("libcuda.so.1").cuInit(0)}))
"""


@pytest.fixture
def stubs(tmp_path):
    """As in a toolkit, the file is libcuda.so, its soname is the driver's, and every call fails."""
    folder = tmp_path / "stubs"
    folder.mkdir()
    names = ("cuInit", "cuDriverGetVersion", "cuGetErrorName")
    source = "".join(f'extern "C" int {name}() {{ return {STUB_LIBRARY}; }}' for name in names)
    command = [os.environ.get("CXX", "g++"), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    command += ["-xc++", "-", "-o", folder / "libcuda.so"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder


def start(*folders, **settings):
    environment = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(map(str, folders))}
    environment |= {f"STAND_IN_{key.upper()}": str(value) for key, value in settings.items()}
    command = [sys.executable, "-c", PROGRAM, artifacts.release()[0]]
    return json.loads(subprocess.check_output(command, env=environment))


def test_a_stub_before_the_driver_is_never_loaded(stubs, stand_in):
    found = start(stubs, stand_in / "plain")
    assert found["state"].startswith("available: 2 device")
    assert not found["stub"] and found["host"] == 0


def test_a_stub_under_the_name_of_the_driver_is_named_and_unloaded(stubs, stand_in):
    (stubs / "libcuda.so.1").symlink_to("libcuda.so")
    found = start(stubs, stand_in / "plain")
    assert found["state"].startswith("unavailable: libcuda.so.1 is a CUDA toolkit's stub")
    assert not found["stub"] and found["host"] == STUB_LIBRARY


# CUDA 12.4 added the first. The others follow the last code so far, and Rust would use them to tell
# success from failure in a `Result` of an enum.
@pytest.mark.parametrize("code", [914, 1000, 1001])
def test_a_status_from_a_later_driver_is_an_error_that_gives_its_number(stand_in, code):
    state = start(stand_in / "plain", init_status=code)["state"]
    assert state.startswith(
        f"unavailable: starting the NVIDIA driver failed with CUDA error {code};"
    )


@pytest.mark.parametrize(
    ("cpu", "cards"),
    [("x86_64", [75, 80, 86, 90, 100, 120]), ("aarch64", [75, 80, 86, 87, 90, 100, 110, 120])],
)
def test_only_aarch64_is_built_for_jetson(generated, tmp_path, cpu, cards):
    """Runs the build script, with an nvcc that answers questions and makes dry runs."""
    real, nvcc = (generated / "nvcc.txt").read_text(), tmp_path / "nvcc"
    nvcc.write_text(f'#!/bin/sh\n[ $# = 1 ] || set -- --dryrun "$@"\nexec "{real}" "$@"\n')
    nvcc.chmod(0o755)
    triple = f"{cpu}-unknown-linux-gnu"
    settings = {"CARGO_CFG_TARGET_ARCH": cpu, "TARGET": triple, "HOST": triple, "OPT_LEVEL": "3"}
    settings |= {"PROFILE": "release", "DEBUG": "false", "NUM_JOBS": "1", "OUT_DIR": str(tmp_path)}
    settings |= {"ROIKIT_NVCC": str(nvcc), "PATH": os.environ["PATH"]}
    script = artifacts.build_script()
    output = subprocess.check_output([script], env=settings, cwd=artifacts.ROOT, text=True)
    names = [f"sm_{card}" for card in cards]
    assert f"kernels for {' '.join(names)} and PTX" in output
    steps = (tmp_path / "ptxas.txt").read_text()
    assert [name for name in names if f"-arch={name}" not in steps] == []
