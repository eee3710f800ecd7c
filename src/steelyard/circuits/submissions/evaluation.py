"""Scores a submission cell by cell, or a lone circuit on the cell that its folder names."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from steelyard.circuits.cells import (
    Cell,
    as_names,
    cell_for,
    cell_of_file,
    in_order,
    read_models,
    spell_models,
    split_names,
)
from steelyard.circuits.data import PinnedModel, PinnedPairs, ablation_files
from steelyard.circuits.grid import CellJob, CellTable, cell_options
from steelyard.circuits.options import EvaluateOptions, MembersOptions, SubmissionOptions
from steelyard.circuits.running import evaluate, evaluate_members
from steelyard.circuits.submissions import verification
from steelyard.circuits.submissions.verification import CellFolders
from steelyard.core.board import refuse
from steelyard.core.cluster import remote
from steelyard.core.downloads import Source
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.executor import Executor
from steelyard.core.files import StrPath
from steelyard.core.options import accepts
from steelyard.core.result import Result
from steelyard.models.names import hub_id
from steelyard.tasks.loading import choose_task
from steelyard.tasks.mib import score_cells


@accepts(SubmissionOptions)
def evaluate_submission(
    source: StrPath,
    *,
    options: SubmissionOptions,
    labels: Collection[str] = (),
    only: Cell | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Result:
    """Score each cell of a submission, as `<task>/<model>/cpr` and `/cmd`.

    Problems in the files raise one error, before any weights are loaded. A cell that fails later is
    listed in the Result's `failures`, and its `check` raises for it.

    Args:
        source: a folder, a hub repository's id, or the address of a folder in one. One circuit's
            file, or one cell's folder with its files at the top, gives the Result of `evaluate`.
        labels: further models that have folders here, which are then passed over.
        only: the one cell that a server offers, whose files then need no folder of its name.
    """
    is_submission = verification.is_submission(source)
    if options.members and (is_submission or options.selection != "top-n"):
        raise SteelyardError("--members runs the flags of one file, and takes no --selection.")
    if (options.sizes is not None or options.random) and (is_submission or options.members):
        raise SteelyardError("--sizes and --random are for the ranking in one circuit file.")
    if not is_submission:
        running = {"executor": executor, "progress": progress, "announce": progress}
        return _evaluate_file(os.fspath(source), options, **running)

    models, tasks = read_models(options.model), list(map(choose_task, split_names(options.task)))
    opened, known = verification.open_source(source), [*models, *labels]
    if alone := not only and verification.is_one_cell(opened, known):
        layout = _lone_cell(opened, models, tasks)
    else:
        layout = verification.read_layout(opened, known, [only] if only else [])
    layout = _restrict(layout, models, tasks, opened.name)
    sources = {entry.cell.model: entry.cell.model for entry in layout.entries} | models
    if options.revision is not None and len(sources) > 1:
        raise SteelyardError("--revision is that of one model. Choose the model with --model.")
    found = verification.examine(
        opened, layout, verification.graphs_of(models, options.revision), options.level, progress
    )
    refuse(opened.name, [problem for problem in found.problems if not problem.rule])
    ranked = {item.level for item in found.valid if item.entry.form == "scores"}
    if options.selection != "top-n" and ranked - {"edge"}:
        raise SteelyardError(f"The {options.selection} selection takes only scores of edges.")

    cells = in_order(item.entry.cell for item in found.valid)
    broken = [*found.problems, *(() if alone or models or tasks else verification.coverage(cells))]
    notes = [*layout.warnings, *(f"Not valid for the leaderboard. {rule}" for rule in broken)]
    notes = [warn(text) for text in (*notes, *verification.meant_for_one(opened.name))]
    pinned = {label: PinnedModel.of(name, options) for label, name in sources.items()}
    is_optimal = options.ablation == "optimal"
    vectors = ablation_files(options.ablation_file, cells, pinned, needed=is_optimal)
    pairs = {task: PinnedPairs.load(task, options) for task in dict.fromkeys(c.task for c in cells)}

    jobs, units = [], []
    for item in sorted(found.valid, key=lambda item: item.entry.cell.model):
        cell, served = item.entry.cell, item.entry.objectives
        model, patching = pinned[cell.model], cell_options(options, vectors[cell])
        jobs.append(CellJob(None, cell, served, model, pairs[cell.task], patching, progress))
        units.append(jobs[-1].scoring(item.paths, options.selection, curves=alone))
    with remote(executor, options.cluster) as workers:
        results, failures = score_cells(units, workers, progress)

    command = options.repeat(["evaluate", opened.name], model=spell_models(models), task=tasks)
    table = CellTable(command, notes)
    for job, unit in zip(jobs, units, strict=True):
        table.enter(job, results.get(unit.name) or failures[unit.name])
    result = table.cell(None, cells[0]) if alone else table.result([None], cells)
    if result is None:
        raise SteelyardError(*failures.values())
    if alone:
        result.details["warnings"] = [*notes, *result.details["warnings"]]
    result.details["submission"] = found.describe()
    return result


def _evaluate_file(file: str, options: SubmissionOptions, **running: Any) -> Result:
    cell, score = cell_of_file(file), evaluate_members if options.members else evaluate
    # As with any other option, the last one given counts.
    model = [hub_id(cell.model), *as_names(options.model)][-1]
    task = [cell.task, *as_names(options.task)][-1]
    kind = MembersOptions if options.members else EvaluateOptions
    chosen = options.part(kind, model=model, task=task)
    return score(model, None, file, options=chosen, **running)


def _lone_cell(source: Source, models: Mapping[str, str], tasks: list[str]) -> CellFolders:
    if len(models) > 1 or len(tasks) > 1:
        raise SteelyardError(f"{source.name} holds one cell's circuits: name one task and model.")
    named = verification.named_cell(source.name, models)
    task = next(iter(tasks), named.task if named else None)
    model = next(iter(models), named.model if named else None)
    return verification.one_cell(source, cell_for(source.name, task, model))


def _restrict(
    layout: CellFolders, models: Mapping[str, str], tasks: list[str], name: str
) -> CellFolders:
    """Keep only the cells that were asked for, and only their problems."""
    if not models and not tasks:
        return layout
    entries = [
        entry
        for entry in layout.entries
        if entry.cell.model in (models or [entry.cell.model])
        and entry.cell.task in (tasks or [entry.cell.task])
    ]
    present = {part for entry in entries for part in entry.cell}
    if absent := [wanted for wanted in (*models, *tasks) if wanted not in present]:
        if not layout.entries:
            refuse(name, layout.problems)
        held = ", ".join(map(str, in_order(entry.cell for entry in layout.entries)))
        raise SteelyardError(
            f"{name} has no cell for {', '.join(absent)} among those asked for. It holds {held}. "
            "To load a cell's model from elsewhere, write --model LABEL=SOURCE, as in gpt2=FOLDER."
        )
    kept = {str(entry.folder) for entry in entries}
    problems = [problem for problem in layout.problems if problem.file in kept]
    # A folder whose name tells no cell may be one that was meant.
    named = {str(entry.folder) for entry in layout.entries}
    unread = [f"Not read. {problem}" for problem in layout.problems if problem.file not in named]
    return CellFolders(entries, problems, [*layout.warnings, *unread])
