"""Turns each pair's metric into faithfulness curves, CPR and CMD, and edge counts into AUROC."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from steelyard.core.errors import SteelyardError
from steelyard.core.intervals import (
    CONFIDENCE,
    Estimate,
    Floats,
    Keys,
    bootstrap_means,
    repeated_interval,
)
from steelyard.core.result import Score

SIZES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
"""The shares of all edges, nodes or neurons at which a circuit is cut."""

CHANCE_CPR = 0.25
"""The CPR of circuits that do nothing until they hold every edge."""

AREAS = ("cpr", "cmd", "cpr_log", "cmd_log")

REPEATED = "repeats/"
"""What begins the name of a score that is the mean over a circuit's repeats."""

RANDOM = "random/"
"""What begins the name of a score that is the mean over random circuits."""

NOT_HELD_OUT = "not held out"


def marked(label: str, details: Mapping[str, Any]) -> str:
    """Add "not held out" to a label if the circuit was found with any of the scored pairs."""
    return f"{label} ({NOT_HELD_OUT})" if details.get("seen_pairs") else label


def seen_sentence(n_seen: int, n_pairs: int) -> str:
    """Word the warning for a score that is not held out."""
    return (
        f"Not held out: the circuit was found with {n_seen:,} of the {n_pairs:,} pairs that it is "
        "scored on, which can flatter it."
    )


def metric_label(name: str) -> str:
    """Word a metric's name for a sentence, without the folder of a user's file."""
    labels = {"logit-difference": "logit difference", "kl": "KL"}
    return (labels | {"probability-difference": "probability difference"}).get(
        name, PurePath(name).name
    )


def budgets(n_items: int) -> list[int]:
    """Count the items in a circuit of each size, rounding down."""
    return [int(size * n_items) for size in SIZES]


@dataclass(frozen=True)
class Faithfulness:
    """The scores and curves of one evaluation, and the metric at its two ends."""

    scores: dict[str, Score]
    """CPR and CMD, and the same two areas over the logarithm of the size."""
    curves: dict[str, Any]
    """For each of the two rankings, the faithfulness at each size, with its interval."""
    full: Score
    empty: Score
    effect: Score
    """The full model's metric minus the empty circuit's. Faithfulness is a share of this."""


def score_curves(empty: Floats, signed: Floats, absolute: Floats, *, seed: int) -> Faithfulness:
    """Score the metric of the empty circuit [examples] and of both rankings [examples, sizes]."""
    found = _resample(np.column_stack([empty, signed, absolute]), areas, seed)
    scores = {name: next(found) for name in AREAS}
    curves = {"cpr": _curve(found), "cmd": _curve(found)}
    for name, metric in (("cpr", signed), ("cmd", absolute)):
        curves[name]["metric"] = metric.mean(axis=0).tolist()
    full, empty_circuit, effect = found
    return Faithfulness(scores, curves, full, empty_circuit, effect)


def score_repeats(tables: Sequence[Floats]) -> tuple[dict[str, Score], dict[str, Any]]:
    """Average the areas and the curves of several repeats, each given as `estimates` takes it.

    Gives the scores, and the details `areas`, `curves` and `per_example`.
    """
    _check_finite(np.array(tables))
    by_score = repeat_estimates(tables)
    found = map(repeated_interval, by_score)
    scores = {REPEATED + name: next(found) for name in AREAS}
    for name in (REPEATED + "cmd", REPEATED + "cmd_log"):  # a distance is never negative
        if (low := scores[name].low) is not None:
            scores[name] = scores[name].model_copy(update={"low": max(low, 0.0)})
    signed, absolute = np.split(np.array(tables)[..., 2:].transpose(0, 2, 1), 2, axis=1)
    return scores, {
        "areas": {name: [one.value for one in by_score[i]] for i, name in enumerate(AREAS)},
        "curves": {"cpr": _curve(found), "cmd": _curve(found)},
        "per_example": {"cpr": signed.tolist(), "cmd": absolute.tolist()},
    }


def _curve(found: Iterator[Score]) -> dict[str, Any]:
    """Make a curve of the next scores, one for each size."""
    points = [next(found) for _ in SIZES]
    return {
        "sizes": list(SIZES),
        "faithfulness": [point.value for point in points],
        "low": [point.low for point in points],
        "high": [point.high for point in points],
        "average": float(np.mean([point.value for point in points])),
    }


def score_circuit(values: Floats, *, seed: int) -> Faithfulness:
    """Score the metric [examples, 3] of the empty circuit, one circuit and the full model."""
    faithfulness, *_, full, empty, effect = _resample(values, lambda f: f[..., :1], seed)
    return Faithfulness({"faithfulness": faithfulness}, {}, full, empty, effect)


def score_each(values: Floats, *, seed: int) -> list[Score]:
    """Score the faithfulness of each circuit between the two ends of [examples, 2 + circuits]."""
    return list(_resample(values, lambda f: f[..., :0], seed))[: values.shape[1] - 2]


def score_means(values: Floats, *, seed: int) -> list[Score]:
    """Score the mean of each column of [examples, columns]."""
    return bootstrap_means(values, lambda means: means, seed=seed)


def score_average(values: Floats) -> tuple[Score, Score]:
    """Average the metric and the faithfulness over the circuits in [examples, 2 + circuits].

    The intervals are Student's, which unlike the bootstrap's hold for a few examples. For several
    circuits they also cover the draw of the circuits.
    """

    def both(means: Floats) -> Floats:
        empty, circuit, full = np.moveaxis(means, -1, 0)
        return np.stack([circuit, (circuit - empty) / (full - empty)], axis=-1)

    keys, columns = np.arange(len(values)), range(1, values.shape[1] - 1)
    each = [Estimate.of_statistic(values[:, [0, column, -1]], both, keys) for column in columns]
    metric, faithfulness = map(repeated_interval, zip(*each, strict=True))
    return metric, faithfulness


def score_moments(means: Floats, squares: Floats, n: int) -> list[Score]:
    """Give Student's intervals, from the means over n examples of values and of their squares."""
    if n < 2:
        return [Score(value=mean) for mean in means]
    errors = np.sqrt((squares - means**2).clip(min=0) / (n - 1))
    margins = errors * special.stdtrit(n - 1, (1 + CONFIDENCE) / 2)
    return [Score(value=m, low=m - d, high=m + d) for m, d in zip(means, margins, strict=True)]


def chance_areas() -> dict[str, float]:
    """Give the `AREAS` of a ranking whose circuits do nothing until they hold every edge."""
    curve = np.equal(SIZES, 1).astype(float)
    return dict(zip(AREAS, areas(np.r_[curve, curve]).tolist(), strict=True))


def area(heights: Any, *, log: bool = False) -> Any:
    """Integrate heights [..., sizes] by trapezoids, over the sizes or their natural logarithms."""
    return np.trapezoid(heights, np.log(SIZES) if log else SIZES)


def curve_area(objective: str, faithfulness: Floats, *, log: bool = False) -> Any:
    """Compute the CPR or the CMD of curves [..., sizes]."""
    return area(faithfulness if objective == "cpr" else np.abs(1 - faithfulness), log=log)


def areas(faithfulness: Floats) -> Floats:
    """Compute the four `AREAS` [..., 4] from the signed and the absolute curve [..., 2 x sizes]."""
    curves = list(zip(("cpr", "cmd"), np.split(faithfulness, 2, axis=-1), strict=True))
    return np.stack([curve_area(*curve, log=log) for log in (False, True) for curve in curves], -1)


def is_defined(values: Floats) -> bool:
    """Tell whether faithfulness has a value: the ends of [examples, circuits] must differ."""
    ends = values[:, [0, -1]]
    return bool(
        np.isfinite(values).all() and abs(np.diff(ends).mean()) > 1e-6 * np.abs(ends).mean()
    )


def _check_finite(values: Floats) -> None:
    if not np.isfinite(values).all():
        raise SteelyardError("The model gave logits that are not finite. Try --dtype float32.")


def _resample(values: Floats, scores: Callable[[Floats], Floats], seed: int) -> Iterator[Score]:
    """Bootstrap the `scores`, each circuit's faithfulness, and the two ends and their gap.

    `values` [examples, circuits] begins with the empty circuit and ends with the full model.
    """
    _check_finite(values)
    if not is_defined(values):
        raise SteelyardError(
            "The metric is the same for the full model and for the empty circuit, so "
            "faithfulness is undefined."
        )

    def statistics(means: Floats) -> Floats:
        empty, full = means[..., :1], means[..., -1:]
        faithfulness = (means[..., 1:] - empty) / (full - empty)
        return np.concatenate([scores(faithfulness), faithfulness, full, empty, full - empty], -1)

    return iter(bootstrap_means(values, statistics, seed=seed))


def estimates(values: Floats, keys: Keys) -> list[Estimate]:
    """Estimate the four `AREAS` and then each point of both curves, for paired comparisons.

    `values` [pairs, 2 + 2 x sizes] holds the metric of the empty circuit, of the full model, and of
    both rankings at each size.
    """

    def scores(means: Floats) -> Floats:
        empty, full = means[..., :1], means[..., 1:2]
        faithfulness = (means[..., 2:] - empty) / (full - empty)
        return np.concatenate([areas(faithfulness), faithfulness], axis=-1)

    return Estimate.of_statistic(values, scores, keys)


def repeat_estimates(tables: Sequence[Floats]) -> list[Sequence[Estimate]]:
    """Give the `estimates` of tables whose pairs are in one order, as [scores][repeats]."""
    return list(zip(*(estimates(table, np.arange(len(table))) for table in tables), strict=True))


def average(scores: Mapping[Any, Score]) -> Score:
    """Average the scores of several cells, with an approximate interval.

    The cells of a task are measured on the same rows, so their errors are added as if they moved
    together. Those of different tasks are independent, and add in quadrature.
    """
    mean = math.fsum(score.value for score in scores.values()) / len(scores)
    below: dict[str, float] = {}
    above: dict[str, float] = {}
    for (task, _), score in scores.items():
        if score.low is None or score.high is None:
            return Score(value=mean)
        below[task] = below.get(task, 0) + (score.value - score.low) / len(scores)
        above[task] = above.get(task, 0) + (score.high - score.value) / len(scores)
    low, high = mean - math.hypot(*below.values()), mean + math.hypot(*above.values())
    return Score(value=mean, low=low, high=high)


@dataclass(frozen=True)
class RocCurve:
    """How many true and false edges are kept by circuits that grow until they hold every edge."""

    true: NDArray[np.int64]  # [points]
    false: NDArray[np.int64]  # [points]

    @classmethod
    def of_ranking(cls, scores: NDArray[np.floating], is_true: NDArray[np.bool_]) -> Self:
        """Trace the curve from the origin, with a point for each distinct score [edges]."""
        values, places = np.unique(-scores, return_inverse=True)
        entering = (
            np.bincount(places[edges] + 1, minlength=len(values) + 1)
            for edges in (is_true, ~is_true)
        )
        return cls(*map(np.cumsum, entering))

    @property
    def tpr(self) -> Floats:
        return self.true / self.true[-1]

    @property
    def fpr(self) -> Floats:
        return self.false / self.false[-1]

    @property
    def precision(self) -> list[float | None]:
        """The precision at each point, or None where nothing is kept."""
        counts = zip(self.true.tolist(), self.false.tolist(), strict=True)
        return [true / (true + false) if true + false else None for true, false in counts]

    def area(self) -> Score:
        """Integrate the curve by trapezoids, from its first point on.

        The interval is DeLong's, on the logit scale. It takes the true edges and the false ones as
        two independent samples, and needs two of each and some disagreement among them.
        """
        # Reaching the first point along the axes adds no area, and gives every edge a segment.
        true, false = np.r_[0, 0, self.true], np.r_[0, self.false[0], self.false]
        n_true, n_false = true[-1], false[-1]
        # For the edges of each segment, the share of the other kind that they are ordered against
        # rightly. The area is the mean of either.
        of_true = 1 - (false[:-1] + false[1:]) / (2 * n_false)
        of_false = (true[:-1] + true[1:]) / (2 * n_true)
        value = float(np.diff(false) @ of_false / n_false)
        if min(n_true, n_false) < 2 or not 0 < value < 1:
            return Score(value=value)
        variance = sum(
            np.diff(counts) @ (shares - value) ** 2 / (counts[-1] * (counts[-1] - 1))
            for counts, shares in ((true, of_true), (false, of_false))
        )
        if variance == 0:
            return Score(value=value)
        spread = np.sqrt(variance) / (value * (1 - value))
        margin = special.ndtri((1 + CONFIDENCE) / 2) * spread
        low, high = special.expit(special.logit(value) + np.array([-margin, margin]))
        return Score(value=value, low=low, high=high)


def percent(size: float) -> str:
    """Write a size such as 0.005 as "0.5%"."""
    return f"{100 * size:g}%"
