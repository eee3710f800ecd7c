"""Choosing the models to evaluate."""

import numpy as np

from steelyard.agreement.stats.ranks import Flags, Floats, midranks

ENOUGH = 10
"""The paper's least number of shared models for a correlation worth reading."""
TIERS = 5


def tiers(aggregate: Floats) -> Floats:
    """Which fifth of the aggregate each model is in, 0 for the best; NaN outside it."""
    held = ~np.isnan(aggregate)
    found = np.full(len(aggregate), np.nan)
    if held.any():
        found[held] = (midranks(-aggregate[held]) - 0.5) * TIERS // held.sum()
    return found


def pick_models(
    present: Flags, aggregate: Floats, evaluated: Flags, allowed: Flags, count: int
) -> list[int]:
    """Models of the aggregate that span its range and bring many references to `ENOUGH`.

    `present` is [references, models]. Each pick comes from a tier with the fewest models so far,
    and is the one that most helps the references still short, those nearest to enough first.
    """
    tier = tiers(aggregate)
    chosen, free = evaluated.copy(), allowed & ~evaluated & ~np.isnan(tier)
    place = np.nan_to_num(tier, nan=TIERS).astype(int)
    scored, picks = present.astype(float), []
    breadth = scored.sum(0)
    for left in range(min(count, int(free.sum())), 0, -1):
        shared = scored @ chosen
        in_reach = (shared < ENOUGH) & (shared + np.minimum(scored @ free, left) >= ENOUGH)
        gain = (in_reach * (1 + shared)) @ scored
        crowd = np.bincount(place[chosen], minlength=TIERS + 1)[place]
        pick = int(np.lexsort((-breadth, -gain, crowd, ~free))[0])
        chosen[pick], free[pick] = True, False
        picks.append(pick)
    return picks
