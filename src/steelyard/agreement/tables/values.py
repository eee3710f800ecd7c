"""Columns of score cells to numbers. A cell that could mean two numbers stops the reading."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from steelyard.agreement.tables.cells import Cell, split_cell
from steelyard.agreement.tables.entries import Places
from steelyard.agreement.tables.table import Column, Floats, listing
from steelyard.core.errors import SteelyardError, quote

_BARE = re.compile(r"[0-9.eE+\- \n]*")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,287 is 1287 or 1.287
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_RATING = re.compile(r"(?<![a-z])(elo|rating|arena|codeforces)", re.IGNORECASE)
_OTHER = {".": ",", ",": "."}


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


def _marks(cells: Iterable[Cell | None]) -> set[str]:
    return {_decimal_mark(part) for cell in cells if cell for part in cell[:2]} - {""}  # type: ignore[arg-type]


def _marks_in_use(columns: Sequence[Written]) -> set[str]:
    if not any("," in "".join(column.cells) for column in columns):
        return {"."}
    return _marks(split_cell(cell) for column in columns for cell in set(column.cells))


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
        points_only = self.decimal == "." or (not self.decimal and self.in_table == {"."})
        if points_only and _BARE.fullmatch("\n".join(cells)):
            with suppress(ValueError):
                bare = np.array([float(cell or "nan") for cell in cells])
                return bare, np.full(len(cells), np.nan)

        def fail(cell: str, problem: str) -> SteelyardError:
            what = "" if cells is written.cells else "the standard error "
            return SteelyardError(
                f"{written.place(cells.index(cell))}: {what}{quote(cell)} {problem}."
            )

        parts: dict[str, Cell] = {}
        for cell in dict.fromkeys(cells):
            if (part := split_cell(cell)) is None:
                raise fail(cell, "is not a number. Leave the cell empty if there is no score")
            parts[cell] = part
        mark = self.decimal or self._mark(written.column.name, list(parts.values()))
        values = {}
        for cell, part in parts.items():
            try:
                values[cell] = self._value(part.score, mark), self._value(part.error, mark)
            except ValueError as problem:
                raise fail(cell, str(problem)) from None
        if fraction := _fraction_among_percentages(parts, values):
            raise fail(
                fraction,
                "has no % sign, as others in its column do, and may be a fraction",
            )
        self._remark_on(written.column.name, list(parts.values()), mark)
        pairs = np.array([values[cell] for cell in cells]).reshape(len(cells), 2)
        return pairs[:, 0], pairs[:, 1]

    def _mark(self, name: str, parts: list[Cell]) -> str:
        """The decimal mark for numbers such as 1,287. Empty where nothing settles it."""
        if own := _marks(parts):
            return own.pop() if len(own) == 1 else ""
        scores = [part.score for part in parts if part.score]
        written = {mark for score in scores for mark in ".," if mark in score}
        if len(written) != 1:
            return ""
        mark = written.pop()
        if any(part.percent for part in parts):
            return mark
        if len(self.in_table) == 1:
            return next(iter(self.in_table))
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


def _fraction_among_percentages(
    parts: dict[str, Cell], values: dict[str, tuple[float, float]]
) -> str | None:
    if (
        max((values[cell][0] for cell, part in parts.items() if part.percent), default=-math.inf)
        <= 1
    ):
        return None
    return next(
        (c for c, part in parts.items() if not part.percent and 0 < values[c][0] <= 1), None
    )
