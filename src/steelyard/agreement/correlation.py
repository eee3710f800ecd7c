"""Correlate whole batches of benchmarks, with 95% intervals and tests of independence.

Kendall's tau-b, Pearson's r and Spearman's rho work along the last axis of arrays that have no
missing values. SciPy gives the same values one pair at a time, which is too slow for every subset
of every pair.
"""

import math
from functools import cache, lru_cache
from itertools import chain, permutations
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.agreement.options import CorrelationName

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

COMPARED_UP_TO = 64
"""Up to this many models, comparing every two of them is quicker than sorting."""
_BLOCK = 64


def runs(ordered: NDArray[Any]) -> tuple[Ints, Ints]:
    """Find where the run of equals around each sorted value starts, and how long it is."""
    flat = ordered.reshape(-1)
    n = ordered.shape[-1]
    opens = np.ones(flat.size, dtype=bool)
    opens[1:] = flat[1:] != flat[:-1]
    opens[::n] = True
    starts = np.flatnonzero(opens)
    lengths = np.diff(starts, append=flat.size)
    return (
        np.repeat(starts % n, lengths).reshape(ordered.shape),
        np.repeat(lengths, lengths).reshape(ordered.shape),
    )


def _placings(values: NDArray[Any]) -> tuple[Ints, Ints]:
    """Count, for each value, those below it and those equal to it, itself included."""
    order = np.argsort(values, axis=-1)
    start, length = runs(np.take_along_axis(values, order, axis=-1))
    return _unsort(start, order), _unsort(length, order)


def midranks(values: Floats) -> Floats:
    """Rank values from 1 for the lowest. Equal values share the mean of their ranks."""
    below, equal = _placings(values)
    return below + (equal + 1) / 2


def _unsort(values: Ints, order: Ints) -> Ints:
    """Put sorted values back where they were before `order` sorted them."""
    restored = np.empty_like(values)
    np.put_along_axis(restored, order, values, axis=-1)
    return restored


class Concordance(NamedTuple):
    """The counts that Kendall's tau is made of. Each is [..., models], over a model's partners."""

    net: Ints
    """Concordant partners less discordant ones."""
    apart_x: Ints
    """Partners with another score in x."""
    apart_y: Ints
    apart_both: Ints

    @property
    def tau(self) -> Floats:
        """Kendall's tau-b of all the models."""
        return _tau_b(self.net.sum(-1), self.apart_x.sum(-1), self.apart_y.sum(-1))

    def tau_without_each(self) -> Floats:
        """Compute tau-b with each model left out in turn, [..., models]."""
        return _tau_b(*(count.sum(-1, keepdims=True) - 2 * count for count in self[:3]))


def _tau_b(net: Ints, apart_x: Ints, apart_y: Ints) -> Floats:
    with np.errstate(invalid="ignore"):
        return net / np.sqrt(apart_x.astype(float) * apart_y)


def concordance(x: Floats, y: Floats) -> Concordance:
    """Count each model's concordant, discordant and tied partners."""
    if x.shape[-1] <= COMPARED_UP_TO:
        return _by_comparing(x, y)
    counts = _by_sorting(x.reshape(-1, x.shape[-1]), y.reshape(-1, x.shape[-1]))
    return Concordance(*(count.reshape(x.shape) for count in counts))


def _by_comparing(x: Floats, y: Floats) -> Concordance:
    # Models come first, so that the inner loops run along the batch, which is the long axis.
    sign_x, sign_y = (_signs(np.ascontiguousarray(np.moveaxis(v, -1, 0))) for v in (x, y))
    agree = sign_x * sign_y  # [models, models, ...]
    terms = (agree, sign_x * sign_x, sign_y * sign_y, agree * agree)
    sums = (term.sum(0, dtype=np.int8) for term in terms)
    return Concordance(*(np.moveaxis(total.astype(np.int64), 0, -1) for total in sums))


def _signs(values: Floats) -> NDArray[np.int8]:
    above = (values[:, None] > values[None]).view(np.int8)
    return above - above.swapaxes(0, 1)


def _by_sorting(x: Floats, y: Floats) -> Concordance:
    """Count without holding every pair of models in memory. Arrays are [batch, models]."""
    n = x.shape[1]
    (below_x, equal_x), (below_y, equal_y) = _placings(x), _placings(y)
    # With each side's ties broken by the other, the inversions are the discordant pairs.
    joint = below_x * n + below_y
    order = np.argsort(joint, axis=1)
    equal_both = _unsort(runs(np.take_along_axis(joint, order, axis=1))[1], order)
    place = np.broadcast_to(np.arange(n), x.shape)
    by_y = np.argsort(np.take_along_axis(below_y, order, axis=1) * n + place, axis=1)
    rank = _unsort(place.copy(), by_y)
    discordant = _unsort(place + rank - 2 * _earlier_and_lower(rank, by_y), order)
    apart_both = n - equal_x - equal_y + equal_both
    return Concordance(apart_both - 2 * discordant, n - equal_x, n - equal_y, apart_both)


def _earlier_and_lower(rank: Ints, by_rank: Ints) -> Ints:
    """Count, for each place in a permutation, the earlier places that hold a lower rank.

    Places and ranks are cut into blocks. Whole blocks are counted from a running total, which
    leaves the entries that share a block of places or a block of ranks.
    """
    batch, n = rank.shape
    blocks = -(-n // _BLOCK) + 1
    rows = np.arange(batch)[:, None] * blocks + np.arange(n) // _BLOCK
    cell = rows * blocks + rank // _BLOCK
    grid = np.bincount((cell + blocks + 1).reshape(-1), minlength=batch * blocks**2)
    whole = grid.reshape(batch, blocks, blocks).cumsum(1).cumsum(2).reshape(-1)[cell]
    same_ranks = np.take_along_axis(_lower_in_block(by_rank // _BLOCK), rank, axis=1)
    return whole + _lower_in_block(rank) + same_ranks


def _lower_in_block(values: Ints) -> NDArray[Any]:
    batch, n = values.shape
    padded = np.pad(values.astype(np.min_scalar_type(n)), ((0, 0), (0, -n % _BLOCK)))
    columns = padded.reshape(-1, _BLOCK).T.copy()  # [place in block, blocks]
    counts = np.zeros(columns.shape, dtype=np.int8)
    for place in range(_BLOCK - 1):
        counts[place + 1 :] += (columns[place] < columns[place + 1 :]).view(np.int8)
    return counts.T.reshape(batch, -1)[:, :n]


def subset_variance(counts: Concordance, k: int) -> Floats:
    """Compute the variance of tau-a over all subsets of k models, without drawing any.

    Two pairs of models involve two, three or four models, and a subset holds r given models
    with a chance that depends on r alone.
    """
    n = counts.net.shape[-1]
    total = counts.net.sum(-1) / 2
    same = counts.apart_both.sum(-1) / 2
    touching = (counts.net.astype(float) ** 2).sum(-1) - 2 * same
    disjoint = total**2 - same - touching
    held = np.cumprod([max(k - r, 0) / max(n - r, 1) for r in range(4)])
    square = (held[1] * same + held[2] * touching + held[3] * disjoint) / (k * (k - 1) / 2) ** 2
    return np.maximum(square - (total / (n * (n - 1) / 2)) ** 2, 0)


def coefficient(x: Floats, y: Floats, method: CorrelationName) -> Floats:
    """Correlate x with y. The result is NaN where either is constant."""
    if method == "kendall":
        return concordance(x, y).tau
    a, b = standardised(x, method), standardised(y, method)
    return np.clip((a * b).sum(-1), -1, 1)


def standardised(values: Floats, method: CorrelationName) -> Floats:
    """Centre values, or their ranks for Spearman's rho, and scale them to a length of 1."""
    if method == "spearman":
        values = midranks(values)
    with np.errstate(invalid="ignore", divide="ignore"):
        # Measured from the first value, a constant is exactly 0 however its mean would round.
        shifted = values / 2 - values[..., :1] / 2
        shifted /= np.abs(shifted).max(-1, keepdims=True)
        shifted -= shifted.mean(-1, keepdims=True)
        return shifted / np.sqrt((shifted * shifted).sum(-1, keepdims=True))


# An interval takes the larger of two variances: the one for normally distributed scores, which is
# steady with few models, and the jackknife's, which notices outliers and ties. Resampling alone
# would give five models in the same order the interval [1, 1].

Z, ONE_SIDED_Z = 1.959963984540054, 1.6448536269514722
_REACH = np.array([[-Z], [Z], [-ONE_SIDED_Z], [ONE_SIDED_Z]])
"""How many standard deviations lie between a value and each of its four ends: those of the 95%
interval, and the bounds that it is above, or below, with 95% confidence."""
EXACT_UP_TO = 33
"""SciPy's limit for Kendall's exact test, kept so that the p-values are the published ones."""
PERMUTED_UP_TO = 8
_PARTS, _ROUNDS = 8, 5
"""The search for an interval's end cuts its range in 8 parts 5 times, for four decimals."""


class Correlation(NamedTuple):
    """Correlations with their four ends and two-sided p-values, each [batch]."""

    value: Floats
    low: Floats
    high: Floats
    at_least: Floats
    at_most: Floats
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
        ends = kendall_interval(value, n, jackknife(counts.tau_without_each()))
        p = kendall_p(counts)
    else:
        a, b = standardised(x, method), standardised(y, method)
        value = np.clip((a * b).sum(-1), -1, 1)
        variance = jackknife(fisher_z(_without_each(a, b, value)))
        ends = fisher_interval(value, n, variance, ranked=method == "spearman")
        p = student_p(value, n)
    if permute and method != "pearson" and n <= PERMUTED_UP_TO:
        # Without ties, Kendall's p is exact already.
        rows = (counts.apart_both < n - 1).any(1) if method == "kendall" else slice(None)
        p[rows] = permutation_p(x[rows], y[rows], value[rows], kendall=method == "kendall")
    return Correlation._make([value, *ends, np.maximum(p, np.finfo(float).tiny)])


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
    tau: Floats, n: int | Ints, variance: Floats | None = None, sets: float | Floats = 1
) -> Floats:
    """Find the ends [4, batch] of tau's intervals, by inverting a normal test.

    An interval holds every true value from which `tau` lies within reach, in that value's standard
    deviations. With `sets`, `tau` is a mean over that many independent sets of n models.
    """
    usual = np.maximum(_normal_variance(tau, n), 1e-12)
    excess = 0 if variance is None else np.maximum(variance / usual - 1, 0)
    inside = np.tile(tau, (len(_REACH), 1))
    step = np.sign(_REACH) - inside
    multiples = np.arange(1, _PARTS)[:, None, None]
    for _ in range(_ROUNDS):
        step /= _PARTS
        trial = inside + multiples * step  # [parts, 4, batch]
        normal = _normal_variance(trial, n)
        # Under independence the shape of the scores hardly matters, so the excess fades towards 0.
        faded = normal * np.clip(trial * tau / np.maximum(tau**2, 1e-12), 0, 1)
        added = excess * np.maximum(faded, np.minimum(normal, usual))
        near = (trial - tau) ** 2 <= _REACH**2 * (normal + added) / sets
        inside += step * (multiples * near).max(0)
    return inside


def _normal_variance(tau: Floats, n: int | Ints) -> Floats:
    """Give Esscher's variance of tau on n draws from a bivariate normal."""
    triples = 1 / 9 - (2 / np.pi * np.arcsin(np.sin(np.pi / 2 * tau) / 2)) ** 2
    return 2 * (1 - tau**2 + 2 * (n - 2) * triples) / (n * (n - 1))


def fisher_interval(
    r: Floats,
    n: int | Ints,
    variance: Floats | None = None,
    sets: float | Floats = 1,
    *,
    ranked: bool,
) -> Floats:
    """Find the ends [4, batch] of the intervals for r, or for rho if `ranked`.

    `variance` is on the scale of Fisher's z. Ranks take Bonett and Wright's variance.
    """
    if np.min(n) <= 3:
        return np.full((len(_REACH), len(r)), np.nan)
    normal = (1 + ranked * r**2 / 2) / (n - 3) / sets
    width = _REACH * np.sqrt(normal if variance is None else np.maximum(normal, variance))
    # Rho moves in steps, and half a step's allowance keeps a rho of 1 from seeming certain.
    allowance = ranked * 6 / (n**3 - n) / sets
    ends = np.tanh(fisher_z(r + np.sign(_REACH) * allowance) + width)
    return np.where(_REACH < 0, np.minimum(ends, r), np.maximum(ends, r))


def usual_interval(value: float, sizes: Ints, method: CorrelationName) -> Floats:
    """Give the ends [4, sizes] that a correlation would have on so many normal scores."""
    values = np.full(len(sizes), value)
    if method == "kendall":
        return kendall_interval(values, sizes)
    return fisher_interval(values, sizes, ranked=method == "spearman")


def stretch(n_tests: int) -> float:
    """Give the factor by which Bonferroni's correction lengthens a 95% interval."""
    return NormalDist().inv_cdf(1 - 0.025 / n_tests) / Z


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
    if not len(value):
        return value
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
    orders = np.fromiter(chain.from_iterable(permutations(range(n))), np.int64)
    return orders.reshape(-1, n).T.copy()  # [n, n!]


@cache
def _pair_orders(n: int) -> Ints:
    first, second = np.triu_indices(n, 1)
    return _orders(n)[first] * n + _orders(n)[second]  # [pairs, n!]
