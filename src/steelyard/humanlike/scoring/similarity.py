"""How close two distributions of codes are. `Other` is the last entry of the last axis."""

import numpy as np
from scipy.special import rel_entr

from steelyard.core.intervals import Floats


def shares(counts: Floats) -> Floats:
    """Counts [..., codes] as proportions; NaN where there are none."""
    with np.errstate(invalid="ignore"):
        return counts / counts.sum(axis=-1, keepdims=True)


def similarity(first: Floats, second: Floats, *, keep_other: bool = True) -> Floats:
    """One less the Jensen-Shannon distance in bits; NaN where a side has no reply that counts.

    SciPy's `jensenshannon` takes the root of a sum that rounding can leave below zero.
    """
    kept = slice(None) if keep_other else slice(-1)
    p, q = shares(first[..., kept]), shares(second[..., kept])
    middle = (p + q) / 2
    divergence = (rel_entr(p, middle) + rel_entr(q, middle)).sum(axis=-1) / (2 * np.log(2))
    return 1 - np.sqrt(divergence.clip(0, 1))
