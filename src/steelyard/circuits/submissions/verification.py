"""Finds every problem of a submission, first from its names and then from its files' contents."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from steelyard.circuits.cells import (
    INTERPBENCH,
    OBJECTIVES,
    SHAPES,
    TRACK,
    Cell,
    in_order,
    is_mibs,
    last_name,
    names_another,
    read_cell,
    read_cells,
    read_models,
    spell_models,
    split_names,
)
from steelyard.circuits.circuit import SCORE_ONE, Circuit
from steelyard.circuits.files import MAX_MB, OtherShapeError, largest_size, read_circuit
from steelyard.circuits.graph import Graph
from steelyard.circuits.options import LEVELS, Level, VerifyOptions
from steelyard.circuits.records import SubmittedCircuit, SubmittedCircuits
from steelyard.circuits.results import CircuitVerdict
from steelyard.circuits.scoring import SIZES, percent
from steelyard.core import hosting
from steelyard.core.board import Problem
from steelyard.core.downloads import Source, list_source, names_repository
from steelyard.core.errors import SteelyardError, count
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.options import accepts
from steelyard.core.progress import track
from steelyard.core.result import Provenance
from steelyard.tasks.mib import verdict_details

MAX_TOTAL_GB = 32
N_MEMBERS = 9
TOP = PurePosixPath()


def is_circuit_file(path: Path | PurePosixPath) -> bool:
    """Tell whether a file's name is that of a circuit."""
    return path.suffix.lower() in (".json", ".pt")


def open_source(source: StrPath, *, or_file: bool = False) -> Source:
    """List the files of a folder or of a hub repository, or with `or_file` a lone circuit file."""
    if or_file and is_circuit_file(path := as_path(source)) and path.is_file():
        entries = {PurePosixPath(path.name): path.stat().st_size}
        return Source(os.fspath(source), entries, path.parent.joinpath)
    return list_source(source, is_circuit_file)


def is_submission(source: StrPath) -> bool:
    """Tell whether this names a folder or a hub repository, rather than one circuit file."""
    name, path = os.fspath(source), as_path(source)
    if os.path.lexists(path):
        return is_folder(path)
    return names_repository(name, is_circuit_file)


def named_cell(path: str, models: Collection[str]) -> Cell | None:
    """Give the cell that a file or a folder is named for, if any."""
    try:
        return read_cell(last_name(path), models)
    except SteelyardError:
        return None


@dataclass(frozen=True)
class CellFolder:
    """One cell's folder, its circuit files, and the scores that they are meant for."""

    cell: Cell
    folder: PurePosixPath
    files: Sequence[PurePosixPath]
    objectives: tuple[str, ...] = OBJECTIVES

    @property
    def form(self) -> str:
        return "scores" if len(self.files) == 1 else "members"

    def clashes(self, other: "CellFolder") -> bool:
        return self.cell == other.cell and not set(self.objectives).isdisjoint(other.objectives)


@dataclass
class CellFolders:
    """The cell folders of a submission, with what is wrong or odd about them."""

    entries: list[CellFolder] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(
        self,
        cell: Cell,
        folder: PurePosixPath,
        files: Sequence[PurePosixPath],
        objectives: tuple[str, ...] = OBJECTIVES,
    ) -> None:
        """Add one cell's folder, and note a wrong number of files or a second folder for it."""
        if len(files) > N_MEMBERS:
            unused = ", ".join(file.name for file in files[N_MEMBERS:][:5])
            self.warnings.append(
                f"{'The folder' if folder == TOP else folder} has {len(files)} circuit files. The "
                f"first nine in name order are used, and not {unused}"
                f"{'...' if len(files) > N_MEMBERS + 5 else '.'}"
            )
        elif len(files) not in (1, N_MEMBERS):
            expected = "one file of scores or nine of membership flags, each .json or .pt"
            names = f" ({', '.join(file.name for file in files)})" if files else ""
            self.problems.append(Problem(str(folder), expected, count(len(files), "file") + names))
        entry = CellFolder(cell, folder, files[:N_MEMBERS], objectives)
        if other := next(filter(entry.clashes, self.entries), None):
            found = f"a second, beside {other.folder}"
            self.problems.append(Problem(str(folder), f"one folder for {cell}", found))
        self.entries.append(entry)


def _circuit_files(source: Source) -> dict[PurePosixPath, list[PurePosixPath]]:
    """List the circuit files of every folder, in name order."""
    folders: dict[PurePosixPath, list[PurePosixPath]] = {TOP: []}
    for path, size in sorted(source.entries.items()):
        if size is None:
            folders[path] = []
        elif is_circuit_file(path):
            folders[path.parent].append(path)
    return folders


def is_one_cell(source: Source, models: Collection[str] = ()) -> bool:
    """Tell whether the circuit files are at the top, with no cell's folder below."""
    return bool(_circuit_files(source)[TOP]) and not read_layout(source, models).entries


def one_cell(source: Source, cell: Cell) -> CellFolders:
    """Take the files at the top as this cell's."""
    layout = CellFolders()
    layout.add(cell, TOP, _circuit_files(source)[TOP])
    return layout


def read_layout(
    source: Source, models: Collection[str] = (), offered: Collection[Cell] = ()
) -> CellFolders:
    """Find the cell folders. `offered` are a server's cells, in place of the track's."""
    layout, folders = CellFolders(), _circuit_files(source)
    if cell := _only_cell(folders, models, offered):
        for folder in filter(folders.get, folders):
            layout.add(cell, folder, folders[folder], _objectives(folder))
        layout.warnings += _half_cells(layout.entries)
        return layout
    loose = folders.pop(TOP)
    example = ", ".join(cell.folder for cell in offered) or "ioi_gpt2"
    parents = {parent for folder, files in folders.items() if files for parent in folder.parents}
    for folder, files in folders.items():
        if files:
            try:
                layout.add(read_cell(folder.name, models), folder, files, _objectives(folder))
            except SteelyardError as error:
                expected = f"a folder named for one task and one model, such as {example}"
                layout.problems.append(Problem(str(folder), expected, str(error)))
        elif folder not in parents:
            with suppress(SteelyardError):  # an empty folder matters only if it names a cell
                layout.add(read_cell(folder.name, models), folder, files, _objectives(folder))

    if not layout.entries:
        found = f"{count(len(loose), 'circuit file')} at the top" if loose else "none"
        expected = f"a folder of circuits for each task and model, such as {example}"
        layout.problems.append(Problem(str(TOP), expected, found))
    elif loose:
        names = ", ".join(file.name for file in loose[:5])
        layout.warnings.append(f"Files outside the cells' folders are not read: {names}.")
    layout.problems += _outside(layout.entries, offered)
    layout.warnings += _half_cells(layout.entries)
    return layout


def _only_cell(
    folders: Mapping[PurePosixPath, Sequence[PurePosixPath]],
    models: Collection[str],
    offered: Collection[Cell],
) -> Cell | None:
    """Give the one cell on offer, if no folder names a cell and no path suggests another."""
    files = [file for held in folders.values() for file in held]
    if len(offered) != 1 or not files:
        return None
    (cell,) = offered
    is_named = any(named_cell(file.parent.name, models) for file in files if file.parent != TOP)
    return None if is_named or any(names_another(str(file), cell) for file in files) else cell


def coverage(
    cells: Collection[Cell], offered: Collection[Cell] = (), min_tasks: int = 2, min_models: int = 2
) -> Iterator[Problem]:
    """Check that the valid cells which a leaderboard scores span enough tasks and models."""
    scored = _scored(offered)
    counted = [cell for cell in cells if (cell in scored if offered else cell.on_leaderboard)]
    return hosting.coverage(counted, "circuits", min_tasks, min_models)


def _scored(offered: Collection[Cell]) -> Collection[Cell]:
    return [cell for cell in offered if cell.model != INTERPBENCH] or offered


def meant_for_one(name: str) -> Iterator[str]:
    """Warn if the submission itself lies in an `abs` folder, and so is meant for one score."""
    marked = {objective for part in PurePosixPath(name).parts[-2:] for objective in _marks(part)}
    if len(marked) == 1:
        (meant,), (other,) = marked, set(OBJECTIVES) - marked
        yield (
            f"{name} is named for {meant.upper()} alone. The {other.upper()} here is of the same "
            "circuits, and not the one that the whole submission gets."
        )


def _outside(entries: Sequence[CellFolder], offered: Collection[Cell]) -> Iterator[Problem]:
    for entry in entries:
        task, model = entry.cell
        if offered and entry.cell not in offered:
            expected = f"one of the offered cells ({', '.join(cell.folder for cell in offered)})"
            yield Problem(str(entry.folder), expected, entry.cell.folder, True)
        elif not offered and not entry.cell.in_track:
            tasks = ", ".join(name for name, its in TRACK.items() if model in its)
            found = f"{task}, while {model} has {tasks}" if tasks else f"the model {model}"
            yield Problem(str(entry.folder), "a cell of the track", found, True)


def _is_plain(entry: CellFolder) -> bool:
    return (
        entry.folder.name == entry.cell.folder
        and all(map(_marks, entry.folder.parts[:-1]))
        and all(file.suffix.islower() for file in entry.files)
    )


def _marks(name: str) -> set[str]:
    """Find the scores that a folder named like `abs-True` is meant for."""
    name = name.lower()
    words = {"true": "cmd", "false": "cpr"} if "abs" in name else {}
    return {objective for word, objective in words.items() if word in name}


def _objectives(folder: PurePosixPath) -> tuple[str, ...]:
    marked = {objective for part in folder.parts for objective in _marks(part)}
    if len(marked) > 1:
        raise SteelyardError("`abs` with both true and false in the path")
    return tuple(marked) or OBJECTIVES


def _half_cells(entries: Sequence[CellFolder]) -> Iterator[str]:
    for entry in entries:
        served = {name for e in entries if e.cell == entry.cell for name in e.objectives}
        for missing in set(OBJECTIVES) - served:
            yield f"{entry.cell} has no circuit for {missing.upper()}, so it gets no such score."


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
    folder in one. Where `cells` names only one, its file needs no folder.
    """
    cells, stand_ins = split_names(options.cells), read_models(options.model)
    offered, models = read_cells(cells)
    opened, models = open_source(source, or_file=len(offered) == 1), models | stand_ins
    layout = read_layout(opened, models, offered)
    if is_one_cell(opened, models) and (cell := named_cell(opened.name, models)):
        layout = one_cell(opened, cell)
    found = examine(opened, layout, graphs_of(models), options.level, progress)
    valid = [item.entry.cell for item in found.valid]
    # A server never asks for more tasks or models than it offers.
    least = [options.min_tasks, options.min_models]
    most = [len({cell[part] for cell in _scored(offered)}) for part in (0, 1)]
    capped = map(min, least, most) if offered else least
    short = coverage(valid, offered, *capped)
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
    """Warn of names and files that Steelyard reads, and that MIB's published back end may not."""
    scored = [e for e in layout.entries if e.cell.on_leaderboard and e.folder != TOP]
    if odd := [str(entry.folder) for entry in scored if not _is_plain(entry)]:
        yield (
            f"MIB's back end may skip or misread {', '.join(odd)}. It expects names such as "
            "arc-easy_llama3/importances.pt, which `steelyard circuits export` writes."
        )
    if any(entry.cell.model == INTERPBENCH for entry in layout.entries):
        yield "MIB's back end does not score the InterpBench cell, so it counts for no rule."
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

    return {label: Graph.of_spec(ModelSpec(name, revision)) for label, name in others.items()}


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
