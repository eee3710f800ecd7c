"""Two models on the questions that both answered, with paired intervals. No model is needed."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pydantic import ValidationError

from steelyard.core.errors import SteelyardError, SteelyardWarning, require_at_least, warn
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.intervals import Estimate, difference, item_keys, outcome
from steelyard.core.options import command_line
from steelyard.core.result import ProtocolName, Provenance, Result, Score, choose_protocol
from steelyard.models.generation.backend import digest
from steelyard.robustness.marks import MISSING, Marks, TaskMarks
from steelyard.robustness.options import DESIGNS
from steelyard.robustness.running import rescore
from steelyard.robustness.scoring import (
    BENCHMARK,
    HEADLINES,
    Key,
    MarkedDataset,
    Rates,
    estimates,
    is_greedy,
    nested,
)


@dataclass(frozen=True)
class _Shared:
    """One dataset in two runs, on the questions that both have."""

    digests: list[str]
    rates: list[Rates]
    estimates: list[dict[Key, Estimate]]


def compare(
    first: Result | StrPath,
    second: Result | StrPath,
    *,
    protocol: str = "corrected",
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """The second model's scores less the first's, over the responses that both have.

    Each is a Result of `run` or `rescore`, the file it was saved in, or a folder to rescore.
    `details["datasets"][name]["ahead"]` says which is shown to be ahead in each score, if either.
    """
    protocol = choose_protocol(protocol)
    require_at_least("seed", seed, 0)
    (one, ones), (other, others) = (_load(source, progress) for source in (first, second))
    unlike = _unlike_decoding(one.provenance, other.provenance)
    notes, used = [*unlike, *_remarks(one.provenance, other.provenance)], []
    datasets: dict[str, Any] = {}
    for name in (name for name in DESIGNS if name in ones or name in others):
        found = (
            name in ones and name in others and _paired(name, ones[name], others[name], protocol)
        )
        if not found:
            notes.append(f"{DESIGNS[name].title} is left out: the runs share no response to it.")
            continue
        shared, title = found.digests, DESIGNS[name].title
        if len(shared) < max(len(run[name].items.digest) for run in (ones, others)):
            notes.append(f"{title}: only {len(shared):,} questions are in both runs.")
        used += shared
        differences, outcomes = _differences(found, alike=not unlike)
        if "unfinished" in outcomes.values():
            notes.append(
                f"{title}: replies that were cut off or failed could account for a difference, so "
                "its interval allows for them and neither model is ahead. Finish the runs, or give "
                "the replies more tokens."
            )
        datasets[name] = {
            "questions": len(shared),
            "first": nested(found.rates[0].scores(seed)),
            "second": nested(found.rates[1].scores(seed)),
            "difference": nested(differences),
            "ahead": {"/".join(key): verdict for key, verdict in outcomes.items()},
        }
    if not datasets:
        raise SteelyardError(
            "The runs have no question and task in common. Give both the same --data and --seed."
        )
    paths = [os.fspath(source) for source in (first, second) if not isinstance(source, Result)]
    command = command_line(["robustness", "compare", *paths], {"seed": seed, "protocol": protocol})
    return Result(
        benchmark=BENCHMARK,
        scores={
            f"{name}/{headline}_difference": dataset["difference"][headline]
            for name, dataset in datasets.items()
            for headline in HEADLINES
            if headline in dataset["difference"]
        },
        details={
            "compared": [result.provenance.model_dump() for result in (one, other)],
            "official": all(result.details.get("official") for result in (one, other)),
            "warnings": list(map(warn, notes)),
            "datasets": datasets,
        },
        provenance=Provenance(
            data=one.provenance.data if one.provenance.data == other.provenance.data else None,
            data_hash=digest(sorted(used)),
            protocol=protocol,
            seed=seed,
            command=command if len(paths) == 2 else None,
        ),
    )


def _load(source: Result | StrPath, progress: bool) -> tuple[Result, dict[str, MarkedDataset]]:
    if isinstance(source, Result):
        result = source
    elif is_folder(as_path(source)):
        # Its remarks are about one run's scores, which are not the ones shown here.
        with warnings.catch_warnings(action="ignore", category=SteelyardWarning):
            result = rescore(source, progress=progress)
    else:
        result = Result.load(source)
    try:
        datasets = result.details["datasets"].items()
        return result, {name: MarkedDataset.model_validate(own) for name, own in datasets}
    except (KeyError, AttributeError, ValidationError) as error:
        name = "That Result" if isinstance(source, Result) else source
        raise SteelyardError(f"{name} is not from `robustness run` or `rescore`.") from error


def _unlike_decoding(one: Provenance, other: Provenance) -> list[str]:
    """The reasons, if any, that the runs were made under different conditions."""
    reasons = _differing(one, other, ("temperature", "top_p", "top_k"))
    if is_greedy(one) != is_greedy(other):
        model = (other if is_greedy(one) else one).model
        reasons.append(f"{model} did not take the temperature that it was given")
    return [f"{reason}, so there is no interval and no verdict." for reason in reasons]


def _remarks(one: Provenance, other: Provenance) -> list[str]:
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
    name: str, one: MarkedDataset, other: MarkedDataset, protocol: ProtocolName
) -> _Shared | None:
    keys, ours, theirs = np.intersect1d(
        item_keys(one.items.digest), item_keys(other.items.digest), return_indices=True
    )
    if not len(keys):
        return None
    first, second = one.marks(protocol), other.marks(protocol)
    before: Marks = {}
    after: Marks = {}
    for task in (task for task in first if task in second):
        if labels := [label for label in first[task].variants if label in second[task].variants]:
            before[task] = first[task].part(ours.tolist(), labels)
            after[task] = second[task].part(theirs.tolist(), labels)
    subjects = [one.items.subject[row] for row in ours]
    rates_of = partial(
        Rates.of,
        subjects=subjects,
        available=one.available if one.available == other.available else Counter(subjects),
        macro=DESIGNS[name].macro,
        protocol=protocol,
    )
    scored = [
        {task: _shared_with(a[task], b[task]) for task in a}
        for a, b in ((before, after), (after, before))
    ]
    rates = list(map(rates_of, scored))
    if not rates[0].keys:
        return None
    both = [
        estimates(rates_of, *marks, keys) for marks in zip(scored, (before, after), strict=True)
    ]
    return _Shared([one.items.digest[row] for row in ours], rates, both)


def _differences(shared: _Shared, *, alike: bool) -> tuple[dict[Key, Score], dict[Key, str]]:
    before, after = shared.estimates
    keys = [key for key in before if key in after]
    if not alike:
        bare = {key: Score(value=after[key].value - before[key].value) for key in keys}
        return bare, dict.fromkeys(keys, "incomparable")
    return (
        {key: difference(before[key], after[key]) for key in keys},
        {key: outcome([before[key]], [after[key]]) for key in keys},
    )


def _shared_with(own: TaskMarks, other: TaskMarks) -> TaskMarks:
    """`own` without what `other` lacks."""
    compared = [bool(pairs) for pairs in other.pairs]
    return TaskMarks(
        variants=own.variants,
        grades=[
            "".join(MISSING if b == MISSING else a for a, b in zip(ours, theirs, strict=True))
            for ours, theirs in zip(own.grades, other.grades, strict=True)
        ],
        agreeing=[n * kept for n, kept in zip(own.agreeing, compared, strict=True)],
        pairs=[n * kept for n, kept in zip(own.pairs, compared, strict=True)],
    )
