"""Turn columns of score cells into numbers. A cell that could mean two numbers is an error."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from steelyard.agreement import cures
from steelyard.agreement.correlation import Floats
from steelyard.agreement.tables.table import Column, Indices, listing
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.table_formats import visible

_MISSING = re.compile(
    r"[-\u2010-\u2015\u2212_./?]{0,3}|#?n[/.]?a\.?|<na>|nan%?|null|none|nil|missing|tb[ad]|pending"
    r"|n[/.][dr]\.?|not (?:available|applicable|reported|evaluated|tested|run)",
    re.IGNORECASE,
)
_NUMBER = r"(?:[0-9]+(?:[.,][0-9]+)*\.?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?"
_MARKS = r"[\s*†‡§¹²³⁰⁴-⁹↑↓▲▼🥇🥈🥉🏆]*+"
_SCORE = re.compile(
    rf"{_MARKS}'?(?P<score>[+-]?{_NUMBER}) ?(?P<percent>%)?{_MARKS}"
    rf"(?:\(? ?(?:±|\+/?-) ?(?P<error>{_NUMBER}) ?%? ?\)?)?{_MARKS}"
    rf"(?P<aside>\([^()]*\)|\[[^\[\]]*\]|\+{_NUMBER} ?/ ?-{_NUMBER})?{_MARKS}"
)
_GROUPING_SPACE = re.compile(r"(?<=\d)[\xa0\u2009\u202f'\u2019](?=\d{3}(?!\d))")
_SPACED = re.compile(r"-?[1-9]\d? \d{3}(?:[.,]\d+)?")  # a plain space may also part two numbers
# Minus signs, and the full-width forms of ASCII that East Asian keyboards type.
_TO_ASCII = {0x2212: 0x2D, 0x2013: 0x2D} | {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_LONGEST = 200

Say = Callable[[str], None]
"""Takes note of something that the reader inferred."""


class AmbiguousTableError(SteelyardError):
    """The table leaves something open, which one of `choices` for a reading `option` may settle."""

    def __init__(self, message: str, option: str = "", choices: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.option, self.choices = option, list(choices)


class ParsedCell(NamedTuple):
    """One score cell, taken apart. Its column decides what its commas and points mean."""

    score: str
    """Empty if the score is missing."""
    error: str = ""
    percent: bool = False
    aside: bool = False
    """Whether something in brackets follows the score."""


def split_cell(written: str) -> ParsedCell | None:
    """Take a score cell apart, or give None if it holds text."""
    found = _SCORE.fullmatch(written) if len(written) < _LONGEST else None
    if not found:
        text = visible(_GROUPING_SPACE.sub("", written)).translate(_TO_ASCII)
        if _MISSING.fullmatch(text):
            return ParsedCell("")
        if _SPACED.fullmatch(text):
            text = text.replace(" ", "")
        found = _SCORE.fullmatch(text) if len(text) < _LONGEST else None
    if not found:
        return None
    return ParsedCell(
        found["score"], found["error"] or "", bool(found["percent"]), bool(found["aside"])
    )


def is_number(written: str) -> bool:
    """Tell whether a cell holds a score."""
    cell = split_cell(written)
    return bool(cell and cell.score)


def is_missing(written: str) -> bool:
    """Tell whether a cell is blank or says that there is no score, as `N/A` does."""
    return split_cell(written) == ParsedCell("")


def is_text(written: str) -> bool:
    """Tell whether a cell holds neither a score nor a sign for a missing one."""
    return split_cell(written) is None


MEAN = "Mean score"
"""The name given to a benchmark of which a table names only the questions or the runs."""

_BARE = re.compile(r"[0-9.,eE+\- \n]*")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,287 is 1287 or 1.287
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_RATING = re.compile(r"(?<![a-z])(elo|rating|arena|codeforces)", re.IGNORECASE)
_OTHER = {".": ",", ",": "."}
_DIGITS = str.maketrans("23456789", "1" * 8)


@dataclass(frozen=True)
class ScoreCells:
    """One benchmark's cells as the file has them."""

    column: Column
    rows: Indices
    """The index of each cell's model."""
    cells: Sequence[str]
    place: Callable[[int], str]
    """Names the line and the column of a cell, for messages."""
    errors: Sequence[str] | None = None
    """Standard errors from a column of their own."""
    measure: str = ""
    """What a long table calls the scores, such as `wer`."""
    lower: bool | None = None
    """Whether lower is better, if a column of directions or an option says."""


def as_one(parts: Sequence[ScoreCells], name: str) -> ScoreCells:
    """Join the cells of several columns or tables into one benchmark."""
    if len(parts) == 1 and parts[0].column.name == name:
        return parts[0]
    starts = [0, *accumulate(len(part.cells) for part in parts)]

    def place(at: int) -> str:
        part = bisect_right(starts, at) - 1
        return parts[part].place(at - starts[part])

    return replace(
        parts[0],
        column=replace(parts[0].column, name=name),
        rows=np.concatenate([part.rows for part in parts]),
        cells=[cell for part in parts for cell in part.cells],
        place=place,
        errors=[cell for part in parts for cell in part.errors or [""] * len(part.cells)],
    )


def read_numbers(
    columns: Sequence[ScoreCells], decimal: str | None, say: Say
) -> list[tuple[Floats, Floats]]:
    """Read each column's scores and standard errors, and `say` what had to be inferred."""
    reader = _NumberReader(decimal, _marks_in_use(columns))
    numbers = [reader.read(column) for column in columns]
    for remark, names in reader.remarks.items():
        say(f"in {listing(names)}, {remark}")
    return numbers


def _decimal_mark(number: str) -> str:
    """Give the decimal mark that a number shows to be in use, or "" if it shows none."""
    last = max(number.rfind("."), number.rfind(","))
    if last < 0 or _EITHER.fullmatch(number):
        return ""
    return _OTHER[number[last]] if number.count(number[last]) > 1 else number[last]


def _forms(cells: Sequence[str]) -> list[ParsedCell]:
    """List the ways in which a column writes its numbers. They are few, however long it is."""
    forms = set("\n".join(cells).translate(_DIGITS).split("\n"))
    return [part for part in map(split_cell, forms) if part]


def _marks(forms: Iterable[ParsedCell]) -> set[str]:
    return {_decimal_mark(number) for form in forms for number in (form.score, form.error)} - {""}


def _marks_in_use(columns: Sequence[ScoreCells]) -> set[str]:
    if not any("," in "".join(column.cells) for column in columns):
        return {"."}
    return _marks(form for column in columns for form in _forms(column.cells))


class _NumberReader:
    def __init__(self, decimal: str | None, in_table: set[str]) -> None:
        self.decimal, self.in_table = decimal, in_table
        self.remarks: dict[str, list[str]] = {}

    def read(self, written: ScoreCells) -> tuple[Floats, Floats]:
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

    def _column(self, written: ScoreCells, cells: Sequence[str]) -> tuple[Floats, Floats]:
        forms = _forms(cells)
        mark = self.decimal or self._mark(written.column.name, forms)
        self._remark_on(written.column.name, forms, mark)
        if mark and (bare := _bare_numbers(cells, mark)) is not None:
            return bare, np.full(len(cells), np.nan)
        values: dict[str, tuple[float, float]] = {}
        cell = ""
        try:
            for cell in dict.fromkeys(cells):
                values[cell] = self._cell(cell, mark)
        except ValueError as problem:
            what = quote(cell) if cells is written.cells else f"the standard error {quote(cell)}"
            message = f"{written.place(cells.index(cell))}: {what} {problem}."
            if isinstance(problem, AmbiguousTableError):
                raise AmbiguousTableError(message, problem.option, problem.choices) from None
            raise SteelyardError(message) from None
        numbers = np.array([values[cell] for cell in cells]).reshape(len(cells), 2)
        return numbers[:, 0], numbers[:, 1]

    def _cell(self, cell: str, mark: str) -> tuple[float, float]:
        part = split_cell(cell)
        if part is None:
            raise ValueError("is not a number. Leave the cell empty if there is no score")
        return self._value(part.score, mark), self._value(part.error, mark)

    def _mark(self, name: str, parts: list[ParsedCell]) -> str:
        """Choose the decimal mark for numbers such as 1,287, or "" where nothing settles it."""
        if shown := _marks(parts):
            return shown.pop() if len(shown) == 1 else ""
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
            raise AmbiguousTableError(
                f"may be {number.replace(',', '.')} or {re.sub('[.,]', '', number)}. "
                + cures.DECIMAL,
                "decimal",
                ("point", "comma"),
            )
        grouped = _GROUPED.fullmatch(number)
        if number.count(mark) > 1 or (
            _OTHER[mark] in number and not (grouped and grouped[1] != mark)
        ):
            raise ValueError(f"is not a number with {mark!r} as its decimal mark")
        return float(number.replace(_OTHER[mark], "").replace(",", "."))

    def _remark_on(self, name: str, parts: list[ParsedCell], mark: str) -> None:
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
    """Read a column of nothing but numbers and blanks quickly. Any other column gives None."""
    text = "\n".join(cells)
    if _OTHER[mark] not in text and _BARE.fullmatch(text):
        with suppress(ValueError):
            return np.array([float(cell.replace(",", ".") or "nan") for cell in cells])
    return None


def check_scale(
    written: ScoreCells, models: Sequence[str], scores: Floats, *, by_marks_alone: bool = False
) -> None:
    """Refuse a column that has fractions among its percentages, or the other way round."""
    large = np.flatnonzero(scores > 1).tolist()
    small = np.flatnonzero((scores > 0) & (scores <= 1)).tolist() if large else []
    small = [at for at in small if "%" not in written.cells[at]]
    if not small:
        return
    has_signs = "%" in "".join(written.cells) and any("%" in written.cells[at] for at in large)
    if not has_signs and (
        by_marks_alone or (scores < 0).any() or not _are_two_scales(scores[small], scores[large])
    ):
        return
    odd, what = (small, "a fraction among percentages")
    if len(large) < len(small):
        odd, what = (large, "a percentage among fractions")
    more = [f"{quote(written.cells[at])} ({quote(models[written.rows[at]])})" for at in odd[1:10]]
    more += [f"{len(odd) - 10:,} more"] * (len(odd) > 10)
    raise SteelyardError(
        f"{written.place(odd[0])}: {quote(written.cells[odd[0]])} may be {what}"
        f"{', as may ' * bool(more)}{', '.join(more)}. Put the column on one scale. If its "
        "scores up to 1 are percentages, write % after them."
    )


def _are_two_scales(small: Floats, large: Floats) -> bool:
    """Tell whether the scores up to 1 are too many or too fine to be the low end of the others."""
    least = large.min()
    overlap = 100 * small.min() <= 2 * large.max() and 100 * small.max() >= least / 2
    if large.max() > 100 or small.min() == 1 or not overlap or least < 3 * small.max():
        return False
    if _decimals(small) > _decimals(large):
        return True
    if least < 10 and _decimals(large) < 6:
        return False  # all are rounded alike, and the others come near 0 too
    # Weak models crowd near 0, so take the share of true scores below x to grow as its root.
    # This is then the chance that all those below `least` lie below 1.
    return bool(least ** (-len(np.unique(small)) / 2) < 0.2)


def _decimals(scores: Floats) -> int:
    return max(-int(Decimal(f"{score:.10g}").as_tuple().exponent) for score in scores[:500])
