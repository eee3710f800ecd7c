"""Whether evaluations, which may come from any file, are whole and can be compared."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from steelyard.circuits.levels import Level
from steelyard.circuits.scoring import AREAS, SIZES
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.intervals import Floats
from steelyard.core.result import Provenance, Result

_AT_EACH_SIZE = Field(min_length=len(SIZES), max_length=len(SIZES))


class _Curve(BaseModel):
    sizes: Annotated[list[FiniteFloat], _AT_EACH_SIZE]
    faithfulness: Annotated[list[FiniteFloat], _AT_EACH_SIZE]
    edges: Annotated[list[FiniteFloat], _AT_EACH_SIZE]
    low: Annotated[list[FiniteFloat | None], _AT_EACH_SIZE]
    high: Annotated[list[FiniteFloat | None], _AT_EACH_SIZE]


class _Curves(BaseModel):
    cpr: _Curve
    cmd: _Curve


class _PerExample(BaseModel):
    empty: Annotated[list[FiniteFloat], Field(min_length=1)]
    full: list[FiniteFloat]
    cpr: Annotated[list[list[FiniteFloat]], _AT_EACH_SIZE]
    cmd: Annotated[list[list[FiniteFloat]], _AT_EACH_SIZE]


class _Pairs(BaseModel):
    kept: int
    total: int
    hash_order: list[int]


class _Details(BaseModel):
    curves: _Curves
    per_example: _PerExample
    pairs: _Pairs
    seen_pairs: int | None = None
    warnings: list[str] = []


class _Settings(BaseModel):
    level: Level
    ablation: str
    metric: str


class _Evaluation(BaseModel):
    details: _Details
    settings: _Settings


def aligned(runs: Mapping[str, Result]) -> dict[str, Floats]:
    """Each run's metric [examples, 2 + 2 x sizes]: empty, full and both rankings.

    A row is the same pair in all of them, in whatever order each run met the pairs.
    """
    values = {name: _per_example(name, run) for name, run in runs.items()}
    if len(runs) > 1:
        check_comparable({name: run.provenance for name, run in runs.items()})
        dtypes = {run.provenance.dtype for run in runs.values()}
        _check_ends(values, is_precise=dtypes <= {"float32", "float64"})
    return values


def check_comparable(sources: Mapping[str, Provenance]) -> None:
    """Refuses runs whose difference would not be that of their circuits."""
    (first_name, first), *others = sources.items()
    for name, other in others:
        pairs = zip(_conditions(first).items(), _conditions(other).values(), strict=True)
        reasons = [
            f"the {what} ({quote(a_shown, 120)} and {quote(b_shown, 120)})"
            for (what, (a, a_shown)), (b, b_shown) in pairs
            if a != b
        ]
        if reasons:
            raise SteelyardError(
                f"Cannot compare {first_name} with {name}: they differ in {' and '.join(reasons)}. "
                "Pass the circuit files, and they are evaluated alike."
            )


def _per_example(name: str, run: Result) -> Floats:
    refusal = f"{name} is not a whole Result of `steelyard circuits evaluate`"
    try:
        record = {"details": run.details, "settings": run.provenance.settings}
        details = _Evaluation.model_validate(record).details
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise SteelyardError(f"{refusal} ({field}: {problem['msg']}).") from error
    values, n = details.per_example, details.pairs.kept
    columns = [values.empty, values.full, *values.cpr, *values.cmd]
    order = details.pairs.hash_order
    if {len(column) for column in columns} != {n} or sorted(order) != list(range(n)):
        raise SteelyardError(f"{refusal}: it does not list one value for each of {n:,} pairs.")
    if missing := [score for score in AREAS if score not in run.scores]:
        raise SteelyardError(f"{refusal}: it has no score {missing[0]}.")
    if np.mean(values.full) == np.mean(values.empty):
        raise SteelyardError(f"{refusal}: its full model and its empty circuit are the same.")
    return np.array(columns).T[order]


def _conditions(source: Provenance) -> dict[str, tuple[Any, Any]]:
    """For each, what must be equal and what is shown."""
    model, commit, settings = source.model or "", source.model_commit, source.settings
    data = (source.task, source.data, source.split, f"hash {str(source.data_hash)[:8]}")
    vectors = settings.get("ablation_hash")
    ablation = settings["ablation"] + (f", hash {str(vectors)[:8]}" if vectors else "")
    return {
        # A commit names a hub model however it was spelled.
        "model": (commit or os.path.realpath(model), f"{model}@{commit[:7]}" if commit else model),
        "data": (source.data_hash, ", ".join(filter(None, data))),
        "protocol": (source.protocol, source.protocol),
        "metric": (settings["metric"], settings["metric"]),
        "ablation": (ablation, ablation),
    }


def _check_ends(values: Mapping[str, Floats], is_precise: bool) -> None:
    """The full model and the empty circuit owe nothing to the circuit, so all runs share them."""
    (first_name, first), *others = ((name, table[:, :2]) for name, table in values.items())
    tolerance = (0.01 if is_precise else 0.25) * np.linalg.norm(first)
    for name, other in others:
        if other.shape != first.shape or np.linalg.norm(other - first) > tolerance:
            raise SteelyardError(
                f"Cannot compare {first_name} with {name}: pair by pair, their full models or "
                "empty circuits give different values. The weights may have changed. Evaluate "
                "both again."
            )
