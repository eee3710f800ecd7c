"""Differences between evaluations on the same pairs, with paired intervals. No model is needed."""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from steelyard.circuits.scoring import AREAS, SIZES, areas
from steelyard.core.intervals import Estimate, Floats, Keys, difference
from steelyard.core.result import Score


class Difference(NamedTuple):
    """The second run less the first."""

    first: str
    second: str
    areas: dict[str, Score]
    faithfulness: dict[str, list[Score]]
    """For each ranking, at each size."""


def estimates(values: Floats, keys: Keys) -> list[Estimate]:
    """The four `AREAS`, then the faithfulness at each size under each ranking, pair by pair.

    `values` [pairs, 2 + 2 x sizes] is the metric: of the empty circuit, the full model, and both
    rankings.
    """

    def scores(means: Floats) -> Floats:
        empty, full = means[..., :1], means[..., 1:2]
        faithfulness = (means[..., 2:] - empty) / (full - empty)
        return np.concatenate([areas(faithfulness), faithfulness], axis=-1)

    return Estimate.of_statistic(values, scores, keys)


def differences(values: Mapping[str, Floats]) -> list[Difference]:
    """For every two runs of `checks.aligned`."""
    by_pair = {name: estimates(table, np.arange(len(table))) for name, table in values.items()}
    found = []
    for first, second in combinations(values, 2):
        scores = map(difference, by_pair[first], by_pair[second])
        by_area = {name: next(scores) for name in AREAS}
        by_size = {ranking: [next(scores) for _ in SIZES] for ranking in ("cpr", "cmd")}
        found.append(Difference(first, second, by_area, by_size))
    return found
