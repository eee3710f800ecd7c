"""Responses as a Result: both protocols' figures, and the marks that they come from."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

import numpy as np

from steelyard.core.errors import SteelyardError, warn
from steelyard.core.progress import track
from steelyard.core.result import ProtocolName, Provenance, Result, Score
from steelyard.models.generation.backend import digest
from steelyard.robustness.data.questions import QuestionSet
from steelyard.robustness.scoring.marks import MISSING, UNREADABLE, Marks, TaskMarks, mark
from steelyard.robustness.scoring.metrics import HEADLINES, Key, Rates
from steelyard.robustness.scoring.responses import Responses
from steelyard.robustness.scoring.standing import gaps, remarks
from steelyard.robustness.scoring.unstable import least_stable

BENCHMARK = "robustness"


def is_greedy(provenance: Provenance) -> bool:
    """Whether the model took the temperature that it was given, which is 0 in two of the tasks."""
    return "temperature" not in provenance.settings.get("ignored", ())


def rates_of(questions: QuestionSet, marks: Marks, protocol: ProtocolName) -> Rates:
    subjects = [question.subject for question in questions.questions]
    macro = questions.design.macro
    return Rates.of(marks, subjects, questions.available, macro=macro, protocol=protocol)


def score_responses(
    every: Sequence[Responses],
    provenance: Provenance,
    *,
    departures: Sequence[str],
    notes: Sequence[str],
    progress: bool,
) -> Result:
    """`departures` are the ways in which the questions or the asking were not SCORE's."""
    answered = [responses for responses in every if any(map(any, responses.replies))]
    if not answered:
        reasons = [failure["message"] for r in every for failure in r.failures.values()]
        raise SteelyardError(" ".join(["There is no response to score.", *reasons[:1]]))
    total = 2 * sum(len(responses.replies) for responses in answered)
    with track("Scoring", total, show=progress) as advance:
        marks = [
            {protocol: mark(responses, protocol, advance) for protocol in get_args(ProtocolName)}
            for responses in answered
        ]
    datasets = {
        responses.questions.dataset: _dataset(responses, own, provenance)
        for responses, own in zip(answered, marks, strict=True)
    }
    scores = {
        f"{name}/{headline}": Score(**figures[headline])
        for name, dataset in datasets.items()
        for headline in HEADLINES
        if headline in (figures := dataset[provenance.protocol])
    }
    missing = gaps(every, provenance.data)
    details = {
        "official": not missing and not departures,
        "partial": bool(missing),
        "gaps": missing,
        "departures": list(departures),
        "failures": {r.questions.dataset: dict(r.failures) for r in every if r.failures},
        "warnings": [warn(n) for n in (*notes, *remarks(every, datasets, provenance.protocol))],
        "datasets": datasets,
    }
    used = sorted(question.digest for r in answered for question in r.questions.questions)
    provenance = provenance.model_copy(update={"data_hash": digest(used)})
    return Result(benchmark=BENCHMARK, scores=scores, details=details, provenance=provenance)


def nested(scores: Mapping[Key, Score]) -> dict[str, Any]:
    """The dataset's figures, and under `tasks` each task's, with its `variants`."""
    tree: dict[str, Any] = {n: scores[(n,)].model_dump() for n in HEADLINES if (n,) in scores}
    for key, score in scores.items():
        if len(key) > 1:
            branch = tree
            for name in ("tasks", *key[:-1]):
                branch = branch.setdefault(name, {})
            branch[key[-1]] = score.model_dump()
    return tree


def _dataset(
    responses: Responses, marks: Mapping[ProtocolName, Marks], provenance: Provenance
) -> dict[str, Any]:
    questions, protocol = responses.questions, provenance.protocol
    replies = [reply for row in responses.replies for reply in row if reply]
    cut_off = [reply.cut_off for reply in replies]
    return {
        "questions": len(questions.questions),
        "available": dict(questions.available),
        "responses": len(replies),
        "cut_off": None if None in cut_off else cut_off.count(True) / len(replies),
        **{name: _figures(questions, marks[name], name, provenance.seed or 0) for name in marks},
        "least_stable": least_stable(responses, marks[protocol], protocol),
        "items": {
            "id": [question.id for question in questions.questions],
            "subject": [question.subject for question in questions.questions],
            "digest": [question.digest for question in questions.questions],
            **{
                name: {task: sheet.model_dump() for task, sheet in sheets.items()}
                for name, sheets in marks.items()
            },
        },
    }


def _figures(
    questions: QuestionSet, marks: Marks, protocol: ProtocolName, seed: int
) -> dict[str, Any]:
    rates = rates_of(questions, marks, protocol)
    figures = nested(rates.scores(seed))
    figures["unreadable"] = _unreadable(marks.values())
    for task, own in figures["tasks"].items():
        own["unreadable"] = _unreadable([marks[task]])
    subjects = np.array([question.subject for question in questions.questions])
    figures["subjects"] = {}
    for subject in sorted(set(subjects.tolist())):
        own = nested(rates.only(subjects == subject).scores(seed))
        for task in own.get("tasks", {}).values():
            del task["variants"]
        figures["subjects"][subject] = {"questions": int((subjects == subject).sum()), **own}
    return figures


def _unreadable(sheets: Iterable[TaskMarks]) -> float:
    grades = "".join(row for sheet in sheets for row in sheet.grades)
    return grades.count(UNREADABLE) / (len(grades) - grades.count(MISSING))
