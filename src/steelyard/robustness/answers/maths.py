"""Reading and grading a mathematical answer under the corrected protocol."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from steelyard.core.errors import SteelyardError, quote
from steelyard.robustness.answers.algebra.limit import OutOfTimeError, time_limit
from steelyard.robustness.answers.boxes import outermost
from steelyard.robustness.answers.equivalence import equivalent
from steelyard.robustness.answers.final_answer import BOX, final_answer
from steelyard.robustness.answers.notation import tidy
from steelyard.robustness.answers.reasoning import after_reasoning
from steelyard.robustness.answers.shapes import shape

_LONGEST = 1000
_GROUPED_DIGITS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")


def read_math(response: str | None) -> str | None:
    """A response's final answer as it was written, or None if it gives none.

    That is the last complete box with an answer in it, else the value that a closing statement
    gives. What is inside think tags does not count.
    """
    return final_answer(after_reasoning(response))


def grade_math(response: str | None, gold: str) -> bool:
    """Whether a response's final answer is `gold`, which is LaTeX or plain text."""
    return same_math(read_math(response), str(gold))


def same_math(a: str | None, b: str | None) -> bool:
    """Whether two answers are the same, in either order. No answer is the same as nothing.

    Answers of over 1,000 characters, or too costly to work out, are the same only if they are
    written alike.
    """
    if a is None or b is None or not (a := a.strip()) or not (b := b.strip()):
        return False
    if a == b or max(len(a), len(b)) > _LONGEST:
        return a == b
    return _same(*sorted((a, b)))


def math_gold(solution: str, problem: str, fixes: Iterable[Mapping[str, str]] = ()) -> str:
    """The reference answer of a MATH row. `fixes` are the rows of `to_be_fixed_questions.json`."""
    answers: list[str] = []
    for box in map(str.strip, outermost(solution, BOX)):
        if box and not any(same_math(box, answer) for answer in answers):
            answers.append(box)
    if len(answers) > 1:
        fixed = (fix["answer"] for fix in fixes if fix["problem"] == problem)
        return next(fixed, ", ".join(answers))
    gold = answers[0] if answers else "\\boxed" in solution and final_answer(solution)
    if not gold:
        raise SteelyardError(f"The solution of {quote(problem)} has no \\boxed{{}} answer.")
    return gold


@lru_cache(maxsize=1 << 16)
def _same(a: str, b: str) -> bool:
    try:
        with time_limit():
            return any(
                equivalent(shape(one), shape(other))
                for one in _readings(a)
                for other in _readings(b)
            )
    except (OutOfTimeError, RecursionError):
        return False


@lru_cache(maxsize=1 << 12)
def _readings(answer: str) -> tuple[str, ...]:
    """`1,234` is one number or two, `2e-1` may hold Euler's, and `(C) 12` is a label or a value."""
    text = tidy(answer)
    readings = [_GROUPED_DIGITS.sub(lambda digits: digits[0].replace(",", ""), text), text]
    readings.append(re.sub(r"(?<=\d)[eE]([-+]?\d+)", r"*10^{\1}", text))
    if labelled := re.fullmatch(r"(\([A-E]\)) (.+)", text):
        readings += labelled.groups()
    return tuple(filter(None, dict.fromkeys(readings)))
