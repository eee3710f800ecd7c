"""Columns of score cells to numbers. A cell that could mean two numbers stops the reading."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from steelyard.agreement.tables.cells import Cell, split_cell
from steelyard.agreement.tables.entries import Places
from steelyard.agreement.tables.table import Column, Floats, listing
from steelyard.core.errors import SteelyardError, quote

_BARE = re.compile(r"[0-9.,eE+\- \n]*")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,287 is 1287 or 1.287
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_RATING = re.compile(r"(?<![a-z])(elo|rating|arena|codeforces)", re.IGNORECASE)
_OTHER = {".": ",", ",": "."}
_DIGITS = str.maketrans("23456789", "1" * 8)
_Value = tuple[float, float, bool]  # score, standard error, and whether it has a % sign


@dataclass(frozen=True)
class Written:
    """One benchmark's cells as the file has them."""

    column: Column
    rows: Places
    """Each cell's model."""
    cells: Sequence[str]
    place: Callable[[int], str]
    """The line and the column of a cell, for messages."""
    errors: Sequence[str] | None = None
    """Standard errors from a column of their own."""


def read_numbers(
    columns: Sequence[Written], decimal: str | None, say: Callable[[str], None]
) -> list[tuple[Floats, Floats]]:
    """Each column's scores and standard errors."""
    reader = _Reader(decimal, _marks_in_use(columns))
    numbers = [reader.read(column) for column in columns]
    for remark, names in reader.remarks.items():
        say(f"in {listing(names)}, {remark}")
    return numbers


def _decimal_mark(number: str) -> str:
    """The decimal mark that a number shows to be in use; empty if it shows none."""
    last = max(number.rfind("."), number.rfind(","))
    if last < 0 or _EITHER.fullmatch(number):
        return ""
    return _OTHER[number[last]] if number.count(number[last]) > 1 else number[last]


def _forms(cells: Sequence[str]) -> list[Cell]:
    """The ways in which a column writes its numbers: few, however long it is."""
    forms = set("\n".join(cells).translate(_DIGITS).split("\n"))
    return [part for part in map(split_cell, forms) if part]


def _marks(forms: Iterable[Cell]) -> set[str]:
    return {_decimal_mark(number) for form in forms for number in (form.score, form.error)} - {""}


def _marks_in_use(columns: Sequence[Written]) -> set[str]:
    if not any("," in "".join(column.cells) for column in columns):
        return {"."}
    return _marks(form for column in columns for form in _forms(column.cells))


class _Reader:
    def __init__(self, decimal: str | None, in_table: set[str]) -> None:
        self.decimal, self.in_table = decimal, in_table
        self.remarks: dict[str, list[str]] = {}

    def read(self, written: Written) -> tuple[Floats, Floats]:
        scores, errors = self._column(written, written.cells)
        if written.errors is not None:
            errors = self._column(written, written.errors)[0]
        for problem, faulty in (
            ("the number is too large", np.isinf(scores) | np.isinf(errors)),
            ("its standard error is negative", errors < 0),
        ):
            if faulty.any():
                raise SteelyardError(f"{written.place(int(faulty.argmax()))}: {problem}.")
        return scores, errors

    def _column(self, written: Written, cells: Sequence[str]) -> tuple[Floats, Floats]:
        forms = _forms(cells)
        mark = self.decimal or self._mark(written.column.name, forms)
        self._remark_on(written.column.name, forms, mark)
        if mark and (bare := _bare_numbers(cells, mark)) is not None:
            return bare, np.full(len(cells), np.nan)
        values: dict[str, _Value] = {}
        cell = ""
        try:
            for cell in dict.fromkeys(cells):
                values[cell] = self._cell(cell, mark)
            if cell := _fraction_among_percentages(values):
                raise ValueError("has no % sign, as others in its column do, and may be a fraction")
        except ValueError as problem:
            what = quote(cell) if cells is written.cells else f"the standard error {quote(cell)}"
            raise SteelyardError(f"{written.place(cells.index(cell))}: {what} {problem}.") from None
        numbers = np.array([values[cell][:2] for cell in cells]).reshape(len(cells), 2)
        return numbers[:, 0], numbers[:, 1]

    def _cell(self, cell: str, mark: str) -> _Value:
        part = split_cell(cell)
        if part is None:
            raise ValueError("is not a number. Leave the cell empty if there is no score")
        return self._value(part.score, mark), self._value(part.error, mark), part.percent

    def _mark(self, name: str, parts: list[Cell]) -> str:
        """The decimal mark for numbers such as 1,287. Empty where nothing settles it."""
        if own := _marks(parts):
            return own.pop() if len(own) == 1 else ""
        scores = [part.score for part in parts if part.score]
        written = {mark for score in scores for mark in ".," if mark in score}
        if len(written) != 1:
            return "" if written else "."
        mark = written.pop()
        if any(part.percent for part in parts):
            return mark
        if self.in_table == {mark}:
            return mark
        if any(re.fullmatch(r"\d\d?", score) for score in scores):
            return ""  # beside a 9, a thousand would be odd
        if self.in_table == {_OTHER[mark]}:
            return _OTHER[mark]
        in_thousands = _RATING.search(name) or any(re.fullmatch(r"\d{3}", s) for s in scores)
        return "." if mark == "," and in_thousands else ""

    def _value(self, number: str, mark: str) -> float:
        if "," not in number and mark == "." and number.count(".") < 2:
            return float(number or "nan")
        if "," not in number and "." not in number:
            return float(number or "nan")
        mark = self.decimal or _decimal_mark(number) or mark
        if not mark:
            raise ValueError(
                f"may be {number.replace(',', '.')} or {re.sub('[.,]', '', number)}. Say which "
                "with `steelyard agreement clean --decimal point` or `--decimal comma`"
            )
        grouped = _GROUPED.fullmatch(number)
        if number.count(mark) > 1 or (
            _OTHER[mark] in number and not (grouped and grouped[1] != mark)
        ):
            raise ValueError(f"is not a number with {mark!r} as its decimal mark")
        return float(number.replace(_OTHER[mark], "").replace(",", "."))

    def _remark_on(self, name: str, parts: list[Cell], mark: str) -> None:
        either = [part.score for part in parts if _EITHER.fullmatch(part.score)]
        found = {
            "commas are decimal marks": "," in _marks(parts)
            or (mark == "," and "," in "".join(either)),
            "commas mark thousands": mark == "." and "," in "".join(either),
            "points mark thousands": mark == "," and "." in "".join(either),
            "percentages were kept as written, so 85.2% is 85.2": any(p.percent for p in parts),
            "what follows ± was taken for a standard error": any(p.error for p in parts),
            "what stands in brackets after a score was set aside": any(p.aside for p in parts),
        }
        for remark in filter(found.__getitem__, found):
            self.remarks.setdefault(remark, []).append(name)


def _bare_numbers(cells: Sequence[str], mark: str) -> Floats | None:
    """The quick way, for a column of nothing but numbers and blanks."""
    text = "\n".join(cells)
    if _OTHER[mark] not in text and _BARE.fullmatch(text):
        with suppress(ValueError):
            return np.array([float(cell.replace(",", ".") or "nan") for cell in cells])
    return None


def _fraction_among_percentages(values: dict[str, _Value]) -> str:
    if not any(percent and score > 1 for score, _, percent in values.values()):
        return ""
    fractions = (c for c, (score, _, percent) in values.items() if not percent and 0 < score <= 1)
    return next(fractions, "")
