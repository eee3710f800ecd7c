"""What a generator of starter questions returns."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

from steelyard.tasks.draws import Draws


class Choice(NamedTuple):
    text: str
    answer: str
    candidates: Sequence[str]
    """What the wrong options are drawn from; the answer may be among them."""


class Problem(NamedTuple):
    text: str
    answer: str
    level: str


Item = TypeVar("Item", Choice, Problem)


def between(draws: Draws, low: int, high: int) -> int:
    return draws.one(range(low, high + 1))


def numeric(draws: Draws, text: str, answer: int, unit: str = "") -> Choice:
    """A question whose options are ten evenly spaced numbers, with the answer at any rank."""
    step = max(1, answer // 12)
    lowest = answer - step * between(draws, 0, min(9, answer // step))
    return Choice(text, f"{answer}{unit}", [f"{lowest + step * k}{unit}" for k in range(10)])


def problem(level: int, text: str, answer: int | Fraction | str) -> Problem:
    if isinstance(answer, Fraction) and answer.denominator > 1:
        sign = "-" if answer < 0 else ""
        answer = f"{sign}\\frac{{{abs(answer.numerator)}}}{{{answer.denominator}}}"
    return Problem(text, str(answer), f"Level {level}")
