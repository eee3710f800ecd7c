"""Two rows side by side."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from steelyard.core.board import Column, Metric
from steelyard.server.ranking.figures import Cell, Estimate, Figure, figure_of, mean_of
from steelyard.server.ranking.tables import Cells, counted_among

Verdict = Literal["first", "second", "tie", "untested", "incomparable", "missing"]


class Difference(NamedTuple):
    column: Column | None
    """None for the average over the columns on which the two can be compared."""
    first: Figure | None
    second: Figure | None
    difference: Figure | None
    """First less second, with its paired interval."""
    verdict: Verdict
    """Who is better, if the interval tells. `untested` has no interval, and `incomparable` was
    measured under other conditions or on other items."""


def compare(metric: Metric, first: Cells, second: Cells) -> list[Difference]:
    columns = {key: cell.column for cells in (first, second) for key, cell in cells.items()}
    lines, comparable = [], []
    for key, column in columns.items():
        a, b = first.get(key), second.get(key)
        shown = [figure_of(cell, metric) if cell else None for cell in (a, b)]
        if a and b and a.terms == b.terms:
            comparable.append(column)
            lines.append(Difference(column, shown[0], shown[1], *_difference(metric, [a], [b])))
        else:
            verdict: Verdict = "incomparable" if a and b else "missing"
            lines.append(Difference(column, shown[0], shown[1], None, verdict))
    counted = counted_among(comparable)
    if len(counted) > 1 and not any(column.role == "overall" for column in comparable):
        ours, theirs = ([cells[column.key] for column in counted] for cells in (first, second))
        means = [
            mean_of(cells).figure(metric, private=any(cell.private for cell in cells))
            for cells in (ours, theirs)
        ]
        lines.insert(0, Difference(None, means[0], means[1], *_difference(metric, ours, theirs)))
    return lines


def _difference(
    metric: Metric, first: Sequence[Cell], second: Sequence[Cell]
) -> tuple[Figure, Verdict]:
    a, b = mean_of(first), mean_of(second)
    draws = None if a.draws is None or b.draws is None else a.draws - b.draws
    estimate = Estimate(a.value - b.value, draws)
    shown = estimate.figure(metric, private=any(cell.private for cell in (*first, *second)))
    _, low, high, *_ = estimate.figure(metric, private=False)
    if low is None or high is None:
        return shown, "untested"
    if low <= 0 <= high:
        return shown, "tie"
    return shown, "first" if (low > 0) == (first[0].column.better == "higher") else "second"
