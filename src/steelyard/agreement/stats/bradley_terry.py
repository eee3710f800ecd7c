"""Fit Bradley-Terry strengths s, by which model i beats j with the chance sigmoid(s[i] - s[j]).

Every two of a benchmark's N models play one game of weight 1 / (N - 1), so a model's weighted wins
are the sum of its win rates, and nothing else about the scores matters. The fit maximises the log
likelihood less RIDGE / 2 times the squared strengths, by Newton's method with conjugate gradients.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import NDArray

from steelyard.agreement.stats.correlation import Floats, Mask

RIDGE = 0.01
FEW_MODELS = 500
"""Up to this many models, a table of every two of them is small and is the quickest way."""
_LAST_STEP = 1e-7
_STEPS = 200

_Array = NDArray[np.floating[Any]]
Product = Callable[[Floats], Floats]
Games = Callable[[Floats], tuple[Floats, Product]]
"""Maps strengths to expected wins, and to a function that multiplies by the games' variances."""


def fit(present: Mask, wins: Floats, start: Floats) -> Floats:
    """Fit the strengths [models] to each model's `wins`, in which a tie counts half.

    `present` [benchmarks, models] says which models a benchmark scores; `start` is a first guess.
    """
    plays = present / np.sqrt(present.sum(1, keepdims=True) - 1)
    games = _tabulated(plays) if len(wins) <= FEW_MODELS else _interpolated(plays)
    # The sums include each model's game against itself, which is a draw.
    wins = wins + (plays * plays).sum(0) / 2
    strengths = start.copy()
    for _ in range(_STEPS):
        expected, coupling = games(strengths)
        step = _newton_step(coupling, wins - expected - RIDGE * strengths)
        reach = float(np.ptp(step))
        # This much of a step is sure to raise a logistic likelihood.
        strengths += step * (math.log1p(reach) / reach if reach > 0.1 else 1)
        if np.abs(step).max() < _LAST_STEP:
            # Adding a constant changes no game, so the ridge centres the strengths.
            return strengths - strengths.mean()
    raise ArithmeticError("The Bradley-Terry fit did not converge.")


def _newton_step(coupling: Product, gradient: Floats) -> Floats:
    diagonal = coupling(np.ones_like(gradient)) + RIDGE
    step, residual = np.zeros_like(gradient), gradient.copy()
    direction = residual / diagonal
    size, error = residual @ direction, np.abs(direction).max()
    # Far from the answer a rough step will do.
    enough = max(error * np.clip(error, 1e-4, 0.1), 1e-13)
    for _ in range(10 * len(gradient)):
        if error <= enough:
            break
        curved = diagonal * direction - coupling(direction)
        length = size / (direction @ curved)
        step += length * direction
        residual -= length * curved
        scaled = residual / diagonal
        previous, size, error = size, residual @ scaled, np.abs(scaled).max()
        direction = scaled + size / previous * direction
    return step


def _tabulated(plays: Floats) -> Games:
    weights = plays.T @ plays  # [models, models]
    totals, shares = np.empty((2, *weights.shape))

    def games(strengths: Floats) -> tuple[Floats, Product]:
        odds = np.exp(strengths)
        np.add(odds[:, None], odds, out=totals)
        expected = odds * np.divide(weights, totals, out=shares).sum(1)
        np.divide(shares, totals, out=shares)
        return expected, lambda v: odds * (shares @ (odds * v))

    return games


def _interpolated(plays: Floats) -> Games:
    """Give the expected wins to rounding error, in time and memory linear in the models.

    The sigmoid is smooth, so over the range of the strengths it is a short Chebyshev series in
    each of its two arguments.
    """
    rough_plays = plays.astype(np.float32)

    def games(strengths: Floats) -> tuple[Floats, Product]:
        centre, half = (strengths.max() + strengths.min()) / 2, max(np.ptp(strengths) / 2, 1)
        # The sigmoid's poles lie pi from the real line, which sets how fast the terms shrink.
        terms = math.ceil(30 / math.asinh(math.pi / half))
        nodes = chebyshev.chebpts1(terms)
        to_series = np.linalg.inv(chebyshev.chebvander(nodes, terms - 1))
        basis = chebyshev.chebvander((strengths - centre) / half, terms - 1).T  # [terms, models]
        chances = 1 / (1 + np.exp(half * (nodes - nodes[:, None])))
        wins, variances = (to_series @ f @ to_series.T for f in (chances, chances * (1 - chances)))
        # The variances only steer the steps, so five digits of them are plenty.
        few = math.ceil(terms * 0.45)
        short, rough = (part.astype(np.float32) for part in (variances[:few, :few], basis[:few]))
        return (
            _against_all(wins, basis, basis, plays),
            lambda v: _against_all(short, rough, rough * v.astype(np.float32), rough_plays),
        )

    return games


def _against_all(series: _Array, basis: _Array, rivals: _Array, plays: _Array) -> Floats:
    return np.einsum("tm,tm->m", basis, series @ (rivals @ plays.T) @ plays).astype(float)
