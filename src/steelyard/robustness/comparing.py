"""Comparing two models on the questions that both answered, with paired intervals."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from steelyard.core.errors import SteelyardError, warn
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.hashing import digest
from steelyard.core.hosting import quietly
from steelyard.core.intervals import Estimate, difference, item_keys, outcome
from steelyard.core.options import ProtocolName, accepts
from steelyard.core.result import Provenance, Result, Score
from steelyard.robustness.marks import Marks, TaskMarks, stored_marks
from steelyard.robustness.options import DESIGNS, RobustnessCompareOptions
from steelyard.robustness.rescoring import rescore
from steelyard.robustness.results import (
    BENCHMARK,
    HEADLINES,
    MISSING,
    ComparedDataset,
    DatasetDetails,
    RobustnessComparison,
    RobustnessScores,
)
from steelyard.robustness.scoring import Key, Rates, Weighting, is_greedy, nested


@dataclass(frozen=True)
class _PairedDataset:
    """One dataset in two runs, on the questions that both have."""

    digests: list[str]
    rates: list[Rates]
    estimates: list[dict[Key, Estimate]]


@accepts(RobustnessCompareOptions)
def compare(
    first: Result | StrPath,
    second: Result | StrPath,
    *,
    options: RobustnessCompareOptions,
    progress: bool = True,
) -> RobustnessComparison:
    """Give the second model's scores less the first's, over the responses that both have.

    Each run is a Result of `run` or `rescore`, the file it was saved in, or a folder to rescore.
    `details["datasets"][name]["ahead"]` says which model is ahead in each score, if either.
    """
    one, other = _load(first, progress), _load(second, progress)
    ones, others = one.details["datasets"], other.details["datasets"]
    unlike = _unlike_decoding(one.provenance, other.provenance)
    notes, used = [*unlike, *_remarks(one.provenance, other.provenance)], []
    datasets: dict[str, ComparedDataset] = {}
    for name in (name for name in DESIGNS if name in ones or name in others):
        title, is_in_both = DESIGNS[name].title, name in ones and name in others
        shared = _paired(name, ones[name], others[name], options.protocol) if is_in_both else None
        if shared is None:
            notes.append(f"{title} is left out: the runs share no response to it.")
            continue
        if len(shared.digests) < max(ones[name]["questions"], others[name]["questions"]):
            notes.append(f"{title}: only {len(shared.digests):,} questions are in both runs.")
        used += shared.digests
        differences, outcomes = _differences(shared, alike=not unlike)
        if "unfinished" in outcomes.values():
            notes.append(
                f"{title}: replies that were cut off or failed could account for a difference, so "
                "its interval allows for them and neither model is ahead. Finish the runs, or give "
                "the replies more tokens."
            )
        datasets[name] = {
            "questions": len(shared.digests),
            "first": nested(shared.rates[0].scores(options.seed)),
            "second": nested(shared.rates[1].scores(options.seed)),
            "difference": nested(differences),
            "ahead": {"/".join(key): verdict for key, verdict in outcomes.items()},
        }
    if not datasets:
        raise SteelyardError(
            "The runs have no question and task in common. Give both the same --data and --seed."
        )
    paths = [os.fspath(source) for source in (first, second) if not isinstance(source, Result)]
    return RobustnessComparison(
        benchmark=BENCHMARK,
        scores={
            f"{name}/{headline}_difference": Score(**dataset["difference"][headline])
            for name, dataset in datasets.items()
            for headline in HEADLINES
            if headline in dataset["difference"]
        },
        details={
            "compared": [one.provenance.model_dump(), other.provenance.model_dump()],
            "official": one.details["official"] and other.details["official"],
            "warnings": list(map(warn, notes)),
            "datasets": datasets,
        },
        provenance=Provenance.of(
            ["robustness", "compare", *paths] if len(paths) == 2 else None,
            options,
            data=one.provenance.data if one.provenance.data == other.provenance.data else None,
            data_hash=digest(sorted(used)),
        ),
    )


def _load(source: Result | StrPath, progress: bool) -> RobustnessScores:
    if isinstance(source, Result):
        name, result = "That Result", source.typed()
    elif is_folder(as_path(source)):
        with quietly():  # its warnings are about one run's scores, which are not shown here
            return rescore(source, progress=progress)
    else:
        name, result = os.fspath(source), Result.load(source)
    if not isinstance(result, RobustnessScores):
        raise SteelyardError(f"{name} is not from `robustness run` or `rescore`.")
    return result


def _unlike_decoding(one: Provenance, other: Provenance) -> list[str]:
    """List the ways in which the runs sampled so differently that no verdict is possible."""
    reasons = _differing(one, other, ("temperature", "top_p", "top_k"))
    if is_greedy(one) != is_greedy(other):
        model = (other if is_greedy(one) else one).model
        reasons.append(f"{model} did not take the temperature that it was given")
    return [f"{reason}, so there is no interval and no verdict." for reason in reasons]


def _remarks(one: Provenance, other: Provenance) -> list[str]:
    """List the lesser differences between the runs, which leave the verdict standing."""
    remarks = [
        f"{reason}, so a difference need not be the models'."
        for reason in _differing(one, other, ("templates", "max_new_tokens"))
    ]
    if not (is_greedy(one) or is_greedy(other)):
        remarks.append("Neither model took the temperature that it was given.")
    return remarks


def _differing(one: Provenance, other: Provenance, names: Sequence[str]) -> list[str]:
    ours, theirs = one.settings, other.settings
    return [
        f"The runs differ in {name.replace('_', ' ')} ({ours[name]} and {theirs[name]})"
        for name in names
        if name in ours and name in theirs and ours[name] != theirs[name]
    ]


def _paired(
    name: str, one: DatasetDetails, other: DatasetDetails, protocol: ProtocolName
) -> _PairedDataset | None:
    """Match the questions, tasks and variants of two runs. Give None if they share no response."""
    keys, ours, theirs = np.intersect1d(
        item_keys(one["items"]["digest"]), item_keys(other["items"]["digest"]), return_indices=True
    )
    if not len(keys):
        return None
    first, second = stored_marks(one, protocol), stored_marks(other, protocol)
    before: Marks = {}
    after: Marks = {}
    for task in (task for task in first if task in second):
        if labels := [label for label in first[task].variants if label in second[task].variants]:
            before[task] = first[task].part(ours.tolist(), labels)
            after[task] = second[task].part(theirs.tolist(), labels)
    subjects = [one["items"]["subject"][row] for row in ours]
    available = one["available"] if one["available"] == other["available"] else Counter(subjects)
    weighting = Weighting(name, subjects, available, protocol)
    scored = [
        {task: _shared_with(a[task], b[task]) for task in a}
        for a, b in ((before, after), (after, before))
    ]
    rates = list(map(weighting.rates, scored))
    if not rates[0].keys:
        return None
    both = [
        weighting.estimates(*marks, keys) for marks in zip(scored, (before, after), strict=True)
    ]
    return _PairedDataset([one["items"]["digest"][row] for row in ours], rates, both)


def _differences(shared: _PairedDataset, *, alike: bool) -> tuple[dict[Key, Score], dict[Key, str]]:
    before, after = shared.estimates
    keys = [key for key in before if key in after]
    if not alike:
        bare = {key: Score(value=after[key].value - before[key].value) for key in keys}
        return bare, dict.fromkeys(keys, "incomparable")
    return (
        {key: difference(before[key], after[key]) for key in keys},
        {key: outcome([before[key]], [after[key]]) for key in keys},
    )


def _shared_with(marks: TaskMarks, other: TaskMarks) -> TaskMarks:
    """Drop from `marks` the responses that `other` lacks."""
    compared = [bool(pairs) for pairs in other.pairs]
    return TaskMarks(
        variants=marks.variants,
        grades=[
            "".join(MISSING if b == MISSING else a for a, b in zip(ours, theirs, strict=True))
            for ours, theirs in zip(marks.grades, other.grades, strict=True)
        ],
        agreeing=[n * kept for n, kept in zip(marks.agreeing, compared, strict=True)],
        pairs=[n * kept for n, kept in zip(marks.pairs, compared, strict=True)],
    )
