"""Which of the shared models enter a correlation, and its mean over all the ways to pick them."""

import math
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np

from steelyard.agreement.stats.correlation import Method, coefficient
from steelyard.agreement.stats.ranks import Floats, Ints

Strategy = Literal["random", "top", "middle", "bottom", "adjacent"]

DRAWS = 5000
"""Up to so many subsets are all used; of more, so many are drawn."""
CELLS = 2**16
"""How many scores are worked on at once."""


class Spread(NamedTuple):
    """A correlation over the subsets in which it is defined, [batch]."""

    mean: Floats
    sd: Floats
    defined: Ints


def window_start(strategy: Strategy, n: int, k: int) -> int:
    """For top, middle and bottom, in models sorted best first."""
    return {"top": 0, "middle": n // 2 - k // 2, "bottom": n - k}[strategy]


def windows(n: int, k: int) -> Ints:
    return np.arange(n - k + 1)[:, None] + np.arange(k)


def random_subsets(n: int, k: int, seed: int, draws: int = DRAWS) -> Ints:
    """[subsets, k]: every subset if there are at most `draws`, or else so many uniform draws."""
    if math.comb(n, k) <= draws:
        return np.array(list(combinations(range(n), k)))
    generator = np.random.default_rng([seed, n, k])
    # Floyd's sampling, for all draws at once.
    picked = np.empty((k, draws), dtype=np.int64)
    for step, last in enumerate(range(n - k, n)):
        pick = generator.integers(last + 1, size=draws)
        picked[step] = np.where((picked[:step] == pick).any(0), last, pick)
    return picked.T


def on_subsets(x: Floats, y: Floats, subsets: Ints, method: Method) -> Floats:
    """[batch, subsets] from scores [batch, models]."""
    size = max(1, CELLS // (len(x) * subsets.shape[1]))
    parts = (subsets[start : start + size] for start in range(0, len(subsets), size))
    return np.concatenate([coefficient(x[:, part], y[:, part], method) for part in parts], axis=1)


def spread(values: Floats) -> Spread:
    defined = (~np.isnan(values)).sum(1)
    with np.errstate(invalid="ignore"):
        mean = np.nansum(values, axis=1) / defined
        sd = np.sqrt(np.nansum((values - mean[:, None]) ** 2, axis=1) / defined)
    return Spread(mean, sd, defined)
