"""The user's own word on which names are one model."""

import re
from collections.abc import Iterable, Mapping

from steelyard.agreement.names.spelling import plain
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath
from steelyard.core.sheets import read_sheets

_HEADING = re.compile(
    r"(?:(?:alias(?:es)?|canonical|catalog|from|key|model|my|name|new|old|raw|same|as|to|your|yours)"
    r"[\W_]*)+",
    re.IGNORECASE,
)


def read_aliases(path: StrPath) -> dict[str, str]:
    """Two columns, with a header or not: a name, and the model that it stands for.

    A JSON object from names to models will do too.
    """
    sheet = read_sheets(path)[0][0]
    lines = [(number, cells) for number, cells in sheet.lines if not cells[0].startswith("#")]
    has_header = bool(lines) and all(_HEADING.fullmatch(cell.strip()) for cell in lines[0][1][:2])
    if sheet.unit == "record" and len(lines) == 2 and not has_header:
        lines = [(1, pair) for pair in zip(lines[0][1], lines[1][1], strict=True)]
    step = -1 if has_header and "alias" in "".join(lines[0][1][1:2]).casefold() else 1
    pairs = []
    for number, cells in lines[has_header:]:
        names = [" ".join(cell.split()) for cell in cells[:2]]
        if len(names) < 2 or not all(names) or (not has_header and any(map(str.strip, cells[2:]))):
            raise SteelyardError(
                f"{sheet.place(number)}: expected a name and the model that it stands for, found "
                f"{quote(', '.join(cells))}."
            )
        alias, model = names[::step]
        pairs.append((alias, model))
    _follow(pairs)  # to fail here, on contradictions that a dict would hide
    return dict(pairs)


def alias_targets(aliases: Mapping[str, str]) -> dict[str, str]:
    """From the `plain` spelling of each alias to the model at the end of its chain."""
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
