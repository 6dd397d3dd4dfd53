"""Markdown for figures, and for ratios against their targets."""

from __future__ import annotations

from typing import Iterable, Sequence


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def figure(value: float | None) -> str:
    """About three digits; a dash for what was not measured."""
    if value is None:
        return "-"
    return f"{value:.{sum(value < bound for bound in (100, 10, 1))}f}"


def ratio(
    value: float | None, least: float | None = None, most: float | None = None, unit: str = "x"
) -> str:
    if value is None:
        return "-"
    text = f"{figure(value)}{unit}"
    if least is not None:
        return f"{text} (≥ {least:g})" if value >= least else f"**{text} (≥ {least:g}: MISS)**"
    if most is not None:
        return f"{text} (≤ {most:g})" if value <= most else f"**{text} (≤ {most:g}: MISS)**"
    return text
