"""Text that looks right and tokenises otherwise, as editors, browsers and terminals leave it."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from steelyard.core.rows import Row

# A repair, and what the user is told where it first changes something.
_REPAIRS: tuple[tuple[Callable[[str], str], str], ...] = (
    (partial(re.compile("[\xa0\u202f]").sub, " "), "No-break spaces were read as plain ones."),
    (
        partial(re.compile(r"\x1b\[[0-9;]*m|[\0\u200b]").sub, ""),
        "Colour codes, NULs or zero-width spaces were left out.",
    ),
    (partial(unicodedata.normalize, "NFC"), "Accents were joined to their letters (Unicode NFC)."),
)


@dataclass(frozen=True)
class RepairedRow(Row):
    """A row whose text reads as it appears on a screen. Only the cells that are read count."""

    notes: dict[str, str] = field(default_factory=dict)
    """Shared by the rows of a file: each kind of repair, and the note on its first use."""

    def get(self, name: str) -> Any:
        value = super().get(name)
        if not isinstance(value, str):
            return value
        for repair, note in _REPAIRS:
            before, value = value, repair(value)
            if value != before:
                self.notes.setdefault(note, f"{self.where}: {note} --verbatim takes text as it is.")
        return value if value.strip() else None
