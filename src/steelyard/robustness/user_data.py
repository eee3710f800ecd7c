"""Reading a user's questions and their answer key.

A table may name its columns and write its answers in many ways. Where one could mean two things,
or a column that is not read could change the questions, the reader stops and names the row.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from steelyard.core.hashing import digest
from steelyard.core.rows import (
    Role,
    TableRow,
    Unread,
    column_key,
    left_out,
    place_of,
    refuse_unread,
    unread_columns,
    unsent_text,
    vocabulary,
    without_totals,
)
from steelyard.robustness.answer_keys import (
    could_name,
    right_options,
    right_values,
)
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.questions import (
    Question,
    as_list,
    as_text,
    checked_options,
    first_column,
    option_columns,
    read_level,
    read_options,
    whole_number,
)

QUESTION_COLUMNS = ("question_text", "question", "problem", "query", "prompt", "stem", "input")
# Beside a column that says it is the right one, `answer` is someone's attempt or the working.
ANSWER_COLUMNS = (
    *("answer_index", "answer_number", "answer_letter", "answer_text"),
    *("correct_answer", "correct_answer_num", "correct_option", "right_answer", "true_answer"),
    *("final_answer", "gold_answer", "expected_answer", "ground_truth", "answer_key", "gold"),
    *("answer", "correct", "label", "target", "key", "solution"),
)
_ID_COLUMNS = ("id", "question_id")
_SUBJECT_COLUMNS = ("subject", "category", "topic", "type")
_NO_SUBJECT = "general knowledge"
_PASSAGE_COLUMNS = ("passage", "flores_passage", "context")
_DISTRACTORS = [
    f"{prefix} {number}"
    for prefix in ("incorrect answer", "wrong answer", "distractor")
    for number in range(1, len(LETTERS))
]
_OPTIONS = vocabulary(
    "option options opt choice choices alternative alternatives distractor distractors foil foils"
)
_COUNTING = vocabulary("n num number nb shuffle")
_ORDINALS = vocabulary("first second third fourth fifth")
_WRONG = re.compile(r"(?:wrong|incorrect|false)(?:answers?)?[a-z]?\d*")
_ALSO_RIGHT = vocabulary("alias aliases accepted acceptable alt alternate also tolerance")


def drop_totals(rows: Sequence[TableRow], notes: list[str]) -> list[TableRow]:
    """Leave out the rows in which a spreadsheet sums up the others, and add a note."""
    asked = first_column(rows, QUESTION_COLUMNS) or "question"
    # After a passage, "Total?" is a question.
    return without_totals(
        rows, (asked, *_ID_COLUMNS), notes, lambda row: first_column([row], _PASSAGE_COLUMNS)
    )


def drop_repeats(rows: Sequence[TableRow], notes: list[str]) -> list[TableRow]:
    """Leave out repeated rows, which would count double and narrow the interval."""
    first: dict[str, TableRow] = {}
    repeats = [row for row in rows if first.setdefault(repr(row.cells), row) is not row]
    notes += left_out(repeats, "found earlier in the file too")
    return list(first.values())


def read_questions(rows: Sequence[TableRow], separator: str = "") -> tuple[str, list[Question]]:
    """Read rows as questions. Their dataset is `custom`, or `custom_math` without options."""
    asked = first_column(rows, QUESTION_COLUMNS) or "question"
    answered = first_column(rows, ANSWER_COLUMNS) or "answer"
    named = first_column(rows, _SUBJECT_COLUMNS) or "subject"
    passages = first_column(rows, _PASSAGE_COLUMNS) or "passage"
    option_names = option_columns(rows)
    wrong = _DISTRACTORS if not option_names and first_column(rows[:1], _DISTRACTORS) else []
    texts = [
        "\n\n".join(filter(None, map(as_text, (row.get(passages), row.require(asked)))))
        for row in rows
    ]
    answers = [as_text(row.require(answered)) for row in rows]
    read = [asked, passages, *option_names, *wrong, *ANSWER_COLUMNS, *_SUBJECT_COLUMNS, "level"]
    unread = unread_columns(rows, read)

    options: list[tuple[str, ...]] = [()] * len(rows)
    if option_names:
        options = [read_options(row, option_names) for row in rows]
    elif wrong:
        options = list(map(_shuffled, rows, answers))
    if options[0]:
        roles = [more_options(options, option_names or wrong)]
    else:
        _refuse_positions(rows, read, answers)
        roles = _roles_beside_values(unread, texts, answers, place_of(rows, answered))
    refuse_unread(rows, unread, *roles, more_text(texts, options))

    if option_names:
        golds = [LETTERS[index] for index in right_options(rows, answered, options)]
    elif wrong:
        golds = [LETTERS[o.index(a)] for o, a in zip(options, answers, strict=True)]
    else:
        _refuse_labels(rows[0], answered, answers)
        golds = right_values(rows, answered, separator)

    spellings: dict[str, str] = {}
    questions = []
    for row, text, choices, gold in zip(rows, texts, options, golds, strict=True):
        subject = as_text(row.get(named))
        subject = spellings.setdefault(subject.casefold(), subject) or _NO_SUBJECT
        name = as_text(row.get("id") or row.get("question_id"))
        questions.append(
            Question(name, subject, text, gold, gold, choices, subject, read_level(row))
        )
    _refuse_contradictions(rows, questions)
    return "custom" if options[0] else "custom_math", questions


def more_text(texts: Sequence[str], options: Sequence[Sequence[str]]) -> Role:
    """Make the test for an unread column with text that the model should have been given."""
    sent = [" ".join([text, *choices]) for text, choices in zip(texts, options, strict=True)]
    return unsent_text(sent, "Name the column passage, or put its text in the question")


def more_options(options: Sequence[Sequence[str]], read: Sequence[str]) -> Role:
    """Make the test for an unread column with options that the columns `read` do not have."""
    stems = {_stem(column_key(name)) for name in read[1:]}

    def fits(column: Unread) -> bool:
        key = column_key(column.name)
        is_named = column.noun in _OPTIONS and _COUNTING.isdisjoint(column.words)
        if not (is_named or _WRONG.fullmatch(key) or _stem(key) in stems):
            return False
        return any(
            as_text(item) not in ("", *known)
            for value, known in zip(column.values, options, strict=True)
            for item in as_list(value) or [value]
        )

    return Role(
        "options",
        "Name the options A, B, C and so on, or the wrong ones distractor1, distractor2, or list "
        "them all in one column named options",
        fits,
    )


def _roles_beside_values(
    unread: Sequence[Unread], texts: Sequence[str], answers: Sequence[str], before: int
) -> list[Role]:
    """Make the tests for unread columns where no options were found. Any sign of them counts."""
    # The operands of a generated sum are in its question.
    fresh = [c for c in unread if not all(map(str.__contains__, texts, c.texts))]
    stems = Counter(_stem(c.name) for c in fresh if _is_numbered(c))
    ahead = [column for column in fresh if column.place < before]
    across = ([as_text(c.values[at]) for c in ahead] for at in range(len(answers)))
    named_ahead = ahead if all(map(could_name, answers, across)) else []
    by_name = more_options([()] * len(answers), ())

    def holds_options(column: Unread) -> bool:
        lists = (list(map(as_text, as_list(value) or ())) for value in column.values)
        return bool(
            by_name.fits(column)
            or (_is_numbered(column) and stems[_stem(column.name)] > 1)
            or column in named_ahead
            or all(map(could_name, answers, lists))
        )

    def holds_answers(column: Unread) -> bool:
        is_second = re.fullmatch(r"answers|answer\d+", column_key(column.name))
        return bool(is_second or _ALSO_RIGHT & set(column.words)) and column.texts != answers

    return [
        by_name._replace(fits=holds_options),
        Role("other answers to accept", "Only the one answer can be graded", holds_answers),
    ]


def _refuse_positions(
    rows: Sequence[TableRow], read: Sequence[str], answers: Sequence[str]
) -> None:
    """Stop where every answer is a position in a series of columns, whatever they are called."""
    if None in map(whole_number, answers):
        return
    series = defaultdict(list)
    for column in unread_columns(rows, read, watched=rows[0].cells):
        if _ORDINALS.intersection(column.words):
            series[""].append(column)
        elif _is_numbered(column) and column.is_remark:
            series[_stem(column.name)].append(column)
    for columns in series.values():
        if all(map(could_name, answers, zip(*(c.texts for c in columns), strict=True))):
            refuse_unread(rows, columns, more_options((), ())._replace(fits=bool))


def _is_numbered(column: Unread) -> bool:
    """Tell whether a column's name ends in a number or a single letter."""
    return bool(column.words) and (column.words[-1].isdigit() or len(column.words[-1]) == 1)


def _stem(name: str) -> str:
    """Take the number or the letter off the end of a column's name."""
    return re.sub(r"(?:\d+|\w)\W*$", "", name.casefold())


def _refuse_labels(row: TableRow, column: str, answers: Sequence[str]) -> None:
    letters = all(answer.upper() in tuple(LETTERS[:10]) for answer in answers)
    if letters or column in ("answer_index", "correct_option"):
        raise row.error(
            f"{row.spelled(column)!r} holds {'letters' if letters else 'positions'}, but no column "
            "holds options. Name them A, B, C and so on, or list them in one column named options"
        )


def _refuse_contradictions(rows: Sequence[TableRow], questions: Sequence[Question]) -> None:
    first: dict[object, tuple[TableRow, str]] = {}
    for row, question in zip(rows, questions, strict=True):
        asked = question.text, question.options, question.subject
        earlier, gold = first.setdefault(asked, (row, question.gold))
        if gold != question.gold:
            raise row.error(
                f"the same question has another answer at {earlier.where}. Delete one of the "
                "rows, or put what tells them apart in the question"
            )


def _shuffled(row: TableRow, answer: str) -> tuple[str, ...]:
    """Put the right answer among the wrong ones, in an order that their texts alone decide."""
    texts = [answer, *filter(None, (as_text(row.get(name)) for name in _DISTRACTORS))]
    order = sorted(texts, key=lambda text: digest([text, sorted(texts)]))
    return checked_options(row, "distractors", order)
