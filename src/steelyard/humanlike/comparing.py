"""Compare two models on the same cells, here and on a leaderboard. No model is needed.

The similarity with `Other` mixes two things: how often a model answers in the asked form, and how
like people's its answers are. So a model is called more humanlike only if it also leads without
`Other`.
"""

import os
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import compress

import numpy as np

from steelyard.core import intervals
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.intervals import Estimate, Floats, item_keys
from steelyard.core.options import SeedOptions, accepts
from steelyard.core.result import Provenance, Result, Score
from steelyard.core.runs import RESULT
from steelyard.humanlike.results import (
    BENCHMARK,
    OVERALL,
    WHEN_ANSWERED,
    CellCounts,
    ComparedHumanlikeModel,
    ConditionEffect,
    ExperimentRecord,
    HumanlikeComparison,
    HumanlikeComparisonDetails,
    HumanlikeScores,
    RedactedHumanlikeScores,
    beside,
    is_results_file,
    keeps_other,
    model_effects,
    read_upstream,
)
from steelyard.humanlike.scoring import by_item
from steelyard.humanlike.similarity import Scales, over_cuts, places, redrawn, shares, similarity

_CellPairs = list[tuple[CellCounts, CellCounts]]


@accepts(SeedOptions)
def compare(
    first: Result | StrPath, second: Result | StrPath, *, options: SeedOptions
) -> HumanlikeComparison:
    """Subtract the first model's scores from the second's, with paired intervals.

    Each is a Result of `run` or `score`, its file, a run's folder, or upstream's results file.
    `details["ahead"]` says which is shown to be more humanlike, if either. That takes a lead both
    in the score and among the answers given, whose difference is in `details["when_answered"]`.
    """
    a, b = _load(first), _load(second)
    settings = _shared_settings(a, b)
    details: HumanlikeComparisonDetails = {"kind": "comparison", "models": [], "warnings": []}
    try:
        if isinstance(a, HumanlikeScores) and isinstance(b, HumanlikeScores):
            scores = _by_cell(a, b, details)
        else:
            scores = _by_experiment(a, b, details["warnings"])
        details["models"] = [_model(result, scores) for result in (a, b)]
    except KeyError as error:
        raise SteelyardError(f"One of the results is damaged: it lacks {error}.") from error
    if not scores:
        raise SteelyardError("The two results have no scored cell in common.")
    details["warnings"] = list(map(warn, details["warnings"]))
    paths = [os.fspath(given) for given in (first, second) if not isinstance(given, Result)]
    words = [BENCHMARK, "compare", *paths] if len(paths) == 2 else None
    facts = a.provenance.model_dump(include={"data", "protocol"})
    provenance = Provenance.of(words, options, settings=settings, **facts)
    return HumanlikeComparison(
        benchmark=BENCHMARK, scores=scores, details=details, provenance=provenance
    )


def _load(given: Result | StrPath) -> Result:
    if isinstance(given, Result):
        result, name = given.typed(), "One of the results"
    else:
        path = as_path(given) / RESULT if is_folder(as_path(given)) else as_path(given)
        if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
            raise SteelyardError(f"{path} is a table. Score it with --out, and compare that file.")
        result, name = (read_upstream if is_results_file(path) else Result.load)(path), str(path)
    if result.benchmark != BENCHMARK or result.details.get("kind") not in ("scores", "published"):
        raise SteelyardError(f"{name} is not from `humanlike run` or `humanlike score`.")
    if isinstance(result, RedactedHumanlikeScores):
        raise SteelyardError(f"{name} is a leaderboard's public copy, which has no cells to pair.")
    return result


def _model(result: Result, compared: Iterable[str]) -> ComparedHumanlikeModel:
    scores = {name: score.record() for name, score in result.scores.items()}
    shown = [name for name in compared if name in result.scores and not name.endswith("/effect")]
    return {
        "model": result.provenance.model,
        "scores": scores | model_effects(result.details.get("experiments", {})),
        "beside": {name: beside(result, name) for name in shown},
    }


def _shared_settings(a: Result, b: Result) -> dict[str, object]:
    """Refuse two Results that are on different scales, and give the settings of their scale."""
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
    if sources[0] != sources[1] and not (OVERALL in a.details and OVERALL in b.details):
        raise SteelyardError(f"The results are on different data: {sources[0]} and {sources[1]}.")
    return {name: first[name] for name in ("other", "overall")}


def _by_experiment(a: Result, b: Result, notes: list[str]) -> dict[str, Score]:
    names = [name for name in a.scores if name in b.scores and name != OVERALL]
    changes = {name: b.scores[name].value - a.scores[name].value for name in names}
    if not changes:
        return {}
    mean = Estimate.of_mean(np.array(list(changes.values())), item_keys(names), is_rate=False)
    notes.append(
        "Upstream's results hold no cells, so the interval is over the experiments. Nor do they "
        "say how often a model answered, so neither is called more humanlike."
    )
    return {OVERALL: intervals.interval(mean)} | {
        name: Score(value=n) for name, n in changes.items()
    }


def _by_cell(
    a: HumanlikeScores, b: HumanlikeScores, details: HumanlikeComparisonDetails
) -> dict[str, Score]:
    """Pair the cells. This adds the verdicts and the warnings to `details`."""
    of_a, of_b = a.details["experiments"], b.details["experiments"]
    shared = {name: _cell_pairs(of_a[name], of_b[name]) for name in of_a if name in of_b}
    ids = {cell["id"] for pairs in shared.values() for cell, _ in pairs}
    before, after = estimates(a, ids), estimates(b, ids)
    scores: dict[str, Score] = {}
    details["ahead"], details["when_answered"], notes = {}, {}, details["warnings"]
    for name in (name for name in before if name in a.scores and name in b.scores):
        first, second = list(before[name].values()), list(after[name].values())
        scores[name] = intervals.difference(first[0], second[0])
        details["ahead"][name] = intervals.outcome(first, second)
        if all(WHEN_ANSWERED in beside(one, name) for one in (a, b)):
            change = intervals.difference(before[name]["drop"], after[name]["drop"])
            details["when_answered"][name] = change.record()
    for name, pairs in shared.items():
        if effect := _effect_change(pairs, of_a[name]["effect"]):
            scores[f"{name}/effect"] = effect

    total = sum(len(one["cells"]) for side in (of_a, of_b) for one in side.values())
    if unshared := total - 2 * sum(map(len, shared.values())):
        notes.append(f"Left out {unshared:,} cells that only one of the results has.")
    if mixed := [name for name in shared if of_a[name]["measure"] != of_b[name]["measure"]]:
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
    return scores


def _cell_pairs(first: ExperimentRecord, second: ExperimentRecord) -> _CellPairs:
    def human(cell: CellCounts, codes: list[str]) -> dict[str, float]:
        return {code: n for code, n in zip(codes, cell["human"] or (), strict=False) if n}

    others = {cell["id"]: cell for cell in second["cells"]}
    pairs = [(cell, others[cell["id"]]) for cell in first["cells"] if cell["id"] in others]
    for one, other in pairs:
        if human(one, first["codes"]) != human(other, second["codes"]):
            raise SteelyardError(
                f"The results were scored against different people: their counts differ in "
                f"{one['id']}."
            )
        if one.get("scale") != other.get("scale"):
            raise SteelyardError(
                f"The results do not take the answers of {one['id']} for the same rating scale. "
                "An earlier release knew none. Score both again with `humanlike score`."
            )
    return pairs


def _effect_change(pairs: _CellPairs, effect: ConditionEffect | None) -> Score | None:
    if effect is None or len(effect["conditions"]) != 2:
        return None
    items, conditions = [c["item"] for c, _ in pairs], [c["condition"] for c, _ in pairs]
    rates = np.array([[cell["model_rate"] for cell in pair] for pair in pairs], dtype=np.float64)
    changes = np.diff(rates.reshape(-1, 2))[:, 0]  # NaN where either model has no rate
    groups = by_item(changes, items, conditions, effect["conditions"])
    if not all(groups):
        return None
    means = [
        Estimate.of_mean(np.array(list(group.values())), item_keys(group), is_rate=False)
        for group in groups
    ]
    change = intervals.weighted_sum(means, [1, -1])
    return intervals.interval(change) if min(map(len, groups)) > 1 else Score(value=change.value)


def estimates(
    result: HumanlikeScores, only: Container[str] | None = None
) -> dict[str, dict[str, Estimate]]:
    """Give both similarities of each experiment and of `overall`, in the form that is paired.

    The Result's own treatment of `Other` comes first. `only` holds the ids of the cells to use.
    """
    settings, unfinished = result.provenance.settings, result.details.get("unfinished", {})
    treatments = ("keep", "drop") if settings["other"] == "keep" else ("drop", "keep")
    found: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for other in treatments:
        parts = {}
        for name, record in result.details["experiments"].items():
            cells = [cell for cell in record["cells"] if only is None or cell["id"] in only]
            if cells and cells[0]["human"]:
                lost = np.array([unfinished.get(cell["id"], 0.0) for cell in cells])
                parts[name] = _of_cells(cells, lost, record, other)
        if parts:
            means, scored = zip(*parts.values(), strict=True)
            overall = _overall(means, np.array(scored), by_cells=settings["overall"] == "cells")
            for name, mean in zip([OVERALL, *parts], [overall, *means], strict=True):
                found[name][other] = mean
    return dict(found)


def _of_cells(
    cells: Sequence[CellCounts], lost: Floats, record: ExperimentRecord, other: str
) -> tuple[Estimate, int]:
    """Average the similarities, and count them. `lost` [cells] is the unfinished share."""
    human = np.array([cell["human"] for cell in cells], float)
    model = np.array([cell["model"] for cell in cells], float)
    keep_other = keeps_other(other, record["measure"])
    scales = places((cell.get("scale", ()) for cell in cells), record["codes"])
    scores = similarity(human, model, keep_other=keep_other, scales=scales)
    scored, keys = np.isfinite(scores), item_keys(cell["id"] for cell in cells)
    if scored.any():
        estimate = Estimate.of_mean(scores, keys, scored.astype(float))
    else:
        estimate = Estimate.of_mean(np.zeros(len(cells)), keys)
    # Every model must have the same size, whichever cells it answered.
    estimate = estimate.model_copy(update={"size": len(cells), "freedom": len(cells) - 1})

    least, most = _extremes(human, model, lost, keep_other, scales)
    least, most = np.fmin(least, scores), np.fmax(most, scores)
    # A cell that the model never answered could have had any similarity.
    least, most = np.where(scored, least, 0), np.where(scored, most, 1)
    asked = np.isfinite(similarity(human, human, keep_other=keep_other))
    if not asked.any():
        return estimate, 0
    cost = 0.0
    if record["measure"] == "sampled" and scored.any():
        scales = list(compress(scales, scored))
        cost = _cost_of_sampling(human[scored], model[scored], keep_other, scales)
    return estimate.within(least[asked].mean() + cost, most[asked].mean() + cost), int(scored.sum())


def _extremes(
    human: Floats, model: Floats, lost: Floats, keep_other: bool, scales: Scales
) -> tuple[Floats, Floats]:
    """Bound each cell's similarity, had its unfinished replies been least or most like people's."""
    settled, each = shares(model), np.eye(human.shape[1])
    # Those that were cut off are among the Other, and those that failed were never counted.
    settled[:, -1] = (settled[:, -1] - lost).clip(0)
    settled = np.nan_to_num(shares(settled)) * (1 - lost[:, None])  # [cells, codes]

    def at_best(people: Floats, known: Floats, unknown: Floats) -> Floats:
        wanted = shares(people * (keep_other | (np.arange(people.shape[1]) < people.shape[1] - 1)))
        total = 1 if keep_other else 1 - known[:, -1:]
        lacking = np.nan_to_num(shares((wanted * total - known).clip(0)))
        return similarity(people, known + unknown[:, -1:] * lacking, keep_other=keep_other)

    most = over_cuts(at_best, scales, human, settled, lost[:, None] * each[-1])
    # Distance grows toward the corners, where they all have one code. [codes, cells, codes]
    corners = settled + lost[:, None] * each[:, None]
    return np.fmin.reduce(similarity(human, corners, keep_other=keep_other, scales=scales)), most


def _cost_of_sampling(human: Floats, model: Floats, keep_other: bool, scales: Scales) -> float:
    """Find what a model with people's own distribution would lose by giving this few replies.

    Without it, a model that answers seldom would look less humanlike for that alone.
    """
    counted = keep_other | (np.arange(human.shape[1]) < human.shape[1] - 1)  # [codes]
    people, given = human * counted, np.ceil((model * counted).sum(axis=1))
    ceiling = redrawn(people, people, None, given, keep_other=keep_other, seed=0, scales=scales)
    return 1 - (ceiling or 1)


def _overall(parts: Sequence[Estimate], scored: Floats, *, by_cells: bool) -> Estimate:
    """Average the experiments. `scored` [experiments] counts the cells that have a similarity."""
    sizes = np.array([part.size if by_cells else 1 for part in parts])
    mean = intervals.weighted_sum(parts, (sizes / sizes.sum()).tolist())
    if not scored.any():
        return mean
    value = np.average([part.value for part in parts], weights=scored if by_cells else scored > 0)
    least, most = mean.value - mean.could_fall, mean.value + mean.could_rise
    return mean.model_copy(update={"value": float(value)}).within(least, most)
