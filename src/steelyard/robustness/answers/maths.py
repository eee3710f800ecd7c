"""Mathematical answers under the corrected protocol."""

import re
from collections.abc import Iterable, Mapping

from steelyard.core.errors import SteelyardError, quote
from steelyard.robustness.answers.boxes import outermost
from steelyard.robustness.answers.reasoning import after_reasoning
from steelyard.robustness.answers.upstream_normal_form import normal_form

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")


def read_math(response: str | None) -> str | None:
    boxes = [box.strip() for box in outermost(after_reasoning(response), _BOX)]
    return next((box for box in reversed(boxes) if box not in ("", "answer")), None)


def same_math(a: str | None, b: str | None) -> bool:
    return a is not None and b is not None and normal_form(a) == normal_form(b)


def grade_math(response: str | None, gold: str) -> bool:
    return same_math(read_math(response), gold)


def math_gold(solution: str, problem: str, fixes: Iterable[Mapping[str, str]] = ()) -> str:
    boxes = list(dict.fromkeys(outermost(solution, _BOX)))
    if not boxes:
        raise SteelyardError(f"The solution of {quote(problem)} has no \\boxed{{}} answer.")
    return next((fix["answer"] for fix in fixes if fix["problem"] == problem), ", ".join(boxes))
