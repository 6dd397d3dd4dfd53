"""roikit beside its peers. Prints Markdown; `make bench ARGS=--help` lists the options.

A suite is a module with `ROWS`, `SMOKE_ROWS`, `PEERS` and `run(bench, rows)`, which yields Markdown
blocks. Its runners, which make the timed calls, are in the same folder under `suites/`. To add a
suite, write the two modules and name it in `SUITES`.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import tempfile
from pathlib import Path

from harness.measure import CORES, Bench
from suites.attention import suite as attention
from suites.compat import suite as compat
from suites.crop_and_resize import suite as crop_and_resize
from suites.dcn_v3 import suite as dcn_v3
from suites.deform_conv import suite as deform_conv
from suites.deform_pool import suite as deform_pool
from suites.hosts import suite as hosts
from suites.nms import suite as nms
from suites.nms_hosts import suite as nms_hosts
from suites.onnxruntime import suite as onnxruntime
from suites.paste import suite as paste
from suites.roi_align import suite as roi_align
from suites.roi_align import sweep
from suites.roi_align_max import suite as roi_align_max
from suites.roi_align_rotated import suite as roi_align_rotated
from suites.search import growth
from suites.search import suite as search
from suites.torch import suite as torch

SUITES = {
    "roi_align": roi_align,
    "torch": torch,
    "hosts": hosts,
    "compat": compat,
    "nms_hosts": nms_hosts,
    "onnxruntime": onnxruntime,
    "crop_and_resize": crop_and_resize,
    "roi_align_max": roi_align_max,
    "roi_align_rotated": roi_align_rotated,
    "deform_conv": deform_conv,
    "deform_pool": deform_pool,
    "attention": attention,
    "dcn_v3": dcn_v3,
    "nms": nms,
    "paste": paste,
    "sweep": sweep,
    "search": search,
    "growth": growth,
}
# Other names that `--suites` takes.
ALIASES = {"crop": ["crop_and_resize"], "forms": ["roi_align_max", "roi_align_rotated"]}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--suites", nargs="+", choices=[*SUITES, *ALIASES], default=list(SUITES))
    parser.add_argument("--rows", nargs="+", help="rows of workloads.py (default: all)")
    parser.add_argument("--peers", nargs="*", help="time only these peers (default: all)")
    parser.add_argument(
        "--smoke", action="store_true", help="small rows, once each: checks results, not speed"
    )
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), help="every timing")
    parser.add_argument("--seed", type=int, default=0, help="of the search's random shapes")
    parser.add_argument("--cases", type=int, default=40, help="random shapes for each operator")
    args = parser.parse_args()
    suites = [SUITES[name] for given in args.suites for name in ALIASES.get(given, [given])]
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
    args.json.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(envs, Path(folder), args.smoke, args.peers, args.seed, args.cases)
        for suite in suites:
            wanted = args.rows or (suite.SMOKE_ROWS if args.smoke else suite.ROWS)
            if rows := [row for row in suite.ROWS if row in wanted]:
                for block in suite.run(bench, rows):
                    print(block, end="\n\n", flush=True)
            # After each suite, so that a later one's failure does not lose its timings.
            report = {"machine": machine, "smoke": args.smoke, "timings": bench.records}
            args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
