"""Fit the factors of the CPU cost model, in src/cpu/pooling/factors.rs, to this machine.

It times every strategy on random shapes, on one thread, and prints each factor's present and fitted
cycles. Run it with nothing else running, and check the result with the benchmark's `sweep` suite.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import nnls

# The most elements in a map or an output, which keeps a job well under a second.
MAX_ELEMENTS = 16_000_000
# How strongly a factor is held to its present value, which decides those that no shape exercises.
PRIOR_WEIGHT = 0.05


class Job(NamedTuple):
    """A line of input for benches/strategies.rs."""

    line: str
    boxes: int


def random_job(rng: np.random.Generator, isa: str, seconds: float) -> Job:
    def size(low: int, high: int) -> int:
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    while True:
        channels = rng.choice([1, 3, 8, 24, 64, 100, 256, 1024])
        height, width, boxes, side = size(14, 400), size(14, 400), size(4, 2000), size(1, 56)
        if channels * max(height * width, boxes * side * side) <= MAX_ELEMENTS:
            break
    limit = np.array([width, height]) - 1
    extent = np.minimum(size(2, 100) * rng.uniform(0.5, 1.5, (boxes, 2)), limit)
    corner = rng.uniform(0, 1, extent.shape) * (limit - extent)
    rois = np.hstack([np.zeros((boxes, 1)), corner, corner + extent])
    how = [
        rng.choice(["forward", "backward"]),
        rng.choice(["NCHW", "NHWC"]),
        "float32",
        isa,
        seconds,
    ]
    sizes = [1, channels, height, width, side, 1, rng.choice([0, 2])]
    return Job(" ".join(map(str, [*how, *sizes, *rois.flat])), boxes)


def measure(jobs: list[Job]) -> list[dict[str, Any]]:
    output = subprocess.check_output(
        ["cargo", "bench", "--quiet", "--locked", "--bench", "strategies"],
        input="\n".join(job.line for job in jobs),
        cwd=Path(__file__).parents[1],
        env={**os.environ, "ROIKIT_NUM_THREADS": "1"},
        text=True,
    )
    results = [json.loads(line) for line in output.splitlines()]
    # The direct strategy is chosen beforehand, from a sample of the boxes, and is not fitted here.
    for result in results:
        result["ms"].pop("Direct", None)
        result["costs"].pop("Direct", None)
    return results


def fit(counts: np.ndarray, boxes: np.ndarray, ms: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Non-negative least squares on relative errors.

    Only ratios choose a strategy, so times are scaled to the cycles that the model gives today.
    What a call and a box cost under any strategy is fitted too, and then dropped.
    """
    cycles = ms * np.median(counts @ present / ms)
    terms = np.column_stack([counts, boxes, np.ones_like(ms)]) / cycles[:, None]
    prior = PRIOR_WEIGHT * np.eye(len(present), terms.shape[1]) / present[:, None]
    wanted = np.concatenate([np.ones_like(ms), np.full(len(present), PRIOR_WEIGHT)])
    return nnls(np.vstack([terms, prior]), wanted)[0][: len(present)]


def excess(results: list[dict[str, Any]], factors: np.ndarray) -> np.ndarray:
    """For each job, the time of the strategy that `factors` choose, over that of the best."""

    def of(result: dict[str, Any]) -> float:
        costs = result["costs"]
        chosen = min(costs, key=lambda name: factors @ [count for *_, count in costs[name]])
        return result["ms"][chosen] / min(result["ms"].values())

    return np.array([of(result) for result in results])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=340)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each shape")
    parser.add_argument("--isa", nargs="+", default=["avx2"], help="taken in turn")
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    jobs = [random_job(rng, args.isa[i % len(args.isa)], args.seconds) for i in range(args.shapes)]
    results = measure(jobs)

    runs = [(job, result, name) for job, result in zip(jobs, results) for name in result["ms"]]
    counts = np.array([[count for *_, count in result["costs"][name]] for _, result, name in runs])
    boxes = np.array([job.boxes for job, *_ in runs])
    ms = np.array([result["ms"][name] for _, result, name in runs])
    names, present, _ = zip(*next(iter(results[0]["costs"].values())))
    fitted = fit(counts, boxes, ms, np.array(present))

    for name, before, after in zip(names, present, fitted):
        print(f"{name:24} {before:8.3g} -> {after:.3g}")
    for label, factors in [("present", np.array(present)), ("fitted", fitted)]:
        ratios = excess(results, factors)
        print(
            f"{label}: the choice takes {ratios.mean():.2f}x the best, at worst {ratios.max():.2f}x"
        )


if __name__ == "__main__":
    main()
