"""Prints docs/performance.svg from a run's JSON: `python benches/chart.py build/bench.json`."""

from __future__ import annotations

import json
import math
import sys
from pathlib import Path
from typing import Iterator

from harness.measure import Job
from harness.report import figure
from suites.roi_align.suite import COLUMNS, LIMIT, OURS, PEERS, fastest_peer
from workloads import HEADS

# In the picture's units: a panel, the room for its rows' names, a tenfold step in time, and a bar.
WIDTH, HEIGHT, LEFT, DECADE, BAR = 480, 240, 56, 72, 13
SHORTEST = 0.1
SERIES = {"Fastest peer": "#b0b7c0", "roikit": "#0b69c7", "Memory limit": "#3d9a50"}


def text(x: float, y: float, words: str, extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {extra}>{words}</text>'


def bar(x: float, y: float, length: float, color: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.0f}" height="{BAR - 1}" fill="{color}"/>'


def panel(times: dict[str, dict[Job, float]], direction: str, layout: str) -> Iterator[str]:
    yield text(LEFT, 14, f"{direction.capitalize()}, {layout}", 'font-weight="bold"')
    peers = {peer.name: times[peer.name] for peer in PEERS.values()}
    for index, row in enumerate(HEADS):
        job, top = Job(row, direction, layout), 24 + index * (4 * BAR + 2)
        name, theirs = fastest_peer(peers, job)
        limit = times[LIMIT.name][job]
        yield text(LEFT - 8, top + 2 * BAR - 2, row, 'text-anchor="end"')
        bars = [(theirs, name), (times[OURS.name][job], ""), (limit, "")]
        for place, ((ms, label), color) in enumerate(zip(bars, SERIES.values())):
            y, length = top + place * BAR, DECADE * math.log10(ms / SHORTEST)
            yield bar(LEFT, y, length, color)
            yield text(LEFT + length + 4, y + BAR - 3, f"{figure(ms)} {label}", 'font-size="11"')


def picture(report: dict) -> Iterator[str]:
    times: dict[str, dict[Job, float]] = {}
    for record in report["timings"]:
        if record["suite"] == "roi_align":
            job = Job(*(record[name] for name in Job._fields))
            times.setdefault(record["contender"], {})[job] = record["ms"]
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * WIDTH + 40} {2 * HEIGHT + 40}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    )
    for index, (name, color) in enumerate(SERIES.items()):
        yield bar(LEFT + 130 * index, 10, BAR - 1, color)
        yield text(LEFT + 130 * index + 18, 21, name)
    yield text(WIDTH, 21, f"ms, on a log scale; {report['machine']}")
    for index, column in enumerate(COLUMNS):
        yield f'<g transform="translate({index % 2 * WIDTH} {40 + index // 2 * HEIGHT})">'
        yield from panel(times, *column)
        yield "</g>"
    yield "</svg>"


if __name__ == "__main__":
    print(*picture(json.loads(Path(sys.argv[1]).read_text())), sep="\n")
