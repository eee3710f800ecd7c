"""ROC curves over edges, and their areas with DeLong's interval. No model is needed."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from steelyard.core.intervals import CONFIDENCE, Floats
from steelyard.core.result import Score


@dataclass(frozen=True)
class Roc:
    """How many true and false edges are kept by circuits that grow until they hold every edge."""

    true: NDArray[np.int64]  # [points]
    false: NDArray[np.int64]  # [points]

    @classmethod
    def of_ranking(cls, scores: NDArray[np.floating], is_true: NDArray[np.bool_]) -> Self:
        """From the origin, with a point for each distinct score [edges], the highest first."""
        values, places = np.unique(-scores, return_inverse=True)
        entering = (
            np.bincount(places[edges] + 1, minlength=len(values) + 1)
            for edges in (is_true, ~is_true)
        )
        return cls(*map(np.cumsum, entering))

    @property
    def tpr(self) -> Floats:
        return self.true / self.true[-1]

    @property
    def fpr(self) -> Floats:
        return self.false / self.false[-1]

    @property
    def precision(self) -> list[float | None]:
        """None where nothing is kept."""
        counts = zip(self.true.tolist(), self.false.tolist(), strict=True)
        return [true / (true + false) if true + false else None for true, false in counts]

    def area(self) -> Score:
        """The trapezoid area from the first point on.

        The interval is DeLong's, on the logit scale. It takes the true edges and the false ones
        as two independent samples, and needs two of each and some disagreement among them.
        """
        # Reaching the first point along the axes adds no area, and gives every edge a segment.
        true, false = np.r_[0, 0, self.true], np.r_[0, self.false[0], self.false]
        n_true, n_false = true[-1], false[-1]
        # For the edges of each segment, the share of the other kind that they are ordered against
        # rightly. The area is the mean of either.
        of_true = 1 - (false[:-1] + false[1:]) / (2 * n_false)
        of_false = (true[:-1] + true[1:]) / (2 * n_true)
        value = float(np.diff(false) @ of_false / n_false)
        if min(n_true, n_false) < 2 or not 0 < value < 1:
            return Score(value=value)
        variance = sum(
            np.diff(counts) @ (shares - value) ** 2 / (counts[-1] * (counts[-1] - 1))
            for counts, shares in ((true, of_true), (false, of_false))
        )
        if variance == 0:
            return Score(value=value)
        spread = np.sqrt(variance) / (value * (1 - value))
        low, high = special.expit(stats.norm.interval(CONFIDENCE, special.logit(value), spread))
        return Score(value=value, low=low, high=high)
