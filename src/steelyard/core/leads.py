"""Tests every pair of a board's rows at once, and reads the items of only the close pairs."""

from collections.abc import Callable, Sequence
from math import comb
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.core.intervals import (
    ALPHA,
    MAX_SKEW,
    ROUNDING,
    Estimate,
    EstimateStack,
    Floats,
    Sample,
    Singles,
    margins,
    moments_of,
    n_differing,
    skewness,
)

_FIRST_ITEMS = 256
"""Rows that differ on most of so many items have nearly the narrowest margin already."""

_SINGLE_ROUNDING = 2.0**-22
"""Four times the most by which one operation in single precision is off, as a share."""


def leads(estimates: Sequence[Estimate] | EstimateStack) -> NDArray[np.bool_]:
    """Tell for each pair of rows [rows, rows] whether the first is shown to be higher.

    Each pair is judged as `outcome` judges it, with Bonferroni's correction for the number of
    pairs. So rows of equal quality show any lead on at most one board in twenty.
    """
    stack = estimates if isinstance(estimates, EstimateStack) else EstimateStack.of(estimates)
    value, scores, residuals = stack.value, stack.scores, stack.residuals
    like = Sample(stack.size[0], stack.freedom[0], stack.is_rate[0])
    alpha = ALPHA / comb(len(value), 2)
    if like.freedom < 0.5:
        return np.zeros((len(value), len(value)), bool)
    least, most, largest = _pair_bounds(residuals)
    unfinished = (stack.could_fall[:, None] + stack.could_rise).clip(0)
    sure = value[:, None] - value - unfinished - ROUNDING
    narrowest, _ = margins(1, 0, np.inf, 0, like, alpha)  # in standard errors
    ahead = sure > narrowest * np.sqrt(least, dtype=float)
    rows, rivals = np.nonzero(ahead)

    def clears(variance: Floats, skew: Any, differing: Any) -> NDArray[np.bool_]:
        below, _ = margins(variance, skew, differing, value[rows] - value[rivals], like, alpha)
        return sure[rows, rivals] > below

    def bound(variances: Singles) -> Floats:
        return variances[rows, rivals].astype(float)

    # Going through a pair's items is the slow part. So a lead that would survive the worst skew
    # and the fewest differing items is settled, and only the other pairs go on to the next step.
    close = ~clears(bound(most), -MAX_SKEW, 0)
    for seen in (_FIRST_ITEMS, None):
        rows, rivals = rows[close], rivals[close]
        differing = _by_pair(n_differing, scores[:, :seen], rows, rivals)
        skew = -(largest[rows] + largest[rivals]) / np.sqrt(bound(least)).clip(1e-100)
        close = ~clears(bound(most), skew, differing)
    # A lead that fails even in the best case is settled too. The rest get their exact moments.
    ahead[rows, rivals] = clears(bound(least), 0, differing)
    close &= ahead[rows, rivals]
    rows, rivals = rows[close], rivals[close]
    moments = _by_pair(lambda a, b: moments_of(a.astype(float) - b), residuals, rows, rivals)
    second, third = moments.reshape(-1, 2).T
    ahead[rows, rivals] = clears(second, skewness(second, third), differing[close])
    return ahead


def _pair_bounds(residuals: Singles) -> tuple[Singles, Singles, Floats]:
    """Bound the variance of each pair's difference [rows, rows] from below and from above.

    Single precision is twice as fast, so the bounds allow for its rounding and its overflow. Third
    comes a bound [rows] on a row's share in any one residual of a difference.
    """
    # What all rows share would only cost precision. Unlike a mean, a median ignores a wild row.
    centred = residuals - np.median(residuals[:: len(residuals) // 16 + 1], axis=0)
    slack = (residuals.shape[1] + 8) * _SINGLE_ROUNDING
    with np.errstate(over="ignore", invalid="ignore"):
        products = centred @ centred.T
        squares = products.diagonal()[:, None] + products.diagonal()
        variance = squares - 2 * products
        least, most = (variance - slack * squares).clip(0), variance + slack * squares
    overflowed = ~np.isfinite(most)
    least[overflowed], most[overflowed] = 0, np.inf
    largest = np.maximum(centred.max(axis=1), -centred.min(axis=1)).astype(float)
    return least, most, largest * (1 + slack)


def _by_pair(measure: Callable[[Any, Any], Any], table: Any, rows: Any, rivals: Any) -> Floats:
    """Measure pairs of a table's rows, a row with all its rivals at a time. `rows` ascends."""
    distinct, starts = np.unique(rows, return_index=True)
    groups = zip(distinct, np.split(rivals, starts)[1:], strict=True)
    found = (measure(table[row], table[others]) for row, others in groups)
    return np.concatenate([[], *found], axis=None)
