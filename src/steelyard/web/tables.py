"""The filters with which templates draw a board's tables."""

import html
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from markupsafe import Markup, escape

from steelyard.core.axes import side_by_side
from steelyard.core.board import Column, Metric
from steelyard.server.ranking import BoardLine, BoardTable, Figure, Reference
from steelyard.server.standings import Listing


class _TableScale(NamedTuple):
    best: Sequence[float | None]
    """The best value of each column that has more than one."""
    ends: tuple[float, float]
    """The range that the averages' intervals cover."""


@lru_cache(64)
def _scale(table: BoardTable) -> _TableScale:
    best = []
    for place, column in enumerate(table.columns):
        values = [figure.value for line in table.lines if (figure := line.figures[place])]
        best.append((max if column.better == "higher" else min)(values) if values[1:] else None)
    averages = [line.average for line in table.lines] + [one.average for one in table.references]
    ends = [n for average in averages if average for n in average[:3] if n is not None]
    return _TableScale(best, (min(ends, default=0), max(ends, default=0)))


def _span(figure: Sequence[Any], ends: tuple[float, float]) -> str:
    """Write the style that places a value and its interval on a bar between two ends."""
    (value, low, high), (least, most) = figure[:3], ends

    def place(number: float | None) -> str:
        number = value if number is None else number
        return f"{(number - least) / (most - least) if most > least else 0.5:.1%}"

    return f"--low:{place(low)};--at:{place(value)};--high:{place(high)}"


def _number(value: float, metric: Metric, sign: str = "") -> str:
    return f"{value * (100 if metric.percent else 1):{sign}z.{metric.digits}f}"


def _figure(shown: Figure, metric: Metric, sign: str = "", references: bool = False) -> Markup:
    """Write a score with its spread, its interval and the figures beside it."""
    value, low, high, least, most, beside = shown
    text = _number(value, metric, sign)
    if least is not None and most is not None:
        text += f' <span class="blank">({_number(least, metric)}, {_number(most, metric)})</span>'
    if low is not None and high is not None:
        text += f" <small>[{_number(low, metric)}, {_number(high, metric)}]</small>"
    for label, number in beside.items():
        if references or label not in metric.references:
            is_share = label in metric.shares
            amount = f"{number:{sign}z.1%}" if is_share else _number(number, metric, sign)
            text += f' <small class="beside">{escape(label.lower())} {amount}</small>'
    return Markup(text)


def _scores(
    line: BoardLine | Reference, table: BoardTable, listing: Listing, link: Callable[..., str]
) -> Markup:
    """Write a line's cells, from its average on. A template would take three times as long."""
    metric, board, (best, ends) = listing.metric, listing.standings.board, _scale(table)
    view = "" if metric is board.metrics[0] else metric.key
    row = line if isinstance(line, BoardLine) else None
    cells = listing.standings.cells[metric.key][row.row] if row else {}

    def cell(shown: Figure | None, kind: str, column: Column | None = None) -> str:
        text = str(_figure(shown, metric)) if shown else ""
        if column and column.key in cells:
            address = link(f"/{board.name}/cells/{cells[column.key].result}", view=view)
            text = f'<a href="{html.escape(address)}">{text}</a>'
        return f'<td class="{kind}">{text}</td>' if kind else f"<td>{text}</td>"

    parts = [cell(line.average, "lead", table.overall)]
    if row and not row.average:
        coverage = f"{row.covered} of {len(table.counted)}"
        parts = [f'<td class="blank">{coverage} <small>unranked</small></td>']
    bar = f'<i style="{_span(line.average, ends)}"></i>' if line.average else ""
    parts.append(f'<td class="span{"" if metric.squashed else " last"}">{bar}</td>')
    if metric.squashed:
        parts.append(cell(row.squashed if row else None, "last"))
    for shown, top, column in zip(line.figures, best, table.columns, strict=True):
        parts.append(cell(shown, "best" if row and shown and shown.value == top else "", column))
    return Markup("".join(parts))


def _two_lines(column: Column) -> tuple[str, str]:
    """Split a heading below its task, which keeps the column narrow."""
    above, _, below = column.label.partition(" - ")
    if not below and column.task and above.startswith(f"{column.task} "):
        return column.task, above.removeprefix(f"{column.task} ")
    return above, below


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__.lstrip("_"): function
    for function in (_span, _number, _figure, _scores, _two_lines, side_by_side)
}
