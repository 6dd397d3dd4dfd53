"""Fit the factors of the CPU cost model to this machine, and write them to factors.rs.

It times every strategy on random calls of each pooling operator, and checks the fit on calls that
it was not fitted to. Run it on two cores, with nothing else running.
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from harness.strategies import Case, Outcome, measure
from random_workloads import Draws, random_head, random_pooling

FACTORS = Path(__file__).parents[1] / "src/cpu/pooling/factors.rs"
CYCLES_PER_MS = 3e6
OPERATORS = [
    *["roi_align"] * 4,
    *["crop_and_resize", "deform_pool"] * 2,
    "roi_align_max",
    "roi_align_rotated",
]
# One call in so many is kept out of the fit.
HELD_OUT = 4
# An error that all of a call's strategies share changes only its threads, so it counts for less.
SHARED_ERROR_WEIGHT = 0.4
# How strongly a factor is held to its present value, which decides those that few calls exercise.
PRIOR_WEIGHT = 0.15


def random_case(name: str) -> Case:
    draws = Draws(name)
    operator = draws.choice(OPERATORS)
    work = draws.choice([random_pooling, random_head])(f"{operator} {name}")
    directions = ["forward", "backward"] * 2
    if operator in ("crop_and_resize", "deform_pool"):
        directions.append("coordinates")
    layout = draws.choice(["NCHW", "NHWC"])
    return Case(operator, work._replace(dtype="float32"), draws.choice(directions), layout)


def fit(outcomes: list[Outcome], present: np.ndarray) -> np.ndarray:
    """Robust least squares on the logarithms of the times, and of the factors."""
    runs = [(call, each, name) for call, each in enumerate(outcomes) for name in each.trials]
    calls = np.array([call for call, _, _ in runs])
    quantities = np.array([each.trials[name].quantities for _, each, name in runs])
    cycles = np.array([each.trials[name].ms for _, each, name in runs]) * CYCLES_PER_MS
    # A strategy far behind the best needs only a rough estimate.
    weights = np.array([each.excess(name) for _, each, name in runs]) ** -0.5

    def residuals(changes: np.ndarray) -> np.ndarray:
        errors = np.log(quantities @ (present * np.exp(changes)) / cycles)
        shared = (np.bincount(calls, weights * errors) / np.bincount(calls, weights))[calls]
        weighted = weights * (errors - (1 - SHARED_ERROR_WEIGHT) * shared)
        return np.concatenate([weighted, PRIOR_WEIGHT * changes])

    found = least_squares(residuals, np.zeros_like(present), loss="soft_l1", f_scale=0.2)
    return present * np.exp(found.x)


def summary(outcomes: list[Outcome], factors: np.ndarray) -> str:
    def excess(outcome: Outcome) -> float:
        trials = outcome.trials
        return outcome.excess(min(trials, key=lambda name: factors @ trials[name].quantities))

    ratios = np.array([excess(each) for each in outcomes])
    return (
        f"the choice takes {ratios.mean():.3f}x the best, over 1.3x on {np.mean(ratios > 1.3):.1%} "
        f"of {len(ratios)} calls, and at worst {ratios.max():.2f}x"
    )


def write(factors: dict[str, float]) -> None:
    def replace(match: re.Match[str]) -> str:
        return f"{match[1]} = {float(f'{factors[match[1]]:.3g}')},"

    FACTORS.write_text(re.sub(r"(\w+) = [\d.e-]+,", replace, FACTORS.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1200, help="for each instruction set")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=0.02, help="for each call")
    parser.add_argument("--isa", nargs="+", default=["avx2"], help="add avx512 if the CPU has it")
    args = parser.parse_args()
    outcomes: list[Outcome] = []
    for isa in args.isa:
        cases = (random_case(f"fit {isa} {args.seed}.{index}") for index in range(args.calls))
        outcomes += measure(cases, isa, args.seconds)

    held_out = outcomes[::HELD_OUT]
    fitted_to = [each for index, each in enumerate(outcomes) if index % HELD_OUT]
    present = np.array(list(outcomes[0].factors.values()))
    fitted = fit(fitted_to, present)
    write(dict(zip(outcomes[0].factors, fitted)))
    print("Before, held out:", summary(held_out, present))
    print("After, held out: ", summary(held_out, fitted))
    print("After, fitted to:", summary(fitted_to, fitted))


if __name__ == "__main__":
    main()
