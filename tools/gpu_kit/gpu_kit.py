"""Times and checks roikit on a GPU, in ten minutes. `make gpu-kit` puts this beside all it needs.

It needs PyTorch with NumPy, and uses torchvision and compute-sanitizer where they are installed.
The exit status tells whether the results were right; speed is only reported.

Each stage is a process of its own with a time limit, so neither a fault on the GPU, which spoils
its context for good, nor a crash or a hang stops the later ones.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path
from typing import Callable, NamedTuple

KIT = Path(__file__).resolve().parent
RANDOM_CASES = 64
# Every test that can run on a GPU has this in its path.
GPU_TESTS = "gpu"
SANITIZED = (
    "::quick_",
    "deform_pool::gpu::a_bad_row",
    "deform_conv::gpu::any_context",
    "attention::gpu::points_may_crowd",
    "attention::gpu::shapes_that_do_not_fit",
)


class Stage(NamedTuple):
    name: str
    # It also gets what the earlier stages have left of theirs.
    seconds: float
    command: list[str]


def stages(device: str, sanitizer: str | None) -> list[Stage]:
    """The timings come first, as nothing else can supply them. The limits add up to 590 s."""

    def script(name: str, *arguments: str) -> list[str]:
        return [sys.executable, "-u", str(KIT / name), device, *arguments]

    # One at a time: another thread's allocation or wait can spoil a capture.
    tester = [str(KIT / "tester"), "--include-ignored", "--test-threads=1"]
    with_cuda = [sys.executable, str(KIT / "with_cuda.py")]
    tests = "roi_align::values" if device == "cpu" else GPU_TESTS
    tables = ("roi_align", "pooling", "deformable", "attention")
    listed = [
        Stage("targets", 60, script("rows.py", "targets", *tables)),
        Stage("roi-align-times", 50, script("rows.py", "time", "roi_align")),
        Stage("other-times", 50, script("rows.py", "time", *tables[1:])),
        Stage("wall-times", 70, script("wall_times.py")),
        Stage("detection", 20, script("detection.py")),
        Stage("package", 70, script("package.py")),
        Stage("tester", 100, [*with_cuda, *tester, tests]),
        Stage("results", 80, script("rows.py", "check", *tables)),
    ]
    for tool in ("memcheck", "racecheck", "synccheck") if sanitizer else ():
        # A test passes a host pointer on purpose, which counts as an API error.
        options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
        listed.append(Stage(tool, 30, [*with_cuda, sanitizer, *options, *tester, *SANITIZED]))
    return listed


def prepare(scratch: Path, device: str) -> dict[str, str]:
    """Unpacks the wheel, and returns the environment of the stages."""
    (wheel,) = KIT.glob("roikit-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(scratch / "site")
    cffi = KIT / "cffi" / f"{sys.version_info.major}.{sys.version_info.minor}"
    path = filter(None, [str(scratch / "site"), str(cffi), os.environ.get("PYTHONPATH")])
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(path),
        "ROIKIT_KIT_SCRATCH": str(scratch),
        "ROIKIT_TEST_CASES": str(RANDOM_CASES),
    }
    return environment if device == "cpu" else {**environment, "ROIKIT_TEST_GPU": "1"}


def run(stage: Stage, seconds: float, environment: dict[str, str], say: Callable) -> str | None:
    """Passes on each line as it comes. Returns why the stage failed, if it did."""
    try:
        process = subprocess.Popen(
            stage.command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        return str(error)
    late = threading.Event()

    def stop() -> None:
        # With its children, which would hold the pipe open.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    timer = threading.Timer(seconds, lambda: (late.set(), stop()))
    timer.start()
    ran_nothing = False
    try:
        for line in process.stdout:
            say(line.rstrip("\n"))
            ran_nothing |= line.startswith("running 0 tests")
        status = process.wait()
    finally:
        timer.cancel()
        stop()
    if late.is_set():
        return f"not finished in {seconds:.0f} s"
    if status:
        return f"exit status {status}"
    return "it ran no tests" if ran_nothing else None


def run_all(listed: list[Stage], environment: dict[str, str], say: Callable) -> bool:
    failed, deadline = [], time.monotonic()
    for stage in listed:
        say(f"== {stage.name}")
        start = time.monotonic()
        deadline = max(deadline, start) + stage.seconds
        reason = run(stage, deadline - start, environment, say)
        verdict = f"FAILED, {reason}" if reason else "ok"
        say(f"== {stage.name}: {verdict} ({time.monotonic() - start:.0f} s)")
        if reason:
            failed.append(stage.name)
    say(f"FAILED: {', '.join(failed)}" if failed else "all results are right")
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, at small sizes")
    parser.add_argument("--log", default="gpu-kit.log", help="gets each line too (%(default)s)")
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all of them")
    args = parser.parse_args()
    device = "cpu" if args.cpu else "cuda:0"
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    sanitizer = None if args.cpu else shutil.which("compute-sanitizer", path=path)
    listed = stages(device, sanitizer)
    names = [stage.name for stage in listed]
    if not set(args.stages) <= set(names):
        parser.error(f"STAGE: got {' '.join(args.stages)}, expected some of {' '.join(names)}")

    with open(args.log, "w") as log, tempfile.TemporaryDirectory() as scratch:

        def say(line: str) -> None:
            print(line, file=log, flush=True)
            print(line, flush=True)

        if not sanitizer:
            say("compute-sanitizer: skipped, as it needs a GPU and a CUDA toolkit")
        chosen = [stage for stage in listed if stage.name in (args.stages or names)]
        return 0 if run_all(chosen, prepare(Path(scratch), device), say) else 1


if __name__ == "__main__":
    sys.exit(main())
