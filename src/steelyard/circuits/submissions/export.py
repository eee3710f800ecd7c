"""Writing circuits as a folder that MIB's leaderboard accepts."""

import os
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import torch

from steelyard.circuits import cells
from steelyard.circuits.cells import OBJECTIVE_FOLDERS, OBJECTIVES, Cell, Names
from steelyard.circuits.circuit import ORDERINGS, Circuit, Subgraph, cut, n_scored, prune
from steelyard.circuits.files import load_circuit, save_circuit
from steelyard.circuits.graph import Graph
from steelyard.circuits.grid.results import command
from steelyard.circuits.levels import Level, choose_level
from steelyard.circuits.scoring import SIZES, budgets
from steelyard.circuits.submissions import layout as folders
from steelyard.circuits.submissions.contents import Contents
from steelyard.circuits.submissions.layout import N_MEMBERS, Layout
from steelyard.circuits.submissions.sources import is_submission, open_source
from steelyard.circuits.submissions.verification import (
    examine,
    graphs_of,
    named_cell,
    verify_submission,
)
from steelyard.core.board import Problem, refuse
from steelyard.core.errors import SteelyardError, choose, warn
from steelyard.core.files import StrPath, as_path, check_name, check_vacant, drafting, make_folder
from steelyard.core.result import Result
from steelyard.core.sources import Source


@dataclass(frozen=True)
class _Options:
    form: str | None
    objective: str | None
    selection: str
    format: str
    level: Level | None


def export_submission(
    sources: Names,
    out: StrPath,
    *,
    form: str | None = None,
    objective: str | None = None,
    selection: str = "top-n",
    format: str = "pt",
    level: str | None = None,
    model: Names = (),
    partial: bool = False,
    progress: bool = True,
) -> Result:
    """Write a submission, whole or not at all, and give the Result of verifying it.

    Args:
        sources: a run's method folder or any submission; or a cell's file or folder, named for its
            cell or given as `ioi_gpt2=PATH`.
        out: a folder that is empty or not there yet.
        form: `scores`, or `members` to cut scores into nine circuits; by default as they are.
        objective: `cpr` or `cmd` writes only the circuits for that score, with no `abs` folders.
            By default scores are cut twice: by sign for CPR, and by magnitude for CMD.
        format: `pt` or `json`.
        model: `LABEL=SOURCE` items, as for `verify_submission`.
        partial: write it even if it has fewer than two tasks or two models.
    """
    options = _Options(
        None if form is None else choose("form", form, ("scores", "members")),
        None if objective is None else choose("objective", objective, OBJECTIVES),
        choose("selection", selection, ORDERINGS),
        choose("format", format, ("pt", "json")),
        None if level is None else choose_level(level),
    )
    check_vacant(out)
    check_name(out, "a folder")
    models = cells.read_models(model)
    names = cells.as_names(sources)
    items = _read(names, models, options, progress)
    if not partial and (short := list(folders.coverage([item.entry.cell for item in items]))):
        refuse("Unless you pass --partial, the submission", short)
    if options.format == "json" and any(item.level == "neuron" for item in items):
        raise SteelyardError("MIB's back end misreads the neurons in JSON files. Use --format pt.")

    with drafting(out) as draft:
        for item in items:
            for path, circuit in _files(item, options):
                make_folder((draft / path).parent)
                save_circuit(circuit, draft / path)
        result = verify_submission(draft, level=level, model=model, progress=progress)
        problems = [Problem(**record) for record in result.details["problems"]]
        refuse("The submission", [p for p in problems if not (partial and p.file == ".")])
    result.details["submission"]["source"] = os.fspath(out)
    result.details["warnings"] += [warn(f"Not yet valid. {problem}") for problem in problems]
    flags = {"out": out, **vars(options), "model": cells.spell_models(models), "partial": partial}
    result.provenance.command = command(["export", *names], flags)
    return result


def _read(
    names: Sequence[str], models: dict[str, str], options: _Options, progress: bool
) -> list[Contents]:
    items: list[Contents] = []
    problems: list[Problem] = []
    graphs = graphs_of(models)
    wanted = {options.objective} if options.objective else set(OBJECTIVES)
    for name in names:
        source, layout = _open(name, models)
        entries = [entry for entry in layout.entries if wanted.intersection(entry.objectives)]
        for text in layout.warnings:
            warn(text)
        for cell in cells.in_order(e.cell for e in entries if not e.cell.on_leaderboard):
            warn(f"{cell} is left out: the leaderboard has no such cell.")
        entries = [entry for entry in entries if entry.cell.on_leaderboard]
        found = examine(source, layout, entries, graphs, options.level, progress)
        problems += [
            Problem(str(PurePosixPath(source.name, problem.file)), problem.expected, problem.found)
            for problem in found.problems
            if not problem.rule
        ]
        for item in found.valid:
            entry = item.entry
            if any(entry.clashes(other.entry) for other in items):
                problems.append(Problem(name, f"one source for {entry.cell}", "a second"))
            if (options.form, entry.form) == ("scores", "members"):
                problems.append(Problem(name, f"scores for {entry.cell}", "nine files of flags"))
            items.append(item)
    refuse("The input", problems)
    if not items:
        raise SteelyardError("There is no circuit for a cell of the leaderboard to export.")
    return items


def _open(name: str, models: Collection[str]) -> tuple[Source, Layout]:
    label, sign, place = name.partition("=")
    if not sign or os.path.lexists(as_path(name)):
        label, place = "", name
    if is_submission(place):
        source = open_source(place)
        if not label and not folders.is_one_cell(source, models):
            return source, folders.read_layout(source, models)
        hints = [place]
    else:
        path = as_path(place)
        if not path.is_file():
            raise SteelyardError(f"There is no file or folder {place!r}.")
        entries = {PurePosixPath(path.name): path.stat().st_size}
        source = Source(str(path.parent), entries, path.parent.joinpath)
        hints = [place, str(path.parent)]
    named: Iterator[Cell | None] = (
        named_cell(hint, models) for hint in ([label] if label else hints)
    )
    if cell := next(filter(None, named), None):
        return source, folders.one_cell(source, cell)
    raise SteelyardError(
        f"{name} does not name one task and one model. Give it as CELL=PATH, as in "
        f"ioi_gpt2={place}."
    )


def _files(item: Contents, options: _Options) -> Iterator[tuple[Path, Circuit]]:
    entry, level = item.entry, item.level or "edge"
    cutting = (entry.form, options.form) == ("scores", "members")
    # The objective that each copy is ranked for, and the folder above it.
    if options.objective:
        copies = {options.objective: ""}
    elif entry.objectives != OBJECTIVES or cutting:
        copies = {name: OBJECTIVE_FOLDERS[name] for name in entry.objectives}
    else:
        copies = {"cpr": ""}
    first = load_circuit(item.paths[0])
    for objective, parent in copies.items():
        folder = Path(parent, entry.cell.folder)
        if entry.form == "scores" and not cutting:
            # Scores of one level alone: MIB applies any neuron flags whatever the declared level.
            bare = Circuit.at_level(item.graph, level, first.scores_at(level))
            name = f"importances.{options.format}"
            yield folder / name, replace(bare, found_with=first.found_with)
            continue
        if cutting:
            cuts = _cut(first, level, objective, options.selection)
            nine = [_flags_only(item.graph, members, first) for members in cuts]
        else:
            loaded = map(load_circuit, item.paths)
            nine = [_flags_only(item.graph, c.members(options.level), c) for c in loaded]
            nine.sort(key=lambda circuit: circuit.members().weighted_edges)
        for number, (size, circuit) in enumerate(zip(SIZES, nine, strict=False), 1):
            name = f"circuit-{number}-{100 * size:g}pct.{options.format}"
            yield folder / name, circuit


def _cut(circuit: Circuit, level: Level, objective: str, selection: str) -> Iterator[Subgraph]:
    """The nine circuits that `evaluate` would run, each made smaller if it is over its budget."""
    graph, scores = circuit.graph, circuit.scores_at(level)
    scores = scores.abs() if objective == "cmd" else scores
    counts = budgets(n_scored(graph, level, scores))[:N_MEMBERS]

    def take(ns: Sequence[int]) -> list[Subgraph]:
        kept = cut(graph, level, scores, ns, selection)
        return [Subgraph.of(prune(graph, each.edges), each.neurons) for each in kept]

    for size, n, members in zip(SIZES, counts, take(counts), strict=False):
        # A share of the nodes or the neurons can carry more than that share of the edges.
        if members.weighted_edges > (budget := size * graph.n_edges):
            fitting = bisect_right(range(n), budget, key=lambda k: take([k])[0].weighted_edges)
            if fitting == 0:
                raise SteelyardError(
                    f"{circuit.path}: the {level}s without a score, which every circuit keeps, "
                    f"are alone past the budget of {int(budget):,} edges."
                )
            (members,) = take([fitting - 1])
        yield members


def _flags_only(graph: Graph, members: Subgraph, origin: Circuit) -> Circuit:
    extras = {} if members.neurons is None else {"neurons_in_graph": members.neurons}
    return Circuit(
        graph, torch.zeros(graph.shape), members.edges, extras=extras, found_with=origin.found_with
    )
