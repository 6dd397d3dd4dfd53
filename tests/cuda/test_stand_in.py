"""What the stand-in's threads make of the wrappers in cuda/common/instructions.cuh."""

import os
import subprocess

import artifacts
import pytest

SOURCES = artifacts.HERE / "stand_in"
NONE, MISALIGNED, TOO_MUCH_SHARED, DIVERGED = range(4)
SHARED_BYTES = 1024
# The body of a kernel, and the fault that it must give. `lane` is in a block of one warp.
KERNELS = {
    "shuffle": ("expect(shuffle(lane, 5, 4) == lane / 4 * 4 + 1);", NONE),
    "shuffle_xor": ("expect(shuffle_xor(0.5 * lane, 3) == 0.5 * (lane ^ 3));", NONE),
    "shuffle_up": ("expect(shuffle_up(lane, 2) == (lane < 2 ? lane : lane - 2));", NONE),
    "ballot": ("expect(warp_ballot(lane % 4 == 1) == 0x22222222 && any_in_warp(lane));", NONE),
    "dynamic_shared": (
        """uint32_t* last = dynamic_shared<uint32_t>() + 255;
        expect(*last == 0xffffffff);
        sync_warp();
        atomic_add(last, 2);
        sync_warp();
        expect(*last == 63);""",
        NONE,
    ),
    "a lane has left": ("if (lane != 9) shuffle(lane, 0, 4);", DIVERGED),
    "a lane loops longer": ("for (int i = 0; i <= lane / 31; ++i) any_in_warp(i);", DIVERGED),
    "lanes are in two branches": ("if (lane) warp_ballot(1);\nelse warp_ballot(0);", DIVERGED),
    "a misaligned store": ("store_vector(dynamic_shared<char>() + 8, uint4{});", MISALIGNED),
    "too much shared memory": ("stand_in::shared(48 * 1024 - 1023);", TOO_MUCH_SHARED),
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Runs the kernel whose number it is given, and exits with its fault."""
    bodies = ",".join(
        f"[](const void*) {{ [[maybe_unused]] int lane = threadIdx.x; {body} }}"
        for body, _ in KERNELS.values()
    )
    source = f"""#include <stdlib.h>
        #include "shim.h"
        void expect(bool holds) {{ if (!holds) exit(99); }}
        void (*bodies[])(const void*) = {{{bodies}}};
        int main(int, char** words) {{
          stand_in::Kernel kernel{{0, bodies[atoi(words[1])]}};
          return int(stand_in::run(kernel, nullptr, {{1, 1, 1}}, 32, {SHARED_BYTES}));
        }}"""
    path = tmp_path_factory.mktemp("stand_in") / "kernels"
    command = [os.environ.get("CXX", "g++"), "-std=c++17", "-Wall", "-Wextra", "-Werror"]
    command += ["-I", SOURCES, SOURCES / "threads.cc", "-xc++", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.mark.parametrize("name", KERNELS)
def test_a_wrapper_does_as_on_a_gpu_or_faults(program, name):
    done = subprocess.run([program, str(list(KERNELS).index(name))])
    assert done.returncode == KERNELS[name][1]
