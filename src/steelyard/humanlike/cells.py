"""The name of a cell, an item in one condition, however a table spells it."""

import re
from typing import NamedTuple

from steelyard.core.errors import quote
from steelyard.core.rows import Row, column_key
from steelyard.humanlike.experiments import EXPERIMENTS

ID_COLUMNS = ("Question_ID", "Cell", "Cell_ID", "ID")
CUSTOM = "custom"
"""The experiment of a table that names none."""
SECOND_COMPLETION = "E51"
"""Upstream's name for the second of the two rows that one trial of E5 makes."""

_SUFFIXED = re.compile(r"(.+)_(E\d{1,3})", re.IGNORECASE | re.DOTALL)
_BUILT_IN = {
    column_key(name): key for key, one in EXPERIMENTS.items() for name in (key, one.column)
} | {column_key(SECOND_COMPLETION): SECOND_COMPLETION}


class Cell(NamedTuple):
    experiment: str
    number: str
    """Any text, though upstream's are numbers."""

    @property
    def id(self) -> str:
        return f"{self.number}_{self.experiment}"

    @property
    def order(self) -> tuple[object, ...]:
        return experiment_order(self.experiment), _natural(self.number)


def experiment_order(name: str) -> tuple[object, ...]:
    """The ten by number, then any others."""
    return name not in EXPERIMENTS, _natural(name)


def text_of(row: Row, *columns: str) -> str:
    """The first of these columns that is filled. A spreadsheet's 3.0 is 3."""
    value = next((cell for name in columns if (cell := row.get(name)) is not None), "")
    text = str(value).strip()
    return text.partition(".")[0] if re.fullmatch(r"\d+[.]0+", text) else text


class Names:
    """Gives every table of one job the first spelling that it met of each name."""

    def __init__(self) -> None:
        self._spellings: dict[tuple[str, str], str] = {}

    def spell(self, kind: str, name: str) -> str:
        return self._spellings.setdefault((kind, name.casefold()), name)

    def cell(self, row: Row, experiment: str = "") -> Cell:
        """From `126_E6`, or from `126` and the row's experiment."""
        number = text_of(row, *ID_COLUMNS)
        if not number:
            raise row.error("'Question_ID' is missing or empty")
        named = experiment or text_of(row, "Experiment")
        named = _BUILT_IN.get(column_key(named), named)
        if suffixed := _SUFFIXED.fullmatch(number):
            suffix = suffixed[2].upper()
            priming = {named, suffix} == {"E5", SECOND_COMPLETION}
            if named.upper() not in ("", suffix, suffix[1:]) and not priming:
                raise row.error(f"{quote(number)} is not a cell of the experiment {quote(named)}")
            number, named = suffixed[1], SECOND_COMPLETION if priming else suffix
        elif number.casefold().endswith(f"_{(named or CUSTOM).casefold()}"):
            number = number[: -len(named or CUSTOM) - 1]
        if named.casefold() == "overall":
            raise row.error("'overall' names the mean of the experiments, so no experiment can")
        return self.known(Cell(named or CUSTOM, number))

    def known(self, cell: Cell) -> Cell:
        experiment = self.spell("experiment", cell.experiment)
        return Cell(experiment, self.spell(f"cell of {experiment}", cell.number))


def _natural(name: str) -> tuple[object, ...]:
    parts = re.split(r"([0-9]+)", name.casefold())
    return tuple((len(part), part) if i % 2 else part for i, part in enumerate(parts))
