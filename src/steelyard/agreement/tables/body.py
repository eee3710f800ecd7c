"""Lining the rows up under the header."""

import re
from collections.abc import Callable, Sequence

from steelyard.agreement.tables import headings
from steelyard.agreement.tables.cells import is_number, is_text
from steelyard.agreement.tables.frame import Frame
from steelyard.agreement.tables.table import listing
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.pasted import visible
from steelyard.core.rows import MAX_CELLS, Line, Sheet

_COMMENT = re.compile(r"\s*(?:#\s+\D|(?:notes?|sources?|(?:last )?updated)\s*:)", re.IGNORECASE)
_FOOTNOTE = re.compile(r"\s*(?:[*†‡#¹²³]|//)")
_SENTENCE = 7  # words
_Say = Callable[[str], None]


def count_filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def fit(cells: Sequence[str], width: int) -> tuple[str, ...]:
    return (*cells[:width], *[""] * (width - len(cells)))


def line_up(
    sheet: Sheet, names: list[str], header: tuple[str, ...], body: list[Line], say: _Say
) -> Frame:
    """`header` is the first row of headings as it stands, which may come again further down."""
    body = _without_remarks(body, say)
    if _has_row_names(names, body):
        names = ["", *names]
    names, body = _unstack(sheet, names, header, body, say)
    if not body:
        raise SteelyardError(f"{sheet.where} has a header and no rows.")
    _check_size(sheet, len(body), len(names))
    _check_widths(sheet, len(names), body, say)
    rows = [cells if len(cells) == len(names) else fit(cells, len(names)) for _, cells in body]
    columns: list[Sequence[str]] = [[row[i] for row in rows] for i in range(len(names))]
    return Frame(sheet, names, columns, [number for number, _ in body], say)


def _without_remarks(body: list[Line], say: _Say) -> list[Line]:
    """Comments and footnotes, whose commas may have split them into cells."""

    def is_prose(cells: Sequence[str]) -> bool:
        first = visible(cells[0])
        return (len(first.split()) > 2 or first.endswith(":")) and not any(map(is_number, cells))

    firsts = {cells[0] for _, cells in body}
    marked = {cell for cell in firsts if _COMMENT.match(cell) or _FOOTNOTE.match(cell)}
    remarks = {
        number: cells[0]
        for number, cells in body
        if cells[0] in marked and (_COMMENT.match(cells[0]) or is_prose(cells))
    }
    # Unmarked prose counts only at the end, after a blank line or as a whole sentence.
    end = len(body)
    while end and (body[end - 1][0] in remarks or is_prose(body[end - 1][1])):
        end -= 1
    apart = (
        i
        for i in range(max(end, 1), len(body))
        if body[i][0] > body[i - 1][0] + 1 or len(" ".join(body[i][1]).split()) >= _SENTENCE
    )
    start = next(apart, None)
    if start is not None:
        remarks |= {number: cells[0] for number, cells in body[start:]}
    if not remarks:
        return body
    say(f"passed over the remarks {listing(remarks.values())}")
    return [line for line in body if line[0] not in remarks]


def _has_row_names(names: list[str], body: list[Line]) -> bool:
    """R and pandas print no heading over the rows' names or numbers."""
    if any(len(cells) != len(names) + 1 for _, cells in body):
        return False
    if not any(cells[-1].strip() for _, cells in body):
        return False
    if headings.first_of(names, headings.LABEL) is None:
        has_labels = all(is_text(cells[0]) for _, cells in body)
        # Or the first heading is the names' own, and decimal commas have split the scores.
        return bool(names[0]) and has_labels and not all(c[-1].isdigit() for _, c in body)
    return all(cells[0].isdigit() and is_text(cells[1]) for _, cells in body)


def _unstack(
    sheet: Sheet, names: list[str], header: tuple[str, ...], body: list[Line], say: _Say
) -> tuple[list[str], list[Line]]:
    """Where tables follow one another, each row goes under its own table's headings."""
    label = headings.first_of(header, headings.LABEL) or 0
    wanted = header[label].casefold()
    leading = {cell for _, cells in body for cell in cells[: label + 2]}
    marks = {cell for cell in leading if wanted and cell.strip(" *").casefold() == wanted}
    if wanted and not marks:
        return names, body
    first, names = list(range(len(names))), list(names)
    tables: list[tuple[list[int], list[Line]]] = [(first, [])]
    for number, cells in body:
        if cells != header and (marks.isdisjoint(cells) or any(map(is_number, cells))):
            tables[-1][1].append((number, cells))
        elif (own := tuple(map(visible, cells))) == header:
            tables.append((first, []))
        else:
            tables.append((_places(own, names, sheet.place(number)), []))
            say(f"{sheet.unit} {number} is the header of a further table, which was read too")
    _check_size(sheet, len(body), len(names))
    lined_up = []
    for places, lines in tables:
        _check_widths(sheet, len(places), lines, say)
        for number, cells in lines:
            moved = dict(zip(places, cells, strict=False))
            lined_up.append((number, tuple(moved.get(i, "") for i in range(len(names)))))
    return names, lined_up


def _check_size(sheet: Sheet, rows: int, columns: int) -> None:
    """Short rows are filled out, so a small file can still make a vast table."""
    if rows * columns > MAX_CELLS:
        raise SteelyardError(f"{sheet.where} has more than the limit of {MAX_CELLS:,} cells.")


def _places(own: Sequence[str], names: list[str], where: str) -> list[int]:
    """Where a further table's columns stand among `names`, which gains the new ones."""
    places: list[int] = []
    for name in own:
        known = [other.casefold() for other in names]
        if name and name.casefold() in known:
            places.append(known.index(name.casefold()))
            if places[-1] in places[:-1]:
                raise SteelyardError(f"{where}: the column {quote(name)} appears twice.")
        else:
            places.append(len(names))
            names.append(name)
    return places


def _check_widths(sheet: Sheet, width: int, body: list[Line], say: _Say) -> None:
    odd = [line for line in body if len(line[1]) != width]
    # Blank cells past the header are harmless on every row; on a few, the cells have shifted.
    shifted = sheet.unit == "line" and any(len(cells) == width for _, cells in body)
    for number, cells in odd:
        if len(cells) > width and (
            (shifted and count_filled(cells) > 1) or count_filled(cells[width:])
        ):
            raise SteelyardError(
                f"{sheet.place(number)}: there are more cells than the header has names. Give "
                "every column a name, and put quotation marks around a cell that holds a comma."
            )
    short = [number for number, cells in odd if 1 < len(cells) < width]
    if short and sheet.unit == "line":
        say(f"rows end early, first on line {short[0]}; their last cells count as empty")
