"""Checks and times roikit on a GPU. `make gpu-kit` puts this beside all that it needs.

It needs PyTorch with NumPy, and uses torchvision and compute-sanitizer where they are installed.
The exit status tells whether the results were right; speed is only reported.
"""

from __future__ import annotations

import argparse
import ctypes as c
import math
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import kit_common
import kit_deformable
import kit_family
import torch
from kit_common import DTYPES, KIT, LAYOUTS, agrees, library, microseconds, view

import workloads

# Times as fast as torchvision on an H100, over the detector heads.
TARGETS = {("forward", "NCHW"): 2, ("forward", "NHWC"): 3, ("backward", "NCHW"): 2}
TARGETS["backward", "NHWC"] = 2
# Seconds. With the workloads, which take under a minute, these come to less than eight minutes.
TESTS_LIMIT, SANITIZER_LIMIT = 180, 70
SANITIZED = ("gpu::quick_", "deform_pool::gpu::a_bad_row", "deform_conv::gpu::any_context")


class Params(c.Structure):
    """The first fields of `roikit_roi_align_params`. The rest keep their defaults."""

    _fields_ = (
        ("size", c.c_size_t),
        ("pooled_size", c.c_int64 * 2),
        ("spatial_scale", c.c_double),
        ("sampling_ratio", c.c_int64),
        ("flags", c.c_int32 * 2),
    )


class Call:
    """One direction of one workload. It runs on the default stream, as PyTorch does."""

    def __init__(self, work: workloads.Pooling, direction: str) -> None:
        self.work, self.forward = work, direction == "forward"
        data, self.rois = map(torch.from_numpy, workloads.pooling_inputs(work))
        pooled = (work.num_rois, work.shape[1], work.pooled, work.pooled)
        self.source = data if self.forward else torch.randn(pooled)
        self.shape = pooled if self.forward else work.shape

    def place(self, device: str, layout: str, dtype: torch.dtype) -> list[torch.Tensor]:
        """The source, the boxes, and a result that is all NaN."""
        maps = (self.source, torch.full(self.shape, math.nan))
        maps = (t.to(device, dtype).contiguous(memory_format=LAYOUTS[layout]) for t in maps)
        return [next(maps), self.rois.to(device), next(maps)]

    def ours(self, *tensors: torch.Tensor) -> torch.Tensor:
        w, (source, rois, result) = self.work, map(view, tensors)
        params = c.byref(
            Params(c.sizeof(Params), (w.pooled,) * 2, w.spatial_scale, w.sampling_ratio)
        )
        if self.forward:
            kit_common.call("roi_align", source, rois, params, result, 0, None)
        else:
            grads = (result, 0, None, 0)
            kit_common.call("roi_align_backward", source, None, rois, params, *grads, None)
        return tensors[2]

    def torchvision(self, source: torch.Tensor, rois: torch.Tensor) -> torch.Tensor:
        w, ops = self.work, torch.ops.torchvision
        common = (source, rois, w.spatial_scale, w.pooled, w.pooled)
        if self.forward:
            return ops.roi_align(*common, w.sampling_ratio, False)
        return ops._roi_align_backward(*common, *w.shape, w.sampling_ratio, False)


def check(call: Call, device: str) -> list[str]:
    """The types and layouts in which the device differs from the CPU, or from itself."""
    wrong = []
    for dtype, tolerance in DTYPES.items():
        wanted = call.ours(*call.place("cpu", "NCHW", dtype))
        for layout in LAYOUTS:
            first, again = (call.ours(*call.place(device, layout, dtype)) for _ in range(2))
            if not (agrees(first, wanted, tolerance) and torch.equal(first, again)):
                wrong.append(f"{dtype} {layout}")
    return wrong


def measure(name: str, direction: str, call: Call, device: str, has_peer: bool) -> bool:
    """Prints a row for each layout, and tells whether torchvision's results were ours."""
    same = True
    for layout in LAYOUTS:
        source, rois, result = call.place(device, layout, torch.float32)
        ours = microseconds(partial(call.ours, source, rois, result), device)
        # It moves as many bytes as reading the source and writing the result.
        halves = torch.randn(2, (source.numel() + result.numel()) // 2, device=device)
        copy = microseconds(partial(halves[0].copy_, halves[1]), device)
        peer = math.nan
        if has_peer:
            peer = microseconds(partial(call.torchvision, source, rois), device)
            # Only to know that both did the same work: its GPU kernel fuses the positions.
            same &= agrees(result, call.torchvision(source, rois), 1e-2)
        target = f"{TARGETS[direction, layout]}x" if name in workloads.HEADS else ""
        times = f"{ours:10.1f}{peer:13.1f}{copy:10.1f}{peer / ours:8.2f}x{target:>8}"
        print(f"{name:7}{direction:10}{layout:7}{times}", flush=True)
    return same


def passes(title: str, command: list[str], limit: int, environment: dict[str, str]) -> bool:
    try:
        done = subprocess.run(
            command,
            env={**os.environ, **environment},
            timeout=limit,
            capture_output=True,
            text=True,
        )
    except subprocess.TimeoutExpired as late:
        print((late.stdout or b"")[-4000:].decode(errors="replace"))
        print(f"{title}: FAILED to finish in {limit} s", flush=True)
        return False
    good = done.returncode == 0 and "running 0 tests" not in done.stdout
    print(f"{title}: ok" if good else f"{done.stdout}{done.stderr}{title}: FAILED", flush=True)
    return good


def run_tester(on_gpu: bool) -> bool:
    tester = str(KIT / "tester")
    if not on_gpu:
        return passes("shared cases", [tester, "roi_align::values"], TESTS_LIMIT, {})
    gpu, names = {"ROIKIT_TEST_GPU": "1"}, (KIT / "gpu_tests.txt").read_text().split()
    # The tester has no PyTorch, so it is shown where that found cuBLAS.
    mapped = Path("/proc/self/maps").read_text().splitlines()
    folders = {str(Path(line.split(None, 5)[5]).parent) for line in mapped if "/libcublas" in line}
    gpu["LD_LIBRARY_PATH"] = os.pathsep.join([*folders, os.environ.get("LD_LIBRARY_PATH", "")])
    # One at a time: another thread's allocation or wait can spoil a capture.
    command = [tester, "--include-ignored", "--test-threads=1"]
    good = passes("shared cases", [*command, *names], TESTS_LIMIT, gpu)
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    sanitizer = shutil.which("compute-sanitizer", path=path)
    if not sanitizer:
        print("compute-sanitizer: not installed, skipped")
        return good
    for tool in ("memcheck", "racecheck", "synccheck"):
        # A test passes a host pointer on purpose, which counts as an API error.
        options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
        good &= passes(tool, [sanitizer, *options, *command, *SANITIZED], SANITIZER_LIMIT, gpu)
    return good


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, at small sizes")
    device = "cpu" if parser.parse_args().cpu else "cuda:0"
    print("roikit's GPU:", library.roikit_gpu_state().decode())
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU; --cpu rehearses without one")
    print("device:", "cpu" if device == "cpu" else torch.cuda.get_device_name(0), flush=True)
    try:
        import torchvision  # noqa: F401  Registers its operators.

        has_peer = True
    except ImportError:
        print("torchvision: not installed, skipped")
        has_peer = False

    good = run_tester(device != "cpu")
    torch.manual_seed(0)
    print(f"{'microseconds, float32':24}    roikit  torchvision      copy  speed-up  target")
    for name, work in workloads.ROI_ALIGN.items():
        if device == "cpu":
            shape = (work.shape[0], min(work.shape[1], 8), *work.shape[2:])
            work = work._replace(shape=shape, num_rois=8)
        for direction in ("forward", "backward"):
            call = Call(work, direction)
            wrong = check(call, device)
            if not measure(name, direction, call, device, has_peer):
                wrong.append("torchvision's result")
            if wrong:
                good = False
                print(f"{name} {direction}: WRONG for", ", ".join(wrong))
    good &= kit_family.run(device)
    good &= kit_deformable.run(device, has_peer)
    print("all results are right" if good else "FAILED")
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
