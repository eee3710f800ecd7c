"""How alike two distributions of codes are, and the floors and ceilings of that similarity.

The functions take counts [..., cells, codes], in which `Other` is the last code.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
from scipy.special import rel_entr

from steelyard.core.intervals import Floats

DRAWS = 500
_DRAWN_COUNTS = 4_000_000  # bounds the time and memory of the redraws for a large table

Scales = Sequence[tuple[int, ...]]
"""For each cell, the places among the codes of its rating scale's points, in order. A cell whose
answers have no order has none. Without any entry, no cell is a scale."""


def places(scales: Iterable[Sequence[str]], codes: Sequence[str]) -> Scales:
    """Turn each cell's scale from codes into their places."""
    return [tuple(map(codes.index, scale)) for scale in scales]


def shares(counts: Floats) -> Floats:
    """Turn counts [..., codes] into proportions, which are NaN where there are no counts."""
    with np.errstate(invalid="ignore"):
        return counts / counts.sum(axis=-1, keepdims=True)


def similarity(
    first: Floats, second: Floats, *, keep_other: bool = True, scales: Scales = ()
) -> Floats:
    """Compute one less the Jensen-Shannon distance in bits, or NaN where a side has no reply.

    SciPy's `jensenshannon` would take the root of a sum that rounding can leave below zero.
    """
    kept = slice(None) if keep_other else slice(-1)

    def unordered(one: Floats, other: Floats) -> Floats:
        p, q = shares(one[..., kept]), shares(other[..., kept])
        middle = (p + q) / 2
        divergence = (rel_entr(p, middle) + rel_entr(q, middle)).sum(axis=-1) / (2 * np.log(2))
        return 1 - np.sqrt(divergence.clip(0, 1))

    return over_cuts(unordered, scales, first, second)


def over_cuts(score: Callable[..., Floats], scales: Scales, *counts: Floats) -> Floats:
    """Score each cell's `counts`. A rating scale gets the mean over its cuts.

    A cut between two neighbouring points makes a question with two answers: below it or above it.
    The further apart two ratings are, the more cuts they disagree on. Codes that are not on the
    scale, such as `Other`, stay as they are.
    """
    if not any(scales):
        return score(*counts)
    arrays = np.broadcast_arrays(*counts)
    found, alone = np.empty(arrays[0].shape[:-1]), np.eye(arrays[0].shape[-1])
    groups = defaultdict(list)
    for row, scale in enumerate(scales):
        groups[scale].append(row)
    for scale, rows in groups.items():
        points, rest = alone[list(scale)], np.delete(alone, list(scale), axis=0)
        cuts = [  # each is [answers, codes]
            np.vstack([points[:at].sum(axis=0), points[at:].sum(axis=0), rest])
            for at in range(1, len(scale))
        ]
        parts = [array[..., rows, :] for array in arrays]
        scores = [score(*(part @ cut.T for part in parts)) for cut in cuts or [alone]]
        found[..., rows] = np.mean(scores, axis=0)
    return found


def floors(human: Floats, *, keep_other: bool, scales: Scales = ()) -> dict[str, float | None]:
    """Score three ways to answer without a model against people's counts [cells, codes]."""
    codes = np.arange(human.shape[1])
    valid = codes < codes[-1]
    most = (human == human[:, :-1].max(axis=1, keepdims=True)) & valid
    guesses = {
        "coin_flip": np.array([np.isin(codes, one) if one else valid for one in scales or [()]]),
        "constant": shares(human if keep_other else human * valid).mean(axis=0),
        "majority": most & (most.cumsum(axis=1) == 1),
    }
    return {
        name: _defined_mean(
            similarity(human, guess.astype(np.float64), keep_other=keep_other, scales=scales)
        )
        for name, guess in guesses.items()
    }


def redrawn(
    human: Floats,
    model: Floats,
    n_human: Floats | None,
    n_model: Floats | None,
    *,
    keep_other: bool,
    seed: int,
    scales: Scales = (),
) -> float | None:
    """Average the score over redraws of `n` [cells] replies from each side's own proportions.

    A side whose `n` is None is kept as it is. With people's counts on both sides this is the
    ceiling: the score of a model whose distribution is that of the population.
    """
    rng = np.random.default_rng(seed)
    draws = int(np.clip(_DRAWN_COUNTS // human.size, 2, DRAWS))

    def drawn(counts: Floats, n: Floats | None) -> Floats:
        if n is None:
            return counts
        size = (draws, len(counts))
        return rng.multinomial(n.astype(np.int64), shares(counts), size).astype(np.float64)

    sides = drawn(human, n_human), drawn(model, n_model)
    return _defined_mean(similarity(*sides, keep_other=keep_other, scales=scales))


def split_half(
    trials: Sequence[tuple[int, Hashable, str]],
    cells: Sequence[Hashable],
    codes: Sequence[str],
    *,
    keep_other: bool,
    seed: int,
    scales: Scales = (),
) -> float | None:
    """Average the score of a random half of the participants against the other half."""
    rows = {cell: row for row, cell in enumerate(cells)}
    kept = [
        (who, rows[cell] * len(codes) + codes.index(code))
        for who, cell, code in trials
        if cell in rows
    ]
    if not kept:
        return None
    people, slots = np.array(kept).T
    rng, shape = np.random.default_rng(seed), (len(cells), len(codes))
    scores = []
    for _ in range(int(np.clip(2 * _DRAWN_COUNTS // len(kept), 2, DRAWS))):
        side = (rng.permutation(people.max() + 1) % 2)[people]
        halves = (np.bincount(slots, half, shape[0] * shape[1]) for half in (side, 1 - side))
        first, second = (half.reshape(shape).astype(np.float64) for half in halves)
        scores.append(similarity(first, second, keep_other=keep_other, scales=scales))
    return _defined_mean(np.array(scores))


def _defined_mean(scores: Floats) -> float | None:
    defined = scores[np.isfinite(scores)]
    return float(defined.mean()) if len(defined) else None
