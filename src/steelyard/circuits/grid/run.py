"""Methods x tasks x models: find each circuit on the training split and score it on another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from steelyard.circuits.cells import (
    INTERPBENCH,
    OBJECTIVES,
    SHAPES,
    Cell,
    Names,
    in_order,
    read_models,
    spell_models,
    split_names,
)
from steelyard.circuits.grid import results, units
from steelyard.circuits.grid.inputs import PinnedModel, PinnedPairs, ablation_files
from steelyard.circuits.grid.rows import MethodChoice, Row, read_rows
from steelyard.circuits.grid.units import Settings, Site
from steelyard.core import defaults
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
from steelyard.core.progress import note
from steelyard.core.result import Result
from steelyard.core.units import Store, run_units
from steelyard.tasks.loading import choose_task

STORE = ".steelyard"
RESULT = "result.json"


def run_grid(
    methods: MethodChoice | Iterable[MethodChoice],
    tasks: Names,
    models: Names,
    out: StrPath,
    *,
    all_cells: bool = False,
    revision: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    data: StrPath = "official",
    split: str = "validation",
    limit: int | None = None,
    discovery_limit: int | None = None,
    counterfactual: str | None = None,
    verbatim: bool = False,
    level: str | None = None,
    ablation: str = "patching",
    ablation_file: StrPath | None = None,
    metric: str = "logit-difference",
    seed: int = 0,
    batch_size: int | None = None,
    protocol: str = "corrected",
    executor: Executor | None = None,
    progress: bool = True,
) -> Result:
    """Run every method on every cell. Running again does only what is missing or has changed.

    Scores are named `<method>/<task>/<model>/cpr` and so on. A cell that fails is listed in
    `details["failures"]`, and `check_finished` raises for it.

    Args:
        methods: as `discover` takes them. Options for finding the circuit follow colons: an
            ablation, a level, `pairs=N` or `steps=N`, as in `eap:mean` or `exact:pairs=4`.
        models: MIB's names, hub ids or folders. `LABEL=SOURCE` gives one a name.
        out: the folder for the circuits, their Results and the record of what is finished.
        all_cells: run MIB's models also on the tasks that the track does not give them.
        data: as for `tasks.load`. A folder may hold a folder for each task.
        discovery_limit: by default 100 official or starter pairs, or all of your own.
        ablation: that of the evaluation.
        ablation_file: for the optimal ablation; with several cells, a folder with a file for each.
    """
    check_name(out, "a folder")
    settings = Settings(level, ablation, metric, "top-n", seed, protocol, batch_size, progress)
    settings = settings.checked()
    rows = read_rows(methods, level, settings.metric)
    names = list(dict.fromkeys(map(choose_task, split_names(tasks))))
    sources = read_models(models)
    if not (rows and names and sources):
        raise SteelyardError("Name at least one method, one task and one model.")
    if revision is not None and len(sources) > 1:
        raise SteelyardError("--revision is that of one model, and there are several.")
    cells, skipped = _cells(names, list(sources), all_cells)
    if skipped and progress:
        note(f"Skipping {_list(skipped)}: not in the track. --all-cells runs them too.")
    is_optimal = "optimal" in {settings.ablation, *(row.ablation for row in rows)}
    vectors = ablation_files(ablation_file, cells, needed=is_optimal)
    labels = [label for label in sources if any(cell.model == label for cell in cells)]
    pinned = {label: PinnedModel.of(sources[label], revision, device, dtype) for label in labels}

    if discovery_limit is None and data in defaults.BUILT_IN_DATA:
        discovery_limit = defaults.DISCOVERY_PAIRS
    reading: dict[str, Any] = {"counterfactual": counterfactual, "verbatim": verbatim}
    load = cache(partial(PinnedPairs.load, data=data, **reading))
    sites = [
        Site(cell, pinned[cell.model], load(cell.task, split=split, limit=limit), vectors[cell])
        for cell in cells
    ]
    jobs = []
    for site, row in product(sites, rows):
        train = load(site.cell.task, split="train", limit=row.counts.get("pairs", discovery_limit))
        jobs += [_Job(row, objective, site, train) for objective in row.objectives]
    if INTERPBENCH in pinned:
        pinned[INTERPBENCH].truth()

    flags = {
        "method": [row.spelled for row in rows],
        "task": names,
        "model": spell_models(sources),
        "out": out,
        "all_cells": all_cells,
        "revision": revision,
        "data": data,
        "split": split,
        "limit": limit,
        "discovery_limit": discovery_limit,
        **reading,
        **settings.without("level", "selection", "progress"),
        "ablation_file": ablation_file,
        "dtype": dtype,
        "device": device,
    }
    command = results.command(["run"], flags) if all(row.spelled for row in rows) else None
    folder = _own_folder(out)
    with using(executor) as running:
        run = _Run(folder, Store(folder / STORE), running, settings, command)
        for label in labels:  # a model's circuits are found and scored while it is in memory
            run.score(run.find([job for job in jobs if job.site.cell.model == label]))

    result = run.sheet.result([row.name for row in rows], cells, run.warnings, command)
    for record in result.details["cells"]:  # each cell's own file has them
        record["result"]["details"].pop("per_example", None)
    result.details["skipped"] = [cell._asdict() for cell in skipped]
    result.details["methods"] = {r.name: {"label": r.label, "folder": r.folder} for r in rows}
    result.provenance.settings["discovery_limit"] = discovery_limit
    result.save(folder / RESULT)
    return result


@dataclass(frozen=True)
class _Job:
    row: Row
    objective: str | None
    site: Site
    train: PinnedPairs

    @property
    def objectives(self) -> tuple[str, ...]:
        return (self.objective,) if self.objective else OBJECTIVES


@dataclass
class _Run:
    folder: Path
    store: Store
    executor: Executor
    settings: Settings
    command: str | None
    warnings: list[str] = field(default_factory=list)
    sheet: results.Sheet = field(default_factory=results.Sheet)

    def find(self, jobs: Sequence[_Job]) -> list[tuple[_Job, Path]]:
        work = [
            units.finding_unit(j.row, j.objective, replace(j.site, data=j.train), self.settings)
            for j in jobs
        ]
        found = {}
        for outcome in run_units(work, self.store, self.executor, progress=self.settings.progress):
            job = jobs[outcome.index]
            if outcome.failure is not None:
                self.sheet.enter(job.row.name, job.site.cell, job.objectives, outcome)
                continue
            # What is scored is the store's copy, which no other run can replace.
            found[outcome.index] = circuit = outcome.files[units.CIRCUIT]
            self._lay_out(circuit, self.folder / job.row.circuit_file(job.site.cell, job.objective))
            notes = outcome.value["details"]["warnings"]
            self.warnings += [f"{job.site.cell}, train: {text}" for text in notes]
        return [(jobs[index], found[index]) for index in sorted(found)]

    def score(self, found: Sequence[tuple[_Job, Path]]) -> None:
        work = [
            units.scoring_unit(
                f"{job.row.name} on {job.site.cell}",
                job.objectives,
                job.site,
                [circuit],
                replace(self.settings, level=job.row.level, selection=job.row.selection),
            )
            for job, circuit in found
        ]
        for outcome in run_units(work, self.store, self.executor, progress=self.settings.progress):
            job, _ = found[outcome.index]
            row, cell = job.row, job.site.cell
            self.sheet.enter(row.name, cell, job.objectives, outcome)
            if result := self.sheet.cell(row.name, cell, self.command):
                make_folder(results_folder := self.folder / "results" / row.folder)
                result.save(results_folder / f"{cell.folder}.json")

    def _lay_out(self, circuit: Path, target: Path) -> None:
        """Copy a circuit to where MIB's scripts look. A file that no run made is never lost."""
        make_folder(target.parent)
        for file in (target, target.with_suffix(".json")):
            if file.is_file() and not self.store.holds(file):
                aside = file.with_name(f"{file.name}.{str(file_hash(file))[:8]}.old")
                check_writable(aside)
                file.replace(aside)
                self.warnings.append(warn(f"{file} was not this run's, and is now {aside.name}."))
        if file_hash(target) != circuit.stem:
            write_atomically(target, circuit.read_bytes())


def _cells(tasks: list[str], models: list[str], all_cells: bool) -> tuple[list[Cell], list[Cell]]:
    """Those to run and those to skip. The track has no say over other models or custom pairs."""
    cells = in_order(Cell(task, model) for task in tasks for model in models)
    skipped = [
        cell
        for cell in cells
        if cell.model in SHAPES and cell.task != "custom" and not (cell.in_track or all_cells)
    ]
    if skipped == cells:
        raise SteelyardError(f"The track has no cell {_list(cells)}. --all-cells runs it anyway.")
    return [cell for cell in cells if cell not in skipped], skipped


def _own_folder(out: StrPath) -> Path:
    folder = as_path(out)
    if not (folder / STORE).is_dir() and (folder / RESULT).exists():
        raise SteelyardError(f"{out} has a {RESULT} that no run wrote. Name another folder.")
    make_folder(folder)
    check_writable(folder / RESULT)
    return folder


def _list(cells: Sequence[Cell]) -> str:
    return ", ".join(map(str, cells))
