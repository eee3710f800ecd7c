"""Which cells a folder holds, from the names of its files and from our manifests."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from steelyard.causal.cells import MODEL_CLASSES, MODELS_OF, TASK_NAMES, OfferedCell, read_cells
from steelyard.causal.scoring import COEFFICIENTS_FILE, LinearModel
from steelyard.causal.sites import Site
from steelyard.causal.submissions import native
from steelyard.causal.submissions.native import MAX_JSON_MB, Manifest, Shape, SiteRecord
from steelyard.causal.tasks.registry import choose_task, load_task
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.board import Problem
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.files import StrPath, as_path, is_folder, read_json
from steelyard.core.sources import Source, list_source
from steelyard.models.loading import ModelSpec
from steelyard.models.names import hub_id, short_name

SHAPES = {
    "gpt2": Shape(n_layers=12, n_heads=12, d_model=768, d_head=64),
    "qwen2.5": Shape(n_layers=24, n_heads=14, d_model=896, d_head=64),
    "gemma2": Shape(n_layers=26, n_heads=8, d_model=2304, d_head=256),
    "llama3": Shape(n_layers=32, n_heads=32, d_model=4096, d_head=128),
}
"""Of MIB's models, so that checking needs neither the network nor access to the gated ones."""

_CLASS = re.compile(r"[A-Za-z0-9]+(ForCausalLM|LMHeadModel)")


class Flaw(SteelyardError):
    """A Problem on its way to the list."""

    def __init__(self, file: object, expected: str, found: str) -> None:
        self.problem = Problem(str(file), expected, found)
        super().__init__(str(self.problem))


@contextmanager
def expecting(expected: str, file: object, local: Path | None = None) -> Iterator[None]:
    """Makes a reader's error a flaw of `file`, whose path on this machine is `local`."""
    try:
        yield
    except Flaw:
        raise
    except SteelyardError as error:
        said = (str(error).replace(str(local), "the file") if local else str(error)).rstrip(".")
        raise Flaw(file, expected, f"that {said[:1].lower()}{said[1:]}") from None


@dataclass(frozen=True)
class Entry:
    """A site and its files."""

    site: Site
    name: str
    """What a problem with the site as a whole is put down to."""
    files: Mapping[str, PurePosixPath]
    """By role: `tensors` in our format; `featurizer`, `inverse_featurizer`, `indices` in MIB's."""
    record: SiteRecord | None = None


@dataclass(frozen=True)
class ModelChoice:
    architecture: str
    name: str | None = None
    """None for a class that implies none of MIB's models."""
    revision: str | None = None
    shape: Shape | None = None

    @property
    def short(self) -> str | None:
        return short_name(self.name or "", "causal")


@dataclass(frozen=True)
class Cell:
    folder: PurePosixPath
    task: str
    variable: str
    method: str
    model: ModelChoice
    entries: Sequence[Entry] = ()
    manifest: Manifest | None = None
    """None in MIB's layout."""

    @property
    def is_official(self) -> bool:
        return self.model.short in MODELS_OF.get(self.task, ())

    @property
    def mib_folder(self) -> str:
        return f"{TASK_NAMES[self.task].folder}_{self.model.architecture}_{self.variable}"


def implied_model(word: str) -> ModelChoice | None:
    """What a class name, or one of MIB's names for a model, stands for."""
    for short, architecture in MODEL_CLASSES.items():
        if word.casefold() == architecture.casefold() or short_name(word, "causal") == short:
            return ModelChoice(architecture, hub_id(short, "causal"), None, SHAPES[short])
    return ModelChoice(word) if _CLASS.fullmatch(word) else None


def named_cell(folder: PurePosixPath) -> Cell | None:
    """From `<task>_<model>_<variable>`. MIB lets other words stand before the model."""
    words = folder.name.strip().split("_")
    for at, word in enumerate(words):
        if model := implied_model(word):
            for end in range(at, 0, -1):
                with suppress(SteelyardError):
                    task = choose_task("_".join(words[:end]))
                    known = {name.casefold(): name for name in load_task(task).variables}
                    if variable := known.get("_".join(words[at + 1 :]).casefold()):
                        return Cell(folder, task, variable, "submission", model)
    return None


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
        if file.name == native.FILE_NAME or _is_site_file(file):
            folders[file.parent].append(file)
    for folder, files in folders.items():
        if (file := folder / native.FILE_NAME) in files:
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
    if (coefficients := top / COEFFICIENTS_FILE).is_file():
        entries[PurePosixPath(coefficients.name)] = coefficients.stat().st_size
    return replace(source, entries=entries, fetch=top.joinpath)


def _home(source: Source) -> PurePosixPath:
    """Unpacking an archive often leaves the submission one folder down."""
    named = [path for path, size in source.entries.items() if size is None and named_cell(path)]
    return min(named, key=lambda path: len(path.parts)).parent if named else _TOP


def _our_cell(layout: Layout, file: PurePosixPath) -> Cell:
    local = layout.local(file)
    with expecting("a cell's manifest", file, local):
        share = native.check_json(local)
        if share > layout.room:
            wanted = "manifests that together hold no more than a submission can need"
            raise Flaw(file, wanted, "too many sites and indices; submit the cells in parts")
        layout.room -= share
        read = native.Manifest.load(local)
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


@dataclass(frozen=True)
class Choice:
    """What is None is not narrowed."""

    task: str | CausalTask | None = None
    variable: str | None = None
    method: str | None = None
    model: str | None = None
    revision: str | None = None
    cells: Sequence[str] = ()
    """Those of a server, whose models then take the place of the submission's."""

    @property
    def task_name(self) -> str | None:
        if isinstance(self.task, CausalTask):
            return self.task.name
        return None if self.task is None else choose_task(self.task)

    @property
    def flags(self) -> dict[str, str | None]:
        return vars(self) | {"task": self.task_name, "cells": ",".join(self.cells) or None}


def narrow(layout: Layout, choice: Choice) -> None:
    """Keep the chosen cells, and drop the problems that lie in the others."""
    if choice.cells:
        _hold_to(layout, read_cells(choice.cells))
    cells = layout.cells
    for kind in ("task", "variable", "method"):
        if cells and (wanted := choice.flags[kind]):
            held = dict.fromkeys(getattr(cell, kind) for cell in cells)
            try:
                name = choose(kind, wanted, held)
            except SteelyardError:
                raise SteelyardError(
                    f"{layout.source.name} has no cell for the {kind} {wanted!r} among those "
                    f"asked for. It has {', '.join(held)}."
                ) from None
            cells = [cell for cell in cells if getattr(cell, kind) == name]
    if choice.cells and choice.model is not None:
        cells = [cell for cell in cells if cell.model.name == _read_model(choice.model).name]
    elif cells and choice.model is not None:
        cells = _for_model(layout, cells, choice.model)
    if choice.revision is not None:
        if len({cell.model.name for cell in cells}) > 1:
            raise SteelyardError("--revision is that of one model. Choose the model with --model.")
        cells = [replace(c, model=replace(c.model, revision=choice.revision)) for c in cells]

    def is_chosen(file: PurePosixPath) -> bool:
        above = [cell for cell in layout.cells if file.is_relative_to(cell.folder)]
        if above:
            return max(above, key=lambda cell: len(cell.folder.parts)).folder in kept
        named = named_cell(file)
        return named is None or choice.task_name in (None, named.task)

    kept = {cell.folder for cell in cells}
    layout.problems = [p for p in layout.problems if is_chosen(PurePosixPath(p.file))]
    layout.cells = cells


def score_names(cells: Sequence[Cell]) -> list[str]:
    """`<task>/<variable>`, then whichever of model, method and folder tells two cells apart."""
    names = [f"{cell.task}/{cell.variable}" for cell in cells]
    for parts in (
        [cell.model.short or Path(str(cell.model.name)).name for cell in cells],
        [cell.method for cell in cells],
        [str(cell.folder) for cell in cells],
    ):
        kinds = Counter(name for name, _ in set(zip(names, parts, strict=True)))
        names = [f"{n}/{part}" if kinds[n] > 1 else n for n, part in zip(names, parts, strict=True)]
    return names


def _hold_to(layout: Layout, offered: Sequence[OfferedCell]) -> None:
    """What a submission says of its model only ever picks one of the offered ones."""
    models = {name: _read_model(name) for name in {own.model for own in offered}}
    taken: dict[OfferedCell, Cell] = {}
    for cell in layout.cells:
        with layout.collecting():
            named = OfferedCell(
                cell.task, cell.variable, cell.model.name or cell.model.architecture
            )
            found = [own for own in offered if str(own) == str(named)]
            if not found and cell.manifest is None:  # MIB's folders give only the class
                alike = (
                    o for o in offered if models[o.model].architecture == cell.model.architecture
                )
                found = [own for own in alike if own[:2] == named[:2]]
            if len(found) != 1:
                expected = f"one of the offered cells ({', '.join(map(str, offered))})"
                raise Flaw(cell.folder, expected, str(named))
            own, model = found[0], models[found[0].model]
            if cell.manifest and cell.model.shape != model.shape:
                raise Flaw(
                    cell.folder, f"the shape of {own.label} ({model.shape})", str(cell.model.shape)
                )
            if own in taken:
                raise Flaw(
                    cell.folder, f"one method for {own}", f"a second, beside {taken[own].folder}"
                )
            taken[own] = replace(cell, model=model)
    layout.cells = list(taken.values())


def _for_model(layout: Layout, cells: Sequence[Cell], name: str) -> list[Cell]:
    """The cells that name this model. Failing those, it stands in for the models of its class."""
    model = _read_model(name)
    own = [cell for cell in cells if _identity(cell.model) == _identity(model)]
    alike = [cell for cell in cells if cell.model.architecture == model.architecture]
    if not own and not alike:
        held = ", ".join(dict.fromkeys(cell.model.architecture for cell in cells))
        raise SteelyardError(
            f"{name} is a {model.architecture}, and {layout.source.name} is for {held}."
        )
    chosen = [c for c in alike if c.manifest is None or c in own or not own]
    layout.warnings += [
        f"{cell.folder} was trained on {cell.model.name}, and is held to {name}."
        for cell in chosen
        if cell.manifest and cell not in own
    ]
    return [cell if cell in own else replace(cell, model=model) for cell in chosen]


def _read_model(name: str) -> ModelChoice:
    if not is_folder(as_path(name)) and (known := implied_model(name)) and known.name:
        return known
    spec = ModelSpec(name, track="causal")
    config = spec.check()
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]
    return ModelChoice(architecture, spec.name, None, Shape.of(config))


def _identity(model: ModelChoice) -> object:
    path = as_path(model.name or "?")
    return path.resolve() if is_folder(path) else model.short or model.name


def read_coefficients(layout: Layout, cell: Cell) -> LinearModel:
    if cell.manifest and cell.manifest.coefficients:
        return cell.manifest.coefficients
    file = layout.home / COEFFICIENTS_FILE
    if file not in layout.source.entries:
        # MIB's evaluator takes them from a JSON file of any name.
        others = [own for own in layout.files if _holds_coefficients(layout, own)]
        if len(others) != 1:
            found = f"none, and coefficients in {len(others)} other files" if others else "none"
            raise Flaw(file, "this file of coefficients, which every IOI cell needs", found)
        file = others[0]
    local = layout.local(file)
    with expecting(f"IOI's coefficients for {cell.model.architecture}", file, local):
        return LinearModel.load(local, cell.model.architecture)


def _holds_coefficients(layout: Layout, file: PurePosixPath) -> bool:
    size = layout.source.entries[file] or 0
    if file.parent == layout.home and file.suffix == ".json" and size < 2**20:
        with suppress(SteelyardError):
            record = read_json(layout.local(file), limit_mb=MAX_JSON_MB)
            entries = record.values() if isinstance(record, dict) else ()
            return any(isinstance(entry, dict) and "token_coeff" in entry for entry in entries)
    return False
