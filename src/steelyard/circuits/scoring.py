"""From each example's metric to the curves, CPR and CMD. No model is needed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from steelyard.core.errors import SteelyardError
from steelyard.core.intervals import Floats, bootstrap_means
from steelyard.core.result import Score

SIZES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
"""The shares of all edges, nodes or neurons at which a circuit is cut."""

CHANCE_CPR = 0.25
"""The CPR of circuits that do nothing until they hold every edge."""

AREAS = ("cpr", "cmd", "cpr_log", "cmd_log")

NOT_HELD_OUT = "not held out"


def marked(label: str, details: Mapping[str, Any]) -> str:
    """The label of a score, which says so if its circuit was found with any of the scored pairs."""
    return f"{label} ({NOT_HELD_OUT})" if details.get("seen_pairs") else label


def seen_sentence(n_seen: int, n_pairs: int) -> str:
    return (
        f"Not held out: the circuit was found with {n_seen:,} of the {n_pairs:,} pairs that it is "
        "scored on, which can flatter it."
    )


def budgets(n_items: int) -> list[int]:
    return [int(size * n_items) for size in SIZES]


@dataclass(frozen=True)
class Curves:
    scores: dict[str, Score]
    """CPR and CMD, and the same two areas over the logarithm of the size."""
    curves: dict[str, dict[str, Any]]
    """For each of the two rankings, the faithfulness at each size, with its interval."""
    full: Score
    empty: Score
    effect: Score
    """The full model's metric less the empty circuit's: what faithfulness is a share of."""


def score_curves(empty: Floats, signed: Floats, absolute: Floats, *, seed: int) -> Curves:
    """Score the metric of the empty circuit [examples] and of both rankings [examples, sizes]."""
    found = _resample(np.column_stack([empty, signed, absolute]), areas, seed)
    scores = {name: next(found) for name in AREAS}
    curves = {}
    for name, metric in (("cpr", signed), ("cmd", absolute)):
        points = [next(found) for _ in SIZES]
        curves[name] = {
            "sizes": list(SIZES),
            "faithfulness": [point.value for point in points],
            "low": [point.low for point in points],
            "high": [point.high for point in points],
            "average": float(np.mean([point.value for point in points])),
            "metric": metric.mean(axis=0).tolist(),
        }
    return Curves(scores, curves, *found)


def score_circuit(values: Floats, *, seed: int) -> Curves:
    """Score the metric [examples, 3] of the empty circuit, one circuit and the full model."""
    faithfulness, *_, full, empty, effect = _resample(values, lambda f: f[..., :1], seed)
    return Curves({"faithfulness": faithfulness}, {}, full, empty, effect)


def area(heights: Any, *, log: bool = False) -> Any:
    """The trapezoid area under heights [..., sizes], over the sizes or their natural logarithms."""
    return np.trapezoid(heights, np.log(SIZES) if log else SIZES)


def curve_area(objective: str, faithfulness: Floats, *, log: bool = False) -> Any:
    """The CPR or the CMD of curves [..., sizes]."""
    return area(faithfulness if objective == "cpr" else np.abs(1 - faithfulness), log=log)


def areas(faithfulness: Floats) -> Floats:
    """The four `AREAS` [..., 4] of the signed curve followed by the absolute [..., 2 x sizes]."""
    curves = list(zip(("cpr", "cmd"), np.split(faithfulness, 2, axis=-1), strict=True))
    return np.stack([curve_area(*curve, log=log) for log in (False, True) for curve in curves], -1)


def _resample(values: Floats, scores: Callable[[Floats], Floats], seed: int) -> Iterator[Score]:
    """The `scores` of the faithfulness, each circuit's own, and the two ends and their gap.

    `values` [examples, circuits] begins with the empty circuit and ends with the full model.
    """
    if not np.isfinite(values).all():
        raise SteelyardError("The model gave logits that are not finite. Try --dtype float32.")
    ends = values[:, [0, -1]]
    if abs(np.diff(ends).mean()) <= 1e-6 * np.abs(ends).mean():
        raise SteelyardError(
            "The metric is the same for the full model and for the empty circuit, so "
            "faithfulness is undefined."
        )

    def statistics(means: Floats) -> Floats:
        empty, full = means[..., :1], means[..., -1:]
        faithfulness = (means[..., 1:] - empty) / (full - empty)
        return np.concatenate([scores(faithfulness), faithfulness, full, empty, full - empty], -1)

    return iter(bootstrap_means(values, statistics, seed=seed))
