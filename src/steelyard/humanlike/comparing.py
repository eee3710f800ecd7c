"""Two models on the same cells. No model is needed."""

import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from steelyard.core.errors import SteelyardError, warn
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.intervals import (
    Estimate,
    difference,
    interval,
    item_keys,
    outcome,
    weighted_sum,
)
from steelyard.core.result import Provenance, Result, Score
from steelyard.humanlike import upstream
from steelyard.humanlike.scoring import effects
from steelyard.humanlike.scoring.estimates import OVERALL, WHEN_ANSWERED, beside, estimates
from steelyard.humanlike.scoring.result import BENCHMARK, Rules

RESULT = "result.json"

_CellPairs = list[tuple[Mapping[str, Any], Mapping[str, Any]]]
_Found = tuple[dict[str, Score], dict[str, Any], list[str]]
"""The differences, the details and the warnings."""


def compare(first: Result | StrPath, second: Result | StrPath, *, seed: int = 0) -> Result:
    """The second model's scores less the first's, with paired intervals.

    Each is a Result of `run` or `score`, its file, a run's folder, or upstream's results file.
    `details["ahead"]` says which is shown to be more humanlike, if either. That takes a lead both
    in the score and among the answers given, whose difference is in `details["when_answered"]`.
    """
    a, b = _load(first), _load(second)
    rules = _rules(a, b, seed)
    try:
        published = "published" in (a.details["kind"], b.details["kind"])
        scores, details, notes = _by_experiment(a, b) if published else _by_cell(a, b)
        models = [_model(one, scores) for one in (a, b)]
    except (KeyError, TypeError, AttributeError) as error:
        raise SteelyardError(f"One of the results is damaged: it lacks {error}.") from error
    if not scores:
        raise SteelyardError("The two results have no scored cell in common.")
    paths = [os.fspath(one) for one in (first, second) if not isinstance(one, Result)]
    command = ["steelyard", "humanlike", "compare", *paths, "--seed", str(seed)]
    return Result(
        benchmark=BENCHMARK,
        scores=scores,
        details={
            "kind": "comparison",
            "models": models,
            **details,
            "warnings": list(map(warn, notes)),
        },
        provenance=Provenance(
            data=a.provenance.data,
            protocol=rules.protocol,
            settings=rules.flags,
            seed=seed,
            command=shlex.join(command) if len(paths) == 2 else None,
        ),
    )


def _load(given: Result | StrPath) -> Result:
    if isinstance(given, Result):
        result, name = given, "One of the results"
    else:
        path = as_path(given) / RESULT if is_folder(as_path(given)) else as_path(given)
        if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
            raise SteelyardError(f"{path} is a table. Score it with --out, and compare that file.")
        read = upstream.read_upstream if upstream.is_results_file(path) else Result.load
        result, name = read(path), str(path)
    if result.benchmark != BENCHMARK or result.details.get("kind") not in ("scores", "published"):
        raise SteelyardError(f"{name} is not from `humanlike run` or `humanlike score`.")
    return result


def _model(result: Result, compared: Iterable[str]) -> dict[str, Any]:
    scores = {name: score.model_dump() for name, score in result.scores.items()}
    for name, record in result.details.get("experiments", {}).items():
        if record["effect"] and (effect := record["effect"]["model"]["difference"]):
            scores[f"{name}/effect"] = effect
    shown = [name for name in compared if name in result.scores and not name.endswith("/effect")]
    return {
        "model": result.provenance.model,
        "scores": scores,
        "beside": {name: beside(result, name) for name in shown},
    }


def _rules(a: Result, b: Result, seed: int) -> Rules:
    first, second = (
        {name: one.settings.get(name) for name in ("other", "overall")} | {"protocol": one.protocol}
        for one in (a.provenance, b.provenance)
    )
    for name in first:
        if first[name] != second[name]:
            raise SteelyardError(
                f"One result was scored with --{name} {first[name]} and the other with "
                f"{second[name]}. Score both alike."
            )
    sources = a.provenance.data, b.provenance.data
    # Tables may be copies under two names. Their human counts are compared cell by cell.
    by_counts = all("overall" in one.details for one in (a, b))
    if sources[0] != sources[1] and not by_counts:
        raise SteelyardError(f"The results are on different data: {sources[0]} and {sources[1]}.")
    return Rules.of(str(first["other"]), first["overall"], str(first["protocol"]), seed)


def _by_experiment(a: Result, b: Result) -> _Found:
    names = [name for name in a.scores if name in b.scores and name != OVERALL]
    changes = {name: b.scores[name].value - a.scores[name].value for name in names}
    if not changes:
        return {}, {}, []
    mean = Estimate.of_mean(np.array(list(changes.values())), item_keys(names), is_rate=False)
    note = (
        "Upstream's results hold no cells, so the interval is over the experiments. Nor do they "
        "say how often a model answered, so neither is called more humanlike."
    )
    return {OVERALL: interval(mean)} | {k: Score(value=v) for k, v in changes.items()}, {}, [note]


def _by_cell(a: Result, b: Result) -> _Found:
    ours, theirs = a.details["experiments"], b.details["experiments"]
    shared = {name: _cell_pairs(ours[name], theirs[name]) for name in ours if name in theirs}
    ids = {cell["id"] for pairs in shared.values() for cell, _ in pairs}
    before, after = estimates(a, ids), estimates(b, ids)
    scores: dict[str, Score] = {}
    details: dict[str, Any] = {"ahead": {}, "when_answered": {}}
    for name in (name for name in before if name in a.scores and name in b.scores):
        first, second = list(before[name].values()), list(after[name].values())
        scores[name] = difference(first[0], second[0])
        details["ahead"][name] = outcome(first, second)
        if all(WHEN_ANSWERED in beside(one, name) for one in (a, b)):
            change = difference(before[name]["drop"], after[name]["drop"])
            details["when_answered"][name] = change.model_dump()
    for name, pairs in shared.items():
        if effect := _effect_change(pairs, ours[name]["effect"]):
            scores[f"{name}/effect"] = effect

    notes = []
    total = sum(len(one["cells"]) for side in (ours, theirs) for one in side.values())
    if unshared := total - 2 * sum(map(len, shared.values())):
        notes.append(f"Left out {unshared:,} cells that only one of the results has.")
    if mixed := [name for name in shared if ours[name]["measure"] != theirs[name]["measure"]]:
        for name in scores.keys() & {OVERALL, *mixed}:
            scores[name], details["ahead"][name] = Score(value=scores[name].value), "incomparable"
            details["when_answered"].pop(name, None)
        notes.append(
            f"The models were measured differently in {', '.join(mixed)}, so there is no interval "
            "and no verdict there, or overall. Give both the same --measure."
        )
    if "unfinished" in details["ahead"].values():
        notes.append(
            "Replies that were cut off, failed or were too few could account for a difference, so "
            "its interval allows for them and neither model is ahead."
        )
    return scores, details, notes


def _cell_pairs(first: Mapping[str, Any], second: Mapping[str, Any]) -> _CellPairs:
    def human(cell: Mapping[str, Any], codes: list[str]) -> dict[str, float]:
        return {code: n for code, n in zip(codes, cell["human"] or (), strict=False) if n}

    others = {cell["id"]: cell for cell in second["cells"]}
    pairs = [(cell, others[cell["id"]]) for cell in first["cells"] if cell["id"] in others]
    for one, other in pairs:
        if human(one, first["codes"]) != human(other, second["codes"]):
            raise SteelyardError(
                f"The results were scored against different people: their counts differ in "
                f"{one['id']}."
            )
    return pairs


def _effect_change(pairs: _CellPairs, effect: Mapping[str, Any] | None) -> Score | None:
    if effect is None or len(effect["conditions"]) != 2:
        return None
    items, conditions = ([cell[key] for cell, _ in pairs] for key in ("item", "condition"))
    rates = np.array([[cell["model_rate"] for cell in pair] for pair in pairs], dtype=np.float64)
    changes = np.diff(rates.reshape(-1, 2))[:, 0]  # NaN where either model has no rate
    groups = effects.by_item(changes, items, conditions, effect["conditions"])
    if not all(groups):
        return None
    means = [
        Estimate.of_mean(np.array(list(group.values())), item_keys(group), is_rate=False)
        for group in groups
    ]
    change = weighted_sum(means, [1, -1])
    if min(map(len, groups)) < 2:
        return Score(value=change.value)
    return interval(change)
