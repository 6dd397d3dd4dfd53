"""The time to read an input once and write an output once: what no operator can beat by much."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from harness.measure import CORES, Call

LINE = 64


@functools.lru_cache(maxsize=None)
def library() -> ctypes.CDLL:
    flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(__file__).with_suffix(".c"), f"{folder}/limit.so"
        subprocess.run([os.environ.get("CC", "cc"), *flags, str(source), "-o", path], check=True)
        return ctypes.CDLL(path)


def lines(size: int) -> np.ndarray:
    """Aligned cache lines that hold `size` bytes, with their pages already mapped."""
    count = -(-size // LINE)
    # Random, as some CPUs store zeros faster than other values.
    storage = np.random.default_rng(0).integers(256, size=(count + 1) * LINE, dtype=np.uint8)
    return storage[-storage.ctypes.data % LINE :][: count * LINE].reshape(count, LINE)


def read_and_write(input_bytes: int, output_bytes: int) -> Call:
    """The fastest way here: streaming or plain stores, after the reads or between them."""
    source, target = lines(input_bytes), lines(output_bytes)

    def run(turns: int, streaming: bool) -> None:
        library().read_and_write(
            *(ctypes.c_void_p(source.ctypes.data), ctypes.c_size_t(len(source))),
            *(ctypes.c_void_p(target.ctypes.data), ctypes.c_size_t(len(target))),
            *(ctypes.c_size_t(turns), streaming),
        )

    longer = max(len(source), len(target))
    ways = itertools.product([CORES, max(CORES, longer // 32)], [True, False])
    calls = [Call(functools.partial(run, *way), None) for way in ways]
    return min(calls, key=lambda call: min(call.seconds() for _ in range(4)))
