"""A split's rows as (base, source) pairs in counterfactual sets. No model is needed."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from steelyard.causal.causal_model import CausalModel, Setting
from steelyard.causal.experiment import Data
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.defaults import BUILT_IN_DATA
from steelyard.core.errors import SteelyardError, choose, first_line
from steelyard.core.rows import Row, column_key
from steelyard.tasks import cells
from steelyard.tasks.sources import Rows, as_rows, counterfactual_keys, read_rows

_MIB_SHUFFLE = 42


@dataclass(frozen=True, eq=False)
class Pair:
    set: str
    row: int
    """Counted from 0 in the split. The pairs of a row share their base."""
    base: Setting
    source: Setting
    """The causal model's inputs."""
    where: str = ""

    @property
    def prompts(self) -> tuple[str, str]:
        return self.base["raw_input"], self.source["raw_input"]

    @property
    def digest(self) -> str:
        """Short, since a cell lists one for each pair that it was trained on."""
        return hashlib.sha256(json.dumps(self.prompts).encode()).hexdigest()[:10]


@dataclass(frozen=True)
class Pairs:
    pairs: Sequence[Pair]
    totals: dict[str, int]
    """How many pairs each set had when it was read."""
    data: str | None
    """`official`, `starter`, a path, or None for rows in memory."""
    split: str | None
    """None if the data is used whole."""
    notes: Sequence[str] = ()
    outside: int = 0
    """Rows that are not part of the task."""

    @property
    def origin(self) -> str:
        built_in = f"the {self.data} data" if self.data in BUILT_IN_DATA else self.data
        return (f"the {self.split} split of " if self.split else "") + (built_in or "the rows")

    @property
    def counts(self) -> dict[str, int]:
        counted = Counter(pair.set for pair in self.pairs)
        return {name: counted[name] for name in self.totals}

    @property
    def hash(self) -> str:
        lines = sorted(
            json.dumps([pair.set, pair.base, pair.source], sort_keys=True, default=str)
            for pair in self.pairs
        )
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()

    def share_among(self, digests: Collection[str]) -> float:
        return sum(pair.digest in digests for pair in self.pairs) / len(self.pairs)

    @property
    def digests(self) -> set[str]:
        return {pair.digest for pair in self.pairs}

    def only(self, keep: Callable[[Pair], bool]) -> Self:
        return replace(self, pairs=[pair for pair in self.pairs if keep(pair)])


def load_pairs(
    task: CausalTask,
    data: Data = "official",
    *,
    split: str = "test",
    limit: int | None = None,
    sets: Sequence[str] = (),
) -> Pairs:
    """The pairs of the first `limit` rows, unfiltered."""
    if isinstance(data, str | os.PathLike):
        found = read_rows(task.name, task.source, data, split)
    else:
        found = Rows(as_rows(data, "the rows"), "", None)
    rows = [(index, row) for index, row in enumerate(found.rows) if task.admits(row)]
    outside = len(found.rows) - len(rows)
    if not rows:
        raise SteelyardError(f"No row of {found.data or 'the data'} belongs to {task.name}.")
    if found.data == "official":
        if task.shuffled:  # as the `datasets` library does it
            rows = [rows[i] for i in np.random.default_rng(_MIB_SHUFFLE).permutation(len(rows))]
        rows = rows[: task.max_rows]
    rows = rows[:limit]

    names, notes = _sets(task, [row for _, row in rows], sets)
    read = task.reader(found) if task.reader else partial(_read_inputs, task.causal_model)
    pairs = []
    for index, row in rows:
        base = read(row, "")
        pairs += [
            Pair(name, index, base, read(row, f"{name}_counterfactual."), row.where)
            for name in names
            if task.holds(row, name)
        ]
    noted = {pair.base["note"]: pair.where for pair in pairs[::-1] if "note" in pair.base}
    notes += [*found.notes, *(f"{where}: {note}" for note, where in noted.items())]
    totals = {name: sum(pair.set == name for pair in pairs) for name in names}
    return Pairs(pairs, totals, found.data or None, found.split, notes, outside)


def balanced(pairs: Pairs, asked: str, variable: str, variables: Sequence[str], seed: int) -> Pairs:
    """In each set, the n pairs that ask about `variable` and up to n that ask about the others."""
    rng, kept = np.random.default_rng(seed), set()
    for name in pairs.totals:
        asking = {
            other: [p for p in pairs.pairs if p.set == name and p.base[asked] == other]
            for other in variables
        }
        about = asking.pop(variable)
        kept.update(about)
        for others in asking.values():
            kept.update(
                others[i] for i in rng.permutation(len(others))[: len(about) // len(asking)]
            )
    return pairs.only(kept.__contains__)


@contextmanager
def blamed_on(pair: Pair) -> Iterator[None]:
    """Mechanisms and positions know nothing of files, so their errors get the row here."""
    try:
        yield
    except SteelyardError as error:
        raise SteelyardError(f"{pair.where} ({pair.set}): {str(error).rstrip('.')}.") from error
    except (LookupError, TypeError, ValueError) as error:
        raise SteelyardError(
            f"{pair.where} ({pair.set}): the task's code raised {type(error).__name__}: "
            f"{first_line(error)}"
        ) from error


def _sets(task: CausalTask, rows: list[Row], asked: Sequence[str]) -> tuple[list[str], list[str]]:
    """The sets to read, and a note if some of the task's own are absent."""
    # Column keys have lost their underscores and capitals, which known names bring back.
    spelled = {column_key(name): name for name in (*asked, *task.sets)}
    columns = [spelled.get(key, key) for key in counterfactual_keys(rows)]
    held = [
        name
        for name in dict.fromkeys([*task.sets, *columns])
        if any(task.holds(row, name) for row in rows)
    ]
    usable = [name for name in held if asked or not task.sets or name in task.sets]
    if not usable:
        wanted = ", ".join(f"{name}_counterfactual" for name in task.sets or ["X"])
        others = f". Choose among the others with --sets: {', '.join(held)}" if held else ""
        raise rows[0].error(f"there is no source in any of the columns {wanted}{others}")
    if asked:
        return list(dict.fromkeys(choose("counterfactual set", name, held) for name in asked)), []
    absent = ", ".join(name for name in task.sets if name not in held)
    return usable, [f"The rows lack the set {absent}, so scores leave it out."] if absent else []


def _read_inputs(causal_model: CausalModel, row: Row, prefix: str) -> Setting:
    """Delimited text has no types, so whole numbers are read as numbers."""

    def value(cell: object) -> object:
        is_number = isinstance(cell, str) and cells.digits(cell) == cell.strip()
        return int(str(cell)) if is_number else cell

    inputs = {
        name: value(row.require(prefix + name))
        for name in causal_model.inputs
        if name != "raw_input"
    }
    return {"raw_input": cells.prompt(row, f"{prefix}prompt", verbatim=False), **inputs}
