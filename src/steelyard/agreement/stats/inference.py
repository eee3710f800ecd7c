"""Give a correlation its 95% interval over the choice of models, and its test of independence.

An interval takes the larger of two variances: the one for normally distributed scores, which is
steady with few models, and the jackknife's, which notices outliers and ties. Resampling alone
would give five models in the same order the interval [1, 1].
"""

import math
from functools import cache, lru_cache
from itertools import permutations
from typing import NamedTuple

import numpy as np

from steelyard.agreement.options import CorrelationName
from steelyard.agreement.stats.correlation import (
    Concordance,
    Floats,
    Ints,
    concordance,
    midranks,
    standardised,
)

Z = 1.959963984540054
EXACT_UP_TO = 33
"""SciPy's limit for Kendall's exact test, kept so that the p-values are the published ones."""
PERMUTED_UP_TO = 8
_PARTS, _ROUNDS = 8, 5
"""The search for an interval's end cuts its range in 8 parts 5 times, for four decimals."""


class Correlation(NamedTuple):
    """Correlations with their 95% intervals and two-sided p-values, each [batch]."""

    value: Floats
    low: Floats
    high: Floats
    p: Floats


def correlate(
    x: Floats, y: Floats, method: CorrelationName, *, permute: bool = True
) -> Correlation:
    """Correlate x with y, both [batch, models], with an interval and a test.

    Without `permute` the p-values are SciPy's, which for a handful of models can be too small.
    """
    n = x.shape[1]
    if method == "kendall":
        counts = concordance(x, y)
        value = counts.tau
        low, high = kendall_interval(value, n, jackknife(counts.tau_without_each()))
        p = kendall_p(counts)
    else:
        a, b = standardised(x, method), standardised(y, method)
        value = np.clip((a * b).sum(-1), -1, 1)
        variance = jackknife(fisher_z(_without_each(a, b, value)))
        low, high = fisher_interval(value, n, variance, ranked=method == "spearman")
        p = student_p(value, n)
    if permute and method != "pearson" and n <= PERMUTED_UP_TO:
        p = permutation_p(x, y, value, kendall=method == "kendall")
    return Correlation(value, low, high, np.maximum(p, np.finfo(float).tiny))


def _without_each(a: Floats, b: Floats, value: Floats) -> Floats:
    n = a.shape[1]
    share = n / (n - 1)
    spread = (1 - share * a * a) * (1 - share * b * b)
    return (value[:, None] - share * a * b) / np.sqrt(np.where(spread > 1e-12, spread, np.nan))


def jackknife(without_each: Floats) -> Floats:
    """Estimate a variance from an estimate's values [..., models] with each model left out."""
    n = without_each.shape[-1]
    # If one model alone keeps a side from being constant, nothing is left without it.
    return (n - 1) * np.nan_to_num(without_each).var(-1)


def kendall_interval(
    tau: Floats, n: int, variance: Floats | None = None, sets: float | Floats = 1
) -> Floats:
    """Find the ends [2, batch] of tau's interval, by inverting a normal test.

    The interval holds every true value from which `tau` lies within 1.96 of that value's standard
    deviations. With `sets`, `tau` is a mean over that many independent sets of n models.
    """
    usual = np.maximum(_normal_variance(tau, n), 1e-12)
    excess = 0 if variance is None else np.maximum(variance / usual - 1, 0)
    inside = np.stack([tau, tau])
    step = np.array([[-1.0], [1.0]]) - inside
    multiples = np.arange(1, _PARTS)[:, None, None]
    for _ in range(_ROUNDS):
        step /= _PARTS
        trial = inside + multiples * step  # [parts, 2, batch]
        normal = _normal_variance(trial, n)
        # Under independence the shape of the scores hardly matters, so the excess fades towards 0.
        faded = normal * np.clip(trial * tau / np.maximum(tau**2, 1e-12), 0, 1)
        added = excess * np.maximum(faded, np.minimum(normal, usual))
        near = (trial - tau) ** 2 <= Z**2 * (normal + added) / sets
        inside += step * (multiples * near).max(0)
    return inside


def _normal_variance(tau: Floats, n: int) -> Floats:
    """Give Esscher's variance of tau on n draws from a bivariate normal."""
    triples = 1 / 9 - (2 / np.pi * np.arcsin(np.sin(np.pi / 2 * tau) / 2)) ** 2
    return 2 * (1 - tau**2 + 2 * (n - 2) * triples) / (n * (n - 1))


def fisher_interval(
    r: Floats, n: int, variance: Floats | None = None, sets: float | Floats = 1, *, ranked: bool
) -> Floats:
    """Find the ends [2, batch] of an interval for r, or for rho if `ranked`.

    `variance` is on the scale of Fisher's z. Ranks take Bonett and Wright's variance.
    """
    if n <= 3:
        return np.full((2, len(r)), np.nan)
    normal = (1 + ranked * r**2 / 2) / (n - 3) / sets
    width = Z * np.sqrt(normal if variance is None else np.maximum(normal, variance))
    # Rho moves in steps, and half a step's allowance keeps a rho of 1 from seeming certain.
    allowance = ranked * 6 / (n**3 - n) / sets
    low = np.tanh(fisher_z(r - allowance) - width)
    high = np.tanh(fisher_z(r + allowance) + width)
    return np.stack([np.minimum(low, r), np.maximum(high, r)])


def fisher_z(r: Floats) -> Floats:
    """Apply Fisher's transformation, kept finite at -1 and 1."""
    return np.arctanh(np.clip(r, -1 + 1e-12, 1 - 1e-12))


def kendall_p(counts: Concordance) -> Floats:
    """Test tau: exactly for few models without ties, and otherwise by a normal approximation."""
    n = counts.net.shape[1]
    pairs = n * (n - 1) // 2
    net = counts.net.sum(1) // 2
    with np.errstate(invalid="ignore", divide="ignore"):
        deviates = np.abs(net) / np.sqrt(2 * _null_variance(counts))
    p = np.array([math.erfc(deviate) for deviate in deviates])
    rarer = (pairs - np.abs(net)) // 2
    untied = counts.apart_both.sum(1) == 2 * pairs
    if n <= EXACT_UP_TO:
        p[untied] = 2 * _inversions(n)[rarer[untied]]
    else:
        extreme = untied & (rarer <= 1)
        p[extreme] = 2 * n ** rarer[extreme] * math.exp(-math.lgamma(n + 1))
    return np.where(np.isnan(counts.tau), np.nan, np.minimum(p, 1))


def _null_variance(counts: Concordance) -> Floats:
    n = counts.net.shape[1]
    # A sum over groups of t ties of t f(t) is a sum over models of f(t). [2, batch, models]
    t = n - np.stack([counts.apart_x, counts.apart_y]).astype(float)
    twos, threes = (t - 1).sum(2), ((t - 1) * (t - 2)).sum(2)
    variance = (n * (n - 1) * (2 * n + 5) - ((t - 1) * (2 * t + 5)).sum((0, 2))) / 18
    variance += twos.prod(0) / (2 * n * (n - 1))
    return variance + threes.prod(0) / (9 * n * (n - 1) * max(n - 2, 1))


@cache
def _inversions(n: int) -> Floats:
    """Give the chance that a random order of n has at most 0, 1, 2, ... inversions."""
    chances = np.ones(1)
    for size in range(2, n + 1):
        chances = np.convolve(chances, np.full(size, 1 / size))
    return chances.cumsum()


def student_p(r: Floats, n: int) -> Floats:
    """Test r or rho with Student's t."""
    from scipy.special import betainc  # slow to import, and the default test needs none

    if n < 3:
        return np.where(np.isnan(r), np.nan, 1.0)
    return betainc(n / 2 - 1, 0.5, (1 - r) * (1 + r))


def permutation_p(x: Floats, y: Floats, value: Floats, *, kendall: bool) -> Floats:
    """Find the share of all orders of y that correlate as strongly. This is exact with ties."""
    ranks_x, ranks_y = (np.sort(midranks(side), axis=1).tolist() for side in (x, y))
    p = np.full(len(value), np.nan)
    for row in np.flatnonzero(~np.isnan(value)):
        sides = sorted([tuple(ranks_x[row]), tuple(ranks_y[row])])
        sizes, tail = _null(sides[0], sides[1], kendall)
        p[row] = tail[np.searchsorted(sizes, abs(value[row]) - 1e-9)]
    return p


@lru_cache(maxsize=4096)
def _null(x: tuple[float, ...], y: tuple[float, ...], kendall: bool) -> tuple[Floats, Floats]:
    """List each size that the correlation can have, and the chance of that size or more."""
    n = len(x)
    if kendall:
        first, second = np.triu_indices(n, 1)
        a, b = (np.sign(np.subtract.outer(side, side)).astype(np.int8) for side in (x, y))
        sums = (b.take(_pair_orders(n)) * a[first, second, None]).sum(0, dtype=np.int8)
        scale = math.sqrt(np.count_nonzero(a) * np.count_nonzero(b)) / 2
    else:
        a, b = (2 * np.array(side) - (n + 1) for side in (x, y))
        sums, scale = a @ b[_orders(n)], math.sqrt((a @ a) * (b @ b))
    counts = np.bincount(np.abs(sums).astype(np.int64))
    return np.arange(len(counts)) / scale, counts[::-1].cumsum()[::-1] / counts.sum()


@cache
def _orders(n: int) -> Ints:
    return np.array(list(permutations(range(n)))).T.copy()  # [n, n!]


@cache
def _pair_orders(n: int) -> Ints:
    first, second = np.triu_indices(n, 1)
    return _orders(n)[first] * n + _orders(n)[second]  # [pairs, n!]
