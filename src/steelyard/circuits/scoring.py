"""From each example's metric to the curves, CPR and CMD. No model is needed."""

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
    values = np.column_stack([empty, signed, absolute])
    if not np.isfinite(values).all():
        raise SteelyardError("The model gave logits that are not finite. Try --dtype float32.")
    full = signed[:, -1]
    if abs(full.mean() - empty.mean()) <= 1e-6 * np.abs([full, empty]).mean():
        raise SteelyardError(
            "The metric is the same for the full model and for the empty circuit, so "
            "faithfulness is undefined."
        )
    found = iter(bootstrap_means(values, _statistics, seed=seed))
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


def _statistics(means: Floats) -> Floats:
    empty, full = means[..., :1], means[..., -1:]
    faithfulness = (means[..., 1:] - empty) / (full - empty)
    return np.concatenate([areas(faithfulness), faithfulness, full, empty, full - empty], axis=-1)
