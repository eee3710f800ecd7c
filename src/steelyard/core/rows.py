"""One row of a user's table, which knows where it came from."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from steelyard.core.errors import SteelyardError, quote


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

    def get(self, name: str) -> Any:
        """The cell, or None if it is absent or blank.

        `a.b` is the column of that name, or field `b` of the record in column `a`. In delimited
        text the record may be written as JSON or as pandas writes a dict.
        """
        value = self.cells.get(column_key(name))
        if value is None and "." in name:
            column, field = name.split(".", 1)
            value = self._record(column).get(field)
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
