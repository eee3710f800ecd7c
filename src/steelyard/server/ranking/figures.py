"""From measured cells to the numbers that may be published."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit

from steelyard.core.board import Column, Measure, Metric
from steelyard.core.intervals import Estimate, interval, mean_of, weighted_sum
from steelyard.core.result import Score


class Terms(NamedTuple):
    """Two cells can be compared only if these are equal."""

    conditions: str
    items: str | None
    by_item: bool
    """Scores item by item cannot be paired with bootstrap draws."""


@dataclass(frozen=True, eq=False, slots=True)
class Cell:
    """A Measure with what the server knows of it. Its numbers are unrounded, so never shown."""

    column: Column
    score: Score
    spread: tuple[float, float] | None
    beside: Mapping[str, float]
    estimates: Sequence[Estimate]
    terms: Terms
    private: bool
    result: str
    """Names the Result that it came from."""

    @classmethod
    def of(cls, measure: Measure, conditions: str, *, private: bool, result: str) -> Self:
        estimates = measure.estimates
        draws = np.asarray(() if measure.draws is None else measure.draws, np.float64)
        if not estimates and len(draws) > 1 and np.isfinite(draws).all():
            estimates = [Estimate.of_draws(measure.score.value, draws)]
        return cls(
            measure.column,
            measure.score,
            measure.spread,
            measure.beside,
            estimates,
            Terms(conditions, measure.items, bool(measure.estimates)),
            private,
            result,
        )


class Figure(NamedTuple):
    """What may be published of a number: on private data, only the digits that a page shows."""

    value: float
    low: float | None
    high: float | None
    least: float | None
    most: float | None
    """`least` and `most` are of what the value is a mean of."""
    beside: Mapping[str, float]


@dataclass(frozen=True, eq=False)
class Mean:
    """The average of some of a row's cells."""

    cells: Sequence[Cell]
    value: float
    estimates: Sequence[Estimate]
    """Empty unless every cell has some."""
    beside: Mapping[str, float]
    private: bool

    @classmethod
    def of(cls, cells: Sequence[Cell]) -> Self:
        labels = [label for label in cells[0].beside if all(label in c.beside for c in cells)]
        return cls(
            cells,
            fmean(cell.score.value for cell in cells),
            [mean_of(parts) for parts in zip(*(cell.estimates for cell in cells), strict=False)],
            {label: fmean(cell.beside[label] for cell in cells) for label in labels},
            any(cell.private for cell in cells),
        )

    def figure(self, metric: Metric) -> Figure:
        if len(self.cells) == 1:
            return figure_of(self.cells[0], metric)
        score = interval(self.estimates[0]) if self.estimates else Score(value=self.value)
        return published(score, metric, self.private, beside=self.beside)


def figure_of(cell: Cell, metric: Metric) -> Figure:
    return published(cell.score, metric, cell.private, spread=cell.spread, beside=cell.beside)


def squashed_mean(cells: Sequence[Cell], metric: Metric) -> Figure:
    """MIB's Score: the mean of 1 / (1 + e^-x), with an interval by the delta method."""
    squashed = expit([cell.score.value for cell in cells])
    score = Score(value=fmean(squashed))
    if all(cell.estimates for cell in cells):
        slopes = (squashed * (1 - squashed) / len(cells)).clip(1e-30)
        linear = weighted_sum([cell.estimates[0] for cell in cells], slopes.tolist())
        score = interval(linear.model_copy(update={"value": score.value, "is_rate": False}))
    return published(score, metric, any(cell.private for cell in cells))


def published(
    score: Score,
    metric: Metric,
    private: bool,
    *,
    spread: tuple[float, float] | None = None,
    beside: Mapping[str, float] | None = None,
) -> Figure:
    def shown(number: float) -> float:
        return round(number, metric.digits + 2 * metric.percent) if private else number

    ends = score.low, score.high, *(spread or (None, None))
    low, high, least, most = (None if end is None else shown(end) for end in ends)
    others = {label: shown(number) for label, number in (beside or {}).items()}
    return Figure(shown(score.value), low, high, least, most, others)
