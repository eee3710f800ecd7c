"""Accuracy and consistency from marks, with intervals over the questions."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from statistics import NormalDist
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from steelyard.core.errors import SteelyardError, warn
from steelyard.core.intervals import CONFIDENCE, Estimate, Floats, Keys, bootstrap_means
from steelyard.core.progress import track
from steelyard.core.result import ProtocolName, Provenance, Result, Score
from steelyard.models.generation.backend import digest
from steelyard.robustness.marks import (
    LONG_SAMPLE,
    MISSING,
    RIGHT,
    UNREADABLE,
    Judge,
    Marks,
    Responses,
    TaskMarks,
    judge_for,
    mark,
)
from steelyard.robustness.options import (
    DESIGNS,
    MAX_NEW_TOKENS,
    N_PROMPTS,
    OFFICIAL,
    SEEDS,
    TASKS,
    TEMPERATURE,
)
from steelyard.robustness.questions import QuestionSet

HEADLINES = ("accuracy", "min", "max", "consistency")

Key = tuple[str, ...]
"""(name,) for the dataset, (task, name) for a task, and (task, "variants", label)."""


@dataclass(frozen=True)
class Rates:
    """Each variant's accuracy and each task's consistency, as ratios of sums over questions."""

    keys: list[Key]
    columns: Floats
    """[questions, 2 * rates]: the numerators, then the denominators."""

    @classmethod
    def of(
        cls,
        marks: Marks,
        subjects: Sequence[str],
        available: Mapping[str, int],
        *,
        macro: bool,
        protocol: ProtocolName,
    ) -> "Rates":
        """`subjects` has each question's. A rate that no response bears on is left out."""
        names, member, drawn = np.unique(subjects, return_inverse=True, return_counts=True)
        # How many questions of its subject each drawn one stands for.
        weight = (np.array([available[name] for name in names]) / drawn)[member]
        ratios: dict[Key, tuple[Floats, Floats]] = {}
        for task, sheet in marks.items():
            answered, right = ~sheet.where(MISSING), sheet.where(RIGHT)
            for label, has, is_right in zip(sheet.variants, answered.T, right.T, strict=True):
                share = 1 / np.bincount(member, has).clip(1)[member] if macro else weight
                ratios[task, "variants", label] = share * is_right, share * has
            agreeing, pairs = np.array(sheet.agreeing), np.array(sheet.pairs)
            # Upstream pools the pairs, which differs only where responses are missing.
            share = weight if protocol == "upstream" else weight / pairs.clip(1)
            ratios[task, "consistency"] = share * agreeing, share * pairs
        kept = {key: ratio for key, ratio in ratios.items() if ratio[1].any()}
        columns = [ratio[side] for side in (0, 1) for ratio in kept.values()]
        return cls(list(kept), np.array(columns).reshape(len(columns), len(member)).T)

    def only(self, rows: NDArray[np.bool_]) -> "Rates":
        """The same rates over some of the questions."""
        columns = self.columns[rows]
        kept = np.count_nonzero(np.split(columns, 2, axis=1)[1], axis=0) > 0
        keys = [key for key, is_kept in zip(self.keys, kept, strict=True) if is_kept]
        return Rates(keys, columns[:, np.tile(kept, 2)])

    @property
    def outliers(self) -> Floats:
        """[2, columns]: a question of average weight with every rate at 0, and one at 1."""
        weights = np.split(_sums(self.columns), 2)[1] / len(self.columns)
        return np.array([[*0 * weights, *weights], [*weights, *weights]])

    def averages(self, means: Floats) -> dict[Key, Floats]:
        """Accuracy and consistency, by task and in all, from the columns' means [..., columns]."""
        numerators, denominators = np.split(means, 2, axis=-1)
        rates = numerators / denominators
        found: dict[Key, Floats] = {}
        for name, kind in (("accuracy", "variants"), ("consistency", "consistency")):
            of_tasks: dict[Key, Floats] = {
                (task, name): rates[..., indices].mean(axis=-1)
                for task, indices in self._by_task(kind).items()
            }
            if of_tasks:
                found |= {(name,): np.mean(list(of_tasks.values()), axis=0), **of_tasks}
        return found

    def scores(self, seed: int) -> dict[Key, Score]:
        if not self.keys:
            return {}
        scores = _resampled(self.columns, self.outliers, self.averages, seed)
        numerators, weights = np.split(self.columns, 2, axis=1)
        totals = _sums(weights)
        rates = _sums(numerators) / totals
        sizes = totals**2 / _sums(weights**2)  # Kish's effective ones
        low, high = _wilson(rates, sizes)
        by_task = self._by_task("variants")
        every = [index for indices in by_task.values() for index in indices]
        scores |= {self.keys[i]: Score(value=rates[i], low=low[i], high=high[i]) for i in every}
        for prefix, indices in [((), every), *(((task,), own) for task, own in by_task.items())]:
            scores[*prefix, "min"], scores[*prefix, "max"] = _extremes(
                rates[indices], sizes[indices]
            )
        return scores

    def _by_task(self, kind: str) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index, key in enumerate(self.keys):
            if key[1] == kind:
                found.setdefault(key[0], []).append(index)
        return found


class MarkedItems(BaseModel):
    subject: list[str]
    digest: list[str]
    corrected: Marks
    upstream: Marks


class MarkedDataset(BaseModel):
    """What `compare` and the board read of one dataset in a Result's details."""

    available: dict[str, int]
    cut_off: float | None = None
    items: MarkedItems

    def marks(self, protocol: ProtocolName) -> Marks:
        """Where only the share of cut-off replies was stored, any unreadable one may be such."""
        marks: Marks = getattr(self.items, protocol)
        for sheet in marks.values():
            if sheet.cut_off is None and self.cut_off:
                sheet.cut_off = [np.flatnonzero(row).tolist() for row in sheet.where(UNREADABLE)]
        return marks


def estimates(
    rates_of: Callable[[Marks], Rates], scored: Marks, asked: Marks, keys: Keys
) -> dict[Key, Estimate]:
    """Accuracy and consistency question by question, as `compare` and the board pair them.

    `asked` holds all of a model's marks on these questions, and `scored` those that count.
    """
    rates = rates_of(scored)
    numerators, denominators = np.split(rates.columns, 2, axis=1)
    totals = np.broadcast_to(_sums(denominators), numerators.shape)
    # The averages are linear in the rates, so each question has a share of every one.
    shares, weights = (rates.averages(np.hstack([x, totals])) for x in (numerators, denominators))
    values = rates.averages(_sums(rates.columns))
    extremes = {task: sheet.extremes() for task, sheet in asked.items()}
    ends = (rates_of({task: both[end] for task, both in extremes.items()}) for end in (0, 1))
    least, most = (end.averages(_sums(end.columns)) for end in ends)
    found = {}
    for key, value in values.items():
        estimate = Estimate.of_mean(shares[key] / weights[key].clip(1e-300), keys, weights[key])
        exact = estimate.model_copy(update={"value": float(value)})
        found[key] = exact.within(float(least[key]), float(most[key]))
    return found


def _resampled(
    columns: Floats, outliers: Floats, figures: Callable[[Floats], Mapping[Key, Floats]], seed: int
) -> dict[Key, Score]:
    """The intervals, but not the values, count in the two outliers, as Agresti's do for a rate.

    Resampling alone finds no doubt in a few questions that happen to be alike.
    """

    def stacked(means: Floats) -> Floats:
        return np.stack(list(figures(means).values()), axis=-1)

    values = figures(_sums(columns))
    intervals = bootstrap_means(np.vstack([columns, outliers]), stacked, seed=seed)
    return {
        key: _around(float(value), interval)
        for (key, value), interval in zip(values.items(), intervals, strict=True)
    }


def _sums(columns: Floats) -> Floats:
    """Free of rounding error, and so of the order of the questions."""
    return np.array([math.fsum(column) for column in columns.T.tolist()])


def _around(value: float, interval: Score) -> Score:
    if interval.low is None or interval.high is None:
        return Score(value=value)
    return Score(value=value, low=min(interval.low, value), high=max(interval.high, value))


def _wilson(rates: Floats, sizes: Floats, tests: int = 1) -> tuple[Floats, Floats]:
    """Wilson's bounds for weighted rates. They hold for so many `tests` at once."""
    prior = NormalDist().inv_cdf((1 - CONFIDENCE) / 2 / tests) ** 2 / sizes
    centre = (rates + prior / 2) / (1 + prior)
    arm = np.sqrt(prior * rates * (1 - rates) + prior**2 / 4) / (1 + prior)
    return (centre - arm).clip(0, rates), (centre + arm).clip(rates, 1)


def _extremes(rates: Floats, sizes: Floats) -> tuple[Score, Score]:
    """The lowest and the highest rate.

    The lowest of many noisy rates is too low, and resampling would only make it lower. The true
    lowest is under every rate's upper bound, so those bounds must hold together.
    """
    low, high = _wilson(rates, sizes)
    joint_low, joint_high = _wilson(rates, sizes, len(rates))
    return (
        Score(value=rates.min(), low=low.min(), high=joint_high.min()),
        Score(value=rates.max(), low=joint_low.max(), high=high.max()),
    )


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


NOTABLE_SHARE = 0.1
ONE_SAMPLE = " The corrected protocol counts them as one sample, which has no consistency."

_FAILURES = {
    "too_long": "are longer than the model's context",
    "rejected": "were rejected",
    "unavailable": "got no response",
}


def gaps(every: Sequence[Responses], data: str | None) -> list[str]:
    """What is missing. A Result with any gap is partial."""
    found = [gap for responses in every for gap in _gaps_in(responses, data)]
    present = {responses.questions.dataset for responses in every}
    absent = [DESIGNS[name].title for name in OFFICIAL if name not in present]
    if 0 < len(absent) < len(OFFICIAL):
        found.append(f"no {' or '.join(absent)}")
    return found


def decoding_departures(
    *, max_new_tokens: object, temperature: object, chat_template: bool | None
) -> Iterator[str]:
    if max_new_tokens != MAX_NEW_TOKENS:
        yield f"at most {max_new_tokens} new tokens, not {MAX_NEW_TOKENS}"
    if temperature != TEMPERATURE:
        yield f"sampling at temperature {temperature}, not {TEMPERATURE}"
    if chat_template is False:
        yield "no chat template"


def sampling_remarks(every: Sequence[Responses]) -> list[str]:
    return [
        f"{responses.questions.design.title}: every question's samples are the very same text. If "
        "the server ignores the temperature, the non-greedy consistency means nothing."
        + ONE_SAMPLE
        * responses.is_unsampled
        for responses in every
        if any(len(text) >= LONG_SAMPLE for text in responses.unvarying_samples)
    ]


def remarks(
    every: Sequence[Responses], datasets: Mapping[str, Any], protocol: str
) -> Iterator[str]:
    """What would make a reader take the scores for something that they are not."""
    for responses in every:
        title = responses.questions.design.title
        for kind, failure in responses.failures.items():
            yield (
                f"{title}: {failure['count']:,} requests {_FAILURES[kind]}. They are left out, "
                f"not scored as wrong. The first: {failure['message']}"
            )
        if (dataset := datasets.get(responses.questions.dataset)) is None:
            continue
        if (share := dataset[protocol]["unreadable"]) >= NOTABLE_SHARE:
            yield f"{title}: no answer could be read in {share:.0%} of the responses."
        if (share := dataset["cut_off"] or 0) >= NOTABLE_SHARE:
            yield (
                f"{title}: {share:.0%} of the responses were cut off, by a limit on tokens or by "
                "the end of the model's context."
            )


def _gaps_in(responses: Responses, data: str | None) -> Iterator[str]:
    questions, design = responses.questions, responses.questions.design
    asked, held = len(questions.questions), sum(questions.available.values())
    official = held if data == "starter" else sum(design.sizes.values()) or held
    if asked != official:
        whose = "" if held == official else "SCORE's "
        yield f"{design.title}: {asked:,} of {whose}{official:,} questions"
    usual = {"prompt": N_PROMPTS, "choice_order": design.slots, "non_greedy": len(SEEDS)}
    for task in design.tasks:
        count = len(responses.columns.get(task, ()))
        if count == 0:
            yield f"{design.title}: no {TASKS[task].lower()} task"
        elif design.sizes and count < (usual[task] or 0):
            yield f"{design.title}: {count} of {usual[task]} {TASKS[task].lower()} variants"
    if missing := sum(row.count(None) for row in responses.replies):
        total = asked * len(responses.variants)
        yield f"{design.title}: {missing:,} of {total:,} responses missing"


SHOWN = 5
EXCERPT = 600
"""Characters from the end of a question or a response, where it comes to the point."""


def least_stable(
    responses: Responses, marks: Marks, protocol: ProtocolName
) -> list[dict[str, Any]]:
    """Of equally inconsistent questions, those with the fewest unreadable responses."""
    ranks = {}
    for index in range(len(responses.replies)):
        agreeing = sum(sheet.agreeing[index] for sheet in marks.values())
        pairs = sum(sheet.pairs[index] for sheet in marks.values())
        if agreeing < pairs:
            unreadable = sum(sheet.grades[index].count(UNREADABLE) for sheet in marks.values())
            ranks[index] = agreeing / pairs, unreadable
    judge = judge_for(protocol, has_options=responses.questions.design.has_options)
    found = []
    for index in nsmallest(SHOWN, ranks, key=ranks.__getitem__):
        question = responses.questions.questions[index]
        found.append(
            {
                "id": question.id,
                "question": _end_of(question.text),
                "options": list(question.options),
                "gold": question.gold,
                "consistency": ranks[index][0],
                "answers": _answers(responses, index, judge, protocol),
            }
        )
    return found


def _answers(
    responses: Responses, index: int, judge: Judge, protocol: ProtocolName
) -> list[Mapping[str, Any]]:
    """Each distinct answer, commonest first, with its variants and the first one's response."""
    question = responses.questions.questions[index]
    groups: dict[str | None, dict[str, Any]] = {}
    for variant, reply in zip(responses.variants, responses.replies[index], strict=True):
        if reply is None:
            continue
        verdict = judge.verdict(text := reply.under(protocol).text, question, variant)
        answer = verdict.answer if verdict.is_readable else None
        group = groups.setdefault(
            answer,
            {
                "answer": answer and _end_of(answer),
                "variants": {},
                "response": _end_of(text),
                "count": 0,
            },
        )
        group["variants"].setdefault(variant.task, []).append(variant.label)
        group["count"] += 1
    return sorted(groups.values(), key=lambda group: -group["count"])


def _end_of(text: str) -> str:
    return text if len(text) <= EXCERPT else "…" + text[-EXCERPT:]
