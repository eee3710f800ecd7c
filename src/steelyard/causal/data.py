"""What is asked of a model: a variable of a task, on some data, under a protocol."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from steelyard.causal.cells import MODELS_OF
from steelyard.causal.scoring import LinearModel
from steelyard.causal.tasks.registry import load_task
from steelyard.causal.tasks.task import CausalModel, CausalTask, Position, Setting
from steelyard.core.defaults import BUILT_IN_DATA
from steelyard.core.errors import SteelyardError, choose, first_line, require_at_least
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.result import choose_protocol
from steelyard.core.rows import Row, column_key
from steelyard.models.names import short_name
from steelyard.tasks import cells
from steelyard.tasks.sources import (
    Rows,
    as_rows,
    choose_split,
    counterfactual_keys,
    has_split,
    read_rows,
)

Data = StrPath | Sequence[Mapping[str, Any]]
"""`official`, `starter`, a folder of splits, or a file or list of rows, which is used whole."""

MAX_NEW_TOKENS = 64


@dataclass(frozen=True)
class Experiment:
    task: str | CausalTask
    variable: str | None = None
    """May be left out if the task has only one."""
    data: Data = "official"
    _: KW_ONLY
    split: str = "test"
    limit: int | None = None
    """Rows of each split, before filtering. A row gives one pair to each counterfactual set."""
    train_data: Data | None = None
    train_limit: int | None = None
    """For training, in place of `data` and `limit`."""
    sets: Sequence[str] = ()
    """The counterfactual sets; by default the task's."""
    filter: bool = True
    """Keep only the pairs whose base and source the model answers correctly."""
    balance: bool | None = None
    """In RAVEL, let half the pairs ask about the variable; by default, in a split."""
    new_tokens: int | None = None
    positions: Mapping[str, Position] = field(default_factory=dict)
    """Token positions besides the task's, or in place of those of the same name."""
    coefficients: LinearModel | StrPath | None = None
    """IOI's linear model, or MIB's file of them. By default it is fitted on the training data."""
    protocol: str = "corrected"
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("limit", "train_limit", "new_tokens"):
            require_at_least(name.replace("_", " "), getattr(self, name), 1)
        if (self.new_tokens or 0) > MAX_NEW_TOKENS:
            raise SteelyardError(f"At most {MAX_NEW_TOKENS} new tokens can be generated.")
        object.__setattr__(self, "split", choose_split(self.split))
        object.__setattr__(self, "protocol", choose_protocol(self.protocol))
        task = self.task_for("")
        if self.variable is None and len(task.variables) > 1:
            raise SteelyardError(
                f"Name a variable of {task.name} with --variable: {', '.join(task.variables)}."
            )
        variable = choose("variable", self.variable or task.variables[0], task.variables)
        object.__setattr__(self, "variable", variable)
        if self.coefficients is not None and task.rivals is None:
            raise SteelyardError(f"Only IOI has coefficients, and the task is {task.name}.")

    def task_for(self, model: str) -> CausalTask:
        """The task with this experiment's changes, and its defaults for the model of that name."""
        task = self.task
        task = load_task(task, self.protocol, model) if isinstance(task, str) else task
        return replace(
            task,
            positions={**task.positions, **self.positions},
            new_tokens=self.new_tokens or task.new_tokens,
        )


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


class Inputs:
    """Each is read on first use. None needs the model's weights."""

    def __init__(self, experiment: Experiment, model: str) -> None:
        self.experiment, self.task = experiment, experiment.task_for(model)
        self.variable, self._model = str(experiment.variable), model

    @cached_property
    def test(self) -> Pairs:
        return self._load(self.experiment.data, self.experiment.split, self.experiment.limit)

    @cached_property
    def validation(self) -> Pairs | None:
        """None unless the data has a validation split that is neither scored nor trained on."""
        data, taken = self.experiment.data, (self.experiment.split, *self.task.train_splits)
        if "validation" in taken or not _has_split(data, "validation"):
            return None
        return self._load(data, "validation", self.experiment.limit)

    @cached_property
    def train(self) -> Pairs:
        experiment = self.experiment
        limit = experiment.train_limit or experiment.limit
        if experiment.train_data is None and self.test.split is None and limit == experiment.limit:
            return self.test
        data = experiment.data if experiment.train_data is None else experiment.train_data
        first, *others = self.task.train_splits
        pairs = self._load(data, first, limit)
        for split in others:
            if split != experiment.split and _has_split(data, split):
                pairs = _joined(pairs, self._load(data, split, limit))
        return pairs

    @cached_property
    def trained_on(self) -> set[str]:
        """The digests of the training pairs, less the scored ones where training can spare them."""
        keeps_all = self.trains_as_mib or self.cross_validates
        return self.train.digests if keeps_all else self.train.digests - self.test.digests

    @cached_property
    def cross_validates(self) -> bool:
        """Whether so many training pairs are scored that training cannot do without them."""
        return not self.trains_as_mib and self.train.share_among(self.test.digests) > 0.5

    @property
    def trains_on_official(self) -> bool:
        """On the whole of it."""
        experiment = self.experiment
        return self.train.data == "official" and not (experiment.train_limit or experiment.limit)

    @property
    def trains_as_mib(self) -> bool:
        """For a fixed number of epochs and on every training pair, as MIB's baselines were."""
        name, models = self.task.name, MODELS_OF.get(self.task.name, ())
        is_mibs_cell = (
            short_name(self._model, "causal") in models
            and self.variable in load_task(name).variables
            and self.trains_on_official
        )
        return is_mibs_cell or self.experiment.protocol == "upstream"

    def _load(self, data: Data, split: str, limit: int | None) -> Pairs:
        return load_pairs(self.task, data, split=split, limit=limit, sets=self.experiment.sets)


def _has_split(data: Data, split: str) -> bool:
    if not isinstance(data, str | os.PathLike):
        return False
    return data in BUILT_IN_DATA or (is_folder(as_path(data)) and has_split(as_path(data), split))


def _joined(first: Pairs, second: Pairs) -> Pairs:
    offset = 1 + max(pair.row for pair in first.pairs)
    return replace(
        first,
        pairs=[*first.pairs, *(replace(pair, row=pair.row + offset) for pair in second.pairs)],
        totals=dict(Counter(first.totals) + Counter(second.totals)),
        notes=[*first.notes, *second.notes],
    )
