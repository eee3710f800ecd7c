"""Mathematical answers as lm-eval reads and grades them, faults included."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from math import isclose

from steelyard.core.errors import SteelyardError, quote
from steelyard.robustness.answers.algebra.limit import OutOfTimeError, check_time, time_limit
from steelyard.robustness.answers.algebra.upstream import symbolically_equal
from steelyard.robustness.answers.boxes import closing_brace, outermost
from steelyard.robustness.answers.upstream_normal_form import normal_form

_TOLERANCE = 1e-4
_LONGEST = 1000
_BOX = re.compile(r"\\boxed\{")
_ASKS_FOR_EQUATION = re.compile("(?:Find|Enter|What is|described by) the equation|Find an equation")
_INTERVALS = {"": "[]", ".Ropen": "[)", ".Lopen": "(]", ".open": "()"}


def read_math(response: str | None) -> str | None:
    """The contents of the last box; None if that one is not complete."""
    _, box, rest = (response or "").rpartition("\\boxed")
    end = closing_brace(rest) if box else None
    return None if end is None else rest[1:end]


def math_gold(solution: str, problem: str, fixes: Iterable[Mapping[str, str]] = ()) -> str:
    """The reference answer of a MATH row. `fixes` are the rows of `to_be_fixed_questions.json`."""
    boxes = [normal_form(box) for box in outermost(solution, _BOX, escapes=False)]
    if not boxes:
        raise SteelyardError(f"The solution of {quote(problem)} has no \\boxed{{}} answer.")
    gold = boxes[0]
    if len(set(boxes)) > 1:
        gold = next((fix["answer"] for fix in fixes if fix["problem"] == problem), ", ".join(boxes))
    if gold.count("=") == 1 and not _ASKS_FOR_EQUATION.search(problem):
        return gold.partition("=")[2]
    return gold


@lru_cache(maxsize=1 << 14)
def same_math(prediction: str | None, reference: str | None) -> bool:
    """lm-eval's verdict, which is neither symmetric nor transitive."""
    if prediction is None:
        return False
    try:
        with time_limit():
            if reference is None:
                # lm-eval compares with the word that Python prints for a missing answer.
                return _same_structure(_prepared(prediction)[:_LONGEST].strip(), "None")
            return _same(prediction, reference)
    except (OutOfTimeError, RecursionError):
        return False


def _same(prediction: str, reference: str) -> bool:
    check_time()
    prediction, reference = _prepared(prediction)[:_LONGEST], _prepared(reference)
    if prediction.strip().lower() == reference.strip().lower():
        return True
    given, wanted = _float(prediction), _float(reference)
    if given is not None and wanted is not None:
        scaled = (wanted / 100, wanted, wanted * 100)
        return any(isclose(given, value, rel_tol=_TOLERANCE) for value in scaled)
    return _same_structure(prediction.strip(), reference.strip())


def _same_structure(prediction: str, reference: str) -> bool:
    if not prediction:
        return False
    if interval := re.fullmatch(r"Interval(|\.Ropen|\.Lopen|\.open)\((.*)\)", prediction):
        prediction = interval[2].join(_INTERVALS[interval[1]])
    if _same_without_brackets(prediction, reference):
        return True
    ends = prediction[0] + prediction[-1]
    bracketed = ends in _INTERVALS.values() and ends == reference[:1] + reference[-1:]
    if bracketed and _same_parts(prediction[1:-1], reference[1:-1]):
        return True
    if 0 < prediction.count(",") == reference.count(","):
        return _same_parts(prediction, reference)
    point = prediction.startswith("Point") and reference[:1] + reference[-1:] == "()"
    if point and _same_parts(prediction[prediction.find("(") + 1 : -1], reference[1:-1]):
        return True
    return symbolically_equal(prediction, reference, _TOLERANCE)


def _same_without_brackets(prediction: str, reference: str) -> bool:
    other_bracket = {"[]": "(", "()": "["}.get(prediction[0] + prediction[-1])
    if other_bracket and not reference.startswith(other_bracket):
        prediction, reference = prediction.strip("[]()"), reference.strip("[]()")
    return re.sub("[{}()]", "", prediction) == re.sub("[{}()]", "", reference)


def _same_parts(prediction: str, reference: str) -> bool:
    given, wanted = prediction.split(","), reference.split(",")
    return len(given) == len(wanted) and all(
        _same(one.strip(), other.strip()) for one, other in zip(given, wanted, strict=True)
    )


def _prepared(answer: str) -> str:
    return normal_form(answer[1:] if re.match(r"\$\d", answer) else answer)


def _float(text: str) -> float | None:
    try:
        return float(text.replace("{,}" if "{,}" in text else ",", ""))
    except ValueError:
        return None
