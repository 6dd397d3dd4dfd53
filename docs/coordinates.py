"""Prints coordinates.svg. Its positions are roikit's results on a map of its own coordinates."""

from __future__ import annotations

from typing import Iterator

import numpy as np

import roikit

PIXELS, BINS, LOW, HIGH = 6, 3, 1, 4
# In the picture's units: a pixel, the space around a map, and the space for a panel's title.
CELL, MARGIN, TITLE = 40, 34, 58
PANEL = PIXELS * CELL + 2 * MARGIN
# Channel 0 holds each pixel's row and channel 1 its column.
MAP = np.indices((PIXELS, PIXELS), np.float64)[None]


def panels() -> Iterator[tuple[str, str, float, np.ndarray]]:
    """A title, the call, the box's coordinate for the center of pixel 0, and the samples."""
    box = [[LOW, LOW, HIGH, HIGH]]
    yield "Legacy", "roi_align(aligned=False)", 0, roikit.roi_align(MAP, box, BINS, 1, 1)
    aligned = roikit.roi_align(MAP, box, BINS, 1, 1, aligned=True)
    yield "Aligned", "roi_align(aligned=True)", 0.5, aligned
    crop = roikit.crop_and_resize(MAP, np.divide(box, PIXELS - 1), [0], BINS)
    yield "Corner-aligned", "crop_and_resize, box / (size - 1)", 0, crop


def text(x: float, y: float, words: object, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"{style}>{words}</text>'


def panel(title: str, call: str, origin: float, samples: np.ndarray) -> Iterator[str]:
    def at(position: float) -> float:
        return round((position + 0.5) * CELL, 2)

    side = PIXELS * CELL
    yield text(side / 2, -60, title, ' font-size="17" font-weight="bold"')
    yield text(side / 2, -40, call)
    lines = "".join(f"M{i} 0V{side}M0 {i}H{side}" for i in range(0, side + 1, CELL))
    yield f'<path d="{lines}" stroke="#bbb"/>'
    for tick in range(PIXELS + (origin > 0)):
        yield text(at(tick - origin), -8, tick) + text(-12, at(tick - origin) + 4, tick)
    start, length = at(LOW - origin), (HIGH - LOW) * CELL
    yield (
        f'<rect x="{start:g}" y="{start:g}" width="{length}" height="{length}" fill="#1769aa" '
        'fill-opacity="0.12" stroke="#1769aa" stroke-width="2"/>'
    )
    for y, x in samples.reshape(2, -1).T:
        yield f'<circle cx="{at(x):g}" cy="{at(y):g}" r="5" fill="#d1491f"/>'
    columns = ", ".join(f"{x:g}" for x in samples[0, 1, 0])
    yield text(side / 2, side + 22, f"samples at pixel {columns}")


def main() -> None:
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{3 * PANEL}" height="{PANEL + TITLE}" '
        'font-family="sans-serif" font-size="13" text-anchor="middle" fill="#222">\n'
        '<rect width="100%" height="100%" fill="#fff"/>'
    )
    for index, parts in enumerate(panels()):
        print(f'<g transform="translate({index * PANEL + MARGIN} {MARGIN + TITLE})">')
        print(*panel(*parts), "</g>", sep="\n")
    print("</svg>")


if __name__ == "__main__":
    main()
