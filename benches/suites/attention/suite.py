"""Multi-scale deformable attention through PyTorch: alone, in a detector, and its memory."""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Iterator

from harness.measure import BENCHES, Bench, Contender, Job, Times
from harness.report import figure, ratio, table
from suites.attention import runners
from suites.attention.runners import DETECTOR
from workloads import ATTENTION

ROWS = (*ATTENTION, DETECTOR)
SMOKE_ROWS = ("decoder",)
DIRECTIONS = ("forward", "backward")
MEMORY_ROW = "encoder"

PEER = Contender("transformers", "torch", runners.attention, 1e-4, seconds=1.5, options=(False,))
PEERS = {"transformers": PEER}
OURS = PEER._replace(name="roikit", options=(True,))


def operator_table(rows: list[str], ours: Times, theirs: Times) -> str:
    def cells(job: Job) -> list[str]:
        gain = theirs[job] / ours[job] if theirs else None
        return [figure(ours[job]), figure(theirs.get(job)), ratio(gain)]

    header = ["Row", "Direction", OURS.name, PEER.name, "Speed-up"]
    lines = [[row, way, *cells(Job(row, way, "dense"))] for row in rows for way in DIRECTIONS]
    return table("The operator, ms", header, lines)


def detector_table(times: dict[str, Times]) -> str:
    lines = []
    for name, own in times.items():
        whole, part = (own[Job(DETECTOR, way, "dense")] for way in ("inference", "attention"))
        lines.append([name, figure(whole), figure(part), ratio(100 * part / whole, "%")])
    header = ["Attention by", "Inference", "Of which attention", "Share"]
    return table("Deformable DETR R50 at 480x640, ms", header, lines)


def memory_table(bench: Bench, names: list[str]) -> str:
    path = os.pathsep.join(filter(None, [str(BENCHES), os.environ.get("PYTHONPATH")]))
    peaks = {}
    for name in names:
        command = [bench.envs / "torch/bin/python", "-m", runners.__name__, MEMORY_ROW, name]
        output = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": path})
        peaks[name] = [int(peak) / 1e6 for peak in output.split()]
    lines = [[name, *map(figure, own)] for name, own in peaks.items()]
    if PEER.name in peaks:
        pairs = zip(peaks[OURS.name], peaks[PEER.name])
        lines.append(["Share", *(ratio(100 * ours / theirs, "%") for ours, theirs in pairs)])
    header = ["", "Inference", "Training"]
    return table(f"Peak memory on {MEMORY_ROW} beyond the results, MB", header, lines)


def run(bench: Bench, rows: list[str]) -> Iterator[str]:
    jobs = [
        Job(row, direction, "dense")
        for row in rows
        for direction in (("inference", "attention") if row == DETECTOR else DIRECTIONS)
    ]
    times = bench.race("attention", [*bench.wanted(PEERS), OURS], jobs)
    yield (
        f"## Multi-scale deformable attention\n\n{bench.versions(times)}. "
        "Every result is checked against that of transformers."
    )
    if layers := [row for row in rows if row in ATTENTION]:
        yield operator_table(layers, times[OURS.name], times.get(PEER.name, {}))
    if DETECTOR in rows:
        yield detector_table(times)
    if MEMORY_ROW in rows and sys.platform == "linux":
        yield memory_table(bench, list(times))
