"""Find a sheet's header among its titles, group labels and units, and line the rows up under it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Self

from steelyard.agreement.tables import headings
from steelyard.agreement.tables.table import listing
from steelyard.agreement.tables.values import Say, is_missing, is_number, is_text
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.rows import MAX_CELLS, Line, Sheet
from steelyard.core.table_formats import visible
from steelyard.core.tables import MAX_TITLE_ROWS

LEAST_NUMBERS = 0.2
"""A column with this share of numbers holds scores, and any text in it is a mistake."""
_SAMPLE = 100
_LOOK_AHEAD = 5
_COMMENT = re.compile(r"\s*(?:#\s+\D|(?:notes?|sources?|(?:last )?updated)\s*:)", re.IGNORECASE)
_FOOTNOTE = re.compile(r"\s*(?:[*†‡#¹²³]|//)")
_SENTENCE = 7  # words


@dataclass(frozen=True)
class TextTable:
    """Columns of text under a header, before anything is known of what they mean."""

    sheet: Sheet
    names: list[str]
    columns: list[Sequence[str]]
    lines: list[int]
    """Each row's number in the file."""
    say: Say
    numeric: list[str] = field(default_factory=list)
    """Gathers the names that the option `column` can make benchmarks of."""

    def place(self, row: int) -> str:
        """Name a row's place in the file, for messages."""
        return self.sheet.place(self.lines[row])

    def texts(self, column: int) -> list[str]:
        """Give a column's cells without their markup."""
        seen = {cell: visible(cell) for cell in set(self.columns[column])}
        return [seen[cell] for cell in self.columns[column]]

    def kind(self, column: int) -> str:
        """Classify a column as `numbers`, `text` or `empty`, by its first filled cells."""
        cells = (cell for cell in self.columns[column] if cell and not is_missing(cell))
        sample = list(islice(cells, _SAMPLE))
        texts = list(filter(is_text, sample))
        if len(texts) == len(sample):
            return "text" if sample else "empty"
        # One word again and again among numbers is someone's way of writing a gap.
        few = len(texts) <= (1 - LEAST_NUMBERS) * len(sample) or len(set(texts)) <= 2
        return "numbers" if few else "text"

    def keep(self, rows: Sequence[int]) -> Self:
        """Keep only these rows."""
        if len(rows) == len(self.lines):
            return self
        columns: list[Sequence[str]] = [[column[row] for row in rows] for column in self.columns]
        return replace(self, columns=columns, lines=[self.lines[row] for row in rows])


def find_header(sheet: Sheet, model_column: str | None) -> int | None:
    """Find the index of the header among a sheet's lines, or None if there is no header."""
    top = [
        [visible(cell) for cell in cells]
        for _, cells in sheet.lines[: MAX_TITLE_ROWS + _LOOK_AHEAD]
    ]
    numeric = [any(map(is_number, cells)) and _count_filled(cells) > 1 for cells in top]

    def naming(*words: str) -> Callable[[int], bool]:
        return lambda i: (
            _count_filled(top[i]) > 1
            and headings.first_of([cell for cell in top[i] if not cell.endswith(":")], words)
            is not None
        )

    def heads_numbers(i: int) -> bool:
        below = next((j for j in range(i + 1, len(top)) if _count_filled(top[j]) > 1), None)
        is_head = not numeric[i] or (i == 0 and not top[i][0])
        return (
            is_head
            and below is not None
            and numeric[below]
            and len(top[i]) >= len(top[below]) - 1
            and any(top[i][1:])
        )

    names_models = naming(*([headings.word(model_column)] if model_column else headings.MODEL))
    may_name = naming(*headings.MODEL_OR_NOT, *headings.BENCHMARK)
    tests = (names_models, lambda i: may_name(i) and (i == 0 or not numeric[i]), heads_numbers)
    for test in tests:
        found = list(filter(test, range(min(len(top), MAX_TITLE_ROWS + 1))))
        # A line such as `Model, all` in a preamble has the true header between it and the scores.
        for at, following in zip(found, [*found[1:], len(top)], strict=False):
            if following == len(top) or any(numeric[at + 1 : following]):
                return at
            if numeric[following] and len(top[following]) == _count_filled(top[at]):
                return at  # the first model is itself called `model`
    return None


def text_table(sheet: Sheet, at: int, say: Say) -> TextTable:
    """Build the table whose header is line `at` of a sheet. The header may take two rows."""
    number, written = sheet.lines[at]
    names, body = [visible(cell) for cell in written], sheet.lines[at + 1 :]
    if at:
        say(f"the header is {sheet.unit} {number}; what stands above it was passed over")
    if body and _continues_header(names, body[0][1]):
        names = _joined(names, [visible(cell) for cell in body[0][1]], say)
        body = body[1:]
    elif at:
        groups = _spread([visible(cell) for cell in sheet.lines[at - 1][1]], len(names))
        twice = _repeated(names)
        names = [
            f"{g} {n}".strip() if n in twice or (n and not groups[0] and _says_lower(g)) else n
            for g, n in zip(groups, names, strict=True)
        ]
    if twice := _repeated(names):
        raise SteelyardError(f"{sheet.place(number)}: the column {quote(twice[0])} appears twice.")
    return _line_up(sheet, names, tuple(map(visible, written)), body, say)


def _says_lower(label: str) -> bool:
    """Tell whether a label says that lower is better, and so must stay in its columns' names."""
    return (headings.marked_direction(label) or headings.named_direction(label)) == "lower"


def _repeated(names: list[str]) -> list[str]:
    """List the names that appear twice, except `±`, which each score may have beside it."""
    counts = Counter(name for name in names if name and headings.error_of(name) != "")
    return [name for name, count in counts.items() if count > 1]


def _spread(groups: list[str], width: int) -> list[str]:
    """Carry a group's label, which stands over its first column only, to its other columns."""
    labels = list(_fit(groups, width))
    for place in range(1, width):
        labels[place] = labels[place] or labels[place - 1]
    return labels


def _continues_header(names: list[str], cells: Sequence[str]) -> bool:
    label = headings.first_of(names, headings.LABEL) or 0
    below = [visible(cell) for cell in _fit(cells, len(names))]
    return (
        below != names
        and below[label] in ("", names[label])
        and any(is_text(cell) for i, cell in enumerate(below) if i != label)
        and not any(map(is_number, below))
    )


def _joined(upper: list[str], lower: list[str], say: Say) -> list[str]:
    """Join a header's two rows: groups above benchmarks, or benchmarks above units."""
    width = max(len(upper), len(lower))
    groups, below = _spread(upper, width), _fit(lower, width)
    spans, uses = Counter(g for g, name in zip(groups, below, strict=True) if name), Counter(below)
    names = []
    for above, group, name in zip(_fit(upper, width), groups, below, strict=True):
        if not name or name == group:
            names.append(above)
        elif spans[group] == 1 and above:
            names.append(f"{above} {name}" if _says_lower(name) else above)
        else:
            names.append(name if uses[name] == 1 and not _says_lower(group) else f"{group} {name}")
    say("the header takes two rows")
    return names


def _count_filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _fit(cells: Sequence[str], width: int) -> tuple[str, ...]:
    return (*cells[:width], *[""] * (width - len(cells)))


def _line_up(
    sheet: Sheet, names: list[str], header: tuple[str, ...], body: list[Line], say: Say
) -> TextTable:
    """Put the rows under `names`. `header` is the row as written, which may recur further down."""
    body = _without_remarks(body, say)
    if _has_row_names(names, body):
        names = ["", *names]
    names, body = _unstack(sheet, names, header, body, say)
    if not body:
        raise SteelyardError(f"{sheet.where} has a header and no rows.")
    _check_size(sheet, len(body), len(names))
    _check_widths(sheet, len(names), body, say)
    rows = [cells if len(cells) == len(names) else _fit(cells, len(names)) for _, cells in body]
    columns: list[Sequence[str]] = [[row[i] for row in rows] for i in range(len(names))]
    return TextTable(sheet, names, columns, [number for number, _ in body], say)


def _without_remarks(body: list[Line], say: Say) -> list[Line]:
    """Drop comments and footnotes, whose commas may have split them into cells."""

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
    """Tell whether rows start with a name or number that has no heading, as R and pandas print."""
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
    sheet: Sheet, names: list[str], header: tuple[str, ...], body: list[Line], say: Say
) -> tuple[list[str], list[Line]]:
    """Where several tables follow one another, put each row under its table's headings."""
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
        elif (further := tuple(map(visible, cells))) == header:
            tables.append((first, []))
        else:
            tables.append((_places(further, names, sheet.place(number)), []))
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
    """Refuse too many cells. Short rows are filled out, so a small file can make a vast table."""
    if rows * columns > MAX_CELLS:
        raise SteelyardError(f"{sheet.where} has more than the limit of {MAX_CELLS:,} cells.")


def _places(further: Sequence[str], names: list[str], where: str) -> list[int]:
    """Find a further table's columns among `names`, and add the new ones to `names`."""
    places: list[int] = []
    for name in further:
        known = [other.casefold() for other in names]
        if name and name.casefold() in known:
            places.append(known.index(name.casefold()))
            if places[-1] in places[:-1]:
                raise SteelyardError(f"{where}: the column {quote(name)} appears twice.")
        else:
            places.append(len(names))
            names.append(name)
    return places


def _check_widths(sheet: Sheet, width: int, body: list[Line], say: Say) -> None:
    odd = [line for line in body if len(line[1]) != width]
    # Blank cells past the header are harmless on every row; on a few, the cells have shifted.
    shifted = sheet.unit == "line" and any(len(cells) == width for _, cells in body)
    for number, cells in odd:
        if len(cells) > width and (
            (shifted and _count_filled(cells) > 1) or _count_filled(cells[width:])
        ):
            raise SteelyardError(
                f"{sheet.place(number)}: there are more cells than the header has names. Give "
                "every column a name, and put quotation marks around a cell that holds a comma."
            )
    short = [number for number, cells in odd if 1 < len(cells) < width]
    if short and sheet.unit == "line":
        say(f"rows end early, first on line {short[0]}; their last cells count as empty")
