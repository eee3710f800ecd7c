"""The rows of a user's table, which know where they came from."""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from steelyard.core.errors import SteelyardError, quote

MAX_CELLS = 12_000_000

Line = tuple[int, tuple[str, ...]]
"""A row's number in its file, from 1, and its cells."""


@dataclass(frozen=True)
class Sheet:
    """Rows of text in which no header has been looked for yet. Blank rows are left out."""

    where: str
    """The file, and the sheet of a workbook, for messages."""
    lines: list[Line]
    unit: str = "line"
    """Or `row`: what the numbers count."""
    name: str = ""

    def place(self, number: int) -> str:
        return f"{self.where}, {self.unit} {number}"


def filled(lines: Iterable[Line], where: str) -> list[Line]:
    """The lines that are not blank, within the limit."""
    kept, cells = [], 0
    for line in lines:
        cells += len(line[1])
        if cells > MAX_CELLS:
            raise SteelyardError(f"{where} has more than the limit of {MAX_CELLS:,} cells.")
        if any(map(str.strip, line[1])):
            kept.append(line)
    return kept


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """What is left of a column's name once case, spacing and punctuation are set aside."""
    return ".".join(re.sub(r"[\W_]+", "", part) for part in name.casefold().split("."))


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


@dataclass(frozen=True)
class Row:
    where: str
    """The file and the line, for messages."""
    cells: Mapping[str, Any]
    """By `column_key`. Delimited text gives strings; JSON and Parquet keep their types."""
    names: Sequence[str] = field(default=(), kw_only=True, compare=False)
    """The columns as the file spells them, in the order of `cells`."""

    def get(self, name: str) -> Any:
        """The cell, or None if it is absent or blank.

        `a.b` is the column of that name, or field `b` of the record in column `a`. In delimited
        text the record may be written as JSON or as pandas writes a dict.
        """
        value = self.cells.get(column_key(name))
        if value is None and "." in name:
            column, inner = name.split(".", 1)
            value = self._record(column).get(inner)
        return None if is_blank(value) else value

    def require(self, name: str) -> Any:
        value = self.get(name)
        if value is None:
            raise self.error(f"{name!r} is missing or empty")
        return value

    def text(self, name: str) -> str:
        value = self.require(name)
        if not isinstance(value, str):
            raise self.error(f"{name!r} should be text, not {quote(value)}")
        return value

    def error(self, problem: str) -> SteelyardError:
        return SteelyardError(f"{self.where}: {problem}.")

    def _record(self, column: str) -> "Row":
        value = self.get(column) or {}
        record = _parse_record(value) if isinstance(value, str) else value
        if not isinstance(record, dict):
            raise self.error(f"{column!r} should be a JSON object, not {quote(value)}")
        return Row(self.where, {column_key(str(key)): cell for key, cell in record.items()})


def _parse_record(text: str) -> object:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return None
