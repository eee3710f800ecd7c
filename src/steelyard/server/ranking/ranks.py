"""Ranks that claim no more than the data show."""

from collections.abc import Sequence

import numpy as np

from steelyard.server.ranking.figures import TAIL, Estimate

_SAME = 1e-12
"""Averages of the same numbers in another order may differ by this much."""


def tied_ranks(estimates: Sequence[Estimate], *, higher_wins: bool) -> list[int]:
    """For each, 1 + the number of others that are better.

    One is better than another if the 95% interval of their paired difference leaves out zero.
    Where either has no draws, the better value is enough.
    """
    sign = 1 if higher_wins else -1
    values = sign * np.array([estimate.value for estimate in estimates])
    order = np.argsort(-values, kind="stable")
    ranks = 1 + np.searchsorted(-values[order], -values - _SAME)

    drawn = {place: d for place in order if (d := estimates[place].draws) is not None}
    if drawn:
        places = np.array(list(drawn))
        draws = sign * np.stack(list(drawn.values()))  # [rows, draws], best row first
        lowest, allowed = draws.min(axis=1), int(TAIL * draws.shape[1])
        for place, own in zip(places, draws, strict=True):
            close = (values[places] > values[place] + _SAME) & (lowest <= own.max())
            upsets = (draws[close] <= own).sum(axis=1, dtype=np.int32)
            ranks[place] -= (upsets > allowed).sum()
    return ranks.tolist()
