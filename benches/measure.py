"""Checks and times one contender in a process of its own, so that no two thread pools compete.

`Bench.time` is the parent's side; run as a script, this file is the child's.
"""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# A job repeats for its contender's time, and at least MIN_RUNS times unless it passes SLOW seconds.
MIN_RUNS = 5
SLOW = 2.0


class Job(NamedTuple):
    row: str
    direction: str
    layout: str


class Call(NamedTuple):
    """What a runner makes of a job."""

    # One call, to its end. It returns its own seconds if the wall clock would count too much.
    run: Callable[[], object]
    # The latest result, in the reference's axis order; None if there is no result to check.
    result: Callable[[], np.ndarray] | None
    version: str = ""
    self_timed: bool = False


class Contender(NamedTuple):
    name: str
    env: str
    runner: Callable[..., Call | None]  # Takes a Job and `options`; None if it cannot do the job.
    tolerance: float  # As a share of the reference's largest magnitude.
    seconds: float = 0.5
    threads: int = CORES
    isa: str | None = None
    options: tuple[Any, ...] = ()


@dataclass
class Bench:
    envs: Path
    folder: Path
    smoke: bool
    peers: list[str] | None
    records: list[dict[str, Any]] = field(default_factory=list)

    def wants(self, peer: str) -> bool:
        return self.peers is None or peer in self.peers

    def version(self, name: str) -> str:
        return next((r["version"] for r in self.records if r["contender"] == name), "")

    def time(
        self, suite: str, who: Contender, jobs: list[Job], reference: bool = False
    ) -> dict[Job, float]:
        """Milliseconds for each job. A suite's first contender must be its `reference`."""
        print(f"{suite}: {who.name}", file=sys.stderr, flush=True)
        request = {
            "runner": [who.runner.__module__, who.runner.__name__],
            "options": who.options,
            "jobs": jobs,
            "tolerance": who.tolerance,
            "seconds": 0 if self.smoke else who.seconds,
            "reference": reference,
            "stem": str(self.folder / suite),
        }
        # NumPy's BLAS threads would spin through the first jobs.
        env = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
        env.update(OMP_NUM_THREADS=str(who.threads), ROIKIT_NUM_THREADS=str(who.threads))
        if who.isa:
            env["ROIKIT_ISA"] = who.isa
        command = [str(self.envs / who.env / "bin/python"), __file__, json.dumps(request)]
        child = subprocess.run(command, env=env, capture_output=True, text=True)
        if child.returncode:
            sys.exit(f"{child.stdout}{child.stderr}{who.name} failed with {child.returncode}")
        records = json.loads(Path(f"{request['stem']}.json").read_text())
        self.records += [{"suite": suite, "contender": who.name, **r} for r in records]
        return {Job(*(r[name] for name in Job._fields)): r["ms"] for r in records}

    def time_peers(
        self, suite: str, peers: dict[str, Contender], jobs: list[Job]
    ) -> dict[str, dict[Job, float]]:
        """The times of the wanted peers. The first is the reference, so it runs at least once."""
        times = {}
        for index, (key, peer) in enumerate(peers.items()):
            if self.wants(key):
                times[peer.name] = self.time(suite, peer, jobs, reference=index == 0)
            elif index == 0:
                self.time(suite, peer._replace(seconds=0), jobs, reference=True)
        return times


def seconds_of(call: Call) -> float:
    start = time.perf_counter()
    own: Any = call.run()
    return own if call.self_timed else time.perf_counter() - start


def relative_error(result: np.ndarray, reference: np.ndarray) -> float:
    if result.shape != reference.shape:
        sys.exit(f"the result has shape {result.shape}, expected {reference.shape}")
    difference = np.subtract(result, reference, dtype=np.float32)
    return float(np.abs(difference, out=difference).max() / max(reference.max(), -reference.min()))


def measure(call: Call, job: Job, request: dict[str, Any]) -> dict[str, Any]:
    runs, error = [seconds_of(call)], None
    if call.result:
        path = f"{request['stem']}-{job.row}-{job.direction}.npy"
        if request["reference"]:
            np.save(path, call.result())
        else:
            error = relative_error(call.result(), np.load(path, mmap_mode="r"))
            if not error <= request["tolerance"]:
                sys.exit(f"{job}: differs from the reference by {error:.2g} of its largest value")
    start, budget = time.perf_counter() - runs[0], request["seconds"]
    while budget and time.perf_counter() - start < (SLOW if len(runs) < MIN_RUNS else budget):
        runs.append(seconds_of(call))
    return {
        **job._asdict(),
        "ms": min(runs) * 1e3,
        "median_ms": float(np.median(runs)) * 1e3,
        "runs": len(runs),
        "error": error,
        "version": call.version,
    }


def serve(request: dict[str, Any]) -> None:
    module, name = request["runner"]
    runner = getattr(importlib.import_module(module), name)
    records = []
    for job in map(Job._make, request["jobs"]):
        if call := runner(job, *request["options"]):
            records.append(measure(call, job, request))
    Path(f"{request['stem']}.json").write_text(json.dumps(records))


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
