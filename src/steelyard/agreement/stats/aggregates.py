"""Merge benchmarks into one ranking of models, and judge benchmarks and choose models by it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from steelyard.agreement.options import AggregateKind
from steelyard.agreement.results import PeerRecord
from steelyard.agreement.stats import bradley_terry
from steelyard.agreement.stats.correlation import Floats, Ints, Mask, midranks, runs

THRESHOLD = -1.0
"""The paper calls a benchmark in agreement when its z-score is above this."""
ENOUGH = 10
"""The paper's least number of shared models for a correlation worth reading."""
TIERS = 5


class _WinCounts(NamedTuple):
    models: Mask
    """The models that have scores in enough members."""
    sizes: Ints
    """How many of those models each member scores; 0 for a member that does not count."""
    wins: Floats
    """Each model's win rates, summed over the members."""
    played: Floats
    """How many win rates each of those sums holds."""


class Aggregator:
    """Builds the aggregate of several benchmarks, its members, with any one of them left out.

    `scores` [members, models] are sorted once for all these variants. A model needs scores in
    `least` members, or in all if there are fewer; that is settled before any win is counted.
    A tie earns `tie` of a win.
    """

    def __init__(self, scores: Floats, least: int = 1, tie: float = 0.5) -> None:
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

    def aggregate(self, kind: AggregateKind, without: int | None = None) -> Floats:
        """Score each model, `without` one member if given. Models outside the aggregate get NaN."""
        entered = self._all if without is None else self._enter(without)
        if kind == "bradley-terry":
            whole = self._strengths
            return _settled(whole if without is None else self._fit(entered, whole), 1e-9)
        with np.errstate(invalid="ignore"):
            return _settled(entered.wins / entered.played, 1e-12)

    @cached_property
    def _all(self) -> _WinCounts:
        return self._enter(None)

    @cached_property
    def _strengths(self) -> Floats:
        return self._fit(self._all, np.zeros(self._present.shape[1]))

    def _enter(self, without: int | None) -> _WinCounts:
        used = np.arange(len(self._present)) != without
        models = self._present[used].sum(0) >= max(1, min(self._least, used.sum()))
        if without is not None and (models == self._all.models).all():
            # The others' win rates stand, so this member's are simply taken off.
            sizes, wins, played = self._count(models, without, without + 1)
            whole = self._all
            left = whole.played - played
            return _WinCounts(models, whole.sizes * used, (whole.wins - wins) * (left > 0), left)
        sizes, wins, played = self._count(models, 0, len(used), without)
        return _WinCounts(models, sizes, wins, played)

    def _count(
        self, models: Mask, first: int, stop: int, without: int | None = None
    ) -> tuple[Ints, Floats, Floats]:
        """Count sizes, wins and games of the members from `first` to `stop`, among `models`."""
        begin = self._edges[first]
        part = slice(begin, self._edges[stop])
        model, member = self._model[part], self._member[part] - first
        active = models[model] if without is None else models[model] & (member != without)
        before = np.concatenate([[0], active.cumsum()])
        edges = before[self._edges[first : stop + 1] - begin]
        sizes = np.where(np.diff(edges) > 1, np.diff(edges), 0)
        lower = before[self._first_equal[part] - begin]
        level = before[self._next_better[part] - begin] - lower - 1
        counts = active & (sizes > 0)[member]
        rates = (lower - edges[member] + self._tie * level) / np.maximum(sizes - 1, 1)[member]
        wins, played = (np.bincount(model, v, len(models)) for v in (rates * counts, counts))
        return sizes, wins.astype(float), played.astype(float)

    def _fit(self, entered: _WinCounts, start: Floats) -> Floats:
        rated = entered.played > 0
        strengths = np.full(len(rated), np.nan)
        if rated.any():
            present = self._present[entered.sizes > 0][:, rated]
            guess = np.nan_to_num(start[rated])
            strengths[rated] = bradley_terry.fit(present, entered.wins[rated], guess)
        return strengths


def _settled(values: Floats, tolerance: float) -> Floats:
    """Make values that differ only by rounding error equal, so that they tie."""
    order = np.argsort(values)
    ordered = values[order]
    opens = ~(np.diff(ordered, prepend=-np.inf) < tolerance)
    settled = np.empty_like(values)
    settled[order] = ordered[opens][opens.cumsum() - 1]
    return settled


def peers(values: Floats, weights: Floats | None = None) -> PeerRecord | None:
    """Summarise correlations. Under two values, or equal ones, have no z-scores and give None."""
    if len(values) < 2 or np.ptp(values) < 1e-12:
        return None
    mean = float(np.average(values, weights=weights))
    sd = float(np.sqrt(np.cov(values, aweights=weights)))
    return {"mean": mean, "sd": sd, "cut": mean + THRESHOLD * sd}


def tiers(aggregate: Floats) -> Floats:
    """Find which fifth of the aggregate each model is in: 0 for the best, NaN outside it."""
    held = ~np.isnan(aggregate)
    found = np.full(len(aggregate), np.nan)
    if held.any():
        found[held] = (midranks(-aggregate[held]) - 0.5) * TIERS // held.sum()
    return found


def pick_models(
    present: Mask, aggregate: Floats, evaluated: Mask, allowed: Mask, count: int
) -> list[int]:
    """Pick models that span the aggregate and give many references `ENOUGH` shared models.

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
