"""The one reader of users' tables, whatever their format, and the one writer of CSV."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import (
    FALLBACK_ENCODING,
    StrPath,
    as_path,
    decode,
    read_bytes,
)
from steelyard.core.pasted import Tables, pasted_tables
from steelyard.core.rows import MAX_CELLS, Line, Row, Sheet, column_key, filled, is_blank
from steelyard.core.table_formats import (
    JSON_SUFFIXES,
    DataFrameLike,
    Records,
    frame_csv,
    is_archive,
    is_json,
    json_records,
    only_sheet,
    parquet_records,
    read_workbook,
)

# Apostrophes that are there already count too, or the reader could not tell them from ours.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
_NUMBER = re.compile(r"-\d+(?:\.\d+)?(?:e[+-]?\d+)?")
_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]|^ ')


def to_csv(rows: Iterable[Iterable[object]]) -> str:
    """The header is the first of `rows`. None and NaN become empty cells."""
    return "".join(",".join(map(_cell, row)) + "\n" for row in rows)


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


MAX_MB = 256
MAX_ROWS = 1_000_000
MAX_TITLE_ROWS = 50
SEPARATORS = ",\t;|"
SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".xlsx")

TableSource = StrPath | DataFrameLike
"""A table's file, or a pandas DataFrame."""

Columns = Mapping[str, Sequence[str]]
"""The columns that a table must have, each with its other accepted names."""


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    notes: list[str]
    """What had to be guessed to read the file."""
    separator: str = ""
    """Of delimited text; empty for any other format."""


def table_name(source: TableSource) -> Path:
    """Name a table for messages: its file, or `DataFrame`."""
    return Path("DataFrame") if isinstance(source, DataFrameLike) else as_path(source)


def table_bytes(source: TableSource) -> bytes:
    """Read a table's file within the size limit, or write a DataFrame as CSV."""
    if isinstance(source, DataFrameLike):
        return frame_csv(source).encode("utf-8-sig", errors="replace")
    return read_bytes(as_path(source), limit_mb=MAX_MB)


def read_table(path: TableSource, columns: Columns) -> Table:
    """Read a table as it was saved. The content decides the format, not the file's name.

    The header of delimited text is the first row that names all of `columns`, which also settles
    the separator. Rows above it and blank rows are passed over.
    """
    file, data = table_name(path), table_bytes(path)
    notes: list[str] = []
    separator = ""
    if data.startswith(b"PAR1"):
        records = parquet_records(data, file)
    elif is_archive(data):
        records = _workbook_records(read_workbook(data, file), file, columns, notes)
    else:
        text = table_text(data, file, notes)
        header = _find_header(text, columns)
        if is_json(text, file) and (header is None or text.lstrip()[:1] in "[{"):
            records = json_records(text, file)
        else:
            records = _delimited_records(text, file, columns, header)
            separator = header.separator if header else ""

    rows: list[Row] = []
    for place, record in records:
        if len(rows) == MAX_ROWS:
            raise SteelyardError(f"{file} has more than the limit of {MAX_ROWS:,} rows.")
        where = f"{file}, {place}"
        if not isinstance(record, dict):
            raise SteelyardError(f"{where}: expected a JSON object, found {quote(record)}.")
        if not all(map(is_blank, record.values())):
            cells = dict(zip(_keys(record, where), record.values(), strict=True))
            rows.append(Row(where, cells, names=tuple(record)))
    if not rows:
        raise SteelyardError(f"{file} has no rows.")
    found = list(dict.fromkeys(key for row in rows for key in row.cells))
    if _missing(found, columns):
        raise _missing_columns(file, found, columns)
    return Table(rows, notes, separator)


def table_text(data: bytes, file: Path, notes: list[str]) -> str:
    text, encoding = decode(data, file)
    if encoding == FALLBACK_ENCODING:
        notes.append(f"{file} is not UTF-8, so it was read as {encoding}.")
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
    return SteelyardError(
        f"{file} has no column {', '.join(map(repr, _missing(found, columns)))}. "
        f"It needs {', '.join(columns)}; found {quote(', '.join(found), 200)}."
    )


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]


def _header_candidates(text: str) -> Iterator[_Header]:
    # Line by line, so that a stray quote in a title cannot swallow the header.
    lines = enumerate(io.StringIO(text[: 2**20], newline=""))
    for number, line in islice((item for item in lines if item[1].strip()), MAX_TITLE_ROWS + 1):
        for separator in SEPARATORS:
            with suppress(csv.Error):
                yield _Header(number, separator, next(csv.reader([line], delimiter=separator)))


def _find_header(text: str, columns: Columns) -> _Header | None:
    return next((h for h in _header_candidates(text) if not _missing(h.names, columns)), None)


def _delimited_records(text: str, file: Path, columns: Columns, header: _Header | None) -> Records:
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
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=padded, strict=True)
    first_of: dict[bool, str] = {}  # the first row that is wider than the header, and that is not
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
    """The rows of the one sheet that has the header."""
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
    """The place of each column that has a name."""
    places = [i for i, name in enumerate(names) if name.strip()]
    _keys((names[i] for i in places), where)  # refuses a name that appears twice
    return {names[i].strip(): i for i in places}


MAX_LINES = 2_000_000
MAX_TABLES = 200

_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}  # rarest in text first
_NUMERIC = re.compile(r"[\s*+\-\u2212]*[.,]?\d(?:[\d\s.,%±()*+/\-e]*[\d%)*])?\s*")
_ONE_COLUMN = re.compile(r'(?:"(?:[^"\r\n]|"")*+"(?:[\r\n]++|$))++')
_SAMPLE_LINES = 300


def read_sheets(path: TableSource) -> tuple[list[Sheet], list[str]]:
    """A workbook's sheets, a document's tables or a file's one, and what had to be guessed.

    Takes what `read_table` takes, and Markdown, LaTeX and columns lined up with spaces. With no
    header to go by, the separator is the one that lays most numbers bare.
    """
    file, data = table_name(path), table_bytes(path)
    notes: list[str] = []
    if is_archive(data):
        return read_workbook(data, file), notes
    if data.startswith(b"PAR1"):
        sheets = [_of_records(parquet_records(data, file), file)]
    elif isinstance(path, DataFrameLike):
        sheets = [Sheet(str(file), filled(_delimited(frame_csv(path), ",", file), str(file)))]
    else:
        sheets = _of_text(table_text(data, file, notes), file, notes)
    if not (sheets := [sheet for sheet in sheets if sheet.lines]):
        raise SteelyardError(f"{file} is empty.")
    return sheets, notes


def _of_text(text: str, file: Path, notes: list[str]) -> list[Sheet]:
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise SteelyardError(f"{file} has more than the limit of {MAX_LINES:,} lines.")
    is_document = file.suffix.lower() in (".md", ".markdown")
    if is_json(text, file) and text.lstrip()[:1] in ("[", "{") and not is_document:
        return [_of_records(json_records(text, file), file)]
    if re.match(r"\s*<(!doctype|html|table|\?xml)", text, re.IGNORECASE):
        raise SteelyardError(
            f"{file} is a web page. Copy its table into a spreadsheet, and save that."
        )
    if _ONE_COLUMN.fullmatch(text[: 2**16].rpartition("\n")[0] or text):
        # A spreadsheet that expected another separator saves each line as one cell.
        text = "\n".join("".join(cells) for _, cells in _delimited(text, ",", file))
    if pasted := pasted_tables(text, is_document=is_document):
        form, tables = pasted
        notes.append(f"{file} was read as a {form} table.")
        return _of_document(tables, file)
    if separator := _separator(text):
        lines = _delimited(text, separator, file)
        if separator != ",":
            notes.append(f"{file}: the columns are separated by {_SEPARATORS[separator]}.")
    else:
        lines = _aligned(text, file)
        notes.append(f"{file}: the columns are separated by spaces.")
    return [Sheet(str(file), filled(lines, str(file)))]


def _of_document(tables: Tables, file: Path) -> list[Sheet]:
    """Of several tables, each is named by its heading, or by its number if that will not do."""
    if len(tables) > MAX_TABLES:
        raise SteelyardError(f"{file} has more than the limit of {MAX_TABLES} tables.")
    uses = Counter(heading for heading, _ in tables)
    sheets = []
    for number, (heading, lines) in enumerate(tables, 1):
        name = heading if heading and uses[heading] == 1 else f"table {number}"
        sheets.append(Sheet(str(file), filled(lines, str(file)), name=name * (len(tables) > 1)))
    return sheets


def _separator(text: str) -> str | None:
    """None for columns that are lined up with spaces."""
    sample = re.split(r"[\r\n]+", text[: 2**16])[:_SAMPLE_LINES]

    def merit(rows: list[list[str]]) -> tuple[int, int]:
        split = [row for row in rows if len(row) > 1]
        cells = (cell for row in split for cell in row if len(cell) < 60)
        return sum(sum(map(str.isdigit, cell)) for cell in cells if _NUMERIC.fullmatch(cell)), len(
            split
        )

    merits = {
        s: merit([_split(line, s) for line in sample]) for s in _SEPARATORS if s in text[: 2**16]
    }
    # Decimal commas split every row but the header, so a comma must do better than the others.
    best = max(
        merits,
        key=lambda s: (merits[s][0], s != "," and merits[s][0] > 0, merits[s][1]),
        default=",",
    )
    digits, lines = merits.get(best, (0, 0))
    spaced = merit([line.split() for line in sample])
    return None if not digits and spaced[0] and spaced[1] > 2 * lines else best


def _split(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return []


def _delimited(text: str, separator: str, file: Path) -> Iterator[Line]:
    lines = io.StringIO(text, newline="").readlines()
    protected, start = "'" in text, 0
    while start < len(lines):
        rest = (lines[i] for i in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        done = start
        try:
            for cells in reader:
                yield done + 1, tuple(map(unprotect, cells) if protected else cells)
                done = start + reader.line_num
            return
        except csv.Error as error:
            # Text after a closing mark, as in a title, harms only its own line.
            if lines[done].count('"') % 2 or not (cells := _split(lines[done], separator)):
                raise SteelyardError(
                    f"{file}, line {done + 1}: {error}. Check its quotation marks."
                ) from error
            yield done + 1, tuple(cells)
            start = done + 1


def _aligned(text: str, file: Path) -> Iterator[Line]:
    """A gap leaves no trace here, so every row of numbers must have as many cells as the first."""
    lines = [(n, line.strip()) for n, line in enumerate(text.splitlines(), 1) if line.strip(" -=")]
    wide = [(n, re.split(r"\s{2,}", line)) for n, line in lines]
    narrow = [
        (n, [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+', line)]) for n, line in lines
    ]
    for rows in (wide, narrow):
        widths = {len(cells) for _, cells in rows if any(map(_NUMERIC.fullmatch, cells[1:]))}
        if len(widths) == 1:
            return ((number, tuple(cells)) for number, cells in rows)
    raise SteelyardError(
        f"{file} has only spaces between columns, and its rows differ in length. Save it as CSV."
    )


def _of_records(records: Records, file: Path) -> Sheet:
    rows: list[Mapping[str, Any]] = []
    for place, record in records:
        if not isinstance(record, dict):
            raise SteelyardError(f"{file}, {place}: expected a JSON object, found {quote(record)}.")
        rows.append(record)
    if len(rows) == 1 and all(isinstance(value, dict) for value in rows[0].values()):
        rows = [{"": name, **record} for name, record in rows[0].items()]
    names = tuple(dict.fromkeys(name for row in rows for name in row))
    if len(names) * len(rows) > MAX_CELLS:
        raise SteelyardError(f"{file} has more than the limit of {MAX_CELLS:,} cells.")
    lines = [
        (number, tuple("" if row.get(name) is None else str(row[name]) for name in names))
        for number, row in enumerate(rows, 1)
    ]
    return Sheet(str(file), filled([(0, names), *lines], str(file)), "record")
