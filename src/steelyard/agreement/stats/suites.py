"""What a table says of itself: how much its benchmarks differ, and which models they tell apart."""

import math

import numpy as np

from steelyard.agreement.stats.intervals import Z, jackknife
from steelyard.agreement.stats.ranks import Floats, midranks
from steelyard.core.result import Score

_GROUPS = 20


def diversity(scores: Floats) -> Score | None:
    """1 - Kendall's W of scores [benchmarks, models] without gaps: 0 if all rank alike.

    The interval is a jackknife's, over groups of models where there are many.
    """
    n = scores.shape[1]
    value = _discord(scores)
    if math.isnan(value):
        return None
    if value < 1e-12:
        return Score(value=0)
    groups = min(n, _GROUPS)
    group = np.arange(n) % groups
    without = np.array([_discord(scores[:, group != left]) for left in range(groups)])
    # The usual expansion of Student's quantile, which spares the import of SciPy.
    quantile = Z + (Z**3 + Z) / (4 * (groups - 1)) + 2.82 / (groups - 1) ** 2
    factor = math.exp(min(quantile * math.sqrt(jackknife(without)) / value, 50))
    return Score(value=value, low=value / factor, high=min(value * factor, 1))


def _discord(scores: Floats) -> float:
    ranks = midranks(scores) - (scores.shape[1] + 1) / 2
    # Without ties this is t^2 (n^3 - n) / 12; with them, it is the usual correction.
    most = len(scores) * float((ranks**2).sum())
    return 1 - float((ranks.sum(0) ** 2).sum()) / most if most else math.nan


def separability(scores: Floats, errors: Floats) -> Score:
    """The share of pairs of models whose 95% intervals do not overlap (Arena-Hard's measure)."""
    n = len(scores)
    low, high = scores - Z * errors, scores + Z * errors
    apart = np.searchsorted(np.sort(high), low) + n - np.searchsorted(np.sort(low), high, "right")
    share = float(apart.sum()) / (n * (n - 1))
    variance = float(jackknife((apart.sum() - 2 * apart) / max((n - 1) * (n - 2), 1)))
    # Wilson's interval, on as many independent pairs as would vary this much.
    pairs = min(share * (1 - share) / variance, n * (n - 1) / 2) if variance > 1e-15 else n / 2
    centre = (share + Z**2 / (2 * pairs)) / (1 + Z**2 / pairs)
    width = Z * math.sqrt(share * (1 - share) / pairs + (Z / pairs) ** 2 / 4) / (1 + Z**2 / pairs)
    return Score(
        value=share, low=min(max(centre - width, 0), share), high=max(min(centre + width, 1), share)
    )
