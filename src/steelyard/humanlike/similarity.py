"""The statistics of one experiment: similarity, its floors and ceilings, effects and correlation.

Counts are arrays [..., codes], in which `Other` is the last code.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from scipy.special import rel_entr

from steelyard.core.intervals import Floats, bootstrap_means, bootstrap_sum_of_means
from steelyard.core.result import Score

DRAWS = 500
_DRAWN_COUNTS = 4_000_000  # bounds the time and memory of the redraws for a large table


def shares(counts: Floats) -> Floats:
    """Turn counts [..., codes] into proportions, which are NaN where there are no counts."""
    with np.errstate(invalid="ignore"):
        return counts / counts.sum(axis=-1, keepdims=True)


def similarity(first: Floats, second: Floats, *, keep_other: bool = True) -> Floats:
    """Compute one less the Jensen-Shannon distance in bits, or NaN where a side has no reply.

    SciPy's `jensenshannon` would take the root of a sum that rounding can leave below zero.
    """
    kept = slice(None) if keep_other else slice(-1)
    p, q = shares(first[..., kept]), shares(second[..., kept])
    middle = (p + q) / 2
    divergence = (rel_entr(p, middle) + rel_entr(q, middle)).sum(axis=-1) / (2 * np.log(2))
    return 1 - np.sqrt(divergence.clip(0, 1))


def floors(human: Floats, *, keep_other: bool) -> dict[str, float | None]:
    """Score three ways to answer without a model against people's counts [cells, codes]."""
    valid = np.arange(human.shape[1]) < human.shape[1] - 1
    most = (human == human[:, :-1].max(axis=1, keepdims=True)) & valid
    guesses = {
        "coin_flip": valid,
        "constant": shares(human if keep_other else human * valid).mean(axis=0),
        "majority": most & (most.cumsum(axis=1) == 1),
    }
    return {
        name: _defined_mean(similarity(human, guess.astype(np.float64), keep_other=keep_other))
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

    return _defined_mean(
        similarity(drawn(human, n_human), drawn(model, n_model), keep_other=keep_other)
    )


def split_half(
    trials: Sequence[tuple[int, Hashable, str]],
    cells: Sequence[Hashable],
    codes: Sequence[str],
    *,
    keep_other: bool,
    seed: int,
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
    people, places = np.array(kept).T
    rng, shape = np.random.default_rng(seed), (len(cells), len(codes))
    scores = []
    for _ in range(int(np.clip(2 * _DRAWN_COUNTS // len(kept), 2, DRAWS))):
        side = (rng.permutation(people.max() + 1) % 2)[people]
        halves = (np.bincount(places, half, shape[0] * shape[1]) for half in (side, 1 - side))
        first, second = (half.reshape(shape).astype(np.float64) for half in halves)
        scores.append(similarity(first, second, keep_other=keep_other))
    return _defined_mean(np.array(scores))


def _defined_mean(scores: Floats) -> float | None:
    defined = scores[np.isfinite(scores)]
    return float(defined.mean()) if len(defined) else None


def by_item(
    rates: Floats, items: Sequence[str], conditions: Sequence[str], wanted: Sequence[str]
) -> list[dict[str, float]]:
    """Average the cells' `rates` by item, for each of the `wanted` conditions."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for rate, item, condition in zip(rates, items, conditions, strict=True):
        if np.isfinite(rate):
            found[condition][item].append(rate)
    return [{item: sum(r) / len(r) for item, r in found[name].items()} for name in wanted]


def effect_size(first: dict[str, float], second: dict[str, float], seed: int) -> Score | None:
    """Subtract the conditions' mean rates. An item that is in both is resampled as a pair."""
    if not (first and second):
        return None
    strata = []
    for items in (first.keys() & second, first.keys() - second, second.keys() - first):
        parts = [first.get(i, 0) / len(first) - second.get(i, 0) / len(second) for i in items]
        if parts:
            strata.append(np.sort(parts) * len(parts))
    score = bootstrap_sum_of_means(strata, seed)
    return score if min(len(first), len(second)) > 1 else Score(value=score.value)


def correlation(first: Floats, second: Floats, seed: int) -> Score | None:
    """Compute Pearson's r over the cells that have both rates, or None if a side is constant."""
    both = np.isfinite(first) & np.isfinite(second)
    x, y = first[both], second[both]
    if len(x) < 3 or min(np.ptp(x), np.ptp(y)) < 1e-9:
        return None
    x, y = (x - x.mean()) / x.std(), (y - y.mean()) / y.std()
    return bootstrap_means(np.stack([x, y, x * x, y * y, x * y], axis=1), _pearson, seed=seed)[0]


def _pearson(means: Floats) -> Floats:
    x, y, xx, yy, xy = np.moveaxis(means, -1, 0)
    spread = (xx - x * x) * (yy - y * y)
    r = (xy - x * y) / np.sqrt(np.where(spread > 1e-12, spread, np.nan))
    return np.clip(r, -1, 1)[..., None]
