"""Accuracy and consistency from marks, with intervals over the questions."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from steelyard.core.intervals import CONFIDENCE, Estimate, Floats, Keys, bootstrap_means
from steelyard.core.result import ProtocolName, Score
from steelyard.robustness.scoring.marks import MISSING, RIGHT, UNREADABLE, Marks

HEADLINES = ("accuracy", "min", "max", "consistency")

Key = tuple[str, ...]
"""(name,) for the dataset, (task, name) for a task, and (task, "variants", label)."""


@dataclass(frozen=True)
class Rates:
    """Each variant's accuracy and each task's consistency, as ratios of sums over questions."""

    keys: list[Key]
    columns: Floats
    """[questions, 2 * rates]: the numerators, then the denominators."""

    @classmethod
    def of(
        cls,
        marks: Marks,
        subjects: Sequence[str],
        available: Mapping[str, int],
        *,
        macro: bool,
        protocol: ProtocolName,
    ) -> "Rates":
        """`subjects` has each question's. A rate that no response bears on is left out."""
        names, member, drawn = np.unique(subjects, return_inverse=True, return_counts=True)
        # How many questions of its subject each drawn one stands for.
        weight = (np.array([available[name] for name in names]) / drawn)[member]
        ratios: dict[Key, tuple[Floats, Floats]] = {}
        for task, sheet in marks.items():
            answered, right = ~sheet.where(MISSING), sheet.where(RIGHT)
            for label, has, is_right in zip(sheet.variants, answered.T, right.T, strict=True):
                share = 1 / np.bincount(member, has).clip(1)[member] if macro else weight
                ratios[task, "variants", label] = share * is_right, share * has
            agreeing, pairs = np.array(sheet.agreeing), np.array(sheet.pairs)
            # Upstream pools the pairs, which differs only where responses are missing.
            share = weight if protocol == "upstream" else weight / pairs.clip(1)
            ratios[task, "consistency"] = share * agreeing, share * pairs
        kept = {key: ratio for key, ratio in ratios.items() if ratio[1].any()}
        columns = [ratio[side] for side in (0, 1) for ratio in kept.values()]
        return cls(list(kept), np.array(columns).reshape(len(columns), len(member)).T)

    def only(self, rows: NDArray[np.bool_]) -> "Rates":
        """The same rates over some of the questions."""
        columns = self.columns[rows]
        kept = np.count_nonzero(np.split(columns, 2, axis=1)[1], axis=0) > 0
        keys = [key for key, is_kept in zip(self.keys, kept, strict=True) if is_kept]
        return Rates(keys, columns[:, np.tile(kept, 2)])

    @property
    def outliers(self) -> Floats:
        """[2, columns]: a question of average weight with every rate at 0, and one at 1."""
        weights = np.split(_sums(self.columns), 2)[1] / len(self.columns)
        return np.array([[*0 * weights, *weights], [*weights, *weights]])

    def averages(self, means: Floats) -> dict[Key, Floats]:
        """Accuracy and consistency, by task and in all, from the columns' means [..., columns]."""
        numerators, denominators = np.split(means, 2, axis=-1)
        rates = numerators / denominators
        found: dict[Key, Floats] = {}
        for name, kind in (("accuracy", "variants"), ("consistency", "consistency")):
            of_tasks: dict[Key, Floats] = {
                (task, name): rates[..., indices].mean(axis=-1)
                for task, indices in self._by_task(kind).items()
            }
            if of_tasks:
                found |= {(name,): np.mean(list(of_tasks.values()), axis=0), **of_tasks}
        return found

    def scores(self, seed: int) -> dict[Key, Score]:
        if not self.keys:
            return {}
        scores = _resampled(self.columns, self.outliers, self.averages, seed)
        numerators, weights = np.split(self.columns, 2, axis=1)
        totals = _sums(weights)
        rates = _sums(numerators) / totals
        sizes = totals**2 / _sums(weights**2)  # Kish's effective ones
        low, high = _wilson(rates, sizes)
        by_task = self._by_task("variants")
        every = [index for indices in by_task.values() for index in indices]
        scores |= {self.keys[i]: Score(value=rates[i], low=low[i], high=high[i]) for i in every}
        for prefix, indices in [((), every), *(((task,), own) for task, own in by_task.items())]:
            scores[*prefix, "min"], scores[*prefix, "max"] = _extremes(
                rates[indices], sizes[indices]
            )
        return scores

    def _by_task(self, kind: str) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index, key in enumerate(self.keys):
            if key[1] == kind:
                found.setdefault(key[0], []).append(index)
        return found


class MarkedItems(BaseModel):
    subject: list[str]
    digest: list[str]
    corrected: Marks
    upstream: Marks


class MarkedDataset(BaseModel):
    """What `compare` and the board read of one dataset in a Result's details."""

    available: dict[str, int]
    cut_off: float | None = None
    items: MarkedItems

    def marks(self, protocol: ProtocolName) -> Marks:
        """Where only the share of cut-off replies was stored, any unreadable one may be such."""
        marks: Marks = getattr(self.items, protocol)
        for sheet in marks.values():
            if sheet.cut_off is None and self.cut_off:
                sheet.cut_off = [np.flatnonzero(row).tolist() for row in sheet.where(UNREADABLE)]
        return marks


def estimates(
    rates_of: Callable[[Marks], Rates], scored: Marks, asked: Marks, keys: Keys
) -> dict[Key, Estimate]:
    """Accuracy and consistency question by question, as `compare` and the board pair them.

    `asked` holds all of a model's marks on these questions, and `scored` those that count.
    """
    rates = rates_of(scored)
    numerators, denominators = np.split(rates.columns, 2, axis=1)
    totals = np.broadcast_to(_sums(denominators), numerators.shape)
    # The averages are linear in the rates, so each question has a share of every one.
    shares, weights = (rates.averages(np.hstack([x, totals])) for x in (numerators, denominators))
    values = rates.averages(_sums(rates.columns))
    extremes = {task: sheet.extremes() for task, sheet in asked.items()}
    ends = (rates_of({task: both[end] for task, both in extremes.items()}) for end in (0, 1))
    least, most = (end.averages(_sums(end.columns)) for end in ends)
    found = {}
    for key, value in values.items():
        estimate = Estimate.of_mean(shares[key] / weights[key].clip(1e-300), keys, weights[key])
        exact = estimate.model_copy(update={"value": float(value)})
        found[key] = exact.within(float(least[key]), float(most[key]))
    return found


def _resampled(
    columns: Floats, outliers: Floats, figures: Callable[[Floats], Mapping[Key, Floats]], seed: int
) -> dict[Key, Score]:
    """The intervals, but not the values, count in the two outliers, as Agresti's do for a rate.

    Resampling alone finds no doubt in a few questions that happen to be alike.
    """

    def stacked(means: Floats) -> Floats:
        return np.stack(list(figures(means).values()), axis=-1)

    values = figures(_sums(columns))
    intervals = bootstrap_means(np.vstack([columns, outliers]), stacked, seed=seed)
    return {
        key: _around(float(value), interval)
        for (key, value), interval in zip(values.items(), intervals, strict=True)
    }


def _sums(columns: Floats) -> Floats:
    """Free of rounding error, and so of the order of the questions."""
    return np.array([math.fsum(column) for column in columns.T.tolist()])


def _around(value: float, interval: Score) -> Score:
    if interval.low is None or interval.high is None:
        return Score(value=value)
    return Score(value=value, low=min(interval.low, value), high=max(interval.high, value))


def _wilson(rates: Floats, sizes: Floats, tests: int = 1) -> tuple[Floats, Floats]:
    """Wilson's bounds for weighted rates. They hold for so many `tests` at once."""
    prior = NormalDist().inv_cdf((1 - CONFIDENCE) / 2 / tests) ** 2 / sizes
    centre = (rates + prior / 2) / (1 + prior)
    arm = np.sqrt(prior * rates * (1 - rates) + prior**2 / 4) / (1 + prior)
    return (centre - arm).clip(0, rates), (centre + arm).clip(rates, 1)


def _extremes(rates: Floats, sizes: Floats) -> tuple[Score, Score]:
    """The lowest and the highest rate.

    The lowest of many noisy rates is too low, and resampling would only make it lower. The true
    lowest is under every rate's upper bound, so those bounds must hold together.
    """
    low, high = _wilson(rates, sizes)
    joint_low, joint_high = _wilson(rates, sizes, len(rates))
    return (
        Score(value=rates.min(), low=low.min(), high=joint_high.min()),
        Score(value=rates.max(), low=joint_low.max(), high=high.max()),
    )
