"""Two rows side by side."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from steelyard.core.board import Column, Metric
from steelyard.core.intervals import Outcome, difference, outcome
from steelyard.core.result import Score
from steelyard.server.ranking.figures import Cell, Figure, Mean, figure_of, published
from steelyard.server.ranking.tables import Cells, counted_among

Verdict = Outcome | Literal["untested", "incomparable", "missing"]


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
        means = [Mean.of(cells).figure(metric) for cells in (ours, theirs)]
        lines.insert(0, Difference(None, means[0], means[1], *_difference(metric, ours, theirs)))
    return lines


def _difference(
    metric: Metric, first: Sequence[Cell], second: Sequence[Cell]
) -> tuple[Figure, Verdict]:
    a, b = Mean.of(first), Mean.of(second)
    verdict: Verdict = "untested"
    lead = Score(value=a.value - b.value)
    if a.estimates and b.estimates:
        lead = difference(b.estimates[0], a.estimates[0])
        verdict = outcome(a.estimates, b.estimates, higher_wins=first[0].column.better == "higher")
    beside = {k: x - b.beside[k] for k, x in a.beside.items() if b.beside.get(k, x) != x}
    return published(lead, metric, a.private or b.private, beside=beside), verdict
