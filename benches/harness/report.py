"""Markdown for tables, figures and ratios."""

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


def ratio(value: float | None, unit: str = "x") -> str:
    return "-" if value is None else f"{figure(value)}{unit}"
