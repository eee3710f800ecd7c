"""What a model replied to every variant of a dataset's questions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations
from math import comb, isqrt
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, model_validator

from steelyard.core.progress import Advance
from steelyard.core.result import ProtocolName
from steelyard.models.generation.thinking import after_thinking
from steelyard.robustness.answers import choice, maths, upstream
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.questions import Question, QuestionSet
from steelyard.robustness.variants import Variant

LONG_SAMPLE = 100  # characters; a model that is sure may well repeat a shorter reply
_ENOUGH_QUESTIONS = 20  # and it may repeat a few long ones


class ReplyText(NamedTuple):
    text: str
    """Any thinking that is left in it has its marks."""
    cut_off: bool | None
    """Whether it ended at the token limit; None where that was not recorded."""
    first: "ReplyText | None" = None
    """If it differs, the whole reply under the first limit, which is what upstream reads."""

    def under(self, protocol: ProtocolName) -> "ReplyText":
        return self.first if self.first and protocol == "upstream" else self


@dataclass(frozen=True)
class Responses:
    questions: QuestionSet
    variants: Sequence[Variant]
    replies: Sequence[Sequence[ReplyText | None]]
    """[question][variant]; None where there is no response."""
    failures: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For each kind of failed request, their `count` and the first one's `message`."""

    @property
    def columns(self) -> dict[str, list[int]]:
        """For each task, the indices of its variants."""
        found: dict[str, list[int]] = {}
        for index, variant in enumerate(self.variants):
            found.setdefault(variant.task, []).append(index)
        return found

    @property
    def unvarying_samples(self) -> list[str]:
        """If no question's samples differ, the text that each was given more than once."""
        columns = self.columns.get("non_greedy", [])
        rows = [[reply for i in columns if (reply := row[i])] for row in self.replies]
        varies = any(len(set(replies)) > 1 for replies in rows)
        return [] if varies else [after_thinking(row[0].text) for row in rows if len(row) > 1]

    @property
    def is_unsampled(self) -> bool:
        """Whether too many long samples never differ for them to have been drawn apart."""
        n_long = sum(len(text) >= LONG_SAMPLE for text in self.unvarying_samples)
        return n_long >= _ENOUGH_QUESTIONS

    def as_sampled(self, protocol: ProtocolName) -> Self:
        """Copies of one sample count as one, since their agreement says nothing of the model."""
        if protocol == "upstream" or not self.is_unsampled:
            return self
        copies = self.columns["non_greedy"][1:]
        kept = [index for index in range(len(self.variants)) if index not in copies]
        rows = [[row[index] for index in kept] for row in self.replies]
        return replace(self, variants=[self.variants[index] for index in kept], replies=rows)


class Reading(NamedTuple):
    answer: str | None
    """What consistency compares. A letter is the option's own, with any exchange undone."""
    is_right: bool
    is_readable: bool


class Judge(Protocol):
    counts_padding: bool
    """Whether padding variants count towards consistency."""

    def verdict(self, response: str, question: Question, variant: Variant) -> Reading: ...

    def agreeing(self, answers: Sequence[str | None]) -> int:
        """How many pairs of the answers agree. None agrees with nothing."""


def judge_for(protocol: ProtocolName, *, has_options: bool) -> Judge:
    if not has_options:
        return _Mathematics(protocol)
    return _CorrectedChoice() if protocol == "corrected" else _UpstreamChoice()


class _Choice:
    def agreeing(self, answers: Sequence[str | None]) -> int:
        return sum(comb(n, 2) for answer, n in Counter(answers).items() if answer is not None)


class _CorrectedChoice(_Choice):
    counts_padding = False

    def verdict(self, response: str, question: Question, variant: Variant) -> Reading:
        shown, labels = variant.options(question), variant.template.labels
        letter = choice.read_choice(response, len(shown), options=shown, labels=labels)
        if letter is None:
            return Reading(None, False, False)
        answer = variant.exchange(question).get(letter, letter)
        return Reading(answer, answer == question.gold, True)


class _UpstreamChoice(_Choice):
    counts_padding = True

    def verdict(self, response: str, question: Question, variant: Variant) -> Reading:
        read = upstream.read_choice(response, variant.template.options_format)
        gold = variant.exchange(question).get(question.gold, question.gold)
        # Upstream maps the slot back to the right option, but not the option that it displaced.
        is_slot = variant.task == "choice_order" and read == variant.label
        is_readable = len(read) == 1 and read in LETTERS[: len(question.options)]
        return Reading(question.gold if is_slot else read, read == gold, is_readable)


class _Mathematics:
    counts_padding = False

    def __init__(self, protocol: ProtocolName) -> None:
        self._is_upstream = protocol == "upstream"
        rules = upstream if self._is_upstream else maths
        self._same = cache(rules.same_math)

    def verdict(self, response: str, question: Question, variant: Variant) -> Reading:
        if self._is_upstream:
            gold, answer = question.upstream_gold, upstream.read_math(response)
        else:
            gold, answer = question.gold, maths.read_math(response, question.gold)
        if answer is None:
            return Reading(None, False, False)
        return Reading(answer, self._same(answer, gold), True)

    def agreeing(self, answers: Sequence[str | None]) -> int:
        # Pair by pair and in order, since upstream's equality is not symmetric or transitive.
        read = [answer for answer in answers if answer is not None]
        return sum(self._same(earlier, later) for earlier, later in combinations(read, 2))


RIGHT, WRONG, UNREADABLE, MISSING = "10?-"


class TaskMarks(BaseModel):
    variants: list[str]
    grades: list[str]
    """For each question, a character for each variant: 1, 0, ? if unreadable, - if missing."""
    agreeing: list[NonNegativeInt]
    pairs: list[NonNegativeInt]
    """For each question, how many pairs of answers were compared."""
    cut_off: list[list[NonNegativeInt]] | None = None
    """For each question, the variants whose reply ran out of tokens. None if not recorded."""

    @model_validator(mode="after")
    def _is_rectangular(self) -> Self:
        is_even = len(self.grades) == len(self.agreeing) == len(self.pairs)
        if not is_even or any(len(row) != len(self.variants) for row in self.grades):
            raise ValueError("the marks do not match the questions and variants")
        if self.cut_off is not None and (
            len(self.cut_off) != len(self.grades)
            or any(column >= len(self.variants) for row in self.cut_off for column in row)
        ):
            raise ValueError("the cut-off replies do not match the questions and variants")
        return self

    def where(self, grade: str) -> NDArray[np.bool_]:
        """[questions, variants]"""
        codes = np.frombuffer("".join(self.grades).encode("ascii", "replace"), np.uint8)
        return codes.reshape(len(self.grades), len(self.variants)) == ord(grade)

    def part(self, rows: Sequence[int], labels: Sequence[str]) -> "TaskMarks":
        """The marks of some questions and variants."""
        columns = [self.variants.index(label) for label in labels]
        cut_off = self.cut_off and [
            [new for new, old in enumerate(columns) if old in self.cut_off[row]] for row in rows
        ]
        return TaskMarks(
            variants=list(labels),
            grades=["".join(self.grades[row][column] for column in columns) for row in rows],
            agreeing=[self.agreeing[row] for row in rows],
            pairs=[self.pairs[row] for row in rows],
            cut_off=cut_off,
        )

    def extremes(self) -> tuple["TaskMarks", "TaskMarks"]:
        """The worst and the best marks that the replies could have had, had all been finished.

        A reply that was right before it was cut off stays right.
        """
        worst, best = (
            TaskMarks(variants=self.variants, grades=[], agreeing=[], pairs=[]) for _ in range(2)
        )
        for row, grades in enumerate(self.grades):
            cut_off = [i for i in (self.cut_off[row] if self.cut_off else ()) if grades[i] != RIGHT]
            worst.grades.append(grades.replace(MISSING, WRONG))
            best.grades.append(
                "".join(RIGHT if i in cut_off or g == MISSING else g for i, g in enumerate(grades))
            )
            compared = (1 + isqrt(1 + 8 * self.pairs[row])) // 2  # the answers behind the pairs
            pairs = comb(min(compared + grades.count(MISSING), len(grades)), 2)
            open_pairs = pairs - comb(max(compared - len(cut_off), 0), 2)
            # Only a cut-off reply in which an answer was read can have agreed with another.
            read = sum(grades[i] == WRONG for i in cut_off)
            doubtful = self.pairs[row] - comb(max(compared - read, 0), 2)
            worst.agreeing.append(max(self.agreeing[row] - doubtful, 0))
            best.agreeing.append(min(self.agreeing[row] + open_pairs, pairs))
            worst.pairs.append(pairs)
            best.pairs.append(pairs)
        return worst, best


Marks = dict[str, TaskMarks]
"""By task."""


def mark(responses: Responses, protocol: ProtocolName, advance: Advance = lambda n: None) -> Marks:
    judge = judge_for(protocol, has_options=responses.questions.design.has_options)
    variants, columns = responses.variants, responses.columns
    marks = {
        task: TaskMarks(
            variants=[variants[i].label for i in indices], grades=[], agreeing=[], pairs=[]
        )
        for task, indices in columns.items()
    }
    for question, replies in zip(responses.questions.questions, responses.replies, strict=True):
        verdicts = [
            None if reply is None else judge.verdict(reply.under(protocol).text, question, variant)
            for reply, variant in zip(replies, variants, strict=True)
        ]
        for task, indices in columns.items():
            answers = [
                verdict.answer
                for i in indices
                if (verdict := verdicts[i])
                and (judge.counts_padding or not variants[i].is_padding(question))
            ]
            marks[task].grades.append("".join(_grade(verdicts[i]) for i in indices))
            marks[task].agreeing.append(judge.agreeing(answers))
            marks[task].pairs.append(comb(len(answers), 2))
        advance(1)
    if all(reply.cut_off is not None for row in responses.replies for reply in row if reply):
        for task, indices in columns.items():
            marks[task].cut_off = [
                [
                    place
                    for place, i in enumerate(indices)
                    if (reply := row[i]) and reply.under(protocol).cut_off
                ]
                for row in responses.replies
            ]
    return marks


def _grade(verdict: Reading | None) -> str:
    if verdict is None:
        return MISSING
    if verdict.is_right:
        return RIGHT
    return WRONG if verdict.is_readable else UNREADABLE
