"""Prints docs/performance.svg: `python benches/chart.py build/bench.json`.

The CPU's times are those of that run. The GPU's, with its name and the version that was measured,
are read from "On a GPU" in docs/performance.md.
"""

from __future__ import annotations

import json
import math
import re
import sys
from pathlib import Path
from typing import Iterator, NamedTuple

from harness.measure import Job
from harness.report import figure
from suites.roi_align.suite import COLUMNS, LIMIT, OURS, PEERS, fastest_peer
from workloads import HEADS

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"

# In the picture's units: a panel, the room for its rows' names, a tenfold step in time, and a bar.
WIDTH, LEFT, DECADE, BAR = 480, 56, 56, 13
# The heights of the legend, of a device's heading, and of a panel's title.
LEGEND, HEADING, TITLE = 34, 34, 24
# The time in ms at which every bar begins.
SHORTEST = 0.01
SERIES = {"Peer": "#b0b7c0", "roikit": "#0b69c7", "Memory limit": "#3d9a50"}


class Bar(NamedTuple):
    ms: float
    label: str = ""


class Panel(NamedTuple):
    title: str
    # Each row's bars, in the order of `SERIES`.
    rows: dict[str, list[Bar]]

    @property
    def height(self) -> int:
        return TITLE + sum((len(bars) + 1) * BAR for bars in self.rows.values())


class Device(NamedTuple):
    heading: str
    panels: list[Panel]


def cpu(report: dict) -> Device:
    times: dict[str, dict[Job, float]] = {}
    for record in report["timings"]:
        if record["suite"] == "roi_align":
            job = Job(*(record[name] for name in Job._fields))
            times.setdefault(record["contender"], {})[job] = record["ms"]
    peers = {peer.name: times[peer.name] for peer in PEERS.values()}

    def bars(job: Job) -> list[Bar]:
        name, theirs = fastest_peer(peers, job)
        return [Bar(theirs, name), Bar(times[OURS.name][job]), Bar(times[LIMIT.name][job])]

    panels = [
        Panel(f"{way.capitalize()}, {layout}", {row: bars(Job(row, way, layout)) for row in HEADS})
        for way, layout in COLUMNS
    ]
    return Device(f"CPU: {report['machine']}, against the fastest peer", panels)


def gpu(page: str) -> Device:
    section = " ".join(page.partition("\n## On a GPU\n")[2].split())

    def find(pattern: str) -> tuple[str, ...]:
        if found := re.search(pattern, section):
            return found.groups()
        sys.exit(f'{PAGE}: nothing under "On a GPU" matches {pattern}')

    version, card = find(r"\*\*version (\S+)\*\* on one ([^,]+),")
    layout, peer = find(r"\| ROIAlign, float32, (\w+) \| (\w+) \| roikit \|")
    panels = [Panel(f"{way}, {layout}", {}) for way in ("Forward", "Backward")]
    for row in HEADS:
        # The peer's cell and then roikit's, each with microseconds as "forward / backward".
        cells = find(rf"\| {row} \|" + 2 * r" ([\d,.]+) / ([\d,.]+) \|")
        ms = [float(cell.replace(",", "")) / 1e3 for cell in cells]
        for panel, theirs, ours in zip(panels, ms[:2], ms[2:]):
            panel.rows[row] = [Bar(theirs, peer), Bar(ours)]
    return Device(f"GPU: {card}, with the kernels of roikit {version}", panels)


def text(x: float, y: float, words: str, extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {extra}>{words}</text>'


def rectangle(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{height}" fill="{color}"/>'


def draw(panel: Panel, x: int, y: int) -> Iterator[str]:
    yield text(x, y + 14, panel.title, 'font-weight="bold"')
    y += TITLE
    for row, bars in panel.rows.items():
        yield text(x - 8, y + len(bars) * BAR / 2 + 4, row, 'text-anchor="end"')
        for (ms, label), color in zip(bars, SERIES.values()):
            length = DECADE * math.log10(ms / SHORTEST)
            yield rectangle(x, y, length, BAR - 1, color)
            yield text(x + length + 4, y + BAR - 3, f"{figure(ms)} {label}", 'font-size="11"')
            y += BAR
        y += BAR


def picture(devices: list[Device]) -> list[str]:
    shapes = [text(LEFT + WIDTH, 21, "ROIAlign's time in ms, on a log scale")]
    for index, (name, color) in enumerate(SERIES.items()):
        x = LEFT + 100 * index
        shapes += [rectangle(x, 10, BAR - 1, BAR - 1, color), text(x + 18, 21, name)]
    y = LEGEND
    for heading, panels in devices:
        shapes.append(rectangle(0, y, 2 * WIDTH, HEADING - 8, "#eef1f4"))
        shapes.append(text(LEFT, y + 18, heading, 'font-size="15" font-weight="bold"'))
        y += HEADING
        for left, right in zip(panels[::2], panels[1::2]):
            shapes += [*draw(left, LEFT, y), *draw(right, LEFT + WIDTH, y)]
            y += left.height
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * WIDTH} {y}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>',
        *shapes,
        "</svg>",
    ]


if __name__ == "__main__":
    report = json.loads(Path(sys.argv[1]).read_text())
    print(*picture([cpu(report), gpu(PAGE.read_text())]), sep="\n")
