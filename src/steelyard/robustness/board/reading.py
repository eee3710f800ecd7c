"""Rows from our Results, and from the result files of SCORE's leaderboard."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steelyard.core.board import Row
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.hosting import Readers, template_provenance, template_results
from steelyard.core.redaction import public_name
from steelyard.core.result import Result, Score
from steelyard.robustness.benchmark import DESIGNS, OFFICIAL
from steelyard.robustness.board.scores import conditions

_KEYS = {"acc": ("accuracy", "min", "max"), "cr": ("consistency",)}
"""What follows a dataset's name in a published file's key, and the figures under that key."""


def by_dataset(result: Result) -> dict[str, Result]:
    """Each dataset's share of a run, without the run's folder."""
    details = {name: part for name, part in result.details.items() if name != "folder"}
    details["conditions"] = conditions(result)

    def share(name: str) -> Result:
        others = tuple(f"{DESIGNS[own].title}:" for own in DESIGNS if own != name)
        own = {
            "datasets": {name: details["datasets"][name]},
            "warnings": [text for text in details["warnings"] if not text.startswith(others)],
            # The datasets that it lacks are the row's other cells.
            "gaps": [gap for gap in details["gaps"] if not gap.startswith((*others, "no "))],
        }
        return Result(
            benchmark=result.benchmark,
            scores={key: s for key, s in result.scores.items() if key.startswith(f"{name}/")},
            details=details | own | {"partial": bool(own["gaps"])},
            provenance=result.provenance.model_copy(),
        )

    return {name: share(name) for name in details["datasets"]}


def _ours(result: Result, file: Path) -> Iterator[Row]:
    if "compared" not in result.details:
        name = public_name(result.provenance.model or file.stem)
        yield Row(name, list(by_dataset(result).values()))


def _published(record: Mapping[str, Any], file: Path) -> Iterator[Row]:
    results = {key.lower(): value for key, value in template_results(record).items()}
    found = [scores for name in OFFICIAL if (scores := dict(_scores(results, name)))]
    if found:
        source, details = template_provenance(record), {"published": True, "warnings": []}
        cells = [
            Result(benchmark="robustness", scores=scores, details=details, provenance=source)
            for scores in found
        ]
        yield Row(str(source.model), cells)


def _scores(results: Mapping[str, Any], dataset: str) -> Iterator[tuple[str, Score]]:
    for ending, figures in _KEYS.items():
        key = f"{dataset}-{ending}"
        held = results.get(key)
        named = held if isinstance(held, dict) else {figures[0]: held}
        if named and figures[0] not in named:
            raise SteelyardError(f"{key} should hold {figures[0]!r}, not {quote(list(named))}.")
        for figure in figures:
            value = named.get(figure)
            if value is None or (isinstance(value, float) and math.isnan(value)):
                continue
            if type(value) not in (int, float) or not 0 <= value <= 1:
                raise SteelyardError(f"{key} should be a fraction from 0 to 1, not {quote(value)}.")
            yield f"{dataset}/{figure}", Score(value=value)


READERS = Readers("robustness", _ours, _published)
