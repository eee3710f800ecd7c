"""Two-sided tests of whether two benchmarks are independent. SciPy loads only for Student's t."""

import math
from functools import cache, lru_cache
from itertools import permutations

import numpy as np

from steelyard.agreement.stats.concordance import Concordance
from steelyard.agreement.stats.ranks import Floats, Ints, midranks

EXACT_UP_TO = 33
"""SciPy's limit for Kendall's exact test, kept so that the p-values are the published ones."""
PERMUTED_UP_TO = 8


def kendall(counts: Concordance) -> Floats:
    """Exact for few models without ties, and otherwise normal with a correction for ties."""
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
    """The chance that a random order of n has at most 0, 1, 2, ... inversions."""
    chances = np.ones(1)
    for size in range(2, n + 1):
        chances = np.convolve(chances, np.full(size, 1 / size))
    return chances.cumsum()


def student(r: Floats, n: int) -> Floats:
    from scipy.special import betainc

    if n < 3:
        return np.where(np.isnan(r), np.nan, 1.0)
    return betainc(n / 2 - 1, 0.5, (1 - r) * (1 + r))


def permuted(x: Floats, y: Floats, value: Floats, *, kendall: bool) -> Floats:
    """The share of all orders of y that correlate as strongly, which is exact with ties too."""
    ranks_x, ranks_y = (np.sort(midranks(side), axis=1).tolist() for side in (x, y))
    p = np.full(len(value), np.nan)
    for row in np.flatnonzero(~np.isnan(value)):
        sides = sorted([tuple(ranks_x[row]), tuple(ranks_y[row])])
        sizes, tail = _null(sides[0], sides[1], kendall)
        p[row] = tail[np.searchsorted(sizes, abs(value[row]) - 1e-9)]
    return p


@lru_cache(maxsize=4096)
def _null(x: tuple[float, ...], y: tuple[float, ...], kendall: bool) -> tuple[Floats, Floats]:
    """Each size that the correlation can have, and the chance of that or more."""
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
