"""Where a benchmark's agreement stands among its peers'."""

from typing import NamedTuple

import numpy as np

from steelyard.agreement.stats.ranks import Floats

THRESHOLD = -1.0
"""The paper calls a benchmark in agreement when its z-score is above this."""


class Peers(NamedTuple):
    mean: float
    sd: float

    def z(self, value: float) -> float:
        return (value - self.mean) / self.sd

    @property
    def cut(self) -> float:
        """The correlation at which the verdict changes."""
        return self.mean + THRESHOLD * self.sd


def peers(values: Floats, weights: Floats | None = None) -> Peers | None:
    """None where z-scores mean nothing: with under two values, or all of them equal."""
    if len(values) < 2 or np.ptp(values) < 1e-12:
        return None
    variance = np.cov(values, aweights=weights)
    return Peers(float(np.average(values, weights=weights)), float(np.sqrt(variance)))
