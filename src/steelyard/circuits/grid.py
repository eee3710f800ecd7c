"""Runs methods x tasks x models: each circuit is found on the training split and scored on another.

Finding and scoring one cell's circuit are each a unit of work, stored as it finishes.
"""

import os
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, Self

from steelyard.circuits.cells import (
    INTERPBENCH,
    OBJECTIVE_FOLDERS,
    OBJECTIVES,
    SHAPES,
    Cell,
    Names,
    in_order,
    read_models,
    slug,
    spell_models,
    split_names,
)
from steelyard.circuits.data import PinnedModel, PinnedPairs, ablation_files
from steelyard.circuits.files import load_circuit, save_circuit
from steelyard.circuits.inspecting import auroc
from steelyard.circuits.methods.registry import METHODS, Method, MethodChoice, choose_method
from steelyard.circuits.options import (
    ABLATIONS,
    GridOptions,
    PatchOptions,
    choose_level,
    discovery_limit,
)
from steelyard.circuits.results import GridResult, ScoredCell, score_name
from steelyard.circuits.running import discover, evaluate, evaluate_members
from steelyard.circuits.scoring import average
from steelyard.core.cluster import remote
from steelyard.core.errors import SteelyardError, choose, quote, warn
from steelyard.core.executor import Executor, using
from steelyard.core.files import (
    StrPath,
    as_path,
    check_name,
    check_writable,
    existing,
    file_hash,
    make_folder,
    write_atomically,
)
from steelyard.core.options import accepts
from steelyard.core.progress import note
from steelyard.core.result import Result, Score
from steelyard.core.runs import RESULT
from steelyard.core.units import Output, Store, Unit, run_units
from steelyard.tasks.loading import choose_task
from steelyard.tasks.mib import shared_provenance

_Place = tuple[str | None, Cell]  # a row and a column of the table

_STORE = ".steelyard"
_CIRCUIT = "importances.pt"
_COUNTS = ("pairs", "steps")


@accepts(GridOptions)
def run_grid(
    methods: MethodChoice | Iterable[MethodChoice] | None = None,
    tasks: Names = None,
    models: Names = None,
    out: StrPath | None = None,
    *,
    options: GridOptions,
    executor: Executor | None = None,
    progress: bool = True,
) -> GridResult:
    """Run every method on every cell. Running again does only what is missing or has changed.

    Scores are named `<method>/<task>/<model>/cpr` and so on. A cell that fails is listed in the
    Result's `failures`, and its `check` raises for it.

    Args:
        methods, tasks, models: the options `method`, `task` and `model`, by position.
        out: the folder for the circuits, their Results and the record of what is finished.
    """
    if out is None:
        raise SteelyardError("Name a folder for the run with `out`.")
    check_name(out, "a folder")
    chosen = _first_given(methods, options.method, "eap-ig-inputs")
    rows = read_rows(chosen, options.level, options.metric)
    asked = split_names(_first_given(tasks, options.task, "ioi"))
    names = list(dict.fromkeys(map(choose_task, asked)))
    sources = read_models(_first_given(models, options.model, "gpt2"))
    if not (rows and names and sources):
        raise SteelyardError("Name at least one method, one task and one model.")
    if options.revision is not None and len(sources) > 1:
        raise SteelyardError("--revision is that of one model, and there are several.")
    cells, skipped = _cells(names, list(sources), options.all_cells)
    if skipped and progress:
        note(f"Skipping {_list(skipped)}: not in the track. --all-cells runs them too.")
    labels = [label for label in sources if any(cell.model == label for cell in cells)]
    pinned = {label: PinnedModel.of(sources[label], options) for label in labels}
    is_optimal = "optimal" in {options.ablation, *(row.ablation for row in rows)}
    vectors = ablation_files(options.ablation_file, cells, pinned, needed=is_optimal)

    n_train = discovery_limit(options.discovery_limit, options.data)
    load, jobs = cache(partial(PinnedPairs.load, options=options)), []
    for cell, row in product(cells, rows):
        scored = load(cell.task)
        train = load(cell.task, split="train", limit=row.counts.get("pairs", n_train))
        patching = partial(cell_options, options, vectors[cell], level=row.level)
        each: list[tuple[str, ...]] = [(name,) for name in row.method.objectives]
        for served in each or [OBJECTIVES]:
            job = partial(CellJob, row.name, cell, served, pinned[cell.model], progress=progress)
            jobs.append((row, job(train, patching(ablation=row.ablation)), job(scored, patching())))
    if INTERPBENCH in pinned:
        pinned[INTERPBENCH].truth()

    spelled, command = [row.spelled for row in rows], None
    if all(spelled):
        used = {"method": spelled, "task": names, "model": spell_models(sources), "level": None}
        command = options.repeat(["run", "--out", os.fspath(out)], discovery_limit=n_train, **used)
    folder, table = _run_folder(out), CellTable(command)
    with remote(executor, options.cluster) as workers, using(workers) as running:
        for label in labels:
            _run_model([job for job in jobs if job[1].cell.model == label], folder, running, table)

    result = table.result([row.name for row in rows], cells)
    for entry in result.details["cells"]:  # each cell's file in `results` has them
        entry["result"]["details"].pop("per_example", None)
    result.details["skipped"] = [{"task": task, "model": model} for task, model in skipped]
    result.details["methods"] = {r.name: {"label": r.label, "folder": r.folder} for r in rows}
    result.provenance.settings["discovery_limit"] = n_train
    result.save(folder / RESULT)
    return result


def _first_given(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _cells(tasks: list[str], models: list[str], all_cells: bool) -> tuple[list[Cell], list[Cell]]:
    """List the cells to run and to skip. Only MIB's models on MIB's tasks can be skipped."""
    cells = in_order(Cell(task, model) for task in tasks for model in models)
    skipped = [
        cell
        for cell in cells
        if cell.model in SHAPES and cell.task != "custom" and not (cell.in_track or all_cells)
    ]
    if skipped == cells:
        raise SteelyardError(f"The track has no cell {_list(cells)}. --all-cells runs it anyway.")
    return [cell for cell in cells if cell not in skipped], skipped


def _run_folder(out: StrPath) -> Path:
    folder = as_path(out)
    if not (folder / _STORE).is_dir() and (folder / RESULT).exists():
        raise SteelyardError(f"{out} has a {RESULT} that no run wrote. Name another folder.")
    make_folder(folder)
    check_writable(folder / RESULT)
    return folder


def _list(cells: Sequence[Cell]) -> str:
    return ", ".join(map(str, cells))


@dataclass(frozen=True)
class MethodRow:
    """One row of the table: a method, with the options under which it finds circuits."""

    given: MethodChoice
    """The method as `discover` takes it, without the options that followed it."""
    method: Method
    ablation: str
    level: str
    counts: Mapping[str, int]
    """The numbers of training pairs and of steps, where the row gives them."""

    @classmethod
    def of(cls, spelled: MethodChoice, level: str | None, metric: str) -> Self:
        """Read a method, with any options after colons, and check that it can use them."""
        given, options = _split(spelled) if isinstance(spelled, str) else (spelled, {})
        method = choose_method(given)
        ablation = options.get("ablation", "patching")
        level = choose_level(options.get("level") or level or method.levels[0])
        method.check(level=level, ablation=ablation, metric=metric)
        counts = {name: options[name] for name in _COUNTS if name in options}
        if "steps" in counts and method.steps is None:
            raise SteelyardError(f"The method {method.name} takes no steps.")
        if ablation != "patching" and not method.ablates:
            raise SteelyardError(f"The method {method.name} has no ablation to choose.")
        return cls(given, method, ablation, level, counts)

    @property
    def is_built_in(self) -> bool:
        return METHODS.built_in.get(self.method.name) is self.method

    @property
    def name(self) -> str:
        """The row's name in scores, such as `eap`, `eap:mean:node` or `exact:pairs=4`."""
        return ":".join([self._short, *self._options])

    @property
    def label(self) -> str:
        """The row's name in tables, such as `EAP (mean, node)`."""
        options = ", ".join(self._options)
        return f"{self.method.label} ({options})" if options else self.method.label

    @property
    def spelled(self) -> str | None:
        """The row as `--method` takes it, or None for a function in memory."""
        if not (self.is_built_in or isinstance(self.given, str)):
            return None
        return ":".join([self.method.name, *self._options])

    @property
    def folder(self) -> str:
        """The row's folder, in MIB's form `<method>_<ablation>_<level>`."""
        method = "-".join([self._short, *(f"{n}-{name}" for name, n in self.counts.items())])
        return f"{method}_{self.ablation}_{self.level}"

    @property
    def selection(self) -> str:
        """How the row's scores are cut. Only edges can be taken greedily."""
        return self.method.selection if self.level == "edge" else "top-n"

    @property
    def _short(self) -> str:
        return slug(self.method.name.rpartition(":")[2]) or "method"

    @property
    def _options(self) -> list[str]:
        usual = ("patching", self.method.levels[0])
        words = [word for word in (self.ablation, self.level) if word not in usual]
        return words + [f"{name}={n}" for name, n in self.counts.items()]


def read_rows(
    methods: MethodChoice | Iterable[MethodChoice], level: str | None, metric: str
) -> list[MethodRow]:
    """Read one method or several as rows, each once."""
    rows: dict[str, MethodRow] = {}
    if isinstance(methods, str) or not isinstance(methods, Iterable):
        methods = [methods]
    for given in methods:
        for spelled in split_names(given) if isinstance(given, str) else [given]:
            row = MethodRow.of(spelled, level, metric)
            other = rows.setdefault(row.name, row)
            if (other.spelled or other.given) != (row.spelled or row.given):
                raise SteelyardError(f"Two methods would both be called {row.name}. Rename one.")
    return list(rows.values())


def _split(spelled: str) -> tuple[str, dict[str, Any]]:
    """Separate a method from the options that follow it after colons, in any order."""
    name, *parts = spelled.split(":")
    if parts and (
        name.endswith(".py") or not (_spells(choose_method, name) or _spells(_option, parts[0]))
    ):
        name += f":{parts.pop(0)}"  # a user's function
    options: dict[str, Any] = {}
    for kind, value in map(_option, parts):
        if options.setdefault(kind, value) != value:
            raise SteelyardError(f"The method {spelled} gives its {kind} twice.")
    return name, options


def _option(part: str) -> tuple[str, str | int]:
    name, sign, number = part.partition("=")
    if not sign:
        if _spells(choose_level, part):
            return "level", choose_level(part)
        return "ablation", choose("ablation", part, ABLATIONS)
    name, number = choose("option of a method", name, _COUNTS), number.strip()
    if not (number.isdecimal() and len(number) < 10 and int(number) > 0):
        raise SteelyardError(f"The {name} should be a positive whole number, not {quote(number)}.")
    return name, int(number)


def _spells(read: Callable[[str], object], name: str) -> bool:
    try:
        read(name)
    except SteelyardError:
        return False
    return True


@dataclass
class CellTable:
    """Collects the outcomes of a grid by row and cell. A submission's one row is None.

    A cell has one outcome for each of its circuits, which serves both scores or only one.
    """

    command: str | None
    warnings: list[str] = field(default_factory=list)
    parts: dict[_Place, dict[tuple[str, ...], Result]] = field(default_factory=dict)
    failures: dict[_Place, str] = field(default_factory=dict)

    def enter(self, job: "CellJob", outcome: Result | str) -> None:
        """Record one circuit's Result, or the reason for its failure."""
        if isinstance(outcome, str):
            self.failures[job.row, job.cell] = outcome
        else:
            self.parts.setdefault((job.row, job.cell), {})[job.objectives] = outcome

    def cell(self, row: str | None, cell: Cell) -> Result | None:
        """Give one cell's Result, or None if it has failed or has not been run."""
        if (row, cell) in self.failures or (row, cell) not in self.parts:
            return None
        result = _merge(self.parts[row, cell])
        result.provenance.command = self.command
        return result

    def result(self, rows: Sequence[str | None], cells: Sequence[Cell]) -> GridResult:
        """Join the cells' Results, with each row's averages if none of its cells is missing."""
        done = [ScoredCell(*place, r) for place in product(rows, cells) if (r := self.cell(*place))]
        averaged = [cell for cell in cells if cell.model != INTERPBENCH]
        scores: dict[str, Score] = {}
        for row in rows:
            found = {cell: result.scores for method, cell, result in done if method == row}
            scores |= {score_name(row, c, k): s for c in found for k, s in found[c].items()}
            for name in OBJECTIVES:
                if averaged and all(name in found.get(cell, ()) for cell in averaged):
                    column = {cell: found[cell][name] for cell in averaged}
                    scores[score_name(row, "average", name)] = average(column)
        return GridResult(
            scores=scores,
            details={
                "rows": list(rows),
                "columns": [{"task": task, "model": model} for task, model in cells],
                "cells": [
                    {"method": row, "task": task, "model": model, "result": result.model_dump()}
                    for row, (task, model), result in done
                ],
                "failures": [
                    {"method": row, "task": task, "model": model, "reason": reason}
                    for (row, (task, model)), reason in self.failures.items()
                ],
                "warnings": list(dict.fromkeys([*self.warnings, *_cell_warnings(done)])),
            },
            provenance=shared_provenance((entry.result for entry in done), self.command),
        )


def _cell_warnings(done: Sequence[ScoredCell]) -> Iterator[str]:
    """Name each warning's cell, and its method too unless every method got it."""
    by_cell: dict[Cell, dict[str | None, list[str]]] = {}
    for row, cell, result in done:
        by_cell.setdefault(cell, {})[row] = result.details["warnings"]
    for cell, rows in by_cell.items():
        for row, texts in rows.items():
            for text in texts:
                is_common = all(text in others for others in rows.values())
                yield f"{score_name(None if is_common else row, cell)}: {text}"


def _merge(parts: Mapping[tuple[str, ...], Result]) -> Result:
    """Take each score and its curve from the circuit that was meant for it."""
    owners = {name: parts[served] for name in OBJECTIVES for served in parts if name in served}
    last = list(owners.values())[-1]  # AUROC ranks by magnitude, so it takes the circuit for CMD
    if OBJECTIVES in parts or "auroc" in last.scores:
        return last.model_copy(deep=True)
    merged = next(iter(owners.values())).model_copy(deep=True)
    details = merged.details
    merged.scores = {
        score: owners[name].scores[score]
        for score in merged.scores
        if (name := score.removesuffix("_log")) in owners
    }
    for name in OBJECTIVES:
        for section in ("curves", "per_example"):
            del details[section][name]
            if name in owners:
                details[section][name] = owners[name].details[section][name]
    details["circuit_hash"] = {name: part.details["circuit_hash"] for name, part in owners.items()}
    if counts := [n for part in owners.values() if (n := part.details["seen_pairs"]) is not None]:
        details["seen_pairs"] = max(counts)
    notes = (text for part in owners.values() for text in part.details["warnings"])
    details["warnings"] = list(dict.fromkeys(notes))
    return merged


@dataclass(frozen=True)
class CellJob:
    """The work on one circuit of one cell, which makes the units that find it and score it."""

    row: str | None
    cell: Cell
    objectives: tuple[str, ...]
    model: PinnedModel
    data: PinnedPairs
    """The pairs to find the circuit with, or to score it on."""
    options: PatchOptions
    progress: bool

    def finding(self, row: MethodRow) -> Unit:
        """Make the unit that finds the circuit, and gives its file."""
        objective = self.objectives[0] if row.method.objectives else None
        chosen = {"objective": objective, "steps": row.counts.get("steps")}
        key = chosen | {
            # Nothing tells whether a user's function, or all that it calls, has changed.
            "method": row.method.name if row.is_built_in else secrets.token_hex(),
            "batch_size": self.options.batch_size if row.method.learns else None,
        }
        return self._unit("Finding", key, partial(self._find, row.given, **chosen), [])

    def scoring(self, files: Sequence[Path], selection: str, *, curves: bool = False) -> Unit:
        """Make the unit that scores one or nine files. InterpBench gets AUROC, unless `curves`."""
        if self.cell.model == INTERPBENCH and len(files) == 1 and not curves:
            both, protocol = [files[0], self.model.truth()], self.options.protocol
            recover = partial(_recover, both, protocol)
            return Unit(self._name("Scoring"), {"auroc": protocol}, recover, both)
        score = partial(self._score, files, selection)
        return self._unit("Scoring", {"selection": selection}, score, files)

    def _name(self, verb: str) -> str:
        name = f"{verb} {self.row} on {self.cell}" if self.row else f"{verb} {self.cell}"
        return name + (f" for {self.objectives[0].upper()}" if len(self.objectives) == 1 else "")

    def _unit(
        self, verb: str, key: dict[str, Any], work: Callable[..., Output], files: Sequence[Path]
    ) -> Unit:
        key |= {"model": self.model.key, "data": self.data.key, "options": self.options.key()}
        inputs = [*files, *filter(None, [self.options.ablation_file])]
        call = partial(work, options=self.options, progress=self.progress)
        reads = existing(self.model.spec.name)
        return Unit(self._name(verb), key, call, inputs, reads, self.model.device)

    def _find(self, method: MethodChoice, **keywords: Any) -> Output:
        circuit = discover(self.model.load(), self.data.pairs, method, **keywords)
        assert circuit.discovery is not None
        with tempfile.TemporaryDirectory() as folder:
            save_circuit(circuit, path := Path(folder, _CIRCUIT))
            return Output(circuit.discovery.model_dump(), {_CIRCUIT: path.read_bytes()})

    def _score(self, files: Sequence[Path], selection: str, **keywords: Any) -> Output:
        circuits = list(map(load_circuit, files))
        score = partial(evaluate_members, circuits=circuits)
        if len(circuits) == 1:
            score = partial(evaluate, circuit=circuits[0], selection=selection)
        result = score(self.model.load(), self.data.pairs, announce=self.progress, **keywords)
        return Output(result.model_dump())


def _recover(files: Sequence[Path], protocol: str) -> Output:
    return Output(auroc(*files, protocol=protocol).model_dump())


def cell_options(options: PatchOptions, file: Path | None, **changes: Any) -> PatchOptions:
    """Narrow a grid's options to one cell's, which name its file only if the ablation reads it."""
    is_optimal = changes.get("ablation", options.ablation) == "optimal"
    return options.part(PatchOptions, ablation_file=file if is_optimal else None, **changes)


def _run_model(
    jobs: Sequence[tuple[MethodRow, CellJob, CellJob]],
    folder: Path,
    executor: Executor,
    table: CellTable,
) -> None:
    """Find all of one model's circuits and then score them, while it stays in memory.

    Each entry of `jobs` is a row, its job on the training pairs and its job on the scored ones.
    """
    store, found = Store(folder / _STORE), {}
    run = partial(run_units, store=store, executor=executor, progress=jobs[0][1].progress)
    for outcome in run([finding.finding(row) for row, finding, _ in jobs]):
        row, job, _ = jobs[outcome.index]
        if outcome.failure is not None:
            table.enter(job, outcome.failure)
            continue
        # What is scored is the store's copy, which no other run can replace.
        found[outcome.index] = circuit = outcome.files[_CIRCUIT]
        parent = OBJECTIVE_FOLDERS[job.objectives[0]] if row.method.objectives else ""
        target = folder / row.folder / parent / job.cell.folder / _CIRCUIT
        table.warnings += _place_circuit(circuit, target, store)
        table.warnings += [f"{job.cell}, train: {w}" for w in outcome.value["details"]["warnings"]]

    left = [(jobs[index][0], jobs[index][2], found[index]) for index in sorted(found)]
    for outcome in run([job.scoring([circuit], row.selection) for row, job, circuit in left]):
        row, job, _ = left[outcome.index]
        table.enter(job, Result(**outcome.value) if outcome.failure is None else outcome.failure)
        if result := table.cell(job.row, job.cell):
            make_folder(results := folder / "results" / row.folder)
            result.save(results / f"{job.cell.folder}.json")


def _place_circuit(circuit: Path, target: Path, store: Store) -> list[str]:
    """Copy a circuit to where MIB's scripts look. A file that no run made is renamed, not lost."""
    make_folder(target.parent)
    notes = []
    for file in (target, target.with_suffix(".json")):
        if file.is_file() and not store.holds(file):
            aside = file.with_name(f"{file.name}.{str(file_hash(file))[:8]}.old")
            check_writable(aside)
            file.replace(aside)
            notes.append(warn(f"{file} was not this run's, and is now {aside.name}."))
    if file_hash(target) != circuit.stem:
        write_atomically(target, circuit.read_bytes())
    return notes
