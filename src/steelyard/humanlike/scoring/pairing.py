"""Both sides of an experiment as arrays over the cells that they share."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.intervals import Floats
from steelyard.humanlike.cells import Cell, experiment_order
from steelyard.humanlike.experiments import EXPERIMENTS, OTHER
from steelyard.humanlike.priming import MATCH_CODES
from steelyard.humanlike.tallies import Measure, Tallies
from steelyard.humanlike.trials import Trial

MAX_CELLS = 20_000
MAX_CODES = 100


@dataclass(frozen=True)
class Paired:
    name: str
    codes: tuple[str, ...]
    """With `Other` last."""
    cells: list[Cell]
    items: list[str]
    conditions: list[str]
    measure: Measure
    model: Floats  # [cells, codes]
    human: Floats | None  # [cells, codes]
    trials: Mapping[Cell, Trial]


def pair(model: Tallies, people: Tallies | None, trials: Sequence[Trial]) -> list[Paired]:
    shared = model.cells.keys() & people.cells.keys() if people else model.cells.keys()
    for side in filter(None, (model, people)):
        for cell, error in side.uncodable.items():
            if cell in shared or not shared:
                raise error
    if people and not shared:
        raise SteelyardError(
            f"{model.name} and {people.name} have no cell in common. The first has "
            f"{_examples(model)}; the second has {_examples(people)}."
        )
    if len(shared) > MAX_CELLS:
        raise SteelyardError(f"{model.name} has more than the limit of {MAX_CELLS:,} cells.")
    by_experiment: dict[str, list[Cell]] = defaultdict(list)
    for cell in sorted(shared, key=lambda cell: cell.order):
        by_experiment[cell.experiment].append(cell)
    shown = {trial.cell: trial for trial in reversed(trials)}
    return [
        _paired(name, by_experiment[name], model, people, shown)
        for name in sorted(by_experiment, key=experiment_order)
    ]


def _paired(
    name: str, cells: list[Cell], model: Tallies, people: Tallies | None, shown: dict[Cell, Trial]
) -> Paired:
    trials = {cell: shown[cell] for cell in cells if cell in shown}
    codes = (*_codes(name, model, people, trials.values()), OTHER)

    def counts(side: Tallies) -> Floats:
        rows = [[side.cells[cell].counts.get(code, 0) for code in codes] for cell in cells]
        return np.array(rows, dtype=np.float64)

    def label(cell: Cell, field: str) -> str:
        trial = trials.get(cell)
        holders = people and people.cells[cell], trial and trial.stimulus, model.cells[cell]
        return next((text for one in holders if one and (text := getattr(one, field))), "")

    return Paired(
        name=name,
        codes=codes,
        cells=cells,
        items=[label(cell, "item") or cell.number for cell in cells],
        conditions=_conditions(name, [label(cell, "condition") for cell in cells]),
        measure=model.measures[name],
        model=counts(model),
        human=counts(people) if people else None,
        trials=trials,
    )


def _codes(
    name: str, model: Tallies, people: Tallies | None, trials: Collection[Trial]
) -> Sequence[str]:
    ours, theirs = _used(name, model), _used(name, people) if people else set()
    if name == "E5" and (ours | theirs) & set(MATCH_CODES):
        if (ours | theirs) - set(MATCH_CODES):
            raise SteelyardError(
                "E5 is coded in two ways: by structure (PO, DO) and by whether the two completions "
                "match (1, 0). Code both sides alike, or give each trial's second row as n_E51."
            )
        return MATCH_CODES
    if name in EXPERIMENTS:
        return EXPERIMENTS[name].codes
    offered = list(dict.fromkeys(code for trial in trials for code in trial.codes))
    if people and not offered and len(theirs) > 1 and (unknown := ours - theirs):
        raise SteelyardError(
            f"{model.name} has the code {quote(min(unknown))} in {name}, where {people.name} has "
            f"only {quote(', '.join(sorted(theirs)), 200)}. Correct it, or list the options in a "
            "table of stimuli (--data)."
        )
    codes = offered + sorted((ours | theirs) - set(offered))
    if not 0 < len(codes) <= MAX_CODES:
        raise SteelyardError(f"{name} has {len(codes):,} codes. It needs 1 to {MAX_CODES}.")
    return codes


def _used(name: str, side: Tallies) -> set[str]:
    tallies = (tally for cell, tally in side.cells.items() if cell.experiment == name)
    return {code for tally in tallies for code in tally.counts} - {OTHER}


def _conditions(name: str, written: list[str]) -> list[str]:
    """In the design's own words. Of two conditions, knowing one settles the other."""
    if name not in EXPERIMENTS:
        return written
    design = EXPERIMENTS[name]
    known = {text: design.condition(text) for text in set(written) - {""}}
    if len(known) == 2 and len(rest := set(design.conditions) - set(known.values())) == 1:
        known = {text: condition or min(rest) for text, condition in known.items()}
    return [known.get(text) or text for text in written]


def _examples(side: Tallies) -> str:
    first = sorted(side.cells, key=lambda cell: cell.order)[:3]
    return ", ".join(quote(cell.id) for cell in first) or "none"
