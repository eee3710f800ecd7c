"""From measured cells to the numbers that may be published."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from steelyard.core.board import Column, Measure, Metric
from steelyard.core.result import Score

Draws = NDArray[np.float64]

TAIL = 0.025
"""On each side of a 95% interval."""


@dataclass(frozen=True, eq=False, slots=True)
class Cell:
    """A Measure with what the server knows of it. Its numbers are unrounded, so never shown."""

    column: Column
    score: Score
    spread: tuple[float, float] | None
    draws: Draws | None
    conditions: str
    items: str | None
    private: bool
    result: str
    """Names the Result that it came from."""

    @classmethod
    def of(cls, measure: Measure, conditions: str, *, private: bool, result: str) -> Self:
        draws = np.asarray(() if measure.draws is None else measure.draws, np.float64)
        usable = len(draws) > 0 and np.isfinite(draws).all()
        return cls(
            measure.column,
            measure.score,
            measure.spread,
            draws if usable else None,
            conditions,
            measure.items,
            private,
            result,
        )

    @property
    def terms(self) -> tuple[str, str | None]:
        """Two cells can be compared only if these are equal."""
        return self.conditions, self.items


class Figure(NamedTuple):
    """What may be published of a number: on private data, only the digits that a page shows."""

    value: float
    low: float | None = None
    high: float | None = None
    least: float | None = None
    most: float | None = None
    """`least` and `most` are of what the value is a mean of."""


class Estimate(NamedTuple):
    value: float
    draws: Draws | None

    def figure(self, metric: Metric, *, private: bool) -> Figure:
        if self.draws is None:
            return _published(Figure(self.value), metric, private)
        ordered, cut = np.sort(self.draws), int(TAIL * len(self.draws))
        # Resampling only pushes a distance such as CMD up, which can leave the estimate outside.
        low, high = min(float(ordered[cut]), self.value), max(float(ordered[~cut]), self.value)
        return _published(Figure(self.value, low, high), metric, private)


def figure_of(cell: Cell, metric: Metric) -> Figure:
    score = cell.score
    exact = Figure(score.value, score.low, score.high, *(cell.spread or (None, None)))
    return _published(exact, metric, cell.private)


def mean_of(cells: Sequence[Cell], *, squashed: bool = False) -> Estimate:
    """With `squashed`, of 1 / (1 + e^-x). Draw by draw, so that rows stay paired."""
    values = np.array([cell.score.value for cell in cells])
    value = fmean(_sigmoid(values) if squashed else values)
    drawn = [cell.draws for cell in cells if cell.draws is not None]
    if len(drawn) < len(cells):
        return Estimate(value, None)
    draws = np.stack(drawn)  # [cells, draws]
    return Estimate(value, (_sigmoid(draws) if squashed else draws).mean(axis=0))


def _sigmoid(x: Draws) -> Draws:
    return 0.5 + 0.5 * np.tanh(x / 2)  # which cannot overflow


def _published(figure: Figure, metric: Metric, private: bool) -> Figure:
    if not private:
        return figure
    digits = metric.digits + 2 * metric.percent
    return Figure._make(None if number is None else round(number, digits) for number in figure)
