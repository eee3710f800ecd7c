"""Compare two models on the same cells, here and on a leaderboard. No model is needed.

The similarity with `Other` mixes two things: how often a model answers in the asked form, and how
like people's its answers are. So a model is called more humanlike only if it also leads without
`Other`.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from itertools import compress

import numpy as np

from steelyard.core import gate, intervals
from steelyard.core.errors import IncomparableError, SteelyardError, count, warn
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.intervals import Estimate, Floats, item_keys
from steelyard.core.options import accepts
from steelyard.core.result import Provenance, Result, Score
from steelyard.core.runs import RESULT
from steelyard.humanlike.options import ASKING, OUTDATED, HumanlikeCompareOptions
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
    MovedCell,
    RedactedHumanlikeScores,
    beside,
    is_results_file,
    keeps_other,
    model_effects,
    read_upstream,
    shares_text,
)
from steelyard.humanlike.scoring import by_item
from steelyard.humanlike.similarity import Scales, over_cuts, places, redrawn, shares, similarity
from steelyard.humanlike.transcribing import is_run
from steelyard.models.options import run_title

_CellPairs = list[tuple[CellCounts, CellCounts]]
_Records = Mapping[str, ExperimentRecord]

_FALLS, _RISES = 10, 5  # how many cells that moved are listed
_VISIBLE = 0.0005


@accepts(HumanlikeCompareOptions)
@gate.gated(BENCHMARK)
def compare(
    first: Result | StrPath, second: Result | StrPath, *, options: HumanlikeCompareOptions
) -> HumanlikeComparison:
    """Subtract the first model's scores from the second's, with paired intervals.

    Each is a Result of `run` or `score`, its file, a run's folder, or upstream's results file.
    `details["ahead"]` says which is shown to be more humanlike, if either. That takes a lead both
    in the score and among the answers given, whose difference is in `details["when_answered"]`.
    With `fail_if_worse`, `details["gate"]` has the gate's verdict, and `check()` raises unless it
    passed.
    """
    vary = gate.choose_conditions(options.vary, (*ASKING, "prompts"))
    a, b = (_load(given, is_gated=options.fail_if_worse) for given in (first, second))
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
        raise IncomparableError("The two results have no scored cell in common.")
    unlike = _unlike(a, b, vary)
    details["warnings"] += [
        f"{one}, so a difference need not be the models'."
        for name, one in unlike.items()
        if name != "chat_template"
    ]
    details["warnings"] = list(map(warn, details["warnings"]))
    if options.fail_if_worse:
        details["gate"] = _judge(a, b, gate.advised(unlike), options)
    paths = [os.fspath(given) for given in (first, second) if not isinstance(given, Result)]
    if len(paths) == 2 and all(is_folder(as_path(path)) for path in paths):
        details["folders"] = paths
    words = [BENCHMARK, "compare", *paths] if len(paths) == 2 else None
    facts = a.provenance.model_dump(include={"data", "protocol"})
    provenance = Provenance.of(words, options, settings=settings, **facts)
    return HumanlikeComparison(
        benchmark=BENCHMARK, scores=scores, details=details, provenance=provenance
    )


def _load(given: Result | StrPath, *, is_gated: bool) -> Result:
    if isinstance(given, Result):
        result, name = given.typed(), "One of the results"
    else:
        path = as_path(given) / RESULT if is_folder(as_path(given)) else as_path(given)
        if is_run(path.parent) and path.name == RESULT and not path.exists():
            raise IncomparableError(f"The run in {given} has not finished with any scores.")
        if is_gated and path.name == RESULT and path.with_name(OUTDATED).exists():
            raise IncomparableError(f"The last run in {path.parent} has not finished.")
        if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl"):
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
        "model": result.provenance.model and run_title(result.provenance.model, asking_of(result)),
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
            raise IncomparableError(
                f"One result was scored with --{name} {first[name]} and the other with "
                f"{second[name]}. Score both alike."
            )
    sources = a.provenance.data, b.provenance.data
    # Tables may be copies under two names. Their human counts are compared cell by cell.
    if sources[0] != sources[1] and not (OVERALL in a.details and OVERALL in b.details):
        raise IncomparableError(
            f"The results are on different data: {sources[0]} and {sources[1]}."
        )
    return {name: first[name] for name in ("other", "overall")}


def asking_of(result: Result) -> dict[str, object]:
    """Give the settings under which a run's replies were asked for. A bare table states none."""
    settings = result.provenance.settings
    asked = settings.get("run", settings)
    if not isinstance(asked, dict) or asked.get("temperature") is None:
        return {}
    found = {name: asked.get(name) for name in ASKING}
    found["chat_template"] = found["chat_template"] is not False  # an endpoint has its own
    ignored = settings.get("ignored") or ()
    return found | {name: "the server's own" for name in found if name in ignored}


def _unlike(a: Result, b: Result, vary: Collection[str]) -> dict[str, str]:
    """Say how two runs were asked differently, apart from the ways that are meant to `vary`."""
    unlike = gate.unlike_conditions(asking_of(a), asking_of(b), vary)
    first, second = (one.details.get("prompts", {}) for one in (a, b))
    reworded = [cell for cell in first if second.get(cell, first[cell]) != first[cell]]
    if reworded and "prompts" not in vary:
        cells = f"{count(len(reworded), 'cell')}, such as {reworded[0]}"
        unlike["prompts"] = f"The runs differ in the prompts of {cells}"
    return unlike


def _judge(a: Result, b: Result, unlike: list[str], options: HumanlikeCompareOptions) -> gate.Gate:
    """Test the overall similarity and each experiment's, as the Results were scored."""
    if not (isinstance(a, HumanlikeScores) and isinstance(b, HumanlikeScores)):
        return gate.judge([], options, unlike=["Upstream's results hold no cells to pair."])
    if OVERALL not in a.scores or OVERALL not in b.scores:
        reason = "Without people's replies there is no similarity, and an effect is never worse."
        return gate.judge([], options, unlike=[f"{reason} Give the runs --human."])
    of_a, of_b = a.details["experiments"], b.details["experiments"]
    if mixed := _measured_differently(of_a, of_b):
        unlike = [f"The runs differ in the --measure of {', '.join(mixed)}."]
    first, second = ({c["id"] for one in of.values() for c in one["cells"]} for of in (of_a, of_b))
    before, after = (estimates(one, first & second, with_cut_off=True) for one in (a, b))
    other, is_alone = a.provenance.settings["other"], len(before) == 2
    contests = [
        gate.Contest(
            f"{name} similarity",
            [before[name][other]],
            [after[name][other]],
            "experiment" * (name != OVERALL),
        )
        for name in before
        if name == OVERALL or not is_alone  # a lone experiment's score is the overall one
    ]
    lacking = {
        "The second run lacks {} of the first": first - second,
        "The first run got no reply in {}": a.details.get("unfinished", {}).keys() & second - first,
    }
    gaps = [
        f"{sentence.format(count(len(cells), 'cell'))}, such as {min(cells)}."
        for sentence, cells in lacking.items()
        if cells
    ]
    note = "A table of replies does not state its settings, so those were not compared."
    is_stated = bool(asking_of(a) and asking_of(b))
    return gate.judge(contests, options, unlike=unlike, gaps=gaps, note="" if is_stated else note)


def _measured_differently(first: _Records, second: _Records) -> list[str]:
    return [
        name for name, one in first.items() if second.get(name, one)["measure"] != one["measure"]
    ]


def _moved(shared: Mapping[str, _CellPairs], first: _Records, second: _Records) -> list[MovedCell]:
    """List the cells whose similarity fell most, and then those in which it rose most."""
    changes = sorted(
        (
            (after - before, name, one, other, before, after)
            for name, pairs in shared.items()
            for one, other in pairs
            if (before := one.get("similarity")) is not None
            and (after := other.get("similarity")) is not None
        ),
        key=lambda change: change[0],
    )
    falls = [change for change in changes[:_FALLS] if change[0] < -_VISIBLE]
    rises = [change for change in changes[::-1][:_RISES] if change[0] > _VISIBLE]
    return [
        MovedCell(
            experiment=name,
            id=one["id"],
            item=one["item"],
            condition=one["condition"],
            first=before,
            second=after,
            people=shares_text(one["human"] or (), first[name]["codes"]),
            first_codes=shares_text(one["model"], first[name]["codes"]),
            second_codes=shares_text(other["model"], second[name]["codes"]),
        )
        for _, name, one, other, before, after in falls + rises
    ]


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
    details["moved"] = _moved(shared, of_a, of_b)

    total = sum(len(one["cells"]) for side in (of_a, of_b) for one in side.values())
    if unshared := total - 2 * sum(map(len, shared.values())):
        notes.append(f"Left out {unshared:,} cells that only one of the results has.")
    if mixed := _measured_differently(of_a, of_b):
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
            raise IncomparableError(
                f"The results were scored against different people: their counts differ in "
                f"{one['id']}."
            )
        if one.get("scale") != other.get("scale"):
            raise IncomparableError(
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
    # Items that all change alike show nothing of how others would vary.
    varies = min(map(len, groups)) > 1 and abs(change.residuals).max() > intervals.ROUNDING
    return intervals.interval(change) if varies else Score(value=change.value)


def estimates(
    result: HumanlikeScores, only: Container[str] | None = None, *, with_cut_off: bool = False
) -> dict[str, dict[str, Estimate]]:
    """Give both similarities of each experiment and of `overall`, in the form that is paired.

    The Result's own treatment of `Other` comes first. `only` holds the ids of the cells to use.
    `with_cut_off` counts a reply as unfinished even if it began, but gave no answer in time.
    """
    settings, unfinished = result.provenance.settings, Counter(result.details.get("unfinished", {}))
    unfinished.update(result.details.get("cut_off", {}) if with_cut_off else {})
    treatments = ("keep", "drop") if settings["other"] == "keep" else ("drop", "keep")
    found: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for other in treatments:
        parts = {}
        for name, record in result.details["experiments"].items():
            cells = [cell for cell in record["cells"] if only is None or cell["id"] in only]
            if cells and cells[0]["human"]:
                lost = np.array([min(unfinished[cell["id"]], 1) for cell in cells], float)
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
