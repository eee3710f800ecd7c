"""Reading a user's questions and their answer key.

A table may name its columns and write its answers in many ways. Where one could mean two things,
or a column that is not read could change the questions, the reader stops and names the row.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from steelyard.core.errors import SteelyardError, quote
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
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.answers.maths import read_math
from steelyard.robustness.questions import (
    Question,
    as_list,
    as_text,
    checked_options,
    first_column,
    option_columns,
    read_level,
    read_options,
    split_label,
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
        golds = [LETTERS[index] for index in _right_options(rows, answered, options)]
    elif wrong:
        golds = [LETTERS[o.index(a)] for o, a in zip(options, answers, strict=True)]
    else:
        _refuse_labels(rows[0], answered, answers)
        golds = _right_values(rows, answered, separator)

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
    named_ahead = ahead if all(map(_could_name, answers, across)) else []
    by_name = more_options([()] * len(answers), ())

    def holds_options(column: Unread) -> bool:
        lists = (list(map(as_text, as_list(value) or ())) for value in column.values)
        return bool(
            by_name.fits(column)
            or (_is_numbered(column) and stems[_stem(column.name)] > 1)
            or column in named_ahead
            or all(map(_could_name, answers, lists))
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
        if all(map(_could_name, answers, zip(*(c.texts for c in columns), strict=True))):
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


# Answer keys that name an option


def _by_letter(answer: str, options: Sequence[str]) -> int | None:
    bare = re.fullmatch(r"(?:option|choice)?\s*[(\[]?([a-z])[)\].:]?", answer, re.I | re.ASCII)
    letter, text = (bare[1].upper(), None) if bare else split_label(answer)
    if letter is None or letter not in LETTERS[: len(options)]:
        return None
    index = LETTERS.index(letter)
    return index if text is None or _fold(text) == _fold(options[index]) else None


def _by_text(answer: str, options: Sequence[str]) -> int | None:
    for spell in (str, _fold):
        found = [i for i, option in enumerate(options) if spell(option) == spell(answer)]
        if found:
            return found[0] if len(found) == 1 else None
    return None


def _by_position(first: int) -> Callable[[str, Sequence[str]], int | None]:
    def read(answer: str, options: Sequence[str]) -> int | None:
        number = whole_number(answer)
        return number - first if number is not None and 0 <= number - first < len(options) else None

    return read


# A column under one of these names is read in that way alone.
_READINGS = {
    "answer_index": ("a position counted from 0", _by_position(0)),
    "answer_number": ("a position counted from 1", _by_position(1)),
    "answer_letter": ("an option's letter", _by_letter),
    "answer_text": ("an option's text", _by_text),
}


def _right_options(
    rows: Sequence[TableRow], column: str, options: Sequence[Sequence[str]]
) -> list[int]:
    """Give the index of each row's right option, by the reading that fits the whole column."""
    answers = [as_text(row.require(column)) for row in rows]
    read = {
        name: list(map(_READINGS[name][1], answers, options))
        for name in ([column] if column in _READINGS else _READINGS)
    }
    fitting = {name: found for name, found in read.items() if None not in found}
    if not fitting and column not in _READINGS:
        letters, texts = read["answer_letter"], read["answer_text"]
        mixed = list(zip(letters, texts, strict=True))
        if (None, None) not in mixed:
            fitting = {"answer_letter": letters, "answer_text": texts}
    if not fitting:
        nearest = min(read, key=lambda name: (read[name].count(None), name != "answer_letter"))
        at = read[nearest].index(None)
        raise rows[at].error(
            f"{column!r} is {quote(answers[at])}, which as {_READINGS[nearest][0]} does not name "
            f"one of the {len(options[at])} options"
        )
    indices: list[int] = []
    for at, row in enumerate(rows):
        meanings = {i: name for name, found in fitting.items() if (i := found[at]) is not None}
        if len(meanings) > 1:
            either = ", or ".join(
                f"{quote(options[at][i], 30)}, as {_READINGS[name][0]}"
                for i, name in meanings.items()
            )
            raise row.error(
                f"{column!r} is {quote(answers[at])}, which could mean {either}. "
                f"Say which by naming the column {' or '.join(meanings.values())}"
            )
        indices += meanings
    return indices


def _could_name(answer: str, options: Sequence[str]) -> bool:
    """Tell whether the answer names one of two or more options under some reading."""
    return len(options) > 1 and any(
        read(answer, options) is not None for _, read in _READINGS.values()
    )


# Answer keys that give a value

# A number with marks in it, and what may stand around it: `x = 2,5`, `€ 1.234,50`, `2,5 km`.
_MARKED = r"\d+(?:(?:[.,]|\{,\}|[ \xa0\u202f](?=\d{3}(?!\d)))\d+)+"
_QUANTITY = re.compile(
    rf"[^\d,(\[{{]*+(?P<number>(?>{_MARKED}))"
    r"(?:[eE][+-]?\d+|(?P<unit>\s*(?:\\?%|[€°])[^,]*|\s[^,\s][^,]*))?\$?"
)
_FORMS = {
    "either": r"[1-9]\d{0,2}[.,]\d{3}",
    "point": r"\d+\.\d+|[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?",
    "comma": r"\d+,0\d+|0,\d{3,}|\d{1,3}(?:[.\s]\d{3})+,\d+|\d{1,3}(?:\.\d{3}){2,}",
    "pair": r"\d+,\d+",  # 2,5 is two and a half, or the two roots of an equation
}
_NO_VALUE = re.compile(r"NaN|nan|[Nn]/[Aa]|NULL|#N/A|#[A-Z/0]+[!?]")  # as programs mark a gap
_LEDGER_NEGATIVE = re.compile(r"\((\d+(?:\.\d+)?)\)|(\d+(?:\.\d+)?)-")  # (3) or 3-
_LIST = re.compile(r"\d,\s?-\d|\d,\s\d|\d,\d\d?,\d|\\[a-z]{2}")


def _right_values(rows: Sequence[TableRow], column: str, separator: str) -> list[str]:
    """Read each row's value, with the decimal mark that the whole column shows.

    Spreadsheets put semicolons between cells where the comma is the decimal mark, so the file's
    `separator` is evidence too.
    """
    values = [_value(row, column) for row in rows]
    forms = list(map(_form, values))
    points, semicolons = "point" in forms, separator == ";"
    commas = "comma" in forms or (semicolons and "pair" in forms and not points)
    lists = any(_LIST.search(value) for value in values)
    read = []
    for row, value, form in zip(rows, values, forms, strict=True):
        if form == "either":
            # A workbook's own numbers have points, whatever is typed as text beside them.
            unclear = commas and (points or ("." in value and not semicolons))
            unclear = unclear or (semicolons and not (commas or points))
        else:
            unclear = form == "pair" and (points if commas else not lists)
        if unclear:
            raise _unclear(row, column, value, form)
        # Where commas are decimal marks, semicolons part the numbers of a list or a point.
        is_comma = form == "comma" or (commas and not points and (form or ";" in value))
        read.append(re.sub(_MARKED, _with_point, value) if is_comma else value)
    return read


def _value(row: TableRow, column: str) -> str:
    """Read one answer. A worked solution has its value in a box, or after GSM8K's `####`."""
    cell = row.require(column)
    if isinstance(cell, list | dict) or re.match(r"""\s*\[\s*["']""", str(cell)):
        items = as_list(cell) or []
        if len(items) != 1:
            raise row.error(f"{column!r} should be one answer, as text, not {quote(cell)}")
        cell = items[0]
    answer = as_text(cell)
    if _NO_VALUE.fullmatch(answer):
        raise row.error(f"{column!r} is {quote(answer)}, which is no answer")
    if negative := _LEDGER_NEGATIVE.fullmatch(answer):
        number = negative[1] or negative[2]
        raise row.error(
            f"{column!r} is {quote(answer)}, which could be a negative number. "
            f"Write -{number} or {number}"
        )
    boxed = read_math(answer) if "\\boxed" in answer else None
    return boxed or answer.rpartition("####")[2].strip()


def _form(value: str) -> str | None:
    """Tell what a value shows of the decimal mark, as a key of `_FORMS` or None."""
    if not (match := _QUANTITY.fullmatch(value)):
        return None
    number = match["number"].replace("{,}", ",")
    form = next((name for name, shape in _FORMS.items() if re.fullmatch(shape, number)), None)
    is_one_number = number != match["number"] or re.fullmatch(r"\D+", match["unit"] or "")
    return "comma" if form == "pair" and is_one_number else form


def _with_point(number: re.Match[str]) -> str:
    if _form(number[0]) in (None, "point"):
        return number[0]
    return re.sub(r"[.\s{}]", "", number[0]).replace(",", ".")


def _unclear(row: TableRow, column: str, value: str, form: str | None) -> SteelyardError:
    decimal = quote(value.replace(",", "."))
    if form == "pair":
        return row.error(
            f"{column!r} is {quote(value)}, which could be one number or two. "
            f"Write {decimal} or {quote(value.replace(',', ', '))}"
        )
    return row.error(
        f"{column!r} is {quote(value)}, whose mark could set off decimals or thousands. Write "
        f"{quote(re.sub('[.,]', '', value))}, or add a zero to the decimals of {decimal}"
    )


def _fold(text: str) -> str:
    return " ".join(text.casefold().split())
