"""Every benchmark against every other."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from steelyard.agreement import analyses as diagnostics
from steelyard.agreement import untested
from steelyard.agreement.data import ScoreInputs, Tables, find_all, load_inputs
from steelyard.agreement.records import measure_settings
from steelyard.agreement.settings import Settings, repeated
from steelyard.agreement.stats.aggregates import ENOUGH
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.result import Result, Score

MAX_BENCHMARKS = 500


def matrix(
    table: Tables = None, *, only: str | Sequence[str] = (), progress: bool = False, **settings: Any
) -> Result:
    """Correlate every two benchmarks of `table` and of a catalog; see `rank` for the arguments.

    `only` keeps these benchmarks and no others. The scores are named `first vs second`.
    """
    inputs = load_inputs(table, Settings(**settings))
    places = sorted(find_all(inputs.table, only)) or list(range(len(inputs.scores)))
    if not 2 <= len(places) <= MAX_BENCHMARKS:
        raise SteelyardError(
            f"A matrix takes from 2 to {MAX_BENCHMARKS} benchmarks, not {len(places):,}. "
            "Choose them with --only and --catalog."
        )
    measure = inputs.settings.measure
    found = diagnostics.tabulate(inputs, places, measure, progress=progress)
    names = [benchmark["name"] for benchmark in found["benchmarks"]]
    scores = {
        f"{names[i]} vs {names[j]}": Score(
            value=value, low=found["low"][i][j], high=found["high"][i][j]
        )
        for i, row in enumerate(found["value"])
        for j, value in enumerate(row)
        if i < j and value is not None
    }
    missed = _untested(inputs, places, found)
    reasons = [untested.message(row) for row in missed if row["yours"]]
    own = int(inputs.yours[places].sum())
    if not scores or 0 < own == len(reasons):
        why = reasons or [f"no two benchmarks share {measure.needed} models that they tell apart."]
        raise SteelyardError(f"Nothing to test: {' '.join(why[:3])}")
    suite = [place for place in places if inputs.yours[place]] or places
    details = {
        "kind": "matrix",
        **found,
        "untested": missed,
        "diversity": diagnostics.suite_diversity(inputs, suite),
        "separability": diagnostics.separabilities(inputs),
        **inputs.record(),
        "warnings": [warn(f"Not tested: {reason}") for reason in reasons[:5]],
    }
    provenance = inputs.provenance("matrix", measure_settings(measure), *repeated("--only", only))
    return Result(benchmark="agreement", scores=scores, details=details, provenance=provenance)


def _untested(
    inputs: ScoreInputs, places: list[int], found: dict[str, Any]
) -> list[dict[str, Any]]:
    rows, needed = [], inputs.settings.measure.needed
    for i, place in enumerate(places):
        if any(value is not None for value in found["value"][i]):
            continue
        shared = found["shared"]
        most, _, partner = max((n, shared[j][j], j) for j, n in enumerate(shared[i]) if j != i)
        own, add = inputs.scores[place], []
        if most < needed:
            reason = f"shares at most {most} models with another benchmark, and {needed} are needed"
            if inputs.yours[place]:
                count = max(needed, ENOUGH) - most
                add = untested.to_add(inputs, place, inputs.scores[places[partner]], count)
        elif np.nanmin(own) == np.nanmax(own):
            reason = "is constant: all its models have the same score"
        else:
            reason = "or its partner is constant on the models that they share"
        rows.append({**inputs.describe(place), "shared": most, "reason": reason, "add": add})
    return rows
