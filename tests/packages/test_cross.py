"""Cross-compiling for aarch64 with CMake."""

import os

from commands import ENVS, EXAMPLE_OUTPUT, ROOT, run, run_on_arm

TOOLS = ENVS / "cross/bin"
TOOLCHAIN = f"""
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER "{TOOLS}/aarch64-conda-linux-gnu-gcc")
set(CMAKE_SYSROOT "{ENVS}/cross/aarch64-conda-linux-gnu/sysroot")
"""


def test_a_toolchain_file_is_all_that_a_parent_needs(tmp_path):
    variables = {
        "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}",
        "CARGO_TARGET_DIR": None,
        "CARGO_PROFILE_RELEASE_OPT_LEVEL": 0,
        # The build would fail with these, were it not for the option.
        "ROIKIT_CUDA": 1,
        "ROIKIT_NVCC": tmp_path / "missing",
    }
    toolchain, build = tmp_path / "toolchain.cmake", tmp_path / "build"
    toolchain.write_text(TOOLCHAIN)
    configure = ["cmake", "-G", "Ninja", "-S", ROOT / "tests/packages/parent", "-B", build]
    run(*configure, "--toolchain", toolchain, "-DROIKIT_CUDA=OFF", **variables)
    run("cmake", "--build", build, "--target", "app", "shared_app", **variables)
    assert run_on_arm(build / "app") == run_on_arm(build / "shared_app") == EXAMPLE_OUTPUT
