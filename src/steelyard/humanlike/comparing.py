"""Two models on the same cells. Each resample takes the same cells from both."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np

from steelyard.core.errors import SteelyardError, warn
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.intervals import Floats
from steelyard.core.result import Provenance, Result, Score
from steelyard.humanlike import upstream
from steelyard.humanlike.scoring import effects, resampling
from steelyard.humanlike.scoring.result import BENCHMARK, Rules, overall

RESULT = "result.json"

_CellPairs = list[tuple[Mapping[str, Any], Mapping[str, Any]]]


def compare(first: Result | StrPath, second: Result | StrPath, *, seed: int = 0) -> Result:
    """The second model's scores less the first's, with paired intervals.

    Each is a Result of `run` or `score`, its file, a run's folder, or upstream's results file.
    """
    a, b = _load(first), _load(second)
    rules = _rules(a, b, seed)
    try:
        published = "published" in (a.details["kind"], b.details["kind"])
        scores, notes = _by_experiment(a, b, seed) if published else _by_cell(a, b, rules)
    except (KeyError, TypeError, AttributeError) as error:
        raise SteelyardError(f"One of the results is damaged: it lacks {error}.") from error
    if not scores:
        raise SteelyardError("The two results have no scored cell in common.")
    models = [{"model": one.provenance.model, "scores": _own_scores(one)} for one in (a, b)]
    paths = [os.fspath(one) for one in (first, second) if not isinstance(one, Result)]
    command = ["steelyard", "humanlike", "compare", *paths, "--seed", str(seed)]
    return Result(
        benchmark=BENCHMARK,
        scores=scores,
        details={"kind": "comparison", "models": models, "warnings": list(map(warn, notes))},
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


def _own_scores(result: Result) -> dict[str, Any]:
    own = {name: score.model_dump() for name, score in result.scores.items()}
    for name, record in result.details.get("experiments", {}).items():
        if record["effect"] and (difference := record["effect"]["model"]["difference"]):
            own[f"{name}/effect"] = difference
    return own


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


def _by_experiment(a: Result, b: Result, seed: int) -> tuple[dict[str, Score], list[str]]:
    names = [name for name in a.scores if name in b.scores and name != "overall"]
    changes = {name: b.scores[name].value - a.scores[name].value for name in names}
    if not changes:
        return {}, []
    mean = resampling.mean(np.array(list(changes.values())), seed)
    note = "Upstream's results hold no cells, so the interval resamples the paired experiments."
    return {"overall": mean} | {k: Score(value=value) for k, value in changes.items()}, [note]


def _by_cell(a: Result, b: Result, rules: Rules) -> tuple[dict[str, Score], list[str]]:
    ours, theirs = a.details["experiments"], b.details["experiments"]
    shared = {name: _cell_pairs(ours[name], theirs[name]) for name in ours if name in theirs}
    strata = {
        name: changes[np.isfinite(changes)]
        for name, pairs in shared.items()
        if np.isfinite(changes := _changes(pairs, "similarity")).any()
    }
    scores = {name: resampling.mean(changes, rules.seed) for name, changes in strata.items()}
    if strata:
        # Even under upstream's protocol: resampling experiments would hide nearly every lead.
        paired = Rules(rules.other, rules.overall, "corrected", rules.seed)
        scores = {"overall": overall(list(strata.values()), paired), **scores}
    for name, pairs in shared.items():
        if change := _effect_change(pairs, ours[name]["effect"], rules.seed):
            scores[f"{name}/effect"] = change

    notes = []
    total = sum(len(one["cells"]) for side in (ours, theirs) for one in side.values())
    if unshared := total - 2 * sum(map(len, shared.values())):
        notes.append(f"Left out {unshared:,} cells that only one of the results has.")
    if mixed := [name for name in shared if ours[name]["measure"] != theirs[name]["measure"]]:
        notes.append(
            f"The models were measured differently in {', '.join(mixed)}. Sampling alone lowers a "
            "score, so a difference there need not be the models'."
        )
    return scores, notes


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


def _changes(pairs: _CellPairs, key: str) -> Floats:
    """NaN where either model has no value."""
    values = np.array([[cell.get(key) for cell in pair] for pair in pairs], dtype=np.float64)
    return np.diff(values.reshape(-1, 2))[:, 0]


def _effect_change(pairs: _CellPairs, effect: Mapping[str, Any] | None, seed: int) -> Score | None:
    if effect is None or len(effect["conditions"]) != 2:
        return None
    items, conditions = ([cell[key] for cell, _ in pairs] for key in ("item", "condition"))
    changes = _changes(pairs, "model_rate")
    first, second = effects.by_item(changes, items, conditions, effect["conditions"])
    return effects.difference(first, second, seed)
