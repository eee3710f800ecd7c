"""Merge benchmarks into one ranking of models, by mean win rate or by Bradley-Terry."""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from numpy.typing import NDArray

from steelyard.agreement.correlation import Floats, Ints, Mask, runs
from steelyard.agreement.options import AggregateKind

RIDGE = 0.01
"""The pull towards 0 that keeps the strength of a model that wins every game finite."""
UPSETS, SLIGHT_RIDGE = 0.1, 1e-4
"""Where sources meet in only a few models, that pull drags the newest generation down among the
older ones. There this share of every game goes to the loser, which keeps strengths finite too."""
FEW_MODELS = 500
"""Up to this many models, a table of every two of them is small and is the quickest way."""
_LAST_STEP = 1e-4  # the error that it leaves is about its square
_STEPS = 200

_Array = NDArray[np.floating[Any]]
Product = Callable[[Floats], Floats]
Games = Callable[[Floats], tuple[Floats, Product]]
"""Maps strengths to expected wins, and to a function that multiplies by the games' variances."""


def bradley_terry(
    present: Mask, votes: Floats, wins: Floats, start: Floats, ridge: float
) -> Floats:
    """Fit strengths s [models], by which model i beats j with the chance sigmoid(s[i] - s[j]).

    Every two of a benchmark's N models play one game of weight vote / (N - 1), and a tie counts
    half. So a model's `wins` are the weighted sum of its win rates, and nothing else about the
    scores matters. The fit maximises the log likelihood less `ridge` / 2 times the squared
    strengths, by Newton's method with conjugate gradients.

    `present` [benchmarks, models] says which models a benchmark scores; `start` is a first guess.
    """
    # Benchmarks of the same models hold the same games, so one of them takes all their votes.
    first: dict[bytes, int] = {}
    alike = [first.setdefault(row.tobytes(), i) for i, row in enumerate(present)]
    kept = list(first.values())
    present, votes = present[kept], np.bincount(alike, votes)[kept].astype(float)
    plays = present * np.sqrt(votes / (present.sum(1) - 1))[:, None]
    games = _tabulated(plays) if len(wins) <= FEW_MODELS else _interpolated(plays)
    # The sums include each model's game against itself, which is a draw.
    wins = wins + (plays * plays).sum(0) / 2
    strengths = start.copy()
    for _ in range(_STEPS):
        expected, coupling = games(strengths)
        step = _newton_step(coupling, wins - expected - ridge * strengths, ridge)
        reach = float(np.ptp(step))
        # This much of a step is sure to raise a logistic likelihood.
        strengths += step * (math.log1p(reach) / reach if reach > 0.1 else 1)
        if np.abs(step).max() < _LAST_STEP:
            # Adding a constant changes no game, so the ridge centres the strengths.
            return strengths - strengths.mean()
    raise ArithmeticError("The Bradley-Terry fit did not converge.")


def _newton_step(coupling: Product, gradient: Floats, ridge: float) -> Floats:
    diagonal = coupling(np.ones_like(gradient)) + ridge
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
    """Give the expected wins to ten digits, in time and memory linear in the models.

    The sigmoid is smooth, so over the range of the strengths it is a short Chebyshev series in
    each of its two arguments.
    """
    rough_plays = plays.astype(np.float32)

    def games(strengths: Floats) -> tuple[Floats, Product]:
        centre, half = (strengths.max() + strengths.min()) / 2, max(np.ptp(strengths) / 2, 1)
        # The sigmoid's poles lie pi from the real line, which sets how fast the terms shrink.
        terms = math.ceil(26 / math.asinh(math.pi / half))
        nodes, to_series = _chebyshev(terms)
        basis = chebyshev.chebvander((strengths - centre) / half, terms - 1).T  # [terms, models]
        chances = 1 / (1 + np.exp(half * (nodes - nodes[:, None])))
        wins, variances = (to_series @ f @ to_series.T for f in (chances, chances * (1 - chances)))
        # The variances only steer the steps, so four digits of them are plenty.
        few = math.ceil(terms * 0.36)
        short, rough = (part.astype(np.float32) for part in (variances[:few, :few], basis[:few]))
        return (
            _against_all(wins, basis, basis, plays),
            lambda v: _against_all(short, rough, rough * v.astype(np.float32), rough_plays),
        )

    return games


@cache
def _chebyshev(terms: int) -> tuple[Floats, _Array]:
    """Give the nodes, and the matrix that turns a function's values there into its series."""
    nodes = chebyshev.chebpts1(terms)
    return nodes, np.linalg.inv(chebyshev.chebvander(nodes, terms - 1))


def _against_all(series: _Array, basis: _Array, rivals: _Array, plays: _Array) -> Floats:
    return np.einsum("tm,tm->m", basis, series @ (rivals @ plays.T) @ plays).astype(float)


class _WinCounts(NamedTuple):
    models: Mask
    """The models that have scores in enough members."""
    sizes: Ints
    """How many of those models each member scores; 0 for a member that does not count."""
    wins: Floats
    """Each model's win rates, each times its member's vote, summed over the members."""
    played: Floats
    """The votes in each of those sums."""


class Aggregator:
    """Builds the aggregate of several benchmarks, its members, with any of them left out.

    `scores` [members, models] are sorted once for all these variants. A model needs scores in
    `least` members, or in all if there are fewer; that is settled before any win is counted.
    A tie earns `tie` of a win. `votes` [members] are the members' weights, by default all 1.
    """

    def __init__(
        self,
        scores: Floats,
        least: int = 1,
        tie: float = 0.5,
        votes: Floats | None = None,
        *,
        spans_years: bool = False,
    ) -> None:
        self._votes = np.ones(len(scores)) if votes is None else votes
        self._upsets, self._ridge = (UPSETS, SLIGHT_RIDGE) if spans_years else (0.0, RIDGE)
        self._present = ~np.isnan(scores)
        self._least, self._tie = max(least, 1), tie
        order = np.argsort(scores, axis=1)
        ordered = np.take_along_axis(scores, order, axis=1)
        scored = ~np.isnan(ordered)
        # From here on, one entry a score: by member, and from its worst model to its best.
        self._model, self._member = order[scored], np.nonzero(scored)[0]
        self._edges = np.concatenate([[0], scored.sum(1).cumsum()])
        start, length = runs(ordered)
        self._first_equal = start[scored] + self._edges[self._member]
        self._next_better = self._first_equal + length[scored]

    @property
    def models(self) -> Mask:
        """Which models have scores in enough members."""
        return self._all.models

    @property
    def counted(self) -> Mask:
        """Which members have two models or more to compare."""
        return self._all.sizes > 0

    @property
    def empty_share(self) -> float:
        """The share of cells without a score, among those members and models."""
        cells = self._present[self.counted][:, self.models]
        return 1 - float(cells.mean()) if cells.size else 0.0

    def aggregate(self, kind: AggregateKind, without: int | Sequence[int] | None = None) -> Floats:
        """Score each model, `without` these members. Models outside the aggregate get NaN."""
        entered = self._all if without is None else self._enter(np.atleast_1d(without))
        if kind == "bradley-terry":
            whole = self._strengths
            return _settled(whole if without is None else self._fit(entered, whole), 1e-9)
        with np.errstate(invalid="ignore"):
            return _settled(entered.wins / entered.played, 1e-12)

    @cached_property
    def _all(self) -> _WinCounts:
        return self._enter(np.array([], dtype=np.int64))

    @cached_property
    def _strengths(self) -> Floats:
        return self._fit(self._all, np.zeros(self._present.shape[1]))

    def _enter(self, without: Ints) -> _WinCounts:
        used = np.ones(len(self._present), dtype=bool)
        used[without] = False
        models = self._present[used].sum(0) >= max(1, min(self._least, used.sum()))
        if len(without) == 1 and (models == self._all.models).all():
            # The others' win rates stand, so this member's are simply taken off.
            sizes, wins, played = self._count(models, without[0], without[0] + 1, ~used)
            whole = self._all
            left = whole.played - played
            return _WinCounts(models, whole.sizes * used, (whole.wins - wins) * (left > 0), left)
        sizes, wins, played = self._count(models, 0, len(used), used)
        return _WinCounts(models, sizes, wins, played)

    def _count(
        self, models: Mask, first: int, stop: int, used: Mask
    ) -> tuple[Ints, Floats, Floats]:
        """Count sizes, wins and votes of the `used` members from `first` to `stop`."""
        begin = self._edges[first]
        part = slice(begin, self._edges[stop])
        model, member = self._model[part], self._member[part] - first
        active = models[model] & used[first:stop][member]
        before = np.concatenate([[0], active.cumsum()])
        edges = before[self._edges[first : stop + 1] - begin]
        sizes = np.where(np.diff(edges) > 1, np.diff(edges), 0)
        lower = before[self._first_equal[part] - begin]
        level = before[self._next_better[part] - begin] - lower - 1
        counts = active * (self._votes[first:stop] * (sizes > 0))[member]
        rates = (lower - edges[member] + self._tie * level) / np.maximum(sizes - 1, 1)[member]
        wins, played = (np.bincount(model, v, len(models)) for v in (rates * counts, counts))
        return sizes, wins.astype(float), played.astype(float)

    def _fit(self, entered: _WinCounts, start: Floats) -> Floats:
        rated = entered.played > 0
        strengths = np.full(len(rated), np.nan)
        if rated.any():
            counted = entered.sizes > 0
            present, votes = self._present[counted][:, rated], self._votes[counted]
            guess = np.nan_to_num(start[rated])
            wins = entered.wins + self._upsets * (entered.played - 2 * entered.wins)
            strengths[rated] = bradley_terry(present, votes, wins[rated], guess, self._ridge)
        return strengths


def _settled(values: Floats, tolerance: float) -> Floats:
    """Make values that differ only by rounding error equal, so that they tie."""
    order = np.argsort(values)
    ordered = values[order]
    opens = ~(np.diff(ordered, prepend=-np.inf) < tolerance)
    settled = np.empty_like(values)
    settled[order] = ordered[opens][opens.cumsum() - 1]
    return settled
