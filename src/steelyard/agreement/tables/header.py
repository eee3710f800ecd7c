"""Finding the header among titles and group labels, and lining the rows up under it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate

from steelyard.agreement.tables import headings
from steelyard.agreement.tables.cells import is_number, is_text
from steelyard.agreement.tables.frame import Frame
from steelyard.agreement.tables.markup import visible
from steelyard.agreement.tables.table import listing
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.rows import Line, Sheet
from steelyard.core.tables import MAX_TITLE_ROWS

_REMARK = re.compile(
    r"\s*(?:[*†‡#¹²³]|//|(?:notes?|sources?|(?:last )?updated|generated|exported)\b)", re.IGNORECASE
)
_LOOK_AHEAD = 5


def find_header(sheet: Sheet, model_column: str | None) -> int | None:
    """The header's place among the sheet's lines."""
    top = [
        [visible(cell) for cell in cells]
        for _, cells in sheet.lines[: MAX_TITLE_ROWS + _LOOK_AHEAD]
    ]
    numeric = [any(map(is_number, cells)) and _filled(cells) > 1 for cells in top]

    def naming(*words: str) -> Callable[[int], bool]:
        return lambda i: (
            _filled(top[i]) > 1
            and headings.first_of([cell for cell in top[i] if not cell.endswith(":")], words)
            is not None
        )

    def heads_numbers(i: int) -> bool:
        below = next((j for j in range(i + 1, len(top)) if _filled(top[j]) > 1), None)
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
    return None


def frame_of(sheet: Sheet, at: int, say: Callable[[str], None]) -> Frame:
    number, written = sheet.lines[at]
    names, body = [visible(cell) for cell in written], sheet.lines[at + 1 :]
    if at:
        say(f"the header is {sheet.unit} {number}; what stands above it was passed over")
    if body and _continues_header(names, body[0][1]):
        names = _joined(names, [visible(cell) for cell in body[0][1]], say)
        body = body[1:]
    elif at and _repeated(names):
        groups = _spread([visible(cell) for cell in sheet.lines[at - 1][1]], len(names))
        twice = _repeated(names)
        names = [
            f"{g} {n}".strip() if n in twice else n for g, n in zip(groups, names, strict=True)
        ]
    body = _without_remarks(body, say)
    if not body:
        raise SteelyardError(f"{sheet.where} has a header and no rows.")
    if _has_row_names(names, body):
        names = ["", *names]
    names, body = _unstack(sheet, names, tuple(map(visible, written)), body, say)
    if twice := _repeated(names):
        raise SteelyardError(f"{sheet.place(number)}: the column {quote(twice[0])} appears twice.")
    _check_widths(sheet, len(names), body, say)
    rows = (cells if len(cells) == len(names) else _fit(cells, len(names)) for _, cells in body)
    return Frame(sheet, names, list(zip(*rows, strict=True)), [line[0] for line in body], say)


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _fit(cells: Sequence[str], width: int) -> tuple[str, ...]:
    return (*cells[:width], *[""] * (width - len(cells)))


def _repeated(names: list[str]) -> list[str]:
    """Each score may have a column `±` of its own."""
    counts = Counter(name for name in names if name and headings.error_of(name) != "")
    return [name for name, count in counts.items() if count > 1]


def _spread(groups: list[str], width: int) -> list[str]:
    """A group's label stands over the first of its columns only."""
    return list(accumulate(_fit(groups, width), lambda left, label: label or left))


def _continues_header(names: list[str], cells: Sequence[str]) -> bool:
    label = (
        headings.first_of(names, headings.MODEL + headings.MODEL_OR_NOT + headings.BENCHMARK) or 0
    )
    below = [visible(cell) for cell in _fit(cells, len(names))]
    return (
        below != names
        and below[label] in ("", names[label])
        and any(is_text(cell) for i, cell in enumerate(below) if i != label)
        and not any(map(is_number, below))
    )


def _joined(upper: list[str], lower: list[str], say: Callable[[str], None]) -> list[str]:
    """Under a group, a column has its own name; under a benchmark, a unit or a direction."""
    width = max(len(upper), len(lower))
    groups, own = _spread(upper, width), _fit(lower, width)
    spans, uses = Counter(g for g, name in zip(groups, own, strict=True) if name), Counter(own)
    names = []
    for above, group, name in zip(_fit(upper, width), groups, own, strict=True):
        if not name or name == group:
            names.append(above)
        elif spans[group] == 1 and above:
            names.append(f"{above} {name}" if headings.says_lower(name) else above)
        else:
            names.append(name if uses[name] == 1 else f"{group} {name}")
    say("the header takes two rows")
    return names


def _without_remarks(body: list[Line], say: Callable[[str], None]) -> list[Line]:
    """Comments and footnotes, whose commas may have split them into cells."""

    def is_remark(cells: Sequence[str]) -> bool:
        if not _REMARK.match(cells[0]):
            return False
        if re.match(r"\s*(#\s|(notes?|sources?|(last )?updated)\s*:)", cells[0], re.IGNORECASE):
            return True
        return not any(map(is_number, cells[1:])) and len(visible(cells[0]).split()) > 2

    remarks = {number: cells[0] for number, cells in body if is_remark(cells)}
    if remarks:
        say(f"passed over the remarks {listing(remarks.values())}")
    return [line for line in body if line[0] not in remarks] if remarks else body


def _has_row_names(names: list[str], body: list[Line]) -> bool:
    """R and pandas print no heading over the rows' names or numbers."""
    if any(len(cells) != len(names) + 1 for _, cells in body):
        return False
    if not any(cells[-1].strip() for _, cells in body):
        return False
    if (
        headings.first_of(names, headings.MODEL + headings.MODEL_OR_NOT + headings.BENCHMARK)
        is None
    ):
        return bool(names[0]) and all(is_text(cells[0]) for _, cells in body)
    return all(cells[0].isdigit() and is_text(cells[1]) for _, cells in body)


def _unstack(
    sheet: Sheet,
    names: list[str],
    header: tuple[str, ...],
    body: list[Line],
    say: Callable[[str], None],
) -> tuple[list[str], list[Line]]:
    """Where tables follow one another, each row goes under its own table's headings."""
    label = headings.first_of(
        list(header), headings.MODEL + headings.MODEL_OR_NOT + headings.BENCHMARK
    )
    written = {cell for _, cells in body for cell in cells[: (label or 0) + 2] if len(cell) < 40}
    wanted = header[label or 0].casefold()
    marks = {cell for cell in written if cell.strip(" *").casefold() == wanted} if wanted else set()
    if wanted and not marks:
        return names, body
    names, places, lined_up = list(names), None, []
    for number, cells in body:
        if cells == header or (not marks.isdisjoint(cells) and not any(map(is_number, cells))):
            own = [visible(cell) for cell in cells]
            known = [name.casefold() for name in names]
            names += [name for name in dict.fromkeys(own) if name and name.casefold() not in known]
            known = [name.casefold() for name in names]
            same = tuple(own) == header
            places = None if same else [known.index(n.casefold()) if n else None for n in own]
            if not same:
                say(f"{sheet.unit} {number} is the header of a further table, which was read too")
        elif places is None:
            lined_up.append((number, cells))
        else:
            _check_widths(sheet, len(places), [(number, cells)], say)
            moved = dict(zip(places, cells, strict=False))
            lined_up.append((number, tuple(moved.get(i, "") for i in range(len(names)))))
    if not lined_up:
        raise SteelyardError(f"{sheet.where} has a header and no rows.")
    return names, lined_up


def _check_widths(sheet: Sheet, width: int, body: list[Line], say: Callable[[str], None]) -> None:
    odd = [line for line in body if len(line[1]) != width]
    # Blank cells past the header are harmless on every row; on a few, the cells have shifted.
    shifted = sheet.unit == "line" and len(odd) < len(body)
    for number, cells in odd:
        if len(cells) > width and ((shifted and _filled(cells) > 1) or _filled(cells[width:])):
            raise SteelyardError(
                f"{sheet.place(number)}: there are more cells than the header has names. Give "
                "every column a name, and put quotation marks around a cell that holds a comma."
            )
    short = [str(number) for number, cells in odd if 1 < len(cells) < width]
    if short and sheet.unit == "line":
        say(f"{len(short):,} rows end early, from line {short[0]}; their last cells count as empty")
