"""A table whose columns are not known beforehand, as rows of text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from steelyard.core.csv_export import unprotect
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath, as_path, read_bytes
from steelyard.core.pasted import Tables, pasted_tables
from steelyard.core.records import Records, is_json, json_records, parquet_records
from steelyard.core.rows import MAX_CELLS, Line, Sheet, filled
from steelyard.core.tables import MAX_MB, table_text
from steelyard.core.workbooks import is_archive, read_workbook

MAX_LINES = 2_000_000
MAX_TABLES = 200

_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}  # rarest in text first
_NUMERIC = re.compile(r"[\s*+\-\u2212]*[.,]?\d(?:[\d\s.,%±()*+/\-e]*[\d%)*])?\s*")
_ONE_COLUMN = re.compile(r'(?:"(?:[^"\r\n]|"")*+"(?:[\r\n]++|$))++')
_SAMPLE_LINES = 300


def read_sheets(path: StrPath) -> tuple[list[Sheet], list[str]]:
    """A workbook's sheets, a document's tables or a file's one, and what had to be guessed.

    Takes what `read_table` takes, and Markdown, LaTeX and columns lined up with spaces. With no
    header to go by, the separator is the one that lays most numbers bare.
    """
    file = as_path(path)
    data = read_bytes(file, limit_mb=MAX_MB)
    notes: list[str] = []
    if is_archive(data):
        return read_workbook(data, file), notes
    if data.startswith(b"PAR1"):
        sheets = [_of_records(parquet_records(data, file), file)]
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
