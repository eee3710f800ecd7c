"""Marking responses: which are right, and how many pairs of answers to a question agree.

Every score is computed from these marks alone.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations
from math import comb, isqrt
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, ValidationError, model_validator

from steelyard.core.errors import SteelyardError, explain
from steelyard.core.options import ProtocolName
from steelyard.core.progress import Advance
from steelyard.models.generation.backend import Failure, Outcome, Request
from steelyard.models.generation.thinking import after_thinking, last_mark
from steelyard.robustness.answers import choice, maths, upstream
from steelyard.robustness.answers.labels import LABELS, LETTERS
from steelyard.robustness.answers.phrases import is_key, read_number, read_text
from steelyard.robustness.answers.text import reply_text
from steelyard.robustness.answers.wording import is_formula, is_verbal, same_text
from steelyard.robustness.graders import AnswerPattern, GradingFunction, users_grader
from steelyard.robustness.options import OFFICIAL
from steelyard.robustness.questions import Question, QuestionSet
from steelyard.robustness.results import (
    MISSING,
    RIGHT,
    UNREADABLE,
    WRONG,
    DatasetDetails,
    FailedRequests,
)
from steelyard.robustness.variants import Variant

LONG_SAMPLE = 100  # characters; a confident model may well repeat a shorter reply
_ENOUGH_QUESTIONS = 20  # and it may repeat a few long ones
_USUAL_OPTIONS = 10

Span = tuple[int, int]

_SEARCHED, _MOST_TRIED, _LONGEST, _LEAD = 20_000, 30, 300, 200
_MARKUP = r"[\s*_`$\"'{}]{0,6}"
_SENTENCE_END = re.compile(r"[.!?](?=\s|$)|\n|$")
_SENTENCE_START = re.compile(r"(?s).*(?:[.!?]\s|[^\s:][ *]*\n)")


class ReplyText(NamedTuple):
    """What the model replied to one variant of a question."""

    text: str
    """The response. Any thinking that is left in it is inside its tags."""
    cut_off: bool | None
    """Whether it ended at the token limit; None where that was not recorded."""
    first: "ReplyText | None" = None
    """The whole reply under the first token limit, if that differs. lm-eval would read this."""

    def under(self, protocol: ProtocolName) -> "ReplyText":
        """Give the reply that a protocol grades."""
        return self.first if self.first and protocol == "upstream" else self


@dataclass(frozen=True)
class Responses:
    """The model's replies to every variant of one dataset's questions."""

    questions: QuestionSet
    variants: Sequence[Variant]
    replies: Sequence[Sequence[ReplyText | None]]
    """The replies as [question][variant], with None where there is no response."""
    failures: dict[str, FailedRequests] = field(default_factory=dict)
    """The requests that failed, by kind."""
    outcomes: Sequence[Sequence[Outcome | None]] | None = None
    """All that is known of each reply, such as its thinking and tokens, in the same layout."""
    request: Callable[[int, int], Request | None] = lambda row, column: None
    """Gives the messages that asked a question's variant, if they are known."""

    @property
    def columns(self) -> dict[str, list[int]]:
        """The indices of each task's variants."""
        found: dict[str, list[int]] = {}
        for index, variant in enumerate(self.variants):
            found.setdefault(variant.task, []).append(index)
        return found

    @property
    def unvarying_samples(self) -> list[str]:
        """The text that each question got every time, if no question's samples differ at all."""
        columns = self.columns.get("non_greedy", [])
        rows = [[reply for i in columns if (reply := row[i])] for row in self.replies]
        varies = any(len(set(replies)) > 1 for replies in rows)
        return [] if varies else [after_thinking(row[0].text) for row in rows if len(row) > 1]

    @property
    def is_unsampled(self) -> bool:
        """Whether so many long samples are identical that the model cannot have been sampling."""
        n_long = sum(len(text) >= LONG_SAMPLE for text in self.unvarying_samples)
        return n_long >= _ENOUGH_QUESTIONS

    def as_sampled(self, protocol: ProtocolName) -> Self:
        """Count copies of one sample as one, since their agreement says nothing of the model."""
        if protocol == "upstream" or not self.is_unsampled:
            return self
        copies = self.columns["non_greedy"][1:]
        kept = [index for index in range(len(self.variants)) if index not in copies]
        rows = [[row[index] for index in kept] for row in self.replies]
        return replace(
            self,
            variants=[self.variants[index] for index in kept],
            replies=rows,
            outcomes=self.outcomes and [[row[index] for index in kept] for row in self.outcomes],
            request=lambda row, column: self.request(row, kept[column]),
        )


def count_failures(outcomes: Iterable[Outcome | None]) -> dict[str, FailedRequests]:
    """Count the requests that failed by kind, each with the message of its first."""
    failures: dict[str, FailedRequests] = {}
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            failures.setdefault(outcome.kind, {"count": 0, "message": outcome.message})
            failures[outcome.kind]["count"] += 1
    return failures


class Reading(NamedTuple):
    """What a protocol takes one response to say."""

    answer: str | None
    """What consistency compares. A letter is the option's original one, before any exchange."""
    grade: str


class Judge:
    """The rules for reading the answers to one dataset, and for comparing them.

    lm-eval has no rules for free text or for a user's grader, so both protocols read those alike.
    """

    def __init__(self, questions: QuestionSet, protocol: ProtocolName) -> None:
        self._protocol, self._grader = protocol, questions.grader
        self._users = users_grader(questions)
        is_math = self._grader == "math"
        self._is_text = self._grader == "text" or (
            questions.dataset == "custom_text" and not is_math
        )
        self._is_upstream = protocol == "upstream" and not (self._users or self._is_text)
        # SCORE's own mathematics is read as SCORE asks for it, even where a key is a word.
        self._is_users_own = questions.dataset not in OFFICIAL
        self._words_are_text = self._is_users_own and not (is_math or self._is_upstream)
        self._same_math = cache(upstream.same_math if self._is_upstream else maths.same_math)

    def read(self, reply: ReplyText | None, question: Question, variant: Variant) -> Reading:
        """Read and grade one reply."""
        if reply is None:
            return Reading(None, MISSING)
        text = reply.under(self._protocol).text
        if isinstance(self._users, GradingFunction):
            return self._by_function(self._users, reply_text(text), question, variant)
        if self._users:
            span = self._users.span(text := reply_text(text))
            return self._given(span and text[slice(*span)], question, variant)
        return self._built_in(text, question, variant)

    def locate(self, reply: ReplyText | None, question: Question, variant: Variant) -> Span | None:
        """Find the answer in the text that the protocol grades, or give None if that is unsure."""
        answer, _ = reading = self.read(reply, question, variant)
        if reply is None or answer is None or reading.grade == UNREADABLE:
            return None
        text = reply.under(self._protocol).text
        if isinstance(self._users, AnswerPattern):
            graded = reply_text(text)
            start, span = text.find(graded, _answer_start(text)), self._users.span(graded)
            return (start + span[0], start + span[1]) if span and start >= 0 else None
        spellings = [answer]
        if question.options and answer in tuple(LETTERS[: len(question.options)]):
            shown = LETTERS.index(variant.as_shown(answer, question))
            label = LABELS[variant.template.labels][shown]
            spellings = [label, label.lower(), variant.options(question)[shown]]
        return _mention(
            text, spellings, lambda part: self._built_in(part, question, variant) == reading
        )

    def agreeing(self, readings: Sequence[Reading], question: Question) -> int:
        """Count the pairs of answers that agree. A reply with no answer agrees with nothing."""
        read = [reading for reading in readings if reading.answer is not None]
        if question.options or self._grader == "choice":
            alike = read if self._users else [reading.answer for reading in read]
            return sum(comb(n, 2) for n in Counter(alike).values())
        # Pair by pair and in order, since upstream's equality is not symmetric or transitive.
        return sum(self._agree(*pair, question) for pair in combinations(read, 2))

    def _agree(self, earlier: Reading, later: Reading, question: Question) -> bool:
        a, b = earlier.answer or "", later.answer or ""
        is_text = self._reads_text(question)
        if is_text or self._users or (question.aliases and not self._is_upstream):
            if earlier.grade != later.grade:
                return False
            # A function may accept answers that differ, such as any prime.
            if earlier.grade == RIGHT and not isinstance(self._users, GradingFunction):
                return True
        if is_text and not is_formula(question.gold):
            return same_text(a, b, question.text)
        return self._same_math(a, b)

    def _reads_text(self, question: Question) -> bool:
        return self._is_text or (self._words_are_text and is_verbal(question.gold))

    def _built_in(self, text: str, question: Question, variant: Variant) -> Reading:
        if question.options or self._grader == "choice":
            return self._choice(text, question, variant)
        keys = question.gold, *question.aliases
        if self._is_upstream:
            answer = upstream.read_math(text)
            return _graded(answer, self._same_math(answer, question.upstream_gold))
        if self._reads_text(question):
            return _graded(*read_text(text, keys, question.text) or (None, False))
        answer = maths.read_math(text, question.gold)
        if answer is None and self._is_users_own:
            answer = read_number(text, question.gold, question.text)
        return _graded(answer, any(self._same_math(answer, key) for key in keys))

    def _choice(self, text: str, question: Question, variant: Variant) -> Reading:
        if not question.options:  # they are in the question's own text, or were not recorded
            gold = question.gold.upper()
            letter = choice.read_choice(text, max(_USUAL_OPTIONS, LETTERS.find(gold) + 1))
            return _graded(letter, letter == gold)
        if self._is_upstream:
            return _upstream_choice(text, question, variant)
        shown, labels = variant.options(question), variant.template.labels
        letter = choice.read_choice(text, len(shown), options=shown, labels=labels)
        answer = letter and variant.exchange(question).get(letter, letter)
        return _graded(answer, answer == question.gold)

    def _given(self, answer: str | None, question: Question, variant: Variant) -> Reading:
        """Grade the answer that a user's grader found, in the way that suits the key."""
        if not (answer := (answer or "").strip()):
            return Reading(None, UNREADABLE)
        if question.options:
            return self._choice(f"The answer is {answer}", question, variant)
        keys = question.gold, *question.aliases
        if self._reads_text(question) and is_key(answer, keys, question.text):
            return Reading(answer, RIGHT)
        is_bare = not self._reads_text(question) and r"\boxed" not in answer
        reading = self._built_in(rf"\boxed{{{answer}}}" if is_bare else answer, question, variant)
        return Reading(answer, WRONG) if reading.answer is None else reading

    def _by_function(
        self, function: GradingFunction, text: str, question: Question, variant: Variant
    ) -> Reading:
        if not text:
            return Reading(None, UNREADABLE)
        shown = question
        if question.options:
            gold = variant.as_shown(question.gold, question)
            shown = replace(question, gold=gold, options=tuple(variant.options(question)))
        answer, is_right = function.verdict(text, shown)
        if is_right is None:
            return self._given(answer, question, variant)
        if answer is None and is_right:
            answer = question.gold
        elif answer is None:
            answer = self._built_in(text, question, variant).answer or text
        elif question.options:
            answer = self._given(answer, question, variant).answer or answer
        return _graded(answer, is_right)


def _answer_start(reply: str) -> int:
    """Give the position at which a reply's thinking is over."""
    mark = last_mark(reply)
    return mark.end if mark else 0


def _mention(reply: str, spellings: Sequence[str], says_it: Callable[[str], bool]) -> Span | None:
    """Find the last mention of the answer whose sentence, read alone, gives that answer.

    Failing that, a mention is taken if it is the only one. `spellings` are in order of preference.
    """
    start = max(_answer_start(reply), len(reply) - _SEARCHED)
    only = None
    for spelling in spellings:
        mentions = [found.span() for found in _loosely(spelling).finditer(reply, start)]
        for begins, ends in reversed(mentions[-_MOST_TRIED:]):
            earliest = max(start, begins - _LEAD)
            before = _SENTENCE_START.match(reply, earliest, begins)
            after = _SENTENCE_END.search(reply, ends, ends + _LEAD)
            if after and says_it(reply[before.end() if before else earliest : after.end()]):
                return begins, ends
        if len(mentions) == 1:
            only = only or mentions[0]
    return only


def _loosely(spelling: str) -> re.Pattern[str]:
    """Match an answer as a whole word, with any spacing and markup between its parts."""
    parts = re.findall(r"\w+|\S", spelling) if len(spelling) <= _LONGEST else []
    if not parts:
        return re.compile("(?!)")
    escaped = ("['\u2019]" if part == "'" else re.escape(part) for part in parts)
    before = r"(?<![A-Za-z0-9])" if re.match("[A-Za-z0-9]", parts[0]) else ""
    after = r"(?![A-Za-z0-9])" if re.match("[A-Za-z0-9]", parts[-1][-1]) else ""
    return re.compile(before + _MARKUP.join(escaped) + after)


def _graded(answer: str | None, is_right: bool) -> Reading:
    return Reading(answer, UNREADABLE if answer is None else RIGHT if is_right else WRONG)


def _upstream_choice(text: str, question: Question, variant: Variant) -> Reading:
    word = upstream.read_choice(text, variant.template.options_format)
    grade = WRONG if len(word) == 1 and word in LETTERS[: len(question.options)] else UNREADABLE
    is_right = word == variant.as_shown(question.gold, question)
    # Upstream maps the slot back to the right option, but not the option that it displaced.
    is_slot = variant.task == "choice_order" and word == variant.label
    return Reading(question.gold if is_slot else word, RIGHT if is_right else grade)


class TaskMarks(BaseModel):
    """The marks of every question in one task."""

    variants: list[str]
    grades: list[str] = []
    """For each question, a character for each variant: 1, 0, ? if unreadable, - if missing."""
    agreeing: list[NonNegativeInt] = []
    pairs: list[NonNegativeInt] = []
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
        """Find the responses that have a grade, as a mask [questions, variants]."""
        codes = np.frombuffer("".join(self.grades).encode("ascii", "replace"), np.uint8)
        return codes.reshape(len(self.grades), len(self.variants)) == ord(grade)

    def part(self, rows: Sequence[int], labels: Sequence[str]) -> "TaskMarks":
        """Take the marks of some questions and variants."""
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
        """Give the worst and the best marks that the replies could have had, had all finished.

        A reply that was right before it was cut off stays right.
        """
        worst, best = TaskMarks(variants=self.variants), TaskMarks(variants=self.variants)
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
"""The marks of each task."""


def mark(responses: Responses, protocol: ProtocolName, advance: Advance = lambda n: None) -> Marks:
    """Read and grade every response under one protocol."""
    judge = Judge(responses.questions, protocol)
    variants, columns = responses.variants, responses.columns
    is_known = all(reply.cut_off is not None for row in responses.replies for reply in row if reply)
    marks = {
        task: TaskMarks(variants=[variants[i].label for i in of], cut_off=[] if is_known else None)
        for task, of in columns.items()
    }
    for question, replies in zip(responses.questions.questions, responses.replies, strict=True):
        for task, indices in columns.items():
            readings = {i: judge.read(replies[i], question, variants[i]) for i in indices}
            # Only upstream counts a slot that the question lacks towards consistency.
            answers = [
                reading
                for i, reading in readings.items()
                if replies[i] and (protocol == "upstream" or not variants[i].is_padding(question))
            ]
            marked = marks[task]
            marked.grades.append("".join(reading.grade for reading in readings.values()))
            marked.agreeing.append(judge.agreeing(answers, question))
            marked.pairs.append(comb(len(answers), 2))
            if marked.cut_off is not None:
                asked = enumerate(replies[i] for i in indices)
                marked.cut_off.append([at for at, r in asked if r and r.under(protocol).cut_off])
        advance(1)
    return marks


def stored_marks(dataset: DatasetDetails, protocol: ProtocolName) -> Marks:
    """Read the marks back from a Result's details."""
    try:
        marks = {task: TaskMarks(**record) for task, record in dataset["items"][protocol].items()}
    except ValidationError as error:
        raise SteelyardError(f"The result's marks are damaged ({explain(error)}).") from error
    for marked in marks.values():
        # Release 0.1.0 stored only the share of cut-off replies. Any unreadable one may be such.
        if marked.cut_off is None and dataset["cut_off"]:
            marked.cut_off = [np.flatnonzero(row).tolist() for row in marked.where(UNREADABLE)]
    return marks
