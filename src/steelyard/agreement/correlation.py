"""Compute Kendall's tau-b, Pearson's r and Spearman's rho for whole batches of benchmarks.

Every function works along the last axis of arrays that have no missing values. SciPy gives the
same values one pair at a time, which is too slow for every subset of every pair.
"""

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
