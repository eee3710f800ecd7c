"""Kendall's tau-b, Pearson's r and Spearman's rho, along the last axis of arrays without gaps.

A constant side gives NaN.
"""

from typing import Literal, NamedTuple

import numpy as np

from steelyard.agreement.stats import intervals, significance
from steelyard.agreement.stats.concordance import concordance
from steelyard.agreement.stats.ranks import Floats, midranks

Method = Literal["kendall", "pearson", "spearman"]


class Correlation(NamedTuple):
    value: Floats
    low: Floats
    high: Floats
    p: Floats


def coefficient(x: Floats, y: Floats, method: Method) -> Floats:
    if method == "kendall":
        return concordance(x, y).tau
    a, b = _standardised(x, method), _standardised(y, method)
    return np.clip((a * b).sum(-1), -1, 1)


def correlate(x: Floats, y: Floats, method: Method, *, permute: bool = True) -> Correlation:
    """With a 95% interval and a two-sided test of independence. Arrays are [batch, models].

    Without `permute` the p-values are SciPy's, which for a handful of models can be too small.
    """
    n = x.shape[1]
    if method == "kendall":
        counts = concordance(x, y)
        value = counts.tau
        low, high = intervals.kendall(value, n, intervals.jackknife(counts.tau_without_each()))
        p = significance.kendall(counts)
    else:
        a, b = _standardised(x, method), _standardised(y, method)
        value = np.clip((a * b).sum(-1), -1, 1)
        variance = intervals.jackknife(intervals.fisher_z(_without_each(a, b, value)))
        low, high = intervals.fisher(value, n, variance, ranked=method == "spearman")
        p = significance.student(value, n)
    if permute and method != "pearson" and n <= significance.PERMUTED_UP_TO:
        p = significance.permuted(x, y, value, kendall=method == "kendall")
    return Correlation(value, low, high, np.maximum(p, np.finfo(float).tiny))


def _standardised(values: Floats, method: Method) -> Floats:
    """Centred, and of length 1."""
    if method == "spearman":
        values = midranks(values)
    with np.errstate(invalid="ignore", divide="ignore"):
        # Measured from the first value, a constant is exactly 0 however its mean would round.
        shifted = values / 2 - values[..., :1] / 2
        shifted /= np.abs(shifted).max(-1, keepdims=True)
        shifted -= shifted.mean(-1, keepdims=True)
        return shifted / np.sqrt((shifted * shifted).sum(-1, keepdims=True))


def _without_each(a: Floats, b: Floats, value: Floats) -> Floats:
    n = a.shape[1]
    share = n / (n - 1)
    spread = (1 - share * a * a) * (1 - share * b * b)
    return (value[:, None] - share * a * b) / np.sqrt(np.where(spread > 1e-12, spread, np.nan))
