"""Reading the table formats that are not plain text: JSON, JSON Lines, Parquet and Excel."""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from datetime import datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from steelyard.core.errors import SteelyardError, first_line, quote
from steelyard.core.rows import Line, Sheet, filled

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")

Records = Iterator[tuple[str, Any]]
"""Where each record stands, and the record."""


@runtime_checkable
class DataFrameLike(Protocol):
    """A pandas DataFrame, recognised without importing pandas."""

    columns: Any
    index: Any
    to_csv: Any


def frame_csv(frame: DataFrameLike) -> str:
    """Write a DataFrame as CSV, with its index unless that only numbers the rows."""
    import pandas

    plain = pandas.DataFrame(frame).copy()
    for place, dtype in enumerate(plain.dtypes):
        if pandas.api.types.is_object_dtype(dtype):
            cells = [_without_arrays(cell) for cell in plain.iloc[:, place]]
            plain.isetitem(place, pandas.Series(cells, plain.index, dtype=object))
    only_numbers_rows = frame.index.names == [None] and frame.index.dtype.kind in "iu"
    # With both line-end characters here, a cell that holds either one is quoted.
    return plain.to_csv(index=not only_numbers_rows, lineterminator="\r\n")


def _without_arrays(cell: Any) -> Any:
    """pandas holds Parquet's lists as NumPy arrays, which print without commas and cut short."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return {key: _without_arrays(value) for key, value in cell.items()}
    return [_without_arrays(value) for value in cell] if isinstance(cell, list) else cell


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


MAX_UNPACKED_MB = 512


def is_archive(data: bytes) -> bool:
    return data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b"))


def read_workbook(data: bytes, file: Path) -> list[Sheet]:
    """The visible sheets that hold something."""
    _check_archive(data, file)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which we do not read
            sheets = [sheet for sheet in _sheets(data, file) if sheet.lines]
    except SteelyardError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise SteelyardError(f"{file} is not a whole workbook: {first_line(error)}") from error
    if not sheets:
        raise SteelyardError(f"{file} is empty.")
    return sheets


def only_sheet(sheets: Sequence[Sheet], file: Path, option: str = "") -> Sheet:
    """The one of `sheets`, any of which could be the table. `option` is a way to choose it."""
    if len(sheets) > 1:
        names = ", ".join(quote(sheet.name) for sheet in sheets[:20])
        raise SteelyardError(
            f"{file} has {len(sheets):,} sheets that could be the table: {names}. "
            f"{f'Choose one with {option}, or hide' if option else 'To choose one, hide'} or "
            "delete the others. To use them together, put their rows on one sheet."
        )
    return sheets[0]


def _check_archive(data: bytes, file: Path) -> None:
    try:
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        members = []
    if not any(member.filename.endswith("workbook.xml") for member in members):
        raise SteelyardError(
            f"{file} is an archive, or a workbook that is damaged, locked or not .xlsx. "
            "Save the table as .xlsx or CSV."
        )
    if sum(member.file_size for member in members) > MAX_UNPACKED_MB * 2**20:
        raise SteelyardError(f"{file} unpacks to more than the limit of {MAX_UNPACKED_MB} MB.")


def _sheets(data: bytes, file: Path) -> Iterator[Sheet]:
    from openpyxl import load_workbook

    with (
        closing(load_workbook(io.BytesIO(data), read_only=True)) as written,
        closing(load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as computed,
    ):
        for sheet in written.worksheets:
            if sheet.sheet_state == "visible":
                where = f"{file}, sheet {quote(sheet.title)}"
                lines = filled(_lines(sheet, computed[sheet.title]), where)
                yield Sheet(where, lines, "row", sheet.title)


def _lines(written: Any, computed: Any) -> Iterator[Line]:
    # Some programs state a wrong size, and rows past it would be lost.
    written.reset_dimensions()
    computed.reset_dimensions()
    results = enumerate(computed.iter_rows(), 1)  # parsed only as far as there are formulas
    for number, cells in enumerate(written.iter_rows(), 1):
        if any(cell.data_type == "f" for cell in cells):
            values = next(row for at, row in results if at == number)
            # A formula that no spreadsheet has computed stays as written, not blank.
            cells = [
                cell if value.value is None and value.data_type == "n" else value
                for cell, value in zip(cells, values, strict=True)
            ]
        yield number, tuple(map(_text, cells))


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if type(value) not in (int, float):
        return str(value)
    # A per cent sign in quotation marks or after a backslash is only decoration.
    if "%" in cell.number_format and "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format):
        return f"{Decimal(repr(value)).scaleb(2):f}%"
    return repr(value).removesuffix(".0")
