"""What each protocol takes a response to say, and when it holds two answers to be the same."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import combinations
from math import comb
from typing import NamedTuple, Protocol

from steelyard.core.result import ProtocolName
from steelyard.robustness.answers import choice, maths, upstream_choice, upstream_maths
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.data.questions import Question
from steelyard.robustness.variants import Variant


class Verdict(NamedTuple):
    answer: str | None
    """What consistency compares. A letter is the option's own, with any exchange undone."""
    is_right: bool
    is_readable: bool


class Judge(Protocol):
    counts_padding: bool
    """Whether padding variants count towards consistency."""

    def verdict(self, response: str, question: Question, variant: Variant) -> Verdict: ...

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

    def verdict(self, response: str, question: Question, variant: Variant) -> Verdict:
        shown, labels = variant.options(question), variant.template.labels
        letter = choice.read_choice(response, len(shown), options=shown, labels=labels)
        if letter is None:
            return Verdict(None, False, False)
        answer = variant.exchange(question).get(letter, letter)
        return Verdict(answer, answer == question.gold, True)


class _UpstreamChoice(_Choice):
    counts_padding = True

    def verdict(self, response: str, question: Question, variant: Variant) -> Verdict:
        read = upstream_choice.read_choice(response, variant.template.options_format)
        gold = variant.exchange(question).get(question.gold, question.gold)
        # Upstream maps the slot back to the right option, but not the option that it displaced.
        is_slot = variant.task == "choice_order" and read == variant.label
        is_readable = len(read) == 1 and read in LETTERS[: len(question.options)]
        return Verdict(question.gold if is_slot else read, read == gold, is_readable)


class _Mathematics:
    counts_padding = False

    def __init__(self, protocol: ProtocolName) -> None:
        self._is_upstream = protocol == "upstream"
        rules = upstream_maths if self._is_upstream else maths
        self._same = cache(rules.same_math)

    def verdict(self, response: str, question: Question, variant: Variant) -> Verdict:
        if self._is_upstream:
            gold, answer = question.upstream_gold, upstream_maths.read_math(response)
        else:
            gold, answer = question.gold, maths.read_math(response, question.gold)
        if answer is None:
            return Verdict(None, False, False)
        return Verdict(answer, self._same(answer, gold), True)

    def agreeing(self, answers: Sequence[str | None]) -> int:
        # Pair by pair and in order, since upstream's equality is not symmetric or transitive.
        read = [answer for answer in answers if answer is not None]
        return sum(self._same(earlier, later) for earlier, later in combinations(read, 2))
