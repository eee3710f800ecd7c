"""Scoring a submission, cell by cell."""

from collections.abc import Collection, Mapping
from typing import Any

from steelyard.circuits.cells import (
    Names,
    cell_for,
    in_order,
    read_models,
    spell_models,
    split_names,
)
from steelyard.circuits.grid import results
from steelyard.circuits.grid.inputs import PinnedModel, PinnedPairs, ablation_files
from steelyard.circuits.grid.units import Settings, Site, scoring_unit
from steelyard.circuits.levels import choose_level
from steelyard.circuits.submissions import layout as folders
from steelyard.circuits.submissions.layout import Layout
from steelyard.circuits.submissions.sources import open_source
from steelyard.circuits.submissions.verification import describe, examine, graphs_of, named_cell
from steelyard.core.board import refuse
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.executor import Executor, using
from steelyard.core.files import StrPath
from steelyard.core.result import Result
from steelyard.core.sources import Source
from steelyard.core.units import cell_store, run_units
from steelyard.tasks.loading import choose_task


def evaluate_submission(
    source: StrPath,
    *,
    model: Names | None = None,
    task: Names | None = None,
    labels: Collection[str] = (),
    revision: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    data: StrPath = "official",
    split: str = "validation",
    limit: int | None = None,
    counterfactual: str | None = None,
    verbatim: bool = False,
    level: str | None = None,
    ablation: str = "patching",
    ablation_file: StrPath | None = None,
    metric: str = "logit-difference",
    selection: str = "top-n",
    seed: int = 0,
    batch_size: int | None = None,
    protocol: str = "corrected",
    executor: Executor | None = None,
    progress: bool = True,
) -> Result:
    """Score each cell of a submission, as `<task>/<model>/cpr` and `/cmd`.

    One cell's folder, with its files at the top, gives the Result of `evaluate` instead. Problems
    in the files raise one error, before any weights are loaded. A cell that fails later is listed
    in `details["failures"]`, and `check_finished` raises for it. Other options are `evaluate`'s.

    Args:
        source: a folder, a hub repository's id, or the address of a folder in one.
        model: only these models. `LABEL=SOURCE` loads one from a folder or from another hub id.
        task: only these tasks.
        labels: of further models that have folders here, which are then passed over.
        data: as for `tasks.load`. A folder may hold a folder for each task.
    """
    declared = None if level is None else choose_level(level)
    settings = Settings(declared, ablation, metric, selection, seed, protocol, batch_size, progress)
    settings = settings.checked()
    models = read_models(model or ())
    tasks = [choose_task(name) for name in split_names(task or ())]
    opened = open_source(source)
    known = [*models, *labels]
    alone = folders.is_one_cell(opened, known)
    layout = _own_cell(opened, models, tasks) if alone else folders.read_layout(opened, known)
    layout = _restrict(layout, models, tasks, opened.name)
    sources = {entry.cell.model: entry.cell.model for entry in layout.entries} | models
    if revision is not None and len(sources) > 1:
        raise SteelyardError("--revision is that of one model. Choose the model with --model.")
    found = examine(opened, layout, layout.entries, graphs_of(models, revision), declared, progress)
    refuse(opened.name, [problem for problem in found.problems if not problem.rule])

    ranked = {item.level for item in found.valid if item.entry.form == "scores"}
    if settings.selection != "top-n" and ranked - {"edge"}:
        raise SteelyardError(f"The {settings.selection} selection takes only scores of edges.")

    cells = in_order(item.entry.cell for item in found.valid)
    broken = [*found.problems, *(() if alone or models or tasks else folders.coverage(cells))]
    notes = [*layout.warnings, *(f"Not valid for the leaderboard. {rule}" for rule in broken)]
    notes = [warn(text) for text in (*notes, *folders.meant_for_one(opened.name))]
    vectors = ablation_files(ablation_file, cells, needed=settings.ablation == "optimal")
    pinned = {
        label: PinnedModel.of(name, revision, device, dtype) for label, name in sources.items()
    }
    rows = {"split": split, "limit": limit, "counterfactual": counterfactual, "verbatim": verbatim}
    names = dict.fromkeys(cell.task for cell in cells)
    pairs = {name: PinnedPairs.load(name, data, **rows) for name in names}

    items = sorted(found.valid, key=lambda item: item.entry.cell.model)
    work = []
    for item in items:
        cell, objectives = item.entry.cell, item.entry.objectives
        site = Site(cell, pinned[cell.model], pairs[cell.task], vectors[cell])
        work.append(scoring_unit(str(cell), objectives, site, item.paths, settings, curves=alone))
    sheet = results.Sheet()
    with using(executor) as running, cell_store() as store:
        for outcome in run_units(work, store, running, progress=progress):
            entry = items[outcome.index].entry
            sheet.enter(None, entry.cell, entry.objectives, outcome)
        if not sheet.failures:
            store.forget(work)

    flags: dict[str, Any] = {
        "model": spell_models(models),
        "task": tasks,
        "revision": revision,
        "data": data,
        **rows,
        **settings.without("progress"),
        "ablation_file": ablation_file,
        "dtype": dtype,
        "device": device,
    }
    command = results.command(["evaluate", opened.name], flags)
    result = sheet.only(notes, command) if alone else sheet.result([None], cells, notes, command)
    result.details["submission"] = describe(opened, found)
    return result


def _own_cell(source: Source, models: Mapping[str, str], tasks: list[str]) -> Layout:
    if len(models) > 1 or len(tasks) > 1:
        raise SteelyardError(f"{source.name} holds one cell's circuits: name one task and model.")
    named = named_cell(source.name, models)
    task = next(iter(tasks), named.task if named else None)
    model = next(iter(models), named.model if named else None)
    return folders.one_cell(source, cell_for(source.name, task, model))


def _restrict(layout: Layout, models: Mapping[str, str], tasks: list[str], name: str) -> Layout:
    """Only the cells that were asked for, and only their problems."""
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
    return Layout(entries, problems, [*layout.warnings, *unread])
