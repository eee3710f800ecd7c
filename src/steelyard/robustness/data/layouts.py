"""Rows of MMLU-Pro, AGIEval and MATH, read as upstream reads them. Their text is never trimmed."""

import re
from collections.abc import Callable, Mapping, Sequence

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.rows import Row, column_key
from steelyard.robustness.answers import maths, upstream_maths
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.data import cells
from steelyard.robustness.data.questions import Question

Fixes = Sequence[Mapping[str, str]]
"""Upstream's answers to the problems whose solutions box several values."""

_AGIEVAL_LABEL = re.compile(r"\A(?:\([A-E]\)|[A-E]\?? )")
_LAYOUTS = (
    ("mmlu_pro", ("question_id", "question", "options", "answer_index", "category")),
    ("agieval", ("query", "choices", "gold")),
    ("agieval", ("passage", "question", "options", "label", "other")),
    ("math", ("problem", "solution", "level", "type")),
)


def official_layout(rows: Sequence[Row]) -> tuple[str | None, Sequence[str]]:
    """The dataset whose columns the rows have, if any, and those columns."""
    present = {key for row in rows for key in row.cells}
    fitting = (one for one in _LAYOUTS if present.issuperset(map(column_key, one[1])))
    return next(fitting, (None, ()))


def subject_name(text: str) -> str:
    """`Counting & Probability` and `agieval-sat-en` as the hub names such a subset."""
    name = re.sub(r"[\W_]+", "_", text.casefold().replace("&", "and")).strip("_")
    return name.removeprefix("agieval_")


def mmlu_pro_question(row: Row) -> Question:
    options = cells.checked_options(row, "options", cells.listed(row, "options"))
    # Not the `answer` column, which is wrong in one official row.
    gold = _letter(row, "answer_index", row.require("answer_index"), options)
    category = row.text("category")
    return Question(
        id=cells.as_text(row.require("question_id")),
        subject=category,
        text=row.text("question"),
        gold=gold,
        upstream_gold=gold,
        options=options,
        category=category,
    )


def agieval_question(row: Row, subset: str) -> Question:
    """From the hub's columns, or from those of AGIEval's own files."""
    if row.get("query") is not None:
        text = row.text("query").split(" Answer Choices:")[0].removeprefix("Q: ")
        choices = cells.checked_options(row, "choices", cells.listed(row, "choices"))
        golds = cells.listed(row, "gold") if "[" in str(row.get("gold")) else [row.require("gold")]
        gold = _letter(row, "gold", golds[0] if len(golds) == 1 else golds, choices)
    else:
        passage = row.get("passage")
        text = f"{passage}Q: {row.text('question')}" if passage else row.text("question")
        choices = cells.checked_options(row, "options", cells.listed(row, "options"))
        gold = row.text("label").strip().upper()
        if gold not in tuple(LETTERS[: len(choices)]):
            raise row.error(f"'label' should be an option's letter, not {quote(gold)}")
    options = tuple(_AGIEVAL_LABEL.sub("", choice) for choice in choices)
    return Question("", subset, text, gold, gold, options)


def math_question(row: Row, fixes: Callable[[], Fixes]) -> Question:
    """`fixes` is called only if they could matter, since they may have to be downloaded."""
    problem, solution = row.text("problem"), row.text("solution")
    known = fixes() if solution.count("\\boxed") > 1 else ()
    try:
        gold = maths.math_gold(solution, problem, known)
        upstream_gold = upstream_maths.math_gold(solution, problem, known)
    except SteelyardError as error:
        raise row.error("'solution' has no \\boxed{} answer") from error
    subject = subject_name(row.text("type"))
    return Question("", subject, problem, gold, upstream_gold, level=cells.level(row))


def _letter(row: Row, name: str, value: object, options: Sequence[str]) -> str:
    index = cells.whole_number(value)
    if index is None or index >= len(options):
        raise row.error(
            f"{name!r} should be a position from 0 to {len(options) - 1}, not {quote(value)}"
        )
    return LETTERS[index]
