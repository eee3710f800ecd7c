"""Intervals over examples."""

import warnings
from collections.abc import Callable

import numpy as np
import scipy  # which loads `stats` on first use
from numpy.typing import NDArray

from steelyard.core.result import Score

Floats = NDArray[np.float64]

CONFIDENCE = 0.95
RESAMPLES = 2000


def bootstrap_means(
    values: Floats, statistic: Callable[[Floats], Floats], *, seed: int
) -> list[Score]:
    """Percentile intervals for functions of the column means of `values` [examples, columns].

    `statistic` maps means [..., columns] to scores [..., scores]. Whole examples are resampled,
    so the columns stay paired. A score has no interval when there is a single example or when it
    is undefined in some resample.
    """
    n = len(values)
    # A canonical order, so that the interval does not depend on the order of the rows.
    values = values[np.lexsort(values.T[::-1])]
    estimates = statistic(values.mean(axis=0))
    if n < 2:
        return [Score(value=value) for value in estimates]

    def resampled(rows: NDArray[np.int64], axis: int) -> Floats:
        counts = np.apply_along_axis(np.bincount, axis, rows, minlength=n)  # [resamples, examples]
        scores = statistic(counts @ values / n).T
        return np.where(np.isfinite(scores), scores, np.nan)

    with np.errstate(divide="ignore", invalid="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", scipy.stats.DegenerateDataWarning)
        low, high = scipy.stats.bootstrap(
            (np.arange(n),),
            resampled,
            vectorized=True,
            n_resamples=RESAMPLES,
            batch=max(1, 2**20 // n),
            confidence_level=CONFIDENCE,
            method="percentile",
            rng=np.random.default_rng(seed),
        ).confidence_interval
    # Resampling only pushes a distance such as |1 - f| up, which can leave the estimate outside.
    return [
        Score(value=value, low=min(lower, value), high=max(upper, value))
        if np.isfinite([lower, upper]).all()
        else Score(value=value)
        for value, lower, upper in zip(estimates, low, high, strict=True)
    ]


def proportion(successes: int, n: int) -> Score:
    """A rate with Wilson's interval, which unlike resampling holds at 0 and at 1."""
    low, high = scipy.stats.binomtest(successes, n).proportion_ci(CONFIDENCE, method="wilson")
    return Score(value=successes / n, low=low, high=high)
