"""roikit beside its peers. Prints Markdown; `make bench ARGS=--help` lists the options.

A suite is a module with `ROWS`, `SMOKE_ROWS`, `PEERS` and `run(bench, rows)`, which yields Markdown
blocks. To add one, write the module and name it in `SUITES`.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import tempfile
from pathlib import Path

import suite_crop
import suite_deform_conv
import suite_deform_pool
import suite_forms
import suite_hosts
import suite_roi_align
import suite_sweep
import suite_torch
from measure import CORES, Bench

SUITES = {
    "roi_align": suite_roi_align,
    "torch": suite_torch,
    "hosts": suite_hosts,
    "crop": suite_crop,
    "forms": suite_forms,
    "deform_conv": suite_deform_conv,
    "deform_pool": suite_deform_pool,
    "sweep": suite_sweep,
}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--rows", nargs="+", help="rows of workloads.py (default: all)")
    parser.add_argument("--peers", nargs="*", help="time only these peers (default: all)")
    parser.add_argument(
        "--smoke", action="store_true", help="small rows, once each: checks results, not speed"
    )
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), help="every timing")
    args = parser.parse_args()
    suites = [SUITES[name] for name in args.suites]
    for flag, given, known in [
        ("--rows", args.rows, {row for suite in suites for row in suite.ROWS}),
        ("--peers", args.peers, {peer for suite in suites for peer in suite.PEERS}),
    ]:
        if unknown := set(given or ()) - known:
            parser.error(f"{flag}: got {sorted(unknown)}, expected some of {sorted(known)}")

    machine = f"{processor()}, {CORES} cores"
    print(f"# Benchmark\n\n{machine}. Times are in ms, each the fastest of its runs.\n")
    if args.smoke:
        print("Smoke run: results are checked, but the times mean nothing.\n")
    envs = Path(os.environ.get("ROIKIT_ENVS", "build/envs"))
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(envs, Path(folder), args.smoke, args.peers)
        for suite in suites:
            wanted = args.rows or (suite.SMOKE_ROWS if args.smoke else suite.ROWS)
            if rows := [row for row in suite.ROWS if row in wanted]:
                for block in suite.run(bench, rows):
                    print(block, end="\n\n", flush=True)
    args.json.parent.mkdir(parents=True, exist_ok=True)
    report = {"machine": machine, "smoke": args.smoke, "timings": bench.records}
    args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
