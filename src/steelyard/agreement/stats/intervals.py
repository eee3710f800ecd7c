"""95% intervals for a correlation, over the choice of models.

Each takes the larger of two variances: the one for normally distributed scores, which is steady
with few models, and the jackknife's, which notices outliers and ties. Resampling alone would give
five models in the same order the interval [1, 1].
"""

import numpy as np

from steelyard.agreement.stats.ranks import Floats

Sets = float | Floats

Z = 1.959963984540054
_PARTS, _ROUNDS = 8, 5
"""The search for an end cuts its range into so many parts so many times, for four decimals."""


def jackknife(without_each: Floats) -> Floats:
    """The variance of an estimate from its values [..., models] with one model left out."""
    n = without_each.shape[-1]
    # If one model alone keeps a side from being constant, nothing is left without it.
    return (n - 1) * np.nan_to_num(without_each).var(-1)


def kendall(tau: Floats, n: int, variance: Floats | None = None, sets: Sets = 1) -> Floats:
    """[2, batch]: every true value from which `tau` lies within 1.96 of that value's deviations.

    `sets` is for a mean over so many independent sets of n models.
    """
    usual = np.maximum(_normal_variance(tau, n), 1e-12)
    excess = 0 if variance is None else np.maximum(variance / usual - 1, 0)
    inside = np.stack([tau, tau])
    step = np.array([[-1.0], [1.0]]) - inside
    multiples = np.arange(1, _PARTS)[:, None, None]
    for _ in range(_ROUNDS):
        step /= _PARTS
        trial = inside + multiples * step  # [parts, 2, batch]
        normal = _normal_variance(trial, n)
        # Under independence the shape of the scores hardly matters, so the excess fades towards 0.
        faded = normal * np.clip(trial * tau / np.maximum(tau**2, 1e-12), 0, 1)
        added = excess * np.maximum(faded, np.minimum(normal, usual))
        near = (trial - tau) ** 2 <= Z**2 * (normal + added) / sets
        inside += step * (multiples * near).max(0)
    return inside


def _normal_variance(tau: Floats, n: int) -> Floats:
    """Esscher's variance of tau on n draws from a bivariate normal."""
    triples = 1 / 9 - (2 / np.pi * np.arcsin(np.sin(np.pi / 2 * tau) / 2)) ** 2
    return 2 * (1 - tau**2 + 2 * (n - 2) * triples) / (n * (n - 1))


def fisher(
    r: Floats, n: int, variance: Floats | None = None, sets: Sets = 1, *, ranked: bool
) -> Floats:
    """[2, batch], on Fisher's scale, as `variance` is. Ranks take Bonett and Wright's variance."""
    if n <= 3:
        return np.full((2, len(r)), np.nan)
    normal = (1 + ranked * r**2 / 2) / (n - 3) / sets
    width = Z * np.sqrt(normal if variance is None else np.maximum(normal, variance))
    # Rho moves in steps, and half a step's allowance keeps a rho of 1 from seeming certain.
    allowance = ranked * 6 / (n**3 - n) / sets
    low = np.tanh(fisher_z(r - allowance) - width)
    high = np.tanh(fisher_z(r + allowance) + width)
    return np.stack([np.minimum(low, r), np.maximum(high, r)])


def fisher_z(r: Floats) -> Floats:
    return np.arctanh(np.clip(r, -1 + 1e-12, 1 - 1e-12))
