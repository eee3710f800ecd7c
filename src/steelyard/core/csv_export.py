"""The one writer of CSV. Text stays text in a spreadsheet, and `read_table` gives it back."""

import math
import re
from collections.abc import Iterable

from steelyard.core.files import StrPath, write_atomically

# Apostrophes that are there already count too, or the reader could not tell them from ours.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
_NUMBER = re.compile(r"-\d+(?:\.\d+)?(?:e[+-]?\d+)?")
_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]|^ ')


def to_csv(rows: Iterable[Iterable[object]]) -> str:
    """The header is the first of `rows`. None and NaN become empty cells."""
    return "".join(",".join(map(_cell, row)) + "\n" for row in rows)


def write_csv(path: StrPath, rows: Iterable[Iterable[object]]) -> None:
    write_atomically(path, to_csv(rows))


def protect(text: str) -> str:
    """With an apostrophe in front if a spreadsheet would take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unprotect(text: str) -> str:
    return text[1:] if text[:1] == "'" and _FORMULA.match(text) else text


def _cell(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(float(value))
    text = "" if value is None else protect(str(value))
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
