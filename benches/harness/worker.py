"""One contender's process: `python -m harness.worker MODULE RUNNER OPTIONS`.

It reads a call of a `Server` method from each line of its input, and answers with a line of JSON.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from typing import Any, Callable

import numpy as np

from harness.measure import Call, Job


def relative_error(result: np.ndarray, reference: np.ndarray) -> float:
    if result.shape != reference.shape:
        sys.exit(f"the result has shape {result.shape}, expected {reference.shape}")
    difference = np.subtract(result, reference, dtype=np.float32)
    largest = max(reference.max(), -reference.min(), np.finfo(np.float32).tiny)
    return float(np.abs(difference, out=difference).max() / largest)


class Server:
    def __init__(self, runner: Callable[..., Call | None], options: list[Any]) -> None:
        self.runner = runner
        self.options = options
        self.call: Call | None = None

    def check(self, job: Job, reference: str, tolerance: float) -> dict[str, Any] | None:
        """Prepares a job and runs it once. Its result becomes the reference if there is none."""
        self.call = None  # Frees the last job's arrays.
        self.call = call = self.runner(job, *self.options)
        if call is None:
            return None
        first = call.seconds()
        error = None
        if call.result and not os.path.exists(reference):
            np.save(reference, call.result())
        elif call.result:
            error = relative_error(call.result(), np.load(reference, mmap_mode="r"))
            if not error <= max(tolerance, call.rounding):
                sys.exit(f"differs from the reference by {error:.2g} of its largest value")
        return {"first": first, "error": error, "version": call.version}

    def repeat(self, _: Job, seconds: float) -> list[float]:
        """The times of as many calls as fit in `seconds`, and of at least one."""
        end = time.perf_counter() + seconds
        runs = [self.call.seconds()]
        while time.perf_counter() < end:
            runs.append(self.call.seconds())
        return runs


def main(module: str, runner: str, options: str) -> None:
    # Whatever a library prints goes to the log, and not among the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    server = Server(getattr(importlib.import_module(module), runner), json.loads(options))
    for line in sys.stdin:
        method, job, *arguments = json.loads(line)
        print(json.dumps(getattr(server, method)(Job(*job), *arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
