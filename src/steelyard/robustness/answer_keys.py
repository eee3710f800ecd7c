"""Reading the answer key in a user's table: the right option, or the right value and its aliases.

The whole column decides how each cell is read. Where a cell could still mean two things, the
reader stops and names the row.
"""

import re
from collections.abc import Callable, Sequence
from itertools import filterfalse

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.rows import TableRow
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.answers.maths import read_math
from steelyard.robustness.questions import as_list, as_text, split_label, whole_number

# Answer keys that name an option


def _by_letter(answer: str, options: Sequence[str]) -> int | None:
    bare = re.fullmatch(r"(?:option|choice)?\s*[(\[]?([a-z])[)\].:]?", answer, re.I | re.ASCII)
    letter, text = (bare[1].upper(), None) if bare else split_label(answer)
    if letter is None or letter not in LETTERS[: len(options)]:
        return None
    index = LETTERS.index(letter)
    return index if text is None or fold(text) == fold(options[index]) else None


def _by_text(answer: str, options: Sequence[str]) -> int | None:
    for spell in (str, fold):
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


def right_options(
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


def could_name(answer: str, options: Sequence[str]) -> bool:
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


def right_values(rows: Sequence[TableRow], column: str, separator: str) -> list[str]:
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
    answer = _answers(row, column)[0]
    if _NO_VALUE.fullmatch(answer):
        raise row.error(f"{column!r} is {quote(answer)}, which is no answer")
    if negative := _LEDGER_NEGATIVE.fullmatch(answer):
        number = negative[1] or negative[2]
        raise row.error(
            f"{column!r} is {quote(answer)}, which could be a negative number. "
            f"Write -{number} or {number}"
        )
    return final_value(answer)


def final_value(answer: str) -> str:
    """Take the value from a worked solution: it is in a box, or after GSM8K's `####`."""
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


def fold(text: str) -> str:
    """Spell a text so that case and spacing do not count."""
    return " ".join(text.casefold().split())


# Other answers that are right too

ALIAS_COLUMNS = re.compile(
    r"(?:answer)?alias(?:es)?\d*|also(?:accept(?:ed)?|right|correct)\d*"
    r"|(?:accepted|acceptable|alt|alternate|alternative|othercorrect)answers?\d*"
)
"""Matches the `column_key` of a column of aliases."""

_NO_ALIAS = re.compile(rf"[-\u2013\u2014]*|{_NO_VALUE.pattern}")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{2}")  # not a LaTeX command, and not one variable
# LaTeX, a worked solution, P(rain|cloud), ln|x| + C and 2|ab|c
_BARS_OF_ITS_OWN = re.compile(
    r"[\\{\n]|####|\([^()|]*\||(?:ln|log) ?\|[^|]+\||\| ?[+*/^=] ?[A-Za-z(]|^\d+\|[a-z]{1,2}\|"
)


def read_aliases(
    rows: Sequence[TableRow], column: str, others: Sequence[str]
) -> list[tuple[str, ...]]:
    """Give each row's further answers, from its cell in `column` and from the columns `others`."""
    found = [_answers(row, column)[1:] for row in rows]
    for name in others:
        cells = [row.get(name) for row in rows]
        has_one_each = name[-1].isdigit() or any(map(as_list, cells))
        for row, cell, aliases in zip(rows, cells, found, strict=True):
            if not has_one_each and re.search(r"\D,|,\D", as_text(cell)):
                raise row.error(
                    f"{row.spelled(name)!r} is {quote(cell)}, which could be one answer or "
                    'several. Separate answers with |, or write a list such as ["Paris, Texas"]'
                )
            listed = as_list(cell)
            aliases += map(as_text, [cell] if listed is None else listed)
    return [tuple(dict.fromkeys(filterfalse(_NO_ALIAS.fullmatch, aliases))) for aliases in found]


def _answers(row: TableRow, column: str) -> list[str]:
    """List the answers in a cell. Several must be words, since numbers may all be wanted."""
    cell = row.require(column)
    if isinstance(cell, dict) and "value" in cell:  # as TriviaQA has it
        cell = [cell["value"], *(as_list(cell.get("aliases")) or ())]
    if not (isinstance(cell, list | dict) or re.match(r"""\s*\[\s*["']""", str(cell))):
        parts = [part.strip() for part in as_text(cell).split("|")]
        is_plain = all(parts) and not _BARS_OF_ITS_OWN.search(as_text(cell))
        return parts if is_plain and any(map(_WORD.search, parts)) else [as_text(cell)]
    items = as_list(cell) or []
    texts = list(dict.fromkeys(filter(None, map(as_text, items))))
    is_nested = any(isinstance(item, list | dict) for item in items)
    if is_nested or not (len(texts) == 1 or any(map(_WORD.search, texts))):
        raise row.error(
            f"{column!r} should be one answer, as text, not {quote(cell)}. Other answers that are "
            "right too go in a column named aliases"
        )
    return texts
