"""Rates as percentages, in a table's cell or on a chart."""

from collections.abc import Mapping, Sequence
from typing import Any

Figures = Mapping[str, Any]
"""Scores by name, each as a Result's JSON holds it."""

ABSENT = "n/a"
NAMES = {
    "accuracy": "Accuracy",
    "min": "Lowest variant",
    "max": "Highest variant",
    "consistency": "Consistency",
}


def percent(share: float | None) -> str:
    return ABSENT if share is None else f"{100 * share:.1f}"


def bare(figures: Figures, name: str) -> str:
    return percent(figures[name]["value"] if name in figures else None)


def with_interval(figures: Figures, name: str, sign: str = "") -> str:
    if name not in figures:
        return ABSENT
    value, low, high = (figures[name][part] for part in ("value", "low", "high"))
    bounds = "" if low is None else f" [{100 * low:{sign}z.1f}, {100 * high:{sign}z.1f}]"
    return f"{100 * value:{sign}z.1f}{bounds}"


def extremes(figures: Figures) -> str:
    return f"({bare(figures, 'min')}, {bare(figures, 'max')})"


def points(scores: Sequence[Mapping[str, Any]], axis: str, colour: str) -> dict[str, Any]:
    """The part of a trace that draws scores along `axis`, with their intervals."""

    def arms(bound: str) -> list[float]:
        return [0 if s[bound] is None else 100 * abs(s[bound] - s["value"]) for s in scores]

    return {
        axis: [100 * score["value"] for score in scores],
        f"error_{axis}": {
            "array": arms("high"),
            "arrayminus": arms("low"),
            "thickness": 1.2,
            "width": 0,
            "color": colour,
        },
        "mode": "markers",
        "marker": {"color": colour, "size": 8},
    }
