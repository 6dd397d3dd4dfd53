"""Checks and times contenders, which take turns so that a busy spell of the machine slows all.

Each has a process of its own (`worker.py`), which is stopped while it is not its turn. So no two
thread pools compete, even those that spin while they are idle.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, Callable, Dict, Iterable, NamedTuple, Sequence

import numpy as np

BENCHES = Path(__file__).resolve().parents[1]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# A contender's time for a job is cut into this many turns, of at least one call each.
TURNS = 5
# A slow contender has no more turns once its calls have taken this multiple of its time.
PATIENCE = 4


class Job(NamedTuple):
    row: str
    direction: str
    layout: str


# Milliseconds.
Times = Dict[Job, float]


class Call(NamedTuple):
    """What a runner makes of a job."""

    # One call, to its end. It returns its own seconds if the wall clock would count too much.
    run: Callable[[], object]
    # The latest result, in the reference's axis order; None if there is no result to check.
    result: Callable[[], np.ndarray] | None
    version: str = ""
    self_timed: bool = False
    # The error that the call's dtype accounts for, if it is coarser than the reference's.
    rounding: float = 0.0

    def seconds(self) -> float:
        start = time.perf_counter()
        own: Any = self.run()
        return own if self.self_timed else time.perf_counter() - start


class Contender(NamedTuple):
    name: str
    env: str
    runner: Callable[..., Call | None]  # Takes a Job and `options`; None if it cannot do the job.
    tolerance: float  # As a share of the reference's largest magnitude.
    seconds: float = 0.5  # With 0 it is only checked, or is the reference, and gets no time.
    threads: int = CORES
    isa: str | None = None
    options: tuple[Any, ...] = ()


class Worker:
    """A contender's process."""

    def __init__(self, who: Contender, envs: Path, stack: contextlib.ExitStack) -> None:
        self.who = who
        # NumPy's BLAS threads would spin through the first jobs.
        env = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
        env.update(OMP_NUM_THREADS=str(who.threads), ROIKIT_NUM_THREADS=str(who.threads))
        if who.isa:
            env["ROIKIT_ISA"] = who.isa
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BENCHES), env.get("PYTHONPATH")]))
        runner = [who.runner.__module__, who.runner.__name__, json.dumps(who.options)]
        self.log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(envs / who.env / "bin/python"), "-m", "harness.worker", *runner],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )
        stack.enter_context(self.process)
        stack.callback(self.process.kill)

    def ask(self, method: str, job: Job, *arguments: Any) -> Any:
        """The result of a method of the worker's `Server`."""
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps([method, job, *arguments]), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        if not reply:
            status = self.process.wait()
            self.log.seek(0)
            sys.exit(f"{self.log.read()}{self.who.name} failed with {status} on {job}")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(reply)


@dataclass
class Bench:
    envs: Path
    folder: Path
    smoke: bool
    peers: list[str] | None
    # The seed of the random search, and its cases for each operator.
    seed: int
    cases: int
    records: list[dict[str, Any]] = field(default_factory=list)

    def wanted(self, peers: dict[str, Contender]) -> list[Contender]:
        """The peers to time. The first is the reference, so it runs even if it is not timed."""
        is_wanted = {key: self.peers is None or key in self.peers for key in peers}
        return [
            peer if is_wanted[key] else peer._replace(seconds=0)
            for index, (key, peer) in enumerate(peers.items())
            if is_wanted[key] or index == 0
        ]

    def versions(self, names: Iterable[str]) -> str:
        known = {record["contender"]: record["version"] for record in self.records}
        return ", ".join(f"{name} {known[name]}" for name in names if name in known)

    def race(
        self, suite: str, contenders: Sequence[Contender], jobs: Sequence[Job]
    ) -> dict[str, Times]:
        """Each timed contender's fastest call for each job that it can do.

        The first result for a row and direction is the reference for all later ones.
        """
        print(f"{suite}: {', '.join(who.name for who in contenders)}", file=sys.stderr, flush=True)
        times: dict[str, Times] = {who.name: {} for who in contenders if who.seconds}
        with contextlib.ExitStack() as stack:
            references = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self.folder)))
            workers = [Worker(who, self.envs, stack) for who in contenders]
            for index, job in enumerate(jobs):
                reference = references / f"{job.row}-{job.direction}.npy"
                for name, record in self._take_turns(workers, job, reference).items():
                    self.records.append({"suite": suite, "contender": name, **record})
                    times[name][job] = record["ms"]
                if all(later[:2] != job[:2] for later in jobs[index + 1 :]):
                    reference.unlink(missing_ok=True)
        return times

    def _take_turns(
        self, workers: list[Worker], job: Job, reference: Path
    ) -> dict[str, dict[str, Any]]:
        checks = {
            each: each.ask("check", job, str(reference), each.who.tolerance) for each in workers
        }
        runs = {each: [check.pop("first")] for each, check in checks.items() if check}
        runs = {each: seconds for each, seconds in runs.items() if each.who.seconds}
        for turn in range(0 if self.smoke else TURNS):
            for worker, seconds in runs.items():
                allowed = worker.who.seconds
                # A first call may be slow only because it is the first.
                spent = sum(seconds[1:]) if turn else seconds[0] / PATIENCE
                if spent < PATIENCE * allowed:
                    seconds += worker.ask("repeat", job, allowed / TURNS)
        return {
            worker.who.name: {
                **job._asdict(),
                "ms": min(seconds) * 1e3,
                "median_ms": median(seconds) * 1e3,
                "runs": len(seconds),
                **checks[worker],
            }
            for worker, seconds in runs.items()
        }
