"""Bootstrap draws that pair up across the rows of a board."""

import hashlib
import json
from collections.abc import Callable, Sequence

import numpy as np

from steelyard.core.board import DRAWS
from steelyard.core.intervals import Floats

_BLOCK = 50
"""Draws at a time, which bounds the memory that a large split takes."""


def items_hash(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def resampled_means(values: Floats, items: str) -> Floats:
    """[DRAWS, columns] of `values` [items, columns], which every Result must order alike."""
    n, generator = len(values), np.random.default_rng(int(items, 16))
    counts = (generator.multinomial(n, np.full(n, 1 / n), _BLOCK) for _ in range(DRAWS // _BLOCK))
    return np.vstack([block @ values / n for block in counts])


def paired_draws(
    values: Floats, statistic: Callable[[Floats], Floats], keys: Sequence[str]
) -> list[float] | None:
    """A function of the column means on each resample; None if one of them leaves it undefined.

    This is the Poisson bootstrap, and how often an item is drawn follows from its hexadecimal key
    alone. So two columns that keep different parts of the same rows are resampled together, as the
    interval of their average needs.
    """
    if len(values) < 2:
        return None
    counts = np.array([np.random.default_rng(int(key, 16)).poisson(1, DRAWS) for key in keys]).T
    counts[~counts.any(axis=1)] = 1
    with np.errstate(divide="ignore", invalid="ignore"):
        return usable(statistic(counts @ values / counts.sum(axis=1, keepdims=True)))


def usable(draws: Floats) -> list[float] | None:
    return draws.tolist() if np.isfinite(draws).all() else None
