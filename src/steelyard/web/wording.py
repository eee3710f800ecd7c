"""How the templates write numbers, times and paragraphs."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from markupsafe import Markup

from steelyard.agreement.views import p_value, verdict
from steelyard.core.board import Column, Metric
from steelyard.core.errors import count
from steelyard.server.ranking import Table


class Scale(NamedTuple):
    """What a table's lines are drawn against."""

    best: Sequence[float | None]
    """In each column, if it has rivals."""
    ends: tuple[float, float]
    """Of the averages' intervals."""


@lru_cache(64)
def scale(table: Table) -> Scale:
    best = []
    for place, column in enumerate(table.columns):
        values = [figure.value for line in table.lines if (figure := line.figures[place])]
        best.append((max if column.better == "higher" else min)(values) if values[1:] else None)
    ends = [n for line in table.lines if line.average for n in line.average[:3] if n is not None]
    return Scale(best, (min(ends, default=0), max(ends, default=0)))


def span(figure: Sequence[Any], ends: tuple[float, float]) -> str:
    """A style that places a value and its interval on a bar between two ends."""
    (value, low, high), (least, most) = figure[:3], ends

    def place(number: float | None) -> str:
        number = value if number is None else number
        return f"{(number - least) / (most - least) if most > least else 0.5:.1%}"

    return f"--low:{place(low)};--at:{place(value)};--high:{place(high)}"


def number(value: float, metric: Metric, sign: str = "") -> str:
    return f"{value * (100 if metric.percent else 1):{sign}z.{metric.digits}f}"


def two_lines(column: Column) -> tuple[str, str]:
    """A heading has its task above the rest, which keeps a column narrow."""
    above, _, below = column.label.partition(" - ")
    if not below and column.task and above.startswith(f"{column.task} "):
        return column.task, above.removeprefix(f"{column.task} ")
    return above, below


def size(parameters: int) -> str:
    return f"{parameters / 1e9:.3g}B" if parameters >= 999.5e6 else f"{parameters / 1e6:.3g}M"


def when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"


def with_code(text: str) -> Markup:
    """Text in backticks is set as code."""
    parts = enumerate(text.split("`"))
    return Markup().join(Markup("<code>%s</code>") % part if i % 2 else part for i, part in parts)


def paragraphs(text: str) -> Markup:
    return Markup().join(Markup("<p>%s</p>") % with_code(part) for part in text.split("\n\n"))


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (scale, span, number, size, when, with_code, paragraphs, p_value, verdict)
} | {"counted": count, "two_lines": two_lines}
