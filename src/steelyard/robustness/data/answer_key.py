"""What a user's answer column says: an option, by letter, text or position, or a value."""

import re
from collections.abc import Callable, Sequence

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.rows import Row
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.answers.maths import read_math
from steelyard.robustness.data.cells import as_list, as_text, split_label, whole_number

Options = Sequence[str]


def _by_letter(answer: str, options: Options) -> int | None:
    bare = re.fullmatch(r"(?:option|choice)?\s*[(\[]?([a-z])[)\].:]?", answer, re.I | re.ASCII)
    letter, text = (bare[1].upper(), None) if bare else split_label(answer)
    if letter is None or letter not in LETTERS[: len(options)]:
        return None
    index = LETTERS.index(letter)
    return index if text is None or _fold(text) == _fold(options[index]) else None


def _by_text(answer: str, options: Options) -> int | None:
    for spell in (str, _fold):
        found = [i for i, option in enumerate(options) if spell(option) == spell(answer)]
        if found:
            return found[0] if len(found) == 1 else None
    return None


def _by_position(first: int) -> Callable[[str, Options], int | None]:
    def read(answer: str, options: Options) -> int | None:
        number = whole_number(answer)
        return number - first if number is not None and 0 <= number - first < len(options) else None

    return read


# A column under one of these names is read in that way alone.
READINGS = {
    "answer_index": ("a position counted from 0", _by_position(0)),
    "answer_number": ("a position counted from 1", _by_position(1)),
    "answer_letter": ("an option's letter", _by_letter),
    "answer_text": ("an option's text", _by_text),
}


def right_options(rows: Sequence[Row], column: str, options: Sequence[Options]) -> list[int]:
    """The index of each row's right option, by the reading that fits the whole column."""
    answers = [as_text(row.require(column)) for row in rows]
    read = {
        name: list(map(READINGS[name][1], answers, options))
        for name in ([column] if column in READINGS else READINGS)
    }
    fitting = {name: found for name, found in read.items() if None not in found}
    if not fitting and column not in READINGS:
        letters, texts = read["answer_letter"], read["answer_text"]
        mixed = list(zip(letters, texts, strict=True))
        if (None, None) not in mixed:
            fitting = {"answer_letter": letters, "answer_text": texts}
    if not fitting:
        nearest = min(read, key=lambda name: (read[name].count(None), name != "answer_letter"))
        at = read[nearest].index(None)
        raise rows[at].error(
            f"{column!r} is {quote(answers[at])}, which as {READINGS[nearest][0]} does not name "
            f"one of the {len(options[at])} options"
        )
    indices: list[int] = []
    for at, row in enumerate(rows):
        meanings = {i: name for name, found in fitting.items() if (i := found[at]) is not None}
        if len(meanings) > 1:
            either = ", or ".join(
                f"{quote(options[at][i], 30)}, as {READINGS[name][0]}"
                for i, name in meanings.items()
            )
            raise row.error(
                f"{column!r} is {quote(answers[at])}, which could mean {either}. "
                f"Say which by naming the column {' or '.join(meanings.values())}"
            )
        indices += meanings
    return indices


def could_name(answer: str, options: Options) -> bool:
    """Whether the answer names one of two or more options under some reading."""
    return len(options) > 1 and any(
        read(answer, options) is not None for _, read in READINGS.values()
    )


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
_LIST = re.compile(r"\d,\s?-\d|\d,\s\d|\d,\d\d?,\d|\\[a-z]{2}")


def right_values(rows: Sequence[Row], column: str, separator: str) -> list[str]:
    """Each row's value with a decimal point, by the decimal mark that the whole column shows.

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


def _value(row: Row, column: str) -> str:
    """A worked solution has its value in a box, or after GSM8K's mark."""
    cell = row.require(column)
    if isinstance(cell, list | dict) or re.match(r"""\s*\[\s*["']""", str(cell)):
        items = as_list(cell) or []
        if len(items) != 1:
            raise row.error(f"{column!r} should be one answer, as text, not {quote(cell)}")
        cell = items[0]
    answer = as_text(cell)
    if _NO_VALUE.fullmatch(answer):
        raise row.error(f"{column!r} is {quote(answer)}, which is no answer")
    boxed = read_math(answer) if "\\boxed" in answer else None
    return boxed or answer.rpartition("####")[2].strip()


def _form(value: str) -> str | None:
    """What a value shows of the decimal mark: a key of `_FORMS`, or None."""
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


def _unclear(row: Row, column: str, value: str, form: str | None) -> SteelyardError:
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
