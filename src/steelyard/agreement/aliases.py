"""Read a user's aliases, which say what model a name in their table means."""

import re
from collections.abc import Iterable, Mapping

from steelyard.agreement.names import plain
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.table_formats import only_sheet, visible
from steelyard.core.tables import MAX_TITLE_ROWS, TableSource, read_sheets, table_name

_HEADING = re.compile(
    r"(?:(?:alias(?:es)?|canonical|catalog|from|key|model|my|name|new|old|raw|same|as|to|your|yours)"
    r"[\W_]*)+",
    re.IGNORECASE,
)


def read_aliases(source: TableSource) -> dict[str, str]:
    """Read a table of two columns, with a header or not: a name, and the model that it means.

    A JSON object from names to models will do too.
    """
    sheet = only_sheet(read_sheets(source)[0], table_name(source))
    lines = [(number, cells) for number, cells in sheet.lines if not cells[0].startswith("#")]
    header = next((i for i, line in enumerate(lines[:MAX_TITLE_ROWS]) if _is_header(line[1])), None)
    order = (0, 1)
    if header is not None:
        named = [place for place, cell in enumerate(lines[header][1]) if cell.strip()]
        is_reversed = "alias" in lines[header][1][named[1]].casefold()
        order = (named[1], named[0]) if is_reversed else (named[0], named[1])
        lines = lines[header + 1 :]
    elif sheet.unit == "record" and len(lines) == 2:
        lines = [(1, pair) for pair in zip(lines[0][1], lines[1][1], strict=True)]
    pairs = []
    for number, cells in lines:
        alias, model = (visible(cells[i]) if i < len(cells) else "" for i in order)
        if not alias or not model or (header is None and any(map(str.strip, cells[2:]))):
            raise SteelyardError(
                f"{sheet.place(number)}: expected a name and the model that it stands for, found "
                f"{quote(', '.join(cells))}."
            )
        pairs.append((alias, model))
    _follow(pairs)  # to fail here, on contradictions that a dict would hide
    return dict(pairs)


def _is_header(cells: tuple[str, ...]) -> bool:
    names = [cell.strip() for cell in cells if cell.strip()][:2]
    return len(names) == 2 and all(len(name) < 40 and _HEADING.fullmatch(name) for name in names)


def alias_targets(aliases: Mapping[str, str]) -> dict[str, str]:
    """Map the `plain` spelling of each alias to the model at the end of its chain."""
    return _follow(aliases.items())


def _follow(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    direct: dict[str, str] = {}
    for alias, model in pairs:
        earlier = direct.setdefault(plain(alias), model)
        if plain(earlier) != plain(model):
            raise SteelyardError(
                f"The alias {quote(alias)} stands for both {quote(earlier)} and {quote(model)}."
            )
    for alias, model in direct.items():
        seen = {alias}
        while plain(further := direct.get(plain(model), model)) != plain(model):
            if plain(model) in seen:
                raise SteelyardError(f"The aliases of {quote(model)} go round in a circle.")
            seen.add(plain(model))
            model = further
        direct[alias] = model
    return direct
