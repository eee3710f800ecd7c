"""Which cells a folder holds, from the names of its files and from our manifests."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from steelyard.causal import linear_model
from steelyard.causal.sites import Site
from steelyard.causal.submissions import manifest
from steelyard.causal.submissions.cells import Cell, Entry, Flaw, ModelChoice, expecting, named_cell
from steelyard.core.board import Problem
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath, as_path
from steelyard.core.sources import Source, list_source

_SITE_FILE = re.compile(r"(.*?)_(inverse_featurizer|featurizer|indices)")
_CELL_NAME = (
    "a folder named <task>_<model>_<variable>, such as ioi_task_GPT2LMHeadModel_output_token"
)
_TOP = PurePosixPath()
MAX_MANIFESTS = 3
"""All of a submission's manifests may hold as much as so many of the largest."""


@dataclass
class Layout:
    source: Source
    home: PurePosixPath = _TOP
    """The folder that holds the cells, the scripts and IOI's coefficients."""
    cells: list[Cell] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    room: float = MAX_MANIFESTS

    @property
    def files(self) -> list[PurePosixPath]:
        return [path for path, size in self.source.entries.items() if size is not None]

    def local(self, file: PurePosixPath, *, may_be_empty: bool = False) -> Path:
        """Downloads it if need be."""
        if file not in self.source.entries:
            raise Flaw(file, "a file", "none")
        if not (self.source.entries[file] or may_be_empty):
            raise Flaw(file, "a file with content", "an empty one, a broken link or no plain file")
        path = self.source.fetch(file)
        if self.source.commit is None and not _is_inside(path, self.source.fetch(_TOP)):
            raise Flaw(file, "a file of the submission", "a link that leads out of the folder")
        return path

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """A flaw ends the block and joins the problems."""
        try:
            yield
        except Flaw as flaw:
            if flaw.problem not in self.problems:
                self.problems.append(flaw.problem)


def read_layout(name: StrPath) -> Layout:
    source = _from_the_top(list_source(name, _is_read))
    layout = Layout(source, _home(source))
    folders = defaultdict(list)
    for file in layout.files:
        if file.name == manifest.FILE_NAME or _is_site_file(file):
            folders[file.parent].append(file)
    for folder, files in folders.items():
        if (file := folder / manifest.FILE_NAME) in files:
            files.remove(file)
            with layout.collecting():
                layout.cells.append(_our_cell(layout, file))
        if files:
            with layout.collecting():
                layout.cells.append(
                    replace(_mib_cell(layout, folder), entries=_sites(layout, files))
                )

    used = {parent for folder in folders for parent in (folder, *folder.parents)}
    for path, size in source.entries.items():
        is_unused = size is None and path not in used
        if is_unused and path.parent == layout.home and named_cell(path):
            layout.problems.append(Problem(str(path), "the files of at least one site", "none"))
        elif is_unused and path.parent in used and path.name != "__pycache__":
            layout.warnings.append(f"The folder {path} holds no sites, so it is not scored.")
    if not layout.cells and not layout.problems:
        held = quote(", ".join(map(str, source.entries)), 200) if source.entries else "nothing"
        wanted = f"what `steelyard causal train --out` writes, or {_CELL_NAME}"
        layout.problems.append(Problem(".", wanted, held))
    return layout


def check_outside(source: StrPath, outputs: Sequence[StrPath | None]) -> None:
    root = as_path(source).resolve()
    for output in filter(None, outputs):
        if root.is_dir() and as_path(output).resolve().is_relative_to(root):
            raise SteelyardError(f"Cannot write {output}: it lies in the submission {source}.")


def _from_the_top(source: Source) -> Source:
    """One of MIB's cells, named alone, as a submission of it and IOI's coefficients."""
    is_cell = any(map(_is_site_file, source.entries)) and not any(map(named_cell, source.entries))
    if source.commit is not None or not is_cell:
        return source
    here = as_path(source.name).resolve()
    cell = next((own for own in (here, here.parent) if named_cell(PurePosixPath(own.name))), None)
    if cell is None:
        return source
    top, inside = cell.parent, PurePosixPath(here.relative_to(cell.parent))
    if script := next(top.glob("*.py"), None):
        raise SteelyardError(
            f"{source.name} is one cell of {top}, whose {script.name!r} may bear on it. Name that "
            "folder, and choose the cell with --task and --variable."
        )
    entries: dict[PurePosixPath, int | None] = dict.fromkeys((*inside.parents[:-1], inside))
    entries |= {inside / path: size for path, size in source.entries.items()}
    if (coefficients := top / linear_model.FILE_NAME).is_file():
        entries[PurePosixPath(coefficients.name)] = coefficients.stat().st_size
    return replace(source, entries=entries, fetch=top.joinpath)


def _home(source: Source) -> PurePosixPath:
    """Unpacking an archive often leaves the submission one folder down."""
    named = [path for path, size in source.entries.items() if size is None and named_cell(path)]
    return min(named, key=lambda path: len(path.parts)).parent if named else _TOP


def _our_cell(layout: Layout, file: PurePosixPath) -> Cell:
    local = layout.local(file)
    with expecting("a cell's manifest", file, local):
        share = manifest.check_json(local)
        if share > layout.room:
            wanted = "manifests that together hold no more than a submission can need"
            raise Flaw(file, wanted, "too many sites and indices; submit the cells in parts")
        layout.room -= share
        read = manifest.Manifest.load(local)
    if not read.sites:
        raise Flaw(file, "at least one site", "none")
    entries: dict[Site, Entry] = {}
    for name, record in read.sites.items():
        with layout.collecting():
            files = {"tensors": file.parent / record.tensors} if record.tensors else {}
            _add(entries, Entry(_site(name, file), f"{file}, {name}", files, record))
    model = ModelChoice(
        read.model.architecture, read.model.name, read.model.commit, read.model.shape
    )
    return Cell(
        file.parent, read.task, read.variable, read.method, model, [*entries.values()], read
    )


def _mib_cell(layout: Layout, folder: PurePosixPath) -> Cell:
    inside = folder.relative_to(layout.home).parts if folder.is_relative_to(layout.home) else ()
    cell = named_cell(layout.home / inside[0]) if inside else None
    if cell is None:
        raise Flaw(folder, f"sites in {_CELL_NAME}", "a name that tells no cell")
    if len(inside) > 2:
        raise Flaw(folder, "sites in a cell's folder or one level down", "them deeper")
    method = folder.name.removesuffix(f"_{cell.model.architecture}_{cell.variable}")
    return replace(cell, folder=folder, method=method) if len(inside) == 2 else cell


def _sites(layout: Layout, files: Sequence[PurePosixPath]) -> list[Entry]:
    stems: dict[PurePosixPath, dict[str, PurePosixPath]] = defaultdict(dict)
    for file in files:
        with layout.collecting():
            if not (match := _SITE_FILE.fullmatch(file.name)):
                ending = "a name that ends in _featurizer, _inverse_featurizer or _indices"
                raise Flaw(file, ending, "another ending")
            stems[file.parent / match[1]][match[2]] = file
    # The files of one site may differ in their separators, after a trip through Windows.
    by_site: dict[Site, dict[str, PurePosixPath]] = defaultdict(dict)
    entries: dict[Site, Entry] = {}
    for stem, roles in stems.items():
        with layout.collecting():
            site = _site(stem.name, next(iter(roles.values())))
            if by_site[site].keys() & roles.keys():
                raise Flaw(stem, "each site once", f"{site} again")
            by_site[site] |= roles
            entries[site] = Entry(site, str(stem), by_site[site])
    return sorted(entries.values(), key=lambda entry: (entry.site.layer, entry.site.head or 0))


def _add(entries: dict[Site, Entry], entry: Entry) -> None:
    if entries.setdefault(entry.site, entry) is not entry:
        raise Flaw(entry.name, "each site once", f"{entry.site} again")


def _site(name: str, file: PurePosixPath) -> Site:
    try:
        return Site.parse(name)
    except SteelyardError:
        examples = f"{Site(7, 'last_token')} or {Site(7, head=3)}"
        raise Flaw(file, f"a site such as {examples}", quote(name, 100)) from None


def _is_read(path: PurePosixPath) -> bool:
    return path.suffix.lower() in (".py", ".json") or _is_site_file(path)


def _is_site_file(path: PurePosixPath) -> bool:
    """Or one that was meant to be. Windows leaves a `Zone.Identifier` beside what it downloads."""
    named = re.match(r"(ResidualStream|AttentionHead).*_(featurizer|indices)", path.name)
    is_litter = path.name.endswith(("Zone.Identifier", "~", ".bak"))
    return bool(named or _SITE_FILE.fullmatch(path.name)) and not is_litter


def _is_inside(path: Path, root: Path) -> bool:
    """The hub's cache keeps a snapshot as links to the repository's `blobs`."""
    target, root = path.resolve(), root.resolve()
    blobs = [above.parent / "blobs" for above in root.parents if above.name == "snapshots"]
    return target.is_relative_to(root) or target.parent in blobs
