"""Reading the fields of MIB's rows, which are typed in JSON and Parquet but all text in CSV."""

import ast
import re
from contextlib import suppress

from steelyard.core.errors import quote
from steelyard.core.rows import TableRow

_WHOLE = re.compile(r"(-?\d{1,30})(?:\.0+)?", re.ASCII)  # spreadsheets and pandas turn 49 into 49.0
_NULLS = ("null", "none", "nan")


def digits(value: object) -> str | None:
    """Return a whole number as text, or None for anything else."""
    match = _WHOLE.fullmatch(str(value).strip().replace("\u2212", "-"))
    return match[1] if match else None


def labels(row: TableRow, name: str) -> list[str]:
    """Read a list of two or more option labels."""
    value = cell = row.require(name)
    if isinstance(cell, str):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(cell.strip())
    is_list = isinstance(value, list) and all(isinstance(item, str | int | float) for item in value)
    texts = [digits(item) or str(item) for item in value] if is_list else []
    if len(texts) < 2 or not all(text.strip() for text in texts):
        raise row.error(f"{name!r} should be a list of two or more labels, not {quote(cell)}")
    return texts


def prompt(row: TableRow, name: str, verbatim: bool) -> str:
    """Read a prompt without trimming it. The answer has no leading space, so a last one matters."""
    return row.text(name) if verbatim else row.text(name).replace("\r\n", "\n")


def has_version(row: TableRow, column: str) -> bool:
    """Tell whether the row holds this counterfactual. The hub leaves it or its fields null."""
    cell = row.get(column)
    if isinstance(cell, str | float) and str(cell).strip().casefold() in _NULLS:
        return False
    return row.get(f"{column}.prompt") is not None
