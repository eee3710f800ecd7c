"""Finds which folder of a submission holds which cell's circuits, from the names alone."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from steelyard.circuits.cells import INTERPBENCH, OBJECTIVES, TRACK, Cell, last_name, read_cell
from steelyard.core import hosting
from steelyard.core.board import Problem
from steelyard.core.errors import SteelyardError, count
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.sources import Source, list_source, names_repository

N_MEMBERS = 9
TOP = PurePosixPath()


def is_circuit_file(path: Path | PurePosixPath) -> bool:
    """Tell whether a file's name is that of a circuit."""
    return path.suffix.lower() in (".json", ".pt")


def open_source(source: StrPath) -> Source:
    """List the files of a folder or of a hub repository."""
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
    loose = folders.pop(TOP)
    parents = {parent for folder, files in folders.items() if files for parent in folder.parents}
    for folder, files in folders.items():
        if files:
            try:
                layout.add(read_cell(folder.name, models), folder, files, _objectives(folder))
            except SteelyardError as error:
                expected = "a folder named for one task and one model, such as ioi_gpt2"
                layout.problems.append(Problem(str(folder), expected, str(error)))
        elif folder not in parents:
            with suppress(SteelyardError):  # an empty folder matters only if it names a cell
                layout.add(read_cell(folder.name, models), folder, files, _objectives(folder))

    if not layout.entries:
        found = f"{count(len(loose), 'circuit file')} at the top" if loose else "none"
        expected = "a folder of circuits for each task and model, such as ioi_gpt2"
        layout.problems.append(Problem(str(TOP), expected, found))
    elif loose:
        names = ", ".join(file.name for file in loose[:5])
        layout.warnings.append(f"Files outside the cells' folders are not read: {names}.")
    layout.problems += _outside(layout.entries, offered)
    layout.warnings += _half_cells(layout.entries)
    return layout


def coverage(
    cells: Collection[Cell], offered: Collection[Cell] = (), min_tasks: int = 2, min_models: int = 2
) -> Iterator[Problem]:
    """Check that the valid cells which a leaderboard scores span enough tasks and models."""
    scored = [cell for cell in offered if cell.model != INTERPBENCH] or offered
    counted = [cell for cell in cells if (cell in scored if offered else cell.on_leaderboard)]
    return hosting.coverage(counted, "circuits", min_tasks, min_models)


def back_end_warnings(entries: Sequence[CellFolder]) -> Iterator[str]:
    """Warn of names that Steelyard reads, and that MIB's published back end may not."""
    scored = [entry for entry in entries if entry.cell.on_leaderboard and entry.folder != TOP]
    if odd := [str(entry.folder) for entry in scored if not _is_plain(entry)]:
        yield (
            f"MIB's back end may skip or misread {', '.join(odd)}. It expects names such as "
            "arc-easy_llama3/importances.pt, which `steelyard circuits export` writes."
        )
    if any(entry.cell.model == INTERPBENCH for entry in entries):
        yield "MIB's back end does not score the InterpBench cell, so it counts for no rule."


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
