"""Reading a user's table from any file format or a DataFrame, and writing CSV.

`read_table` is for tables whose columns are known: it finds the header and gives rows.
`read_sheets` is for tables whose layout is unknown: it gives lines of text cells.
"""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath, as_path, decode, read_bytes
from steelyard.core.rows import Sheet, TableRow, column_key, filled, is_blank
from steelyard.core.table_formats import (
    JSON_SUFFIXES,
    DataFrameLike,
    Records,
    delimited_lines,
    frame_csv,
    is_archive,
    is_json,
    json_records,
    only_sheet,
    parquet_records,
    protect,
    read_workbook,
    records_sheet,
    text_sheets,
    unprotect,
)

_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]|^ ')


MAX_MB = 256
MAX_ROWS = 1_000_000
MAX_CELL = 2**24  # characters; a model's thinking is often past the csv module's own limit
MAX_TITLE_ROWS = 50
SEPARATORS = ",\t;|"
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".xlsx")

TableSource = StrPath | DataFrameLike
"""A table's file, or a pandas DataFrame."""

Columns = Mapping[str, Sequence[str]]
"""The columns that a table must have, each with its other accepted names."""


class MissingColumnsError(SteelyardError):
    """A table lacks a column that it must have."""

    found: Sequence[str] = ()
    """The columns that it has."""

    def has(self, columns: Columns) -> bool:
        """Tell whether the table has all of these other columns."""
        return not _missing(self.found, columns)


@dataclass(frozen=True)
class Table:
    """The rows that `read_table` found."""

    rows: list[TableRow]
    notes: list[str]
    """What had to be guessed to read the file."""
    separator: str = ""
    """The separator of delimited text, and empty for any other format."""


def read_table(path: TableSource, columns: Columns, *, limit_mb: int | None = None) -> Table:
    """Read a table as it was saved. The content decides the format, not the file's name.

    The header of delimited text is the first row that names all of `columns`, which also settles
    the separator. Rows above it and blank rows are passed over.
    """
    file, data = table_name(path), table_bytes(path, limit_mb)
    notes: list[str] = []
    separator = ""
    if data.startswith(b"PAR1"):
        records = parquet_records(data, file)
    elif is_archive(data):
        records = _workbook_records(read_workbook(data, file), file, columns, notes)
    else:
        text = _table_text(data, file, notes)
        header = _find_header(text, columns)
        if is_json(text, file) and (header is None or text.lstrip()[:1] in "[{"):
            records = json_records(text, file)
        else:
            records = _delimited_records(text, file, columns, header)
            separator = header.separator if header else ""

    rows: list[TableRow] = []
    for place, record in records:
        if len(rows) == MAX_ROWS:
            raise SteelyardError(f"{file} has more than the limit of {MAX_ROWS:,} rows.")
        where = f"{file}, {place}"
        if not isinstance(record, dict):
            raise SteelyardError(f"{where}: expected a JSON object, found {quote(record)}.")
        if not all(map(is_blank, record.values())):
            cells = dict(zip(_keys(record, where), record.values(), strict=True))
            rows.append(TableRow(where, cells, names=tuple(record)))
    if not rows:
        raise SteelyardError(f"{file} has no rows.")
    found = list(dict.fromkeys(name for row in rows for name in row.names))
    if _missing(found, columns):
        raise _missing_columns(file, found, columns)
    return Table(rows, notes, separator)


def read_sheets(path: TableSource) -> tuple[list[Sheet], list[str]]:
    """Read each sheet or table in a file, and list what had to be guessed.

    This takes all that `read_table` takes, and Markdown, LaTeX and columns lined up with spaces.
    """
    file, data = table_name(path), table_bytes(path)
    notes: list[str] = []
    if is_archive(data):
        return read_workbook(data, file), notes
    if data.startswith(b"PAR1"):
        sheets = [records_sheet(parquet_records(data, file), file)]
    elif isinstance(path, DataFrameLike):
        lines = delimited_lines(data.decode("utf-8-sig"), ",", file)
        sheets = [Sheet(str(file), filled(lines, str(file)))]
    else:
        sheets = text_sheets(_table_text(data, file, notes), file, notes)
    if not (sheets := [sheet for sheet in sheets if sheet.lines]):
        raise SteelyardError(f"{file} is empty.")
    return sheets, notes


def table_name(source: TableSource) -> Path:
    """Name a table for messages: its file, or `DataFrame`."""
    if isinstance(source, DataFrameLike):
        return Path("DataFrame")
    if not isinstance(source, str | os.PathLike):
        raise SteelyardError(f"A table should be a path or a DataFrame, not {quote(source)}.")
    return as_path(source)


def table_bytes(source: TableSource, limit_mb: int | None = None) -> bytes:
    """Read a table's file within the size limit, or write a DataFrame as CSV."""
    if isinstance(source, DataFrameLike):
        return frame_csv(source).encode("utf-8-sig", errors="replace")
    return read_bytes(as_path(source), limit_mb=limit_mb or MAX_MB)


def to_csv(rows: Iterable[Iterable[object]]) -> str:
    """Write rows as CSV, the header first. None and NaN become empty cells."""
    return "".join(",".join(map(_csv_cell, row)) + "\n" for row in rows)


def _csv_cell(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(float(value))
    text = "" if value is None else protect(str(value))
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _table_text(data: bytes, file: Path, notes: list[str]) -> str:
    text, encoding = decode(data, file)
    if encoding == "cp1252":
        notes.append(f"{file} is not UTF-8, so it was read as Windows-1252.")
    fenced = re.fullmatch(r"\s*```\w*(.*)```\s*", text, re.DOTALL)  # pasted from Markdown
    return fenced[1] if fenced else text


def _keys(names: Iterable[str], where: str) -> list[str]:
    keys: dict[str, None] = {}
    for name in names:
        key = column_key(name) or name
        if key in keys:
            raise SteelyardError(f"{where}: the column {quote(name)} appears twice.")
        keys[key] = None
    return list(keys)


def _missing(found: Sequence[str], columns: Columns) -> list[str]:
    keys = set(map(column_key, found))
    return [
        name
        for name, others in columns.items()
        if keys.isdisjoint(map(column_key, [name, *others]))
    ]


def _missing_columns(file: Path, found: Sequence[str], columns: Columns) -> SteelyardError:
    error = MissingColumnsError(
        f"{file} has no column {', '.join(map(repr, _missing(found, columns)))}. "
        f"It needs {', '.join(columns)}; found {quote(', '.join(found), 200)}."
    )
    error.found = found
    return error


@dataclass(frozen=True)
class _HeaderLine:
    line: int
    separator: str
    names: list[str]


def _header_candidates(text: str) -> Iterator[_HeaderLine]:
    # Line by line, so that a stray quote in a title cannot swallow the header.
    lines = enumerate(io.StringIO(text[: 2**20], newline=""))
    for number, line in islice((item for item in lines if item[1].strip()), MAX_TITLE_ROWS + 1):
        for separator in SEPARATORS:
            with suppress(csv.Error):
                yield _HeaderLine(number, separator, next(csv.reader([line], delimiter=separator)))


def _find_header(text: str, columns: Columns) -> _HeaderLine | None:
    return next((h for h in _header_candidates(text) if not _missing(h.names, columns)), None)


def _delimited_records(
    text: str, file: Path, columns: Columns, header: _HeaderLine | None
) -> Records:
    if header is None:
        nearest = min(
            (candidate.names for candidate in _header_candidates(text)),
            key=lambda names: len(_missing(names, columns)),
            default=[],
        )
        raise _missing_columns(file, nearest, columns)
    named = _named(header.names, f"{file}, line {header.line + 1}")
    lines = islice(io.StringIO(text, newline=""), header.line + 1, None)
    # Where the header has a space after each separator, the cells have one too.
    padded = all(name.startswith(" ") for name in header.names[1:] if name.strip())
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=padded, strict=True)
    first_of: dict[bool, str] = {}  # the first row wider than the header, and the first not
    while True:
        place = f"line {header.line + reader.line_num + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise SteelyardError(f"{file}, {place}: {error}. Check its quotation marks.") from error
        if all(map(is_blank, cells)):
            continue
        if not _missing(cells, columns):  # where two files were joined
            named = _named(cells, f"{file}, {place}")
            continue
        # Blank cells past the header are harmless on every row; on a few, the cells have shifted.
        first_of.setdefault(len(cells) > len(header.names), place)
        if len(first_of) == 2 or not all(map(is_blank, cells[max(named.values()) + 1 :])):
            raise SteelyardError(
                f"{file}, {first_of.get(True, place)}: there are more cells than the header has "
                f"names. Put quotation marks around text that holds {header.separator!r}."
            )
        yield place, {key: unprotect(cells[i]) for key, i in named.items() if i < len(cells)}


def _workbook_records(
    sheets: Sequence[Sheet], file: Path, columns: Columns, notes: list[str]
) -> Records:
    """Yield the rows of the one sheet that has the header."""
    tops = [(sheet, *line) for sheet in sheets for line in sheet.lines[: MAX_TITLE_ROWS + 1]]
    headers = [top for top in tops if not _missing(top[2], columns)]
    if not headers:
        nearest = min((cells for *_, cells in tops), key=lambda c: len(_missing(c, columns)))
        raise _missing_columns(file, nearest, columns)
    with_rows = {sheet.name: sheet for sheet, at, _ in headers if at < sheet.lines[-1][0]}
    chosen = only_sheet(list(with_rows.values()) or [headers[0][0]], file)
    sheet, start, names = next(top for top in headers if top[0] is chosen)
    if others := [quote(other.name) for other in sheets if other is not sheet]:
        notes.append(f"Read {sheet.where}, and not {', '.join(others)}.")
    named = _named(names, sheet.place(start))
    for number, cells in sheet.lines:
        if number > start and cells != names:
            record = {key: cells[i] if i < len(cells) else "" for key, i in named.items()}
            yield f"sheet {quote(sheet.name)}, row {number}", record


def _named(names: Sequence[str], where: str) -> dict[str, int]:
    """Map each column's name to its position, leaving out unnamed columns."""
    places = [i for i, name in enumerate(names) if name.strip()]
    _keys((names[i] for i in places), where)  # refuses a name that appears twice
    return {names[i].strip(): i for i in places}
