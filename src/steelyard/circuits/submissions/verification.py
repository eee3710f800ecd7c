"""Finds every problem of a submission, without any model's weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from steelyard.circuits.cells import (
    SHAPES,
    in_order,
    is_mibs,
    read_cells,
    read_models,
    spell_models,
    split_names,
)
from steelyard.circuits.circuit import SCORE_ONE, Circuit
from steelyard.circuits.files import MAX_MB, OtherShapeError, largest_size, read_circuit
from steelyard.circuits.graph import Graph
from steelyard.circuits.options import LEVELS, Level, VerifyOptions
from steelyard.circuits.results import CircuitVerdict, SubmittedCircuit, SubmittedCircuits
from steelyard.circuits.scoring import SIZES, percent
from steelyard.circuits.submissions import layout as folders
from steelyard.circuits.submissions.layout import N_MEMBERS, CellFolder, CellFolders
from steelyard.core.board import Problem
from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath
from steelyard.core.options import accepts
from steelyard.core.progress import track
from steelyard.core.result import Provenance
from steelyard.core.sources import Source
from steelyard.tasks.submissions import verdict_details

MAX_TOTAL_GB = 32


@dataclass
class CellContents:
    """What reading one cell's files showed."""

    entry: CellFolder
    graph: Graph
    """The graph of the cell's model."""
    paths: list[Path] = field(default_factory=list)
    """The files on this machine."""
    level: Level | None = None
    has_width: bool = True
    """Whether every file gives `d_model`, which MIB's back end needs."""
    problems: list[Problem] = field(default_factory=list)


@dataclass(frozen=True)
class SubmissionContents:
    """A submission's valid cells, in the order of the paper's columns, and its problems."""

    source: Source
    valid: list[CellContents]
    problems: list[Problem]
    level: Level | None

    def describe(self) -> SubmittedCircuits:
        """Describe the submission for a Result's details."""
        circuits: list[SubmittedCircuit] = [
            {
                "task": entry.cell.task,
                "model": entry.cell.model,
                "folder": str(entry.folder),
                "form": entry.form,
                "objectives": list(entry.objectives),
                "files": [file.name for file in entry.files],
            }
            for entry in (item.entry for item in self.valid)
        ]
        name, commit = self.source.name, self.source.commit
        return {"source": name, "commit": commit, "level": self.level, "circuits": circuits}


@accepts(VerifyOptions)
def verify_submission(
    source: StrPath, *, options: VerifyOptions, progress: bool = True
) -> CircuitVerdict:
    """Check a submission against the leaderboard's rules, and list all that is wrong with it.

    Nothing is raised for the problems: they are in `details["problems"]`, and the Result's `check`
    turns them into an error. `source` is a folder, a hub repository's id, or the address of a
    folder in one.
    """
    cells, stand_ins = split_names(options.cells), read_models(options.model)
    offered, models = read_cells(cells)
    opened, models = folders.open_source(source), models | stand_ins
    layout = folders.read_layout(opened, models, offered)
    if folders.is_one_cell(opened, models) and (cell := folders.named_cell(opened.name, models)):
        layout = folders.one_cell(opened, cell)
    found = examine(opened, layout, graphs_of(models), options.level, progress)
    valid = [item.entry.cell for item in found.valid]
    short = folders.coverage(valid, offered, options.min_tasks, options.min_models)
    notes = [*layout.warnings, *(() if offered else _back_end_warnings(layout, found.valid))]
    usual = {name: None for name in ("min_tasks", "min_models") if not options.is_changed(name)}
    command = options.repeat(
        ["verify", opened.name], model=spell_models(stand_ins), cells=cells, **usual
    )
    return CircuitVerdict(
        scores={},
        details={
            "submission": found.describe(),
            **verdict_details([*found.problems, *short], notes),
        },
        provenance=Provenance(settings={"level": found.level}, command=command),
    )


def _back_end_warnings(layout: CellFolders, valid: Sequence[CellContents]) -> Iterator[str]:
    yield from folders.back_end_warnings(layout.entries)
    for item in valid:
        # MIB's JSON readers give all the heads of a layer the neurons of the last one.
        if item.level == "neuron" and any(f.suffix.lower() == ".json" for f in item.entry.files):
            yield (
                f"MIB's back end misreads the neurons in JSON files, as in {item.entry.folder}. "
                "`steelyard circuits export` writes them as .pt."
            )
        if not item.has_width:
            yield (
                f"MIB's back end needs 'd_model' in the 'cfg', which {item.entry.folder} lacks. "
                "`steelyard circuits export` adds it."
            )


def examine(
    source: Source,
    layout: CellFolders,
    graphs: Mapping[str, Graph],
    level: Level | None,
    progress: bool,
) -> SubmissionContents:
    """Read the files of each cell folder. `level` is the declared level, if there is one."""
    sizes = [sum(source.entries[file] or 0 for file in entry.files) for entry in layout.entries]
    if sum(sizes) > MAX_TOTAL_GB * 2**30:
        raise SteelyardError(
            f"The circuit files of {source.name} take {sum(sizes) / 2**30:,.0f} GB, past the "
            f"limit of {MAX_TOTAL_GB} GB."
        )
    read = []
    with track("Reading circuits", sum(sizes), show=progress) as advance:
        for entry, size in zip(layout.entries, sizes, strict=True):
            read.append(_read_contents(source, entry, graphs.get(entry.cell.model), level))
            advance(size)

    problems = [*layout.problems, *(problem for item in read for problem in item.problems)]
    broken = {problem.file for problem in problems if not problem.rule}
    valid = [item for item in read if not item.problems and str(item.entry.folder) not in broken]
    order = in_order(item.entry.cell for item in valid)
    valid.sort(key=lambda item: order.index(item.entry.cell))
    # Flags give the same circuit at any level, so only scores tell it.
    scored = [item for item in valid if item.entry.form == "scores"]
    problems += _other_levels(scored)
    return SubmissionContents(
        source, valid, problems, next((item.level for item in scored or valid), level)
    )


def graphs_of(models: Mapping[str, str], revision: str | None = None) -> dict[str, Graph]:
    """Read from their configs the graphs of the models that are not MIB's."""
    others = {label: name for label, name in models.items() if not is_mibs(label, name)}
    if not others:
        return {}
    from steelyard.models.loading import ModelSpec  # transformers takes seconds to import

    return {
        label: Graph.from_config(ModelSpec(name, revision).check())
        for label, name in others.items()
    }


def _other_levels(scored: Sequence[CellContents]) -> Iterator[Problem]:
    for item in scored:
        if item.level != scored[0].level:
            yield Problem(
                str(item.entry.files[0]),
                f"{scored[0].level} scores, as in {scored[0].entry.folder}, since a submission "
                "has one level (declare it with --level)",
                f"{item.level} scores",
                rule=True,
            )


def _read_contents(
    source: Source, entry: CellFolder, graph: Graph | None, level: Level | None
) -> CellContents:
    """Check that a cell's files fit its model and its budgets. MIB's models need no `graph`."""
    contents = CellContents(entry, graph or Graph(*SHAPES[entry.cell.model]))
    counts: dict[PurePosixPath, float] = {}
    levels: list[Level] = []
    for file in entry.files:  # one at a time, since a Llama's takes a gigabyte to parse
        circuit = _load(source, file, contents)
        if circuit is None:
            continue
        contents.has_width &= circuit.graph.d_model > 0
        levels.append(level or circuit.level)
        n_edges = circuit.graph.n_edges
        if entry.form == "members":
            counts[file] = circuit.members(level).weighted_edges
        elif not circuit.has_ranking(levels[-1]):
            contents.problems.append(_unranked(file, circuit, level))
        elif circuit.is_cut:
            found = (
                f"one circuit, cut to {circuit.members().weighted_edges:,.0f} edges. {SCORE_ONE}"
            )
            expected = "a whole ranking, or nine files of flags"
            contents.problems.append(Problem(str(file), expected, found.rstrip(".")))
    if counts:
        contents.problems += _over_budget(counts, n_edges)
        if len(counts) == N_MEMBERS and not any(counts.values()):
            expected = "circuits that flag what they keep with `in_graph`"
            contents.problems.append(Problem(str(entry.folder), expected, "nine empty ones"))
    contents.level = max(levels, key=LEVELS.index, default=None)
    return contents


def _load(source: Source, file: PurePosixPath, contents: CellContents) -> Circuit | None:
    size, graph, model = source.entries[file] or 0, contents.graph, contents.entry.cell.model
    if size > (limit := largest_size(graph)):
        expected = f"at most {limit // 2**20:,} MB"
        found = f"{size / 2**20:,.0f} MB"
        if limit < MAX_MB * 2**20:
            expected += f", which is more than any circuit of {model} can need"
    elif size == 0:
        expected, found = "a circuit", "an empty file or a broken link"
    else:
        expected, path = "a circuit", source.fetch(file)
        try:
            circuit = read_circuit(path, graph)
        except OtherShapeError as error:
            expected, found = f"the shape of {model} ({graph})", str(error)
        except SteelyardError as error:
            reason = str(error).removeprefix(f"{path}: ").replace(str(path), str(file))
            found = f"a file that cannot be read. {reason.rstrip('.')}"
            if size < 1024 and _is_lfs_pointer(path):
                found = "a Git LFS pointer. Run `git lfs pull`"
        else:
            contents.paths.append(path)
            return circuit
    contents.problems.append(Problem(str(file), expected, found))
    return None


def _is_lfs_pointer(path: Path) -> bool:
    try:
        return path.read_bytes().startswith(b"version https://git-lfs")
    except OSError:
        return False


def _unranked(file: PurePosixPath, circuit: Circuit, declared: Level | None) -> Problem:
    if ranked := [level for level in LEVELS if circuit.has_ranking(level)]:
        return Problem(str(file), f"{declared} scores, as declared", f"only {ranked[0]} scores")
    found = "membership flags alone" if circuit.members().edges.any() else "no scores that differ"
    return Problem(str(file), "scores to rank by, or nine files of flags", found)


def _over_budget(counts: Mapping[PurePosixPath, float], n_edges: int) -> Iterator[Problem]:
    # With files missing, the rest get the largest budgets, so that no excess is a false alarm.
    sizes = SIZES[N_MEMBERS - len(counts) : N_MEMBERS]
    for file, size in zip(sorted(counts, key=counts.__getitem__), sizes, strict=True):
        if counts[file] > size * n_edges:
            yield Problem(
                str(file),
                f"at most {int(size * n_edges):,} edges, the budget of its place in order of size "
                f"({percent(size)} of {n_edges:,})",
                f"{round(counts[file], 2):,}",
            )
