"""Finding the header among titles, group labels and units."""

from collections import Counter
from collections.abc import Callable, Sequence

from steelyard.agreement.tables import headings
from steelyard.agreement.tables.body import count_filled, fit, line_up
from steelyard.agreement.tables.cells import is_number, is_text
from steelyard.agreement.tables.frame import Frame
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.pasted import visible
from steelyard.core.rows import Sheet
from steelyard.core.tables import MAX_TITLE_ROWS

_LOOK_AHEAD = 5


def find_header(sheet: Sheet, model_column: str | None) -> int | None:
    """The header's place among the sheet's lines."""
    top = [
        [visible(cell) for cell in cells]
        for _, cells in sheet.lines[: MAX_TITLE_ROWS + _LOOK_AHEAD]
    ]
    numeric = [any(map(is_number, cells)) and count_filled(cells) > 1 for cells in top]

    def naming(*words: str) -> Callable[[int], bool]:
        return lambda i: (
            count_filled(top[i]) > 1
            and headings.first_of([cell for cell in top[i] if not cell.endswith(":")], words)
            is not None
        )

    def heads_numbers(i: int) -> bool:
        below = next((j for j in range(i + 1, len(top)) if count_filled(top[j]) > 1), None)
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
            if numeric[following] and len(top[following]) == count_filled(top[at]):
                return at  # the first model is itself called `model`
    return None


def frame_of(sheet: Sheet, at: int, say: Callable[[str], None]) -> Frame:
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
    return line_up(sheet, names, tuple(map(visible, written)), body, say)


def _says_lower(label: str) -> bool:
    """Such a label must stay in the names of the columns that it stands over or under."""
    return (headings.marked_direction(label) or headings.named_direction(label)) == "lower"


def _repeated(names: list[str]) -> list[str]:
    """Each score may have a column `±` of its own."""
    counts = Counter(name for name in names if name and headings.error_of(name) != "")
    return [name for name, count in counts.items() if count > 1]


def _spread(groups: list[str], width: int) -> list[str]:
    """A group's label stands over the first of its columns only."""
    labels = list(fit(groups, width))
    for place in range(1, width):
        labels[place] = labels[place] or labels[place - 1]
    return labels


def _continues_header(names: list[str], cells: Sequence[str]) -> bool:
    label = headings.first_of(names, headings.LABEL) or 0
    below = [visible(cell) for cell in fit(cells, len(names))]
    return (
        below != names
        and below[label] in ("", names[label])
        and any(is_text(cell) for i, cell in enumerate(below) if i != label)
        and not any(map(is_number, below))
    )


def _joined(upper: list[str], lower: list[str], say: Callable[[str], None]) -> list[str]:
    """Under a group, a column has its own name; under a benchmark, a unit or a direction."""
    width = max(len(upper), len(lower))
    groups, own = _spread(upper, width), fit(lower, width)
    spans, uses = Counter(g for g, name in zip(groups, own, strict=True) if name), Counter(own)
    names = []
    for above, group, name in zip(fit(upper, width), groups, own, strict=True):
        if not name or name == group:
            names.append(above)
        elif spans[group] == 1 and above:
            names.append(f"{above} {name}" if _says_lower(name) else above)
        else:
            names.append(name if uses[name] == 1 and not _says_lower(group) else f"{group} {name}")
    say("the header takes two rows")
    return names
