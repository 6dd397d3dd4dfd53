import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import artifacts
import pytest


@pytest.fixture(scope="session")
def generated():
    return artifacts.release()[1]


@pytest.fixture(scope="session")
def stand_in(generated):
    """The folder with plain/ and sanitized/, each with libcuda.so.1 and libcublas.so.13."""
    out = generated.parent / "stand-in"
    nvcc = Path(shutil.which((generated / "nvcc.txt").read_text())).resolve()
    settings = [f"OUT={out}", f"GENERATED={generated}", f"CUDA_INCLUDE={nvcc.parents[1]}/include"]
    goals = [out / kind / "libcublas.so.13" for kind in ("plain", "sanitized")]
    sources = artifacts.ROOT / "tests/cuda/stand_in"
    subprocess.run(["make", "-sj2", "-C", sources, *settings, *goals], check=True)
    return out


@pytest.fixture(scope="session")
def tester(stand_in):
    """Runs tests of tests/ops on the stand-in; returns whether they passed, and their output."""
    executable, generated = artifacts.tester()

    def run(*names, sanitized=False, libraries=(), **settings):
        environment = {f"STAND_IN_{key.upper()}": str(value) for key, value in settings.items()}
        # A debug build has kernels for fewer GPUs than the one that the stand-in was made from.
        environment["STAND_IN_MODULES"] = str(generated / "modules")
        environment["ROIKIT_TEST_GPU"] = "1"
        environment["ROIKIT_TEST_CASES"] = os.environ.get("ROIKIT_TEST_CASES", "64")
        folders = [*libraries, stand_in / ("sanitized" if sanitized else "plain")]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, folders))
        if sanitized:
            query = [os.environ.get("CXX", "g++"), "-print-file-name=libasan.so"]
            environment["LD_PRELOAD"] = subprocess.check_output(query, text=True).strip()
            # Contexts, streams and modules live as long as the process.
            environment["ASAN_OPTIONS"] = "detect_leaks=0"
        done = subprocess.run(
            [executable, "--include-ignored", *names],
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert "running 0 tests" not in done.stdout
        return done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.fixture(scope="session")
def driver(stand_in):
    """The stand-in in this process, where the library then finds it by name."""
    library = ctypes.CDLL(str(stand_in / "plain/libcuda.so.1"))
    assert library.cuInit(0) == 0
    return library


@pytest.fixture
def context(driver):
    """Makes the primary context of device 1 current."""
    handle = ctypes.c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 1) == 0
    assert driver.cuCtxPushCurrent_v2(handle) == 0
    yield handle
    assert driver.cuCtxPopCurrent_v2(ctypes.byref(handle)) == 0
