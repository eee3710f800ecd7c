"""Ranks that claim no more than the data show."""

from collections.abc import Sequence

import numpy as np

from steelyard.core.intervals import ROUNDING, leads
from steelyard.server.ranking.figures import Mean


def tied_ranks(means: Sequence[Mean], *, higher_wins: bool) -> list[int]:
    """For each, 1 + the number of others that are better.

    One is better than another if it leads in all of their estimates. Where either has none, the
    better value is enough.
    """
    values = np.array([mean.value if higher_wins else -mean.value for mean in means])
    better = values[:, None] > values + ROUNDING  # [rows, rows]
    paired = [place for place, mean in enumerate(means) if mean.estimates]
    if len(paired) > 1:
        for estimates in zip(*(means[place].estimates for place in paired), strict=False):
            higher = leads(estimates)
            better[np.ix_(paired, paired)] &= higher if higher_wins else higher.T
    return (1 + better.sum(axis=0)).tolist()
