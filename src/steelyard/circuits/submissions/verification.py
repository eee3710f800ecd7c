"""Every problem of a submission, found without any model's weights."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from steelyard.circuits.cells import (
    Cell,
    Names,
    in_order,
    is_own,
    last_name,
    read_cell,
    read_cells,
    read_models,
    spell_models,
    split_names,
)
from steelyard.circuits.graph import Graph
from steelyard.circuits.grid.results import command
from steelyard.circuits.levels import Level, choose_level
from steelyard.circuits.submissions import layout as folders
from steelyard.circuits.submissions.contents import Contents, read_contents
from steelyard.circuits.submissions.layout import Entry, Layout
from steelyard.circuits.submissions.sources import open_source
from steelyard.core.board import Problem, refuse
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.files import StrPath
from steelyard.core.progress import track
from steelyard.core.result import Provenance, Result
from steelyard.core.sources import Source

MAX_TOTAL_GB = 32


@dataclass(frozen=True)
class Findings:
    valid: list[Contents]
    """In the order of the paper's columns."""
    problems: list[Problem]
    level: Level | None


def verify_submission(
    source: StrPath,
    *,
    level: str | None = None,
    model: Names = (),
    cells: Names = (),
    min_tasks: int = 2,
    min_models: int = 2,
    progress: bool = True,
) -> Result:
    """Check a submission against the leaderboard's rules, and list all that is wrong with it.

    `details["valid"]` is the verdict and `details["problems"]` the list; nothing is raised for
    them. `check_valid` turns them into an error.

    Args:
        source: a folder, a hub repository's id, or the address of a folder in one.
        level: the declared level; by default that of the files.
        model: `LABEL=SOURCE` items, which hold a model's cells to another model's shape.
        cells: `TASK/MODEL` items that a server offers, in place of MIB's cells.
        min_tasks, min_models: how many of each the valid cells must cover.
    """
    declared = None if level is None else choose_level(level)
    offered, models = read_cells(cells)
    opened, models = open_source(source), models | read_models(model)
    layout = folders.read_layout(opened, models, offered)
    if folders.is_one_cell(opened, models) and (cell := named_cell(opened.name, models)):
        layout = folders.one_cell(opened, cell)
    found = examine(opened, layout, layout.entries, graphs_of(models), declared, progress)
    valid = [item.entry.cell for item in found.valid]
    problems = [*found.problems, *folders.coverage(valid, offered, min_tasks, min_models)]
    notes = [*layout.warnings, *(() if offered else folders.back_end_warnings(layout.entries))]
    notes += [
        f"MIB's back end misreads the neurons in JSON files, as in {item.entry.folder}. "
        "`steelyard circuits export` writes them as .pt."
        for item in found.valid
        if item.has_neurons_in_json and not offered
    ]
    notes += [
        f"MIB's back end needs 'd_model' in the 'cfg', which {item.entry.folder} lacks. "
        "`steelyard circuits export` adds it."
        for item in found.valid
        if not item.has_width and not offered
    ]
    flags: dict[str, Any] = {
        "level": declared,
        "model": spell_models(read_models(model)),
        "cells": split_names(cells),
    }
    flags |= {
        name: n for name, n in (("min_tasks", min_tasks), ("min_models", min_models)) if n != 2
    }
    return Result(
        benchmark="circuits",
        scores={},
        details={
            "submission": describe(opened, found),
            "valid": not problems,
            "problems": [asdict(problem) for problem in problems],
            "warnings": [warn(text) for text in notes],
        },
        provenance=Provenance(
            settings={"level": found.level}, command=command(["verify", opened.name], flags)
        ),
    )


def check_valid(result: Result) -> None:
    """Raise one error that lists the problems in a Result of `verify_submission`, if it has any."""
    problems = [Problem(**record) for record in result.details["problems"]]
    refuse(result.details["submission"]["source"], problems)


def examine(
    source: Source,
    layout: Layout,
    entries: Sequence[Entry],
    graphs: Mapping[str, Graph],
    level: Level | None,
    progress: bool,
) -> Findings:
    """Read the files of these entries of the layout."""
    sizes = [sum(source.entries[file] or 0 for file in entry.files) for entry in entries]
    if sum(sizes) > MAX_TOTAL_GB * 2**30:
        raise SteelyardError(
            f"The circuit files of {source.name} take {sum(sizes) / 2**30:,.0f} GB, past the "
            f"limit of {MAX_TOTAL_GB} GB."
        )
    read = []
    with track("Reading circuits", sum(sizes), show=progress) as advance:
        for entry, size in zip(entries, sizes, strict=True):
            read.append(read_contents(source, entry, graphs.get(entry.cell.model), level))
            advance(size)

    problems = [*layout.problems, *(problem for item in read for problem in item.problems)]
    broken = {problem.file for problem in problems if not problem.rule}
    valid = [item for item in read if not item.problems and str(item.entry.folder) not in broken]
    order = in_order(item.entry.cell for item in valid)
    valid.sort(key=lambda item: order.index(item.entry.cell))
    # Flags give the same circuit at any level, so only scores tell it.
    scored = [item for item in valid if item.entry.form == "scores"]
    problems += _other_levels(scored)
    return Findings(valid, problems, next((item.level for item in scored or valid), level))


def graphs_of(models: Mapping[str, str], revision: str | None = None) -> dict[str, Graph]:
    """From their configs, the graphs of the models that are not the track's own."""
    others = {label: name for label, name in models.items() if not is_own(label, name)}
    if not others:
        return {}
    from steelyard.models.loading import ModelSpec  # transformers takes seconds to import

    return {
        label: Graph.from_config(ModelSpec(name, revision).check())
        for label, name in others.items()
    }


def named_cell(path: str, models: Collection[str]) -> Cell | None:
    """The cell that a file or a folder is itself named for."""
    try:
        return read_cell(last_name(path), models)
    except SteelyardError:
        return None


def describe(source: Source, found: Findings) -> dict[str, Any]:
    circuits = [
        {
            **item.entry.cell._asdict(),
            "folder": str(item.entry.folder),
            "form": item.entry.form,
            "objectives": list(item.entry.objectives),
            "files": [file.name for file in item.entry.files],
        }
        for item in found.valid
    ]
    return {
        "source": source.name,
        "commit": source.commit,
        "level": found.level,
        "circuits": circuits,
    }


def _other_levels(scored: Sequence[Contents]) -> Iterator[Problem]:
    for item in scored:
        if item.level != scored[0].level:
            yield Problem(
                str(item.entry.files[0]),
                f"{scored[0].level} scores, as in {scored[0].entry.folder}, since a submission "
                "has one level (declare it with --level)",
                f"{item.level} scores",
                rule=True,
            )
