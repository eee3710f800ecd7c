"""Two models on the questions that both answered, with paired intervals. No model is needed."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from steelyard.core.commands import command_line
from steelyard.core.errors import SteelyardError, SteelyardWarning, require_at_least, warn
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.result import ProtocolName, Provenance, Result, choose_protocol
from steelyard.models.generation.requests import digest
from steelyard.robustness.benchmark import DESIGNS
from steelyard.robustness.rescoring import rescore
from steelyard.robustness.scoring.marks import MISSING, Marks, TaskMarks
from steelyard.robustness.scoring.metrics import HEADLINES, Rates, differences
from steelyard.robustness.scoring.results import BENCHMARK, nested

_SETTINGS = ("templates", "max_new_tokens", "temperature", "top_p", "top_k")


class _Items(BaseModel):
    subject: list[str]
    digest: list[str]
    corrected: Marks
    upstream: Marks

    @property
    def rows(self) -> dict[tuple[str, int], int]:
        """Each question's row, by its content and, for a repeated one, its turn."""
        seen: Counter[str] = Counter()
        found = {}
        for row, content in enumerate(self.digest):
            found[content, seen[content]] = row
            seen[content] += 1
        return found


class _Dataset(BaseModel):
    available: dict[str, int]
    items: _Items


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
    """
    protocol = choose_protocol(protocol)
    require_at_least("seed", seed, 0)
    (one, ones), (other, others) = (_load(source, progress) for source in (first, second))
    notes, used = _unlike_settings(one, other), []
    datasets: dict[str, Any] = {}
    for name in (name for name in DESIGNS if name in ones or name in others):
        found = (
            name in ones and name in others and _paired(name, ones[name], others[name], protocol)
        )
        if not found:
            notes.append(f"{DESIGNS[name].title} is left out: the runs share no response to it.")
            continue
        before, after, shared = found
        if len(shared) < max(len(own[name].items.digest) for own in (ones, others)):
            notes.append(f"{DESIGNS[name].title}: only {len(shared):,} questions are in both runs.")
        used += shared
        datasets[name] = {
            "questions": len(shared),
            "first": nested(before.scores(seed)),
            "second": nested(after.scores(seed)),
            "difference": nested(differences(before, after, seed)),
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


def _load(source: Result | StrPath, progress: bool) -> tuple[Result, dict[str, _Dataset]]:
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
        return result, {name: _Dataset.model_validate(own) for name, own in datasets}
    except (KeyError, AttributeError, ValidationError) as error:
        name = "That Result" if isinstance(source, Result) else source
        raise SteelyardError(f"{name} is not from `robustness run` or `rescore`.") from error


def _unlike_settings(one: Result, other: Result) -> list[str]:
    ours, theirs = one.provenance.settings, other.provenance.settings
    sampled = [
        f"{run.provenance.model} sampled at a temperature of its own, even in the greedy tasks."
        for run in (one, other)
        if "temperature" in run.provenance.settings.get("ignored", ())
    ]
    return sampled + [
        f"The runs differ in {name.replace('_', ' ')} ({ours[name]} and {theirs[name]}), so a "
        "difference need not be the models'."
        for name in _SETTINGS
        if name in ours and name in theirs and ours[name] != theirs[name]
    ]


def _paired(
    name: str, one: _Dataset, other: _Dataset, protocol: ProtocolName
) -> tuple[Rates, Rates, list[str]] | None:
    """Both models' rates over the questions that they share, and those questions' digests."""
    ours, theirs = one.items.rows, other.items.rows
    shared = [key for key in ours if key in theirs]
    if not shared:
        return None
    rows = [ours[key] for key in shared], [theirs[key] for key in shared]
    sheets: Sequence[Mapping[str, TaskMarks]] = [getattr(d.items, protocol) for d in (one, other)]
    before: Marks = {}
    after: Marks = {}
    for task in (task for task in sheets[0] if task in sheets[1]):
        labels = [label for label in sheets[0][task].variants if label in sheets[1][task].variants]
        if labels:
            a, b = (_part(own[task], at, labels) for own, at in zip(sheets, rows, strict=True))
            before[task], after[task] = _shared_with(a, b), _shared_with(b, a)
    subjects = [one.items.subject[row] for row in rows[0]]
    available = one.available if one.available == other.available else Counter(subjects)
    first, second = (
        Rates.of(marks, subjects, available, macro=DESIGNS[name].macro, protocol=protocol)
        for marks in (before, after)
    )
    return (first, second, [content for content, _ in shared]) if first.keys else None


def _part(sheet: TaskMarks, rows: Sequence[int], labels: list[str]) -> TaskMarks:
    columns = [sheet.variants.index(label) for label in labels]
    return TaskMarks(
        variants=labels,
        grades=["".join(sheet.grades[row][column] for column in columns) for row in rows],
        agreeing=[sheet.agreeing[row] for row in rows],
        pairs=[sheet.pairs[row] for row in rows],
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
