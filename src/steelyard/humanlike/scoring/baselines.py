"""What a score is worth: what guessing gets, and what the noise in the data allows."""

from collections.abc import Sequence

import numpy as np

from steelyard.core.intervals import Floats
from steelyard.humanlike.cells import Cell
from steelyard.humanlike.scoring.similarity import shares, similarity

DRAWS = 500
_DRAWN_COUNTS = 4_000_000


def floors(human: Floats, *, keep_other: bool) -> dict[str, float | None]:
    """Three ways to answer without a language model, against people's counts [cells, codes]."""
    valid = np.arange(human.shape[1]) < human.shape[1] - 1
    most = (human == human[:, :-1].max(axis=1, keepdims=True)) & valid
    guesses = {
        "coin_flip": valid,
        "constant": shares(human if keep_other else human * valid).mean(axis=0),
        "majority": most & (most.cumsum(axis=1) == 1),
    }
    return {
        name: _mean(similarity(human, guess.astype(np.float64), keep_other=keep_other))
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
    """The mean score when a side's replies are drawn anew, `n` [cells] from its own proportions.

    With people's counts on both sides this is the ceiling: the score of a model whose distribution
    is that of the population.
    """
    rng = np.random.default_rng(seed)
    draws = int(np.clip(_DRAWN_COUNTS // human.size, 2, DRAWS))

    def drawn(counts: Floats, n: Floats | None) -> Floats:
        if n is None:
            return counts
        size = (draws, len(counts))
        return rng.multinomial(n.astype(np.int64), shares(counts), size).astype(np.float64)

    return _mean(similarity(drawn(human, n_human), drawn(model, n_model), keep_other=keep_other))


def split_half(
    trials: Sequence[tuple[int, Cell, str]],
    cells: Sequence[Cell],
    codes: Sequence[str],
    *,
    keep_other: bool,
    seed: int,
) -> float | None:
    """The mean score of one half of the participants against the other half."""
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
    return _mean(np.array(scores))


def _mean(scores: Floats) -> float | None:
    defined = scores[np.isfinite(scores)]
    return float(defined.mean()) if len(defined) else None
