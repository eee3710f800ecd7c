"""Checks that evaluations can be compared, and lines up their values pair by pair."""

import os
from collections.abc import Mapping
from itertools import combinations
from typing import Any, NotRequired

import numpy as np
from pydantic import BaseModel, ValidationError
from typing_extensions import TypedDict

from steelyard.circuits.cells import OBJECTIVES, last_name
from steelyard.circuits.options import (
    Level,
    Selection,
)
from steelyard.circuits.records import FaithfulnessCurve, PairMetrics, ScoredRepeats, TaskAccuracy
from steelyard.circuits.scoring import AREAS, REPEATED, SIZES
from steelyard.core.errors import IncomparableError, SteelyardError, explain, quote
from steelyard.core.intervals import Floats
from steelyard.core.result import Provenance, Result, ScoreRecord
from steelyard.tasks.tokens import UsedPairs


class _ComparedDetails(TypedDict):
    curves: dict[str, FaithfulnessCurve]
    per_example: PairMetrics
    pairs: UsedPairs
    n_edges: int
    task: TaskAccuracy
    metric: dict[str, ScoreRecord]
    repeats: NotRequired[ScoredRepeats]


class ComparedSettings(BaseModel):
    """The settings of an evaluation that a comparison reads."""

    level: Level
    ablation: str
    metric: str
    selection: Selection = "top-n"


class _ComparedRun(BaseModel):
    """What a Result, which may come from any file, must hold in order to be compared."""

    details: _ComparedDetails
    settings: ComparedSettings


def aligned(runs: Mapping[str, Result], models: Mapping[str, str]) -> dict[str, list[Floats]]:
    """Check the runs, and give their metrics [pairs, 2 + 2 x sizes] in a common order.

    A run gives one table for each of its repeats, or else one. `models` labels each run's model.
    """
    values = {name: _per_example(name, run) for name, run in runs.items()}
    if len(runs) > 1:
        check_shapes({n: (r.details["n_edges"], r.details.get("graph")) for n, r in runs.items()})
        check_comparable({name: run.provenance for name, run in runs.items()})
    is_precise = {run.provenance.dtype for run in runs.values()} <= {"float32", "float64"}
    for label in dict.fromkeys(models.values()):
        _check_ends(
            {n: tables[0] for n, tables in values.items() if models[n] == label}, is_precise
        )
    if len({len(tables[0]) for tables in values.values()}) > 1:
        raise IncomparableError("The runs list different numbers of pairs. Evaluate them again.")
    return values


def label_models(runs: Mapping[str, Result], declared: Mapping[str, str]) -> dict[str, str]:
    """Label each run's model, as `declared` or after its provenance. One label is one model."""
    labels = {_model(runs[name].provenance)[0]: label for name, label in declared.items()}
    found = {name: _model(run.provenance) for name, run in runs.items()}
    shown = {key: text for key, text in found.values() if key not in labels}
    short = {key: last_name(text) for key, text in shown.items()}
    is_clear = len({*short.values(), *labels.values()}) == len(short) + len(labels)
    labels |= short if is_clear else shown
    return {name: declared.get(name) or labels[key] for name, (key, _) in found.items()}


def check_shapes(shapes: Mapping[str, tuple[int, str | None]]) -> None:
    """Refuse models of different shapes, given each one's edge count and, if known, its graph."""
    for (first, (n, a)), (second, (m, b)) in combinations(shapes.items(), 2):
        if n != m or (a and b and a != b):
            raise IncomparableError(
                f"Cannot compare {first} with {second}: the models differ in shape "
                f"({a or f'{n:,} edges'}; and {b or f'{m:,} edges'})."
            )


def check_known_model(saved: Mapping[str, Provenance], name: str, source: Provenance) -> None:
    """Refuse to set a circuit beside saved runs of other models only: --model may be missing."""
    (key, shown), known = _model(source), dict(map(_model, saved.values()))
    if known and key not in known:
        raise SteelyardError(
            f"Cannot compare {next(iter(saved))} with {name}: they differ in the model "
            f"({quote(next(iter(known.values())), 120)} and {quote(shown, 120)}). Name the same "
            f"one with --model. To compare two models, evaluate {name} first, and pass its Result."
        )


def check_comparable(sources: Mapping[str, Provenance]) -> None:
    """Refuse runs that differ in anything but their circuits and their models."""
    (first_name, first), *others = sources.items()
    for name, other in others:
        pairs = zip(_conditions(first).items(), _conditions(other).values(), strict=True)
        reasons = [
            f"the {what} ({quote(a_shown, 120)} and {quote(b_shown, 120)})"
            for (what, (a, a_shown)), (b, b_shown) in pairs
            if a != b
        ]
        if reasons:
            raise IncomparableError(
                f"Cannot compare {first_name} with {name}: they differ in {' and '.join(reasons)}. "
                "Pass the circuit files, and they are evaluated alike."
            )


def _per_example(name: str, run: Result) -> list[Floats]:
    refusal = f"{name} is not a whole Result of `steelyard circuits evaluate`"
    try:
        record = {"details": run.details, "settings": run.provenance.settings}
        details = _ComparedRun.model_validate(record).details
    except ValidationError as error:
        raise SteelyardError(f"{refusal} ({explain(error)}).") from error
    values, n = details["per_example"], details["pairs"]["kept"]
    if missing := [r for r in OBJECTIVES if r not in values or r not in details["curves"]]:
        raise SteelyardError(f"{refusal}: it has no curve for {missing[0].upper()}.")
    repeats, needed, cuts = details.get("repeats"), list(AREAS), [[*values["cpr"], *values["cmd"]]]
    if repeats:
        each, needed = repeats.get("per_example", {}), [*AREAS, *(REPEATED + a for a in AREAS)]
        cuts = [[*a, *b] for a, b in zip(each.get("cpr", ()), each.get("cmd", ()), strict=False)]
        is_whole = repeats["areas"].keys() == {*AREAS} and repeats["curves"].keys() >= {*OBJECTIVES}
        if not is_whole or [*map(len, cuts)] != [2 * len(SIZES)] * (len(repeats["samples"]) or 1):
            raise SteelyardError(f"{refusal}: it does not list the values of every repeat.")
    tables = [[values["empty"], values["full"], *columns] for columns in cuts]
    lengths = {len(column) for table in tables for column in table}
    order = details["pairs"].get("hash_order", [])
    if not n or lengths != {n} or sorted(order) != list(range(n)):
        raise SteelyardError(f"{refusal}: it does not list one value for each of {n:,} pairs.")
    if missing := [score for score in needed if score not in run.scores]:
        raise SteelyardError(f"{refusal}: it has no score {missing[0]}.")
    if np.mean(values["full"]) == np.mean(values["empty"]):
        raise SteelyardError(f"{refusal}: its full model and its empty circuit are the same.")
    return [np.array(table).T[order] for table in tables]


def _model(source: Provenance) -> tuple[str, str]:
    """Give what tells a run's model from others, and the text to show."""
    model, commit = source.model or "", source.model_commit or ""
    # A commit names a hub model however it was spelled.
    place = "" if source.is_from_hub else os.path.realpath(model)
    return place + commit, f"{model}@{commit[:7]}" if commit else model


def _conditions(source: Provenance) -> dict[str, tuple[Any, Any]]:
    """Give each condition of a run as the value that must match and the text to show."""
    settings = source.settings
    data = (source.task, source.data, source.split, f"hash {str(source.data_hash)[:8]}")
    vectors = settings.get("ablation_hash")
    ablation = settings["ablation"] + (f", hash {str(vectors)[:8]}" if vectors else "")
    return {
        "data": (source.data_hash, ", ".join(filter(None, data))),
        "protocol": (source.protocol, source.protocol),
        "metric": (settings["metric"], settings["metric"]),
        "ablation": (ablation, ablation),
    }


def _check_ends(values: Mapping[str, Floats], is_precise: bool) -> None:
    """Require the same full model and empty circuit, which do not depend on the circuit."""
    (first_name, first), *others = ((name, table[:, :2]) for name, table in values.items())
    tolerance = (0.01 if is_precise else 0.25) * np.linalg.norm(first)
    for name, other in others:
        if other.shape != first.shape or np.linalg.norm(other - first) > tolerance:
            raise IncomparableError(
                f"Cannot compare {first_name} with {name}: pair by pair, their full models or "
                "empty circuits give different values. The weights may have changed. Evaluate "
                "both again. To compare two models, give each under a name of its own."
            )
