"""Runs methods x tasks x models: each circuit is found on the training split and scored on another.

Finding and scoring one cell's circuit are each a unit of work, stored as it finishes.
"""

import os
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from itertools import product
from operator import getitem
from pathlib import Path
from typing import Any

from steelyard.circuits.cells import (
    INTERPBENCH,
    OBJECTIVE_FOLDERS,
    OBJECTIVES,
    SHAPES,
    TRACK,
    Cell,
    Names,
    in_order,
    read_models,
    read_revisions,
    spell_models,
    split_names,
)
from steelyard.circuits.data import PinnedModel, PinnedPairs, ablation_files
from steelyard.circuits.files import load_circuit, save_circuit
from steelyard.circuits.inspecting import auroc
from steelyard.circuits.method_rows import MethodRow, read_rows
from steelyard.circuits.methods.registry import MethodChoice
from steelyard.circuits.options import (
    GridOptions,
    PatchOptions,
    choose_level,
    discovery_limit,
)
from steelyard.circuits.results import GridResult, ScoredCell, score_name
from steelyard.circuits.running import discover, evaluate, evaluate_members
from steelyard.circuits.sampling import pool_for
from steelyard.circuits.scoring import AREAS, REPEATED, average
from steelyard.core.cluster import remote
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.executor import Executor, using
from steelyard.core.files import (
    StrPath,
    as_path,
    check_name,
    check_writable,
    file_hash,
    make_folder,
    write_atomically,
)
from steelyard.core.options import accepts
from steelyard.core.plugins import with_loaded
from steelyard.core.progress import note
from steelyard.core.result import Result, Score
from steelyard.core.runs import RESULT
from steelyard.core.units import Output, Store, Unit, run_units
from steelyard.tasks.loading import choose_task
from steelyard.tasks.mib import shared_provenance

_Place = tuple[str | None, Cell]  # a row and a column of the table

_STORE = ".steelyard"
_CIRCUIT = "importances.pt"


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
    revisions = read_revisions(options.revision, sources)
    cells, skipped = _cells(names, list(sources), options.all_cells)
    if skipped and progress:
        note(f"Skipping {_list(skipped)}: not in the track. --all-cells runs them too.")
    pinned = _pin(sources, revisions, cells, options)
    if has_revisions := len(revisions) > 1:
        cells = [Cell(cell.task, label) for cell in cells for label in revisions]
    is_optimal = "optimal" in {options.ablation, *(row.ablation for row in rows)}
    vectors = ablation_files(options.ablation_file, cells, pinned, needed=is_optimal)

    n_train = discovery_limit(options.discovery_limit, options.data)
    repeats = options.repeats or 1
    load, jobs = cache(partial(PinnedPairs.load, options=options)), []
    for cell, row in product(cells, rows):
        scored = load(cell.task)
        train = load(cell.task, split="train", limit=row.counts.get("pairs", n_train))
        if repeats > 1:  # to refuse now what `discover` would
            pool_for(repeats, train.pairs, pinned[cell.model].graph, choose_level(row.level))
        patching = partial(cell_options, options, vectors[cell], level=row.level)
        each: list[tuple[str, ...]] = [(name,) for name in row.method.objectives]
        for served in each or [OBJECTIVES]:
            job = partial(
                CellJob,
                row.name,
                cell,
                served,
                pinned[cell.model],
                progress=progress,
                repeats=repeats,
            )
            jobs.append((row, job(train, patching(ablation=row.ablation)), job(scored, patching())))
    if INTERPBENCH in pinned:
        pinned[INTERPBENCH].truth()

    spelled, command = [row.spelled for row in rows], None
    if all(spelled):
        used = {"method": spelled, "task": names, "model": spell_models(sources), "level": None}
        used["revision"] = list(revisions.values())
        command = options.repeat(["run", "--out", os.fspath(out)], discovery_limit=n_train, **used)
    folder, table = _run_folder(out), CellTable(command)
    with remote(executor, options.cluster) as workers, using(workers) as running:
        for label in pinned:
            _run_model([job for job in jobs if job[1].cell.model == label], folder, running, table)

    result = table.result([row.name for row in rows], cells, averages=not has_revisions)
    for entry in result.details["cells"]:  # each cell's file in `results` has them
        entry["result"]["details"].pop("per_example", None)
        entry["result"]["details"].get("repeats", {}).pop("per_example", None)
    if has_revisions:
        result.details["revisions"] = revisions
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
        if cell.model in SHAPES and cell.task in TRACK and not (cell.in_track or all_cells)
    ]
    if skipped == cells:
        raise SteelyardError(f"The track has no cell {_list(cells)}. --all-cells runs it anyway.")
    return [cell for cell in cells if cell not in skipped], skipped


def _pin(
    sources: Mapping[str, str],
    revisions: Mapping[str, str],
    cells: Sequence[Cell],
    options: GridOptions,
) -> dict[str, PinnedModel]:
    """Pin the models that have cells, by label. Each of several revisions counts as a model."""
    if len(revisions) < 2:
        one = options.replace(revision=next(iter(revisions.values()), None))
        labels = {cell.model for cell in cells}
        return {label: PinnedModel.of(s, one) for label, s in sources.items() if label in labels}
    if INTERPBENCH in sources:
        raise SteelyardError("InterpBench's true circuit is that of one revision.")
    (name,) = sources.values()
    return {k: PinnedModel.of(name, options.replace(revision=r)) for k, r in revisions.items()}


def _run_folder(out: StrPath) -> Path:
    folder = as_path(out)
    if not (folder / _STORE).is_dir() and (folder / RESULT).exists():
        raise SteelyardError(f"{out} has a {RESULT} that no run wrote. Name another folder.")
    make_folder(folder)
    check_writable(folder / RESULT)
    return folder


def _list(cells: Sequence[Cell]) -> str:
    return ", ".join(map(str, cells))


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

    def result(
        self, rows: Sequence[str | None], cells: Sequence[Cell], *, averages: bool = True
    ) -> GridResult:
        """Join the cells' Results, with each row's averages if none of its cells is missing."""
        done = [ScoredCell(*place, r) for place in product(rows, cells) if (r := self.cell(*place))]
        averaged = [cell for cell in cells if averages and cell.model != INTERPBENCH]
        scores: dict[str, Score] = {}
        for row in rows:
            found = {cell: result.scores for method, cell, result in done if method == row}
            scores |= {score_name(row, c, k): s for c in found for k, s in found[c].items()}
            for name in (*AREAS, *(REPEATED + name for name in OBJECTIVES)):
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

    def taken(section: Callable[[Result], Mapping[str, Any]]) -> dict[str, Any]:
        held = section(merged)
        meant = {key: key.removeprefix(REPEATED).removesuffix("_log") for key in held}
        return {
            key: section(owners[name])[key] if name in owners else held[key]
            for key, name in meant.items()
            if name in owners or name not in OBJECTIVES
        }

    merged.scores = taken(lambda part: part.scores)
    for key in ("curves", "per_example"):
        details[key] = taken(partial(_section, [key]))
    for key in ("areas", "curves", "per_example") if "repeats" in details else ():
        details["repeats"][key] = taken(partial(_section, ["repeats", key]))
    details["circuit_hash"] = {name: part.details["circuit_hash"] for name, part in owners.items()}
    if counts := [n for part in owners.values() if (n := part.details["seen_pairs"]) is not None]:
        details["seen_pairs"] = max(counts)
    notes = (text for part in owners.values() for text in part.details["warnings"])
    details["warnings"] = list(dict.fromkeys(notes))
    return merged


def _section(keys: Sequence[str], result: Result) -> Any:
    return reduce(getitem, keys, result.details)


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
    repeats: int = 1
    """The samples to find the circuit on. With 1, any repeats in a scored file are passed over."""

    def finding(self, row: MethodRow) -> Unit:
        """Make the unit that finds the circuit, and gives its file."""
        objective = self.objectives[0] if row.method.objectives else None
        chosen = {"objective": objective, "steps": row.counts.get("steps")}
        chosen["repeats"] = self.repeats if self.repeats > 1 else None
        key = chosen | {
            # Nothing tells whether a user's function, or all that it calls, has changed.
            "method": row.method.name if row.method.is_built_in else secrets.token_hex(),
            "batch_size": self.options.batch_size if row.method.learns else None,
        }
        return self._unit(
            "Finding", key, partial(self._find, with_loaded(row.given, "method"), **chosen), []
        )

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
        reads = self.model.spec.folders
        return Unit(self._name(verb), key, call, inputs, reads, self.model.device)

    def _find(self, method: MethodChoice, **keywords: Any) -> Output:
        circuit = discover(self.model.load(), self.data.pairs, method, **keywords)
        assert circuit.discovery is not None
        with tempfile.TemporaryDirectory() as folder:
            save_circuit(circuit, path := Path(folder, _CIRCUIT))
            return Output(circuit.discovery.model_dump(), {_CIRCUIT: path.read_bytes()})

    def _score(self, files: Sequence[Path], selection: str, **keywords: Any) -> Output:
        circuits = list(map(load_circuit, files))
        if self.repeats == 1:  # a submission is its one ranking, and cannot ask for more work
            circuits = [replace(circuit, repeats=None) for circuit in circuits]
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
    changes["metric"] = with_loaded(options.metric, "metric")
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
