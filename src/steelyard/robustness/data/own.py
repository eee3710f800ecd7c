"""A user's own questions: with options, or with a value for an answer."""

from collections.abc import Sequence

from steelyard.core.errors import SteelyardError
from steelyard.core.rows import Row
from steelyard.models.generation.requests import digest
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.answers.maths import read_math
from steelyard.robustness.data import cells
from steelyard.robustness.data.answer_key import READINGS, right_options
from steelyard.robustness.data.questions import Question

QUESTION_COLUMNS = ("question", "question_text", "problem", "query", "prompt", "stem", "input")
ANSWER_COLUMNS = (
    *READINGS,
    *("answer", "correct_answer", "correct_option", "correct", "right_answer", "answer_key"),
    *("final_answer", "gold", "label", "target", "key", "solution"),
)
_SUBJECT_COLUMNS = ("subject", "category", "topic", "type")
_NO_SUBJECT = "general knowledge"
_PASSAGE_COLUMNS = ("passage", "context")
_DISTRACTOR_PREFIXES = ("incorrect answer", "wrong answer", "distractor")


def read_own(rows: Sequence[Row]) -> tuple[str, list[Question]]:
    """The dataset that the rows make, and their questions."""
    asked = cells.first_column(rows, QUESTION_COLUMNS) or "question"
    answered = cells.first_column(rows, ANSWER_COLUMNS) or "answer"
    options, golds = _options_and_golds(rows, answered)
    named = cells.first_column(rows, _SUBJECT_COLUMNS) or "subject"
    passages = cells.first_column(rows, _PASSAGE_COLUMNS) or "passage"
    spellings: dict[str, str] = {}
    questions = []
    for row, choices, gold in zip(rows, options, golds, strict=True):
        own = cells.as_text(row.get(named))
        own = spellings.setdefault(own.casefold(), own)
        parts = map(cells.as_text, (row.get(passages), row.require(asked)))
        questions.append(
            Question(
                id=cells.as_text(row.get("id") or row.get("question_id")),
                subject=own or _NO_SUBJECT,
                text="\n\n".join(filter(None, parts)),
                gold=gold,
                upstream_gold=gold,
                options=choices,
                category=own or _NO_SUBJECT,
                level=cells.level(row),
            )
        )
    return "custom" if options[0] else "custom_math", questions


def _options_and_golds(rows: Sequence[Row], column: str) -> tuple[list[tuple[str, ...]], list[str]]:
    if columns := cells.option_columns(rows):
        options = [cells.own_options(row, columns) for row in rows]
        return options, [LETTERS[index] for index in right_options(rows, column, options)]
    answers = [cells.as_text(row.require(column)) for row in rows]
    wrong = [f"{prefix} {n}" for prefix in _DISTRACTOR_PREFIXES for n in range(1, len(LETTERS))]
    if cells.first_column(rows[:1], wrong):
        options = [_shuffled(row, answer, wrong) for row, answer in zip(rows, answers, strict=True)]
        return options, [LETTERS[o.index(a)] for o, a in zip(options, answers, strict=True)]
    if all(answer.upper() in tuple(LETTERS[:10]) for answer in answers):
        raise SteelyardError(
            f"{rows[0].where}: {column!r} holds letters, but no column holds options. "
            "Name them A, B, C and so on, or list them in one column named options."
        )
    return [()] * len(rows), list(map(_value, answers))


def _value(answer: str) -> str:
    """A worked solution has its value in a box, or after GSM8K's mark."""
    boxed = read_math(answer) if "\\boxed" in answer else None
    return boxed or answer.rpartition("####")[2].strip()


def _shuffled(row: Row, answer: str, columns: Sequence[str]) -> tuple[str, ...]:
    """The right answer among the wrong ones, in an order that their texts alone decide."""
    texts = [answer, *filter(None, (cells.as_text(row.get(name)) for name in columns))]
    order = sorted(texts, key=lambda text: digest([text, sorted(texts)]))
    return cells.checked_options(row, "distractors", order)
