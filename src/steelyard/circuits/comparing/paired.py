"""Differences between evaluations on the same pairs, with paired intervals. No model is needed."""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from steelyard.circuits.scoring import AREAS, SIZES, areas
from steelyard.core.intervals import Floats, bootstrap_means
from steelyard.core.result import Score


class Difference(NamedTuple):
    """The second run less the first."""

    first: str
    second: str
    areas: dict[str, Score]
    faithfulness: dict[str, list[Score]]
    """For each ranking, at each size."""


def differences(values: Mapping[str, Floats], *, seed: int) -> list[Difference]:
    """For every two runs of `checks.aligned`. Each resample takes the same pairs from both."""
    found = []
    for first, second in combinations(values, 2):
        both = np.hstack([values[first], values[second]])
        scores = iter(bootstrap_means(both, _second_less_first, seed=seed))
        by_area = {name: next(scores) for name in AREAS}
        by_size = {ranking: [next(scores) for _ in SIZES] for ranking in ("cpr", "cmd")}
        found.append(Difference(first, second, by_area, by_size))
    return found


def _second_less_first(means: Floats) -> Floats:
    def scores(run: Floats) -> Floats:
        empty, full = run[..., :1], run[..., 1:2]
        faithfulness = (run[..., 2:] - empty) / (full - empty)
        return np.concatenate([areas(faithfulness), faithfulness], axis=-1)

    first, second = np.split(means, 2, axis=-1)
    return scores(second) - scores(first)
