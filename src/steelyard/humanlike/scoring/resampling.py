"""BCa intervals for means over cells, in strata that are resampled apart."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy import stats

from steelyard.core.intervals import CONFIDENCE, Floats
from steelyard.core.result import Score

_DRAWN_VALUES = 500_000
_FEWEST_RESAMPLES, _MOST_RESAMPLES = 10_000, 50_000


def mean(values: Floats, seed: int) -> Score:
    return sum_of_means([values], seed)


def mean_of_means(strata: Sequence[Floats], seed: int) -> Score:
    return sum_of_means([values / len(strata) for values in strata], seed)


def sum_of_means(strata: Sequence[Floats], seed: int) -> Score:
    """There is no interval when no stratum holds two different values."""
    value = sum(float(values.mean()) for values in strata)
    # Sorted, so that the interval does not depend on the order of a file's rows.
    varying = [np.sort(values) - values.mean() for values in strata if np.ptp(values) > 1e-12]
    if not varying:
        return Score(value=value)
    size = sum(map(len, varying))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stats.DegenerateDataWarning)
        low, high = stats.bootstrap(
            varying,
            lambda *samples, axis: sum(sample.mean(axis=axis) for sample in samples),
            vectorized=True,
            # BCa's bounds settle slowly for a few values, where resamples are also cheap.
            n_resamples=int(np.clip(_DRAWN_VALUES // size, _FEWEST_RESAMPLES, _MOST_RESAMPLES)),
            batch=max(1, 2**20 // size),
            confidence_level=CONFIDENCE,
            method="BCa",
            rng=np.random.default_rng(seed),
        ).confidence_interval
    if not np.isfinite([low, high]).all():
        return Score(value=value)
    return Score(value=value, low=value + low, high=value + high)
