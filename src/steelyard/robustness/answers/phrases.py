"""Finding the answer that a reply gives in words, and grading it."""

from collections.abc import Sequence
from typing import NamedTuple

from steelyard.robustness.answers.maths import read_math
from steelyard.robustness.answers.wording import same_text


class Phrase(NamedTuple):
    """The words in which a reply gives its answer."""

    text: str
    is_right: bool


def read_text(response: str | None, keys: Sequence[str], question: str = "") -> Phrase | None:
    """Give a reply's answer, or None if it commits to none."""
    answer = read_math(response, "words")
    return Phrase(answer, any(same_text(answer, key) for key in keys)) if answer else None


def grade_text(
    response: str | None, gold: str, *, aliases: Sequence[str] = (), question: str = ""
) -> bool:
    """Tell whether a response gives `gold`, or one of its aliases, as its answer."""
    phrase = read_text(response, [gold, *aliases], question)
    return bool(phrase and phrase.is_right)
