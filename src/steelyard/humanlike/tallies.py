"""How often one side, a model or people, gave each code in each cell."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from steelyard.core.errors import SteelyardError
from steelyard.humanlike.cells import Cell

Measure = Literal["sampled", "exact", "next-word"]
"""Counted replies; probabilities of whole answers; or probabilities of a pronoun as the next word,
of which the remainder is no evidence of an `Other` reply."""


class Coded(NamedTuple):
    """One reply, a count of equal ones, or the probability of a code."""

    cell: Cell
    code: str
    weight: float = 1
    participant: str = ""
    """Only ever used to group rows."""
    item: str = ""
    condition: str = ""
    measure: Measure = "sampled"


@dataclass
class Tally:
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    item: str = ""
    condition: str = ""


@dataclass
class Tallies:
    name: str
    """For messages: a file, a source or a model."""
    cells: dict[Cell, Tally] = field(default_factory=dict)
    measures: dict[str, Measure] = field(default_factory=dict)
    """By experiment."""
    trials: dict[str, list[tuple[int, Cell, str]]] = field(default_factory=dict, repr=False)
    """A number for the participant, the cell and the code, where every reply names its author."""
    respondents: dict[str, int] = field(default_factory=dict)
    """People a cell, for an experiment that published rates among its valid replies alone."""
    uncodable: dict[Cell, SteelyardError] = field(default_factory=dict)
    """Cells with replies but no stimulus to code them by. That is an error once one is scored."""
    notes: list[str] = field(default_factory=list)


def tally(name: str, records: Iterable[Coded]) -> Tallies:
    found = Tallies(name)
    named: dict[str, list[tuple[str, Cell, str]]] = defaultdict(list)
    anonymous = set()
    for record in records:
        cell = record.cell
        if not record.weight:
            continue
        one = found.cells.get(cell) or found.cells.setdefault(cell, Tally())
        one.counts[record.code] += record.weight
        one.item, one.condition = one.item or record.item, one.condition or record.condition
        found.measures[cell.experiment] = record.measure
        if record.participant and record.weight == 1:
            named[cell.experiment].append((record.participant, cell, record.code))
        else:
            anonymous.add(cell.experiment)
    for experiment in named.keys() - anonymous:
        people = sorted({participant for participant, _, _ in named[experiment]})
        numbers = {participant: number for number, participant in enumerate(people)}
        found.trials[experiment] = [
            (numbers[who], cell, code) for who, cell, code in named[experiment]
        ]
    return found
