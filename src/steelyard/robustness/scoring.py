"""Turning marks into a Result: accuracy and consistency, their intervals, and warnings."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from statistics import NormalDist
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from steelyard.core.errors import IncomparableError, count, warn
from steelyard.core.hashing import digest
from steelyard.core.intervals import CONFIDENCE, Estimate, Floats, Keys, bootstrap_means
from steelyard.core.options import ProtocolName
from steelyard.core.progress import Advance, track
from steelyard.core.result import Provenance, Score
from steelyard.robustness.conditions import wordings_of
from steelyard.robustness.marks import LONG_SAMPLE, Judge, Marks, Responses, TaskMarks, mark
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
from steelyard.robustness.results import (
    BENCHMARK,
    HEADLINES,
    MISSING,
    PROTOCOLS,
    RIGHT,
    UNREADABLE,
    AnswerGroup,
    DatasetDetails,
    Figures,
    RobustnessDetails,
    RobustnessScores,
    UnstableQuestion,
)

Key = tuple[str, ...]
"""Names a score: (name,) of the dataset, (task, name) of a task, or (task, "variants", label)."""


@dataclass(frozen=True)
class Rates:
    """Each variant's accuracy and each task's consistency, as ratios of sums over questions."""

    keys: list[Key]
    columns: Floats
    """[questions, 2 * rates]: the numerators, then the denominators."""

    def only(self, rows: NDArray[np.bool_]) -> "Rates":
        """Restrict the rates to some of the questions."""
        columns = self.columns[rows]
        kept = np.count_nonzero(np.split(columns, 2, axis=1)[1], axis=0) > 0
        keys = [key for key, is_kept in zip(self.keys, kept, strict=True) if is_kept]
        return Rates(keys, columns[:, np.tile(kept, 2)])

    def averages(self, means: Floats) -> dict[Key, Floats]:
        """Compute accuracy and consistency, by task and in all, from means [..., columns]."""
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
        """Compute every score, with its 95% interval."""
        if not self.keys:
            return {}
        scores = self._bootstrapped(seed)
        numerators, weights = np.split(self.columns, 2, axis=1)
        totals = _sums(weights)
        rates = _sums(numerators) / totals
        sizes = totals**2 / _sums(weights**2)  # Kish's effective ones
        low, high = _wilson(rates, sizes)
        by_task = self._by_task("variants")
        every = [index for indices in by_task.values() for index in indices]
        scores |= {self.keys[i]: Score(value=rates[i], low=low[i], high=high[i]) for i in every}
        for prefix, indices in [((), every), *(((task,), by_task[task]) for task in by_task)]:
            extremes = _extremes(rates[indices], sizes[indices])
            scores[*prefix, "min"], scores[*prefix, "max"] = extremes
        return scores

    def _bootstrapped(self, seed: int) -> dict[Key, Score]:
        """Bootstrap the averages, with two imagined questions that count in the intervals alone.

        Resampling finds no doubt in a few questions that happen to be alike. So, as in Agresti's
        interval, one question of average weight has every rate at 0, and another every rate at 1.
        """

        def stacked(means: Floats) -> Floats:
            return np.stack(list(self.averages(means).values()), axis=-1)

        sums = _sums(self.columns)
        weights = np.split(sums, 2)[1] / len(self.columns)
        imagined = np.array([[*0 * weights, *weights], [*weights, *weights]])  # [2, columns]
        intervals = bootstrap_means(np.vstack([self.columns, imagined]), stacked, seed=seed)
        scores = {}
        for (key, mean), interval in zip(self.averages(sums).items(), intervals, strict=True):
            value, low, high = float(mean), interval.low, interval.high
            if low is not None and high is not None:
                low, high = min(low, value), max(high, value)
            scores[key] = Score(value=value, low=low, high=high)
        return scores

    def _by_task(self, kind: str) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index, key in enumerate(self.keys):
            if key[1] == kind:
                found.setdefault(key[0], []).append(index)
        return found


@dataclass(frozen=True)
class Weighting:
    """How much each question of a dataset counts towards its scores."""

    dataset: str
    subjects: Sequence[str]
    """The subject of each question."""
    available: Mapping[str, int]
    """How many questions each subject had before any were drawn."""
    protocol: ProtocolName

    @classmethod
    def of(cls, questions: QuestionSet, protocol: ProtocolName) -> Self:
        """Weigh the questions that a run drew."""
        subjects = [question.subject for question in questions.questions]
        return cls(questions.dataset, subjects, questions.available, protocol)

    def rates(self, marks: Marks) -> Rates:
        """Turn marks into rates. A rate that no response bears on is left out."""
        names, member, drawn = np.unique(self.subjects, return_inverse=True, return_counts=True)
        # How many questions of its subject each drawn one stands for.
        weight = (np.array([self.available[name] for name in names]) / drawn)[member]
        macro = DESIGNS[self.dataset].macro
        ratios: dict[Key, tuple[Floats, Floats]] = {}
        for task, marked in marks.items():
            answered, right = ~marked.where(MISSING), marked.where(RIGHT)
            for label, has, is_right in zip(marked.variants, answered.T, right.T, strict=True):
                share = 1 / np.bincount(member, has).clip(1)[member] if macro else weight
                ratios[task, "variants", label] = share * is_right, share * has
            agreeing, pairs = np.array(marked.agreeing), np.array(marked.pairs)
            # Upstream pools the pairs, which differs only where responses are missing.
            share = weight if self.protocol == "upstream" else weight / pairs.clip(1)
            ratios[task, "consistency"] = share * agreeing, share * pairs
        kept = {key: ratio for key, ratio in ratios.items() if ratio[1].any()}
        columns = [ratio[side] for side in (0, 1) for ratio in kept.values()]
        return Rates(list(kept), np.array(columns).reshape(len(columns), len(member)).T)

    def estimates(self, scored: Marks, asked: Marks, keys: Keys) -> dict[Key, Estimate]:
        """Give accuracy and consistency question by question, for paired comparisons.

        `asked` holds all of a model's marks on these questions, and `scored` those that count.
        """
        rates = self.rates(scored)
        numerators, denominators = np.split(rates.columns, 2, axis=1)
        totals = np.broadcast_to(_sums(denominators), numerators.shape)
        # The averages are linear in the rates, so each question has a share of every one.
        shares = rates.averages(np.hstack([numerators, totals]))
        weights = rates.averages(np.hstack([denominators, totals]))
        values = rates.averages(_sums(rates.columns))
        extremes = {task: marked.extremes() for task, marked in asked.items()}
        ends = (self.rates({task: both[end] for task, both in extremes.items()}) for end in (0, 1))
        least, most = (end.averages(_sums(end.columns)) for end in ends)
        found = {}
        for key, value in values.items():
            estimate = Estimate.of_mean(shares[key] / weights[key].clip(1e-300), keys, weights[key])
            exact = estimate.model_copy(update={"value": float(value)})
            found[key] = exact.within(float(least[key]), float(most[key]))
        return found


def _sums(columns: Floats) -> Floats:
    """Sum each column without rounding error, so that the order of the questions plays no part."""
    return np.array([math.fsum(column) for column in columns.T.tolist()])


def _wilson(rates: Floats, sizes: Floats, tests: int = 1) -> tuple[Floats, Floats]:
    """Give Wilson's bounds for weighted rates, such that `tests` of them hold at once."""
    prior = NormalDist().inv_cdf((1 - CONFIDENCE) / 2 / tests) ** 2 / sizes
    centre = (rates + prior / 2) / (1 + prior)
    arm = np.sqrt(prior * rates * (1 - rates) + prior**2 / 4) / (1 + prior)
    return (centre - arm).clip(0, rates), (centre + arm).clip(rates, 1)


def _extremes(rates: Floats, sizes: Floats) -> tuple[Score, Score]:
    """Give the lowest and the highest rate, with their intervals.

    The lowest of many noisy rates is too low, and resampling would only make it lower. The true
    lowest is under every rate's upper bound, so those bounds must hold together.
    """
    low, high = _wilson(rates, sizes)
    joint_low, joint_high = _wilson(rates, sizes, len(rates))
    return (
        Score(value=rates.min(), low=low.min(), high=joint_high.min()),
        Score(value=rates.max(), low=joint_low.max(), high=high.max()),
    )


def is_greedy(provenance: Provenance) -> bool:
    """Tell whether the model took the temperature that it was given, which is 0 in two tasks."""
    return "temperature" not in provenance.settings.get("ignored", ())


def score_responses(
    per_dataset: Sequence[Responses],
    provenance: Provenance,
    *,
    departures: Sequence[str] = (),
    notes: Sequence[str],
    progress: bool,
) -> RobustnessScores:
    """Score the responses to each dataset under both protocols.

    `departures` say how the questions or templates differ from SCORE's. `notes` become warnings.
    """
    answered = [responses for responses in per_dataset if any(map(any, responses.replies))]
    if not answered:
        reasons = [failure["message"] for r in per_dataset for failure in r.failures.values()]
        raise IncomparableError(" ".join(["There is no response to score.", *reasons[:1]]))
    total = len(PROTOCOLS) * sum(len(responses.replies) for responses in answered)
    with track("Scoring", total, show=progress) as advance:
        datasets = {r.questions.dataset: _dataset(r, provenance, advance) for r in answered}
    scores = {
        f"{name}/{headline}": Score(**figures[headline])
        for name, dataset in datasets.items()
        for headline in HEADLINES
        if headline in (figures := dataset[provenance.protocol])
    }
    gaps = _gaps(per_dataset, provenance)
    departures = [*departures, *_decoding_departures(provenance)]
    cautions = _cautions(per_dataset, datasets, provenance.protocol)
    details: RobustnessDetails = {
        "official": not gaps and not departures,
        "partial": bool(gaps),
        "gaps": gaps,
        "departures": departures,
        "failures": {r.questions.dataset: r.failures for r in per_dataset if r.failures},
        "warnings": [warn(text) for text in (*notes, *cautions)],
        "datasets": datasets,
    }
    used = sorted(question.digest for r in answered for question in r.questions.questions)
    source = provenance.model_copy(update={"data_hash": digest(used)})
    return RobustnessScores(benchmark=BENCHMARK, scores=scores, details=details, provenance=source)


def nested(scores: Mapping[Key, Score]) -> Figures:
    """Arrange scores as they are stored: the dataset's, then each task's with its variants."""
    tree: dict[str, Any] = {n: scores[(n,)].model_dump() for n in HEADLINES if (n,) in scores}
    for key, score in scores.items():
        if len(key) > 1:
            branch = tree
            for name in ("tasks", *key[:-1]):
                branch = branch.setdefault(name, {})
            branch[key[-1]] = score.model_dump()
    return cast(Figures, tree)


def _dataset(responses: Responses, provenance: Provenance, advance: Advance) -> DatasetDetails:
    questions, protocol, seed = responses.questions, provenance.protocol, provenance.seed or 0
    marks = {name: mark(responses, name, advance) for name in PROTOCOLS}
    records: Any = {name: {t: m.model_dump() for t, m in marks[name].items()} for name in marks}
    cut_off = [reply.cut_off for row in responses.replies for reply in row if reply]
    return {
        "questions": len(questions.questions),
        "available": dict(questions.available),
        "responses": len(cut_off),
        "cut_off": None if None in cut_off else cut_off.count(True) / len(cut_off),
        "corrected": _figures(Weighting.of(questions, "corrected"), marks["corrected"], seed),
        "upstream": _figures(Weighting.of(questions, "upstream"), marks["upstream"], seed),
        "wordings": wordings_of(responses),
        "least_stable": _least_stable(responses, marks[protocol], protocol),
        "items": {
            "id": [question.id for question in questions.questions],
            "subject": [question.subject for question in questions.questions],
            "digest": [question.digest for question in questions.questions],
            "corrected": records["corrected"],
            "upstream": records["upstream"],
        },
    }


def _figures(weighting: Weighting, marks: Marks, seed: int) -> Figures:
    rates, subjects = weighting.rates(marks), np.array(weighting.subjects)
    figures = nested(rates.scores(seed))
    figures["unreadable"] = _unreadable(marks.values())
    for task, of_task in figures["tasks"].items():
        of_task["unreadable"] = _unreadable([marks[task]])
    figures["subjects"] = {}
    for subject in sorted(set(weighting.subjects)):
        of_subject = nested(rates.only(subjects == subject).scores(seed))
        for of_task in of_subject.get("tasks", {}).values():
            del of_task["variants"]
        figures["subjects"][subject] = {"questions": int((subjects == subject).sum()), **of_subject}
    return figures


def _unreadable(tasks: Iterable[TaskMarks]) -> float:
    grades = "".join(row for marked in tasks for row in marked.grades)
    return grades.count(UNREADABLE) / (len(grades) - grades.count(MISSING))


# How a run falls short of a whole row of the leaderboard

_NOTABLE_SHARE = 0.1
ONE_SAMPLE = " The corrected protocol counts them as one sample, which has no consistency."

_FAILURES = {
    "too_long": "did not fit the model's context",
    "rejected": "got a rejection",
    "unavailable": "got no response",
}


def _gaps(per_dataset: Sequence[Responses], source: Provenance) -> list[str]:
    """List what is missing. A Result with any gap is partial."""
    found = [gap for responses in per_dataset for gap in _gaps_in(responses, source)]
    present = {responses.questions.dataset for responses in per_dataset}
    absent = [DESIGNS[name].title for name in OFFICIAL if name not in present]
    if 0 < len(absent) < len(OFFICIAL):
        found.append(f"no {' or '.join(absent)}")
    return found


def _decoding_departures(provenance: Provenance) -> Iterator[str]:
    settings = provenance.settings
    if settings.get("max_new_tokens", MAX_NEW_TOKENS) != MAX_NEW_TOKENS:
        yield f"at most {settings['max_new_tokens']} new tokens, not {MAX_NEW_TOKENS}"
    if settings.get("temperature", TEMPERATURE) != TEMPERATURE:
        yield f"sampling at temperature {settings['temperature']}, not {TEMPERATURE}"
    if settings.get("chat_template") is False:
        yield "no chat template"
    if not is_greedy(provenance):
        yield "the model sampled at a temperature of its own"


def sampling_remarks(per_dataset: Sequence[Responses]) -> list[str]:
    """Warn of each dataset whose long samples are all the same."""
    return [
        f"{responses.questions.design.title}: every question's samples are the very same text. If "
        "the server ignores the temperature, the non-greedy consistency means nothing."
        + (ONE_SAMPLE if responses.is_unsampled else "")
        for responses in per_dataset
        if any(len(text) >= LONG_SAMPLE for text in responses.unvarying_samples)
    ]


def _cautions(
    per_dataset: Sequence[Responses], datasets: Mapping[str, DatasetDetails], protocol: ProtocolName
) -> Iterator[str]:
    """Warn of failed, unreadable and cut-off responses, which could mislead a reader."""
    for responses in per_dataset:
        title = responses.questions.design.title
        for kind, failure in responses.failures.items():
            yield (
                f"{title}: {count(failure['count'], 'request')} {_FAILURES[kind]}. Such requests "
                f"are left out, not scored as wrong. The first: {failure['message']}"
            )
        if (dataset := datasets.get(responses.questions.dataset)) is None:
            continue
        if (share := dataset[protocol]["unreadable"]) >= _NOTABLE_SHARE:
            yield f"{title}: no answer could be read in {share:.0%} of the responses."
        if (share := dataset["cut_off"] or 0) >= _NOTABLE_SHARE:
            yield (
                f"{title}: {share:.0%} of the responses were cut off, by a limit on tokens or by "
                "the end of the model's context."
            )


def _gaps_in(responses: Responses, source: Provenance) -> Iterator[str]:
    questions, design = responses.questions, responses.questions.design
    asked, held = len(questions.questions), sum(questions.available.values())
    official = held if source.data == "starter" else sum(design.sizes.values()) or held
    if asked != official:
        whose = "" if held == official else "SCORE's "
        yield f"{design.title}: {asked:,} of {whose}{official:,} questions"
    usual = {"prompt": N_PROMPTS, "choice_order": design.slots, "non_greedy": len(SEEDS)}
    for task in () if source.settings.get("imported") else design.tasks:
        count = len(responses.columns.get(task, ()))
        if count == 0:
            yield f"{design.title}: no {TASKS[task].lower()} task"
        elif design.sizes and count < (usual[task] or 0):
            yield f"{design.title}: {count} of {usual[task]} {TASKS[task].lower()} variants"
    if missing := sum(row.count(None) for row in responses.replies):
        total = asked * len(responses.variants)
        yield f"{design.title}: {missing:,} of {total:,} responses missing"


# The questions on which the model contradicts itself most

_N_UNSTABLE = 5
_EXCERPT = 600
"""How many characters to show from the end of a question or a response."""


def _least_stable(
    responses: Responses, marks: Marks, protocol: ProtocolName
) -> list[UnstableQuestion]:
    """Pick the least consistent questions. Ties go to those with fewer unreadable responses."""
    ranks = {}
    for index in range(len(responses.replies)):
        agreeing = sum(marked.agreeing[index] for marked in marks.values())
        pairs = sum(marked.pairs[index] for marked in marks.values())
        if agreeing < pairs:
            unreadable = sum(marked.grades[index].count(UNREADABLE) for marked in marks.values())
            ranks[index] = agreeing / pairs, unreadable
    found: list[UnstableQuestion] = []
    for index in nsmallest(_N_UNSTABLE, ranks, key=ranks.__getitem__):
        question = responses.questions.questions[index]
        found.append(
            {
                "id": question.id,
                "question": _end_of(question.text),
                "options": list(question.options),
                "gold": question.gold,
                "consistency": ranks[index][0],
                "answers": _answers(responses, index, protocol),
            }
        )
    return found


def _answers(responses: Responses, index: int, protocol: ProtocolName) -> list[AnswerGroup]:
    """Group a question's responses by their answer, with the commonest first."""
    question, judge = responses.questions.questions[index], Judge(responses.questions, protocol)
    groups: dict[str | None, AnswerGroup] = {}
    for variant, reply in zip(responses.variants, responses.replies[index], strict=True):
        if reply is None:
            continue
        reading = judge.read(reply, question, variant)
        answer = None if reading.grade == UNREADABLE else reading.answer
        shown, response = answer and _end_of(answer), _end_of(reply.under(protocol).text)
        group = groups.setdefault(
            answer, AnswerGroup(answer=shown, variants={}, response=response, count=0)
        )
        group["variants"].setdefault(variant.task, []).append(variant.label)
        group["count"] += 1
    return sorted(groups.values(), key=lambda group: -group["count"])


def _end_of(text: str) -> str:
    return text if len(text) <= _EXCERPT else "…" + text[-_EXCERPT:]
