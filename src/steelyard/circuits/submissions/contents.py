"""Whether the files in a cell's folder are circuits of its model, within their budgets."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from steelyard.circuits.cells import SHAPES
from steelyard.circuits.circuit import SCORE_ONE, Circuit
from steelyard.circuits.curves import percent
from steelyard.circuits.files import MAX_MB, OtherShapeError, largest_size, read_circuit
from steelyard.circuits.graph import Graph
from steelyard.circuits.levels import LEVELS, Level
from steelyard.circuits.scoring import SIZES
from steelyard.circuits.submissions.layout import N_MEMBERS, Entry
from steelyard.core.board import Problem
from steelyard.core.errors import SteelyardError
from steelyard.core.sources import Source


@dataclass
class Contents:
    entry: Entry
    graph: Graph
    """That of the cell's model."""
    paths: list[Path] = field(default_factory=list)
    """The files on this machine."""
    level: Level | None = None
    has_width: bool = True
    """Whether every file gives `d_model`, which MIB's back end needs."""
    problems: list[Problem] = field(default_factory=list)

    @property
    def has_neurons_in_json(self) -> bool:
        """MIB's JSON readers give all the heads of a layer the neurons of the last one."""
        suffixes = {file.suffix.lower() for file in self.entry.files}
        return self.level == "neuron" and ".json" in suffixes


def read_contents(
    source: Source, entry: Entry, graph: Graph | None, level: Level | None
) -> Contents:
    """`graph` is given for a model that is not the track's own, and `level` if it was declared."""
    contents = Contents(entry, graph or Graph(*SHAPES[entry.cell.model]))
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


def _load(source: Source, file: PurePosixPath, contents: Contents) -> Circuit | None:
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
