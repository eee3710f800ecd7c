"""The formats that hold records with named fields: JSON, JSON Lines and Parquet."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from steelyard.core.errors import SteelyardError, first_line

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")

Records = Iterator[tuple[str, Any]]
"""Where each record stands, and the record."""


def is_json(text: str, file: Path) -> bool:
    opens = re.match(r"\s*(\{\s*[\"'}]|\[\s*[{\]])", text)
    return bool(opens) or file.suffix.lower() in JSON_SUFFIXES


def json_records(text: str, file: Path) -> Records:
    """One array of objects, or objects one after another, on a line each or not."""
    decoder = json.JSONDecoder()
    gap = re.compile(r"(?:[\s,]+|(?:#|//)[^\n]*)*+")
    line, counted, end = 1, 0, 0
    while (start := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A cut-off object is only noticed on the line after it.
            at = error.lineno if text[start] == "[" else line
            raise SteelyardError(f"{file}, line {at}: not valid JSON ({error.msg}).") from error
        except (ValueError, RecursionError) as error:
            raise SteelyardError(f"{file}, line {line}: {first_line(error)}.") from error
        if isinstance(value, list):
            yield from _numbered(value)
        else:
            yield f"line {line}", value


def parquet_records(data: bytes, file: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        parquet = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        yield from _numbered(row for batch in parquet.iter_batches() for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise SteelyardError(f"{file} is not a whole Parquet file: {first_line(error)}") from error


def _numbered(records: Iterable[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))
