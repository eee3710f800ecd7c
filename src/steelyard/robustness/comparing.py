"""Comparing two models on the questions that both answered, with paired intervals."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steelyard.core import gate
from steelyard.core.errors import IncomparableError, SteelyardError, count, warn
from steelyard.core.files import StrPath, as_path
from steelyard.core.hashing import digest
from steelyard.core.hosting import quietly
from steelyard.core.intervals import Estimate, difference, outcome
from steelyard.core.options import accepts, command_line
from steelyard.core.result import Provenance, Result, Score
from steelyard.core.runs import RESULT
from steelyard.models.generation.thinking import after_thinking
from steelyard.robustness import conditions
from steelyard.robustness.marks import Responses
from steelyard.robustness.options import (
    DESIGNS,
    PLAN,
    RescoreOptions,
    RobustnessCompareOptions,
)
from steelyard.robustness.pairing import PairedDataset, Part
from steelyard.robustness.plan import RunPlan
from steelyard.robustness.rescoring import is_saved_result, read_responses, rescore
from steelyard.robustness.results import (
    BENCHMARK,
    HEADLINES,
    ComparedDataset,
    ComparedPart,
    LostReply,
    RobustnessComparison,
    RobustnessComparisonDetails,
    RobustnessScores,
    to_blame,
)
from steelyard.robustness.scoring import is_greedy, nested

_EXCERPT = 100
"""How many characters of a question or a reply are quoted."""


@dataclass(frozen=True)
class _Run:
    """One side of a comparison."""

    scores: RobustnessScores
    replies: StrPath | None
    """Where the very replies behind the scores are, if they can still be found."""


@accepts(RobustnessCompareOptions)
@gate.gated(BENCHMARK)
def compare(
    first: Result | StrPath,
    second: Result | StrPath,
    *,
    options: RobustnessCompareOptions,
    progress: bool = True,
) -> RobustnessComparison:
    """Give the second model's scores less the first's, over the responses that both have.

    Each run is a Result of `run` or `rescore`, its file, or anything that `rescore` reads.
    `details["datasets"][name]["ahead"]` says which model is ahead in each score, if either. With
    `fail_if_worse`, `details["gate"]` has a verdict on them all, for which `check()` raises.
    """
    options.check_is_share()
    vary = gate.choose_conditions(options.vary, conditions.CONDITIONS)
    runs = [_load(source, options, progress) for source in (first, second)]
    one, other = (run.scores for run in runs)
    unlike = conditions.unlike(one, other, vary)
    if is_greedy(one.provenance) != is_greedy(other.provenance) and "temperature" not in vary:
        model = (other if is_greedy(one.provenance) else one).provenance.model
        unlike["temperature"] = f"{model} did not take the temperature that it was given"
    paired, notes = _paired(one, other, options)
    if not paired:
        reason = (
            "The runs have no question and task in common. Give both the same --data and --seed"
        )
        ours, theirs = (run.details["datasets"].keys() for run in (one, other))
        if ours.isdisjoint(theirs):
            reason = (
                f"The runs have no dataset in common: the first was asked as {', '.join(ours)} "
                f"and the second as {', '.join(theirs)}. Run both with one --data and --grader"
            )
        raise IncomparableError(". ".join([reason, *unlike.values()]) + ".")

    is_alike = unlike.keys().isdisjoint(conditions.SAMPLING)
    datasets = {shared.name: _compared(shared, options.seed, is_alike) for shared in paired}
    _quote(datasets, runs, options.part(RescoreOptions, protocol="corrected"))
    notes = [*_remarks(one.provenance, other.provenance, unlike), *notes, *_doubts(datasets)]
    for which, run in (("First", one), ("Second", other)):
        if run.provenance.settings.get("imported"):  # its reader may have left replies out
            notes += [f"{which} run: {note}" for note in run.details["warnings"]]
    details: RobustnessComparisonDetails = {
        "compared": [one.provenance.model_dump(), other.provenance.model_dump()],
        "official": one.details["official"] and other.details["official"],
        "warnings": list(map(warn, notes)),
        "datasets": datasets,
    }
    if replies := [os.fspath(run.replies) for run in runs if run.replies]:
        flags = {name: getattr(options, name) for name in ("protocol", "grader")}
        flags = {
            name: v for name, v in flags.items() if options.is_changed(name) and not callable(v)
        }
        details["view_command"] = command_line(["view", *replies], flags)
    if options.fail_if_worse:
        details["gate"] = _judged(runs, paired, unlike, options)
    paths = [os.fspath(given) for given in (first, second) if isinstance(given, str | os.PathLike)]
    return RobustnessComparison(
        benchmark=BENCHMARK,
        scores={
            f"{name}/{headline}_difference": Score(**dataset["difference"][headline])
            for name, dataset in datasets.items()
            for headline in HEADLINES
            if headline in dataset["difference"]
        },
        details=details,
        provenance=Provenance.of(
            ["robustness", "compare", *paths] if len(paths) == 2 else None,
            options,
            data=one.provenance.data if one.provenance.data == other.provenance.data else None,
            data_hash=digest(sorted(held for shared in paired for held in shared.digests)),
            settings={"grader": other.provenance.settings.get("grader")},
        ),
    )


def _load(source: Result | StrPath, options: RobustnessCompareOptions, progress: bool) -> _Run:
    """Read a run. Its replies are graded again unless their scores are known to be current."""
    path = as_path(source) if isinstance(source, str | os.PathLike) else None
    if isinstance(source, Result) or (path and is_saved_result(path)):
        name = "That Result" if path is None else str(path)
        result = source.typed() if isinstance(source, Result) else Result.load(source)
        if not isinstance(result, RobustnessScores):
            raise SteelyardError(f"{name} is not from `robustness run` or `rescore`.")
        # The folder that a Result names may hold a later run by now.
        places = [path and path.parent, (named := result.details.get("folder")) and Path(named)]
        folder = next((place for place in places if place and _is_scored(place, result)), None)
        if options.grader is None or folder is None:
            return _Run(result, folder)
        source = path = folder
    saved = None
    if path and (path / PLAN).is_file():
        with suppress(SteelyardError):
            saved = RobustnessScores.load(path / RESULT)
        # A server's copies of one sample count as one under the corrected protocol alone.
        is_as_wanted = options.grader is None and saved and saved.provenance.protocol == "corrected"
        if saved and is_as_wanted and _is_scored(path, saved):
            return _Run(saved, path)
        # `rescore` would fall back on the replies of the run before, perhaps another checkpoint's.
        if options.fail_if_worse and not any((path / RunPlan.read(path).store).glob("*/*.jsonl")):
            raise IncomparableError(f"The last run in {path} got no reply.")
    with quietly():  # its warnings are about one run's scores, which are not shown here
        scores = rescore(source, grader=options.grader, progress=progress)
    # In 0.1.0 only the Result recorded failed requests, which leave a run finished.
    if saved and "files_hash" not in saved.details:
        gaps = [gap for gap in scores.details["gaps"] if not gap.startswith(conditions.UNFINISHED)]
        if gaps == saved.details["gaps"]:
            scores.details["gaps"] = gaps
    return _Run(scores, path)


def _is_scored(folder: Path, result: RobustnessScores) -> bool:
    """Tell whether a Result was scored from the very files that a folder holds now."""
    try:
        plan = RunPlan.read(folder)
    except SteelyardError:
        return False
    graders = (source.settings.get("grader") for source in (plan.provenance, result.provenance))
    current = conditions.files_hash(folder, plan.store, plan.identity)
    return len(set(graders)) == 1 and result.details.get("files_hash") == current


def _paired(
    one: RobustnessScores, other: RobustnessScores, options: RobustnessCompareOptions
) -> tuple[list[PairedDataset], list[str]]:
    """Pair each dataset, and say what is left out."""
    ones, others = one.details["datasets"], other.details["datasets"]
    paired, notes = [], []
    for name in (name for name in DESIGNS if name in ones or name in others):
        title, shared = DESIGNS[name].title, None
        if name in ones and name in others:
            shared = PairedDataset.of(name, ones[name], others[name], options.protocol)
        if shared is None:
            notes.append(f"{title} is left out: the runs share no response to it.")
            continue
        if len(shared.rows) < max(ones[name]["questions"], others[name]["questions"]):
            notes.append(f"{title}: only {len(shared.rows):,} questions are in both runs.")
        paired.append(shared)
    return paired, notes


def _compared(shared: PairedDataset, seed: int, is_alike: bool) -> ComparedDataset:
    """Take the differences. Runs that were sampled in different ways get no intervals."""

    def judged(first: Estimate, second: Estimate) -> tuple[Score, str]:
        if not is_alike:
            return Score(value=second.value - first.value), "incomparable"
        return difference(first, second), outcome([first], [second])

    def record(part: Part) -> ComparedPart:
        gap, ahead = judged(part.first, part.second)
        return {
            "task": part.task,
            "label": part.label,
            "wording": part.task and shared.wording(part.task, part.label),
            "first": part.first.value,
            "second": part.second.value,
            **gap.record(),
            "ahead": ahead,
        }

    averages = {key: judged(*both) for key, both in shared.averages.items()}
    variants = list(map(record, shared.variants))
    fallen = [part for part in variants if part["value"] < 0]
    dataset: ComparedDataset = {
        "questions": len(shared.rows),
        "first": nested(shared.first.rates.scores(seed)),
        "second": nested(shared.second.rates.scores(seed)),
        "difference": nested({key: gap for key, (gap, _) in averages.items()}),
        "ahead": {"/".join(key): ahead for key, (_, ahead) in averages.items()},
        "variants": variants,
        "worst_variant": min(fallen, key=lambda part: part["value"], default=None),
        "subjects": list(map(record, shared.subjects)),
        "flipped": shared.flipped(),
    }
    dataset["examples"] = shared.examples(to_blame(dataset))
    return dataset


def _quote(
    datasets: Mapping[str, ComparedDataset], runs: Sequence[_Run], options: RescoreOptions
) -> None:
    """Add the text of the questions that flipped, and of the examples. A Result holds neither."""
    if not any(dataset["flipped"] for dataset in datasets.values()):
        return
    for side, run in zip(("first", "second"), runs, strict=True):
        found: list[Responses] = []
        with quietly(), suppress(SteelyardError):  # a pipe cannot be read again
            found = read_responses(run.replies, options)[1] if run.replies else []
        questions = {
            question.digest: (responses, row)
            for responses in found
            for row, question in enumerate(responses.questions.questions)
        }
        for dataset in datasets.values():
            for flipped in dataset["flipped"]:
                if held := questions.get(flipped["digest"]):
                    flipped["question"] = _brief(held[0].questions.questions[held[1]].text) or None
            for example in dataset["examples"]:
                if held := questions.get(example["digest"]):
                    example.update(_transcript(*held, example, side))


def _transcript(responses: Responses, row: int, example: LostReply, side: str) -> Any:
    """Quote a question, its key as the variant showed it, and the end of one run's reply."""
    variants, wanted = (
        [(v.task, v.label) for v in responses.variants],
        (example["task"], example["label"]),
    )
    if wanted not in variants:
        return {}
    column = variants.index(wanted)
    question, reply = responses.questions.questions[row], responses.replies[row][column]
    key = question.gold
    if question.options:
        key = f"{responses.variants[column].as_shown(key, question)}: {question.answer}".rstrip(
            ": "
        )
        if example.get("key", _brief(key)) != _brief(key):  # the runs shuffled the options apart
            key = f"{example['key'].partition(':')[0]} for the first, then {key}"
    text = " ".join(after_thinking(reply.text).split()) if reply else ""
    ending = text if len(text) <= _EXCERPT else "…" + text[-_EXCERPT:]
    ending += " (cut off)" * bool(reply and reply.cut_off)
    return {"question": _brief(question.text), "key": _brief(key), side: ending}


def _brief(text: str) -> str:
    """Shorten a question. Those on one passage begin alike, so both ends are kept."""
    text = " ".join(text.split())
    return min(text, f"{text[: _EXCERPT // 3]} … {text[-2 * _EXCERPT // 3 :]}", key=len)


def _judged(
    runs: Sequence[_Run],
    paired: Sequence[PairedDataset],
    unlike: Mapping[str, str],
    options: RobustnessCompareOptions,
) -> gate.Gate:
    one, other = (run.scores for run in runs)
    gaps = list(conditions.lacking(one, other))
    unanswered = {shared.name: shared.unanswered() for shared in paired}
    for name in sorted(one.details["datasets"].keys() & other.details["datasets"].keys()):
        if parts := unanswered.get(name, ["any variant"]):
            more = f" and {count(len(parts) - 1, 'other part')}" * (len(parts) > 1)
            gaps.append(f"{DESIGNS[name].title}: the runs share no reply in {parts[0]}{more}.")
    is_imported = any(run.provenance.settings.get("imported") for run in (one, other))
    return gate.judge(
        [contest for shared in paired for contest in shared.contests(is_alone=len(paired) == 1)],
        options,
        in_points=True,
        unlike=gate.advised(unlike),
        gaps=gaps,
        note="Conditions that an imported run does not record were not checked." * is_imported,
    )


def _remarks(one: Provenance, other: Provenance, unlike: Mapping[str, str]) -> list[str]:
    """Warn of unlike conditions. Only unlike sampling leaves the differences without a verdict."""
    remarks = [
        f"{reason}, so there is no interval and no verdict."
        if name in conditions.SAMPLING
        else f"{reason}, so a difference need not be the models'."
        for name, reason in unlike.items()
    ]
    if "grader" in unlike:
        remarks.append("Give compare a --grader, and it grades the replies of both runs alike.")
    if not (is_greedy(one) or is_greedy(other)):
        remarks.append("Neither model took the temperature that it was given.")
    return remarks


def _doubts(datasets: Mapping[str, ComparedDataset]) -> list[str]:
    return [
        f"{DESIGNS[name].title}: replies that were cut off or failed could account for a "
        "difference, so its interval allows for them and neither model is ahead. Finish the runs, "
        "or give the replies more tokens."
        for name, dataset in datasets.items()
        if "unfinished" in dataset["ahead"].values()
    ]
