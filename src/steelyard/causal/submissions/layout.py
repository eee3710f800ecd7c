"""Finds the cells that a submission holds, from its file names and manifests, and chooses some."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from steelyard.causal.cell_format import (
    FILE_NAME,
    MAX_JSON_MB,
    Manifest,
    SiteRecord,
    check_json,
    shape_of,
)
from steelyard.causal.cells import (
    MODEL_CLASSES,
    MODELS_OF,
    SHAPES,
    TASK_NAMES,
    ModelShape,
    OfferedCell,
    read_cells,
)
from steelyard.causal.options import CausalVerifyOptions, CellOptions
from steelyard.causal.sandbox.parent import ScriptError
from steelyard.causal.scoring import COEFFICIENTS_FILE, LinearModel
from steelyard.causal.sites import Site, check_mibs
from steelyard.causal.tasks.registry import choose_task, known_task, own_task
from steelyard.core.board import Problem
from steelyard.core.downloads import Source, list_source
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.files import StrPath, as_path, is_folder, read_json
from steelyard.models.loading import ModelSpec, empty_model
from steelyard.models.names import hub_id, short_name

# A class may have a version in its name, as Qwen3_5ForCausalLM and Ernie4_5_MoeForCausalLM do.
_CLASS = r"[A-Za-z0-9]+(?:_\d(?:_?Moe)?)?(?:ForCausalLM|LMHeadModel|ForConditionalGeneration)"


class ProblemError(SteelyardError):
    """Carries a submission's `Problem` up to the block that collects it."""

    def __init__(self, file: object, expected: str, found: str) -> None:
        self.parts = str(file), expected, found
        super().__init__(str(Problem(*self.parts)))


@contextmanager
def expecting(expected: str, file: object, local: Path | None = None) -> Iterator[None]:
    """Turn a reader's error into a problem of `file`, whose path on this machine is `local`."""
    try:
        yield
    except ProblemError:
        raise
    except SteelyardError as error:
        said = (str(error).replace(str(local), "the file") if local else str(error)).rstrip(".")
        first = said[:1] if said[1:2].isupper() else said[:1].lower()
        raise ProblemError(file, expected, f"that {first}{said[1:]}") from None


@dataclass(frozen=True)
class SiteFiles:
    """Holds a submitted site and the names of its files."""

    site: Site
    name: str
    """The name under which a problem with the site as a whole is reported."""
    files: Mapping[str, PurePosixPath]
    """The files by role: `tensors`, or MIB's `featurizer`, `inverse_featurizer` and `indices`."""
    record: SiteRecord | None = None


@dataclass(frozen=True)
class CellModel:
    """Says which model a submitted cell is for."""

    architecture: str
    name: str | None = None
    """None for a class that implies none of MIB's models."""
    revision: str | None = None
    shape: ModelShape | None = None

    @property
    def short(self) -> str | None:
        """Give MIB's short name for the model, if it has one."""
        return short_name(self.name or "", "causal")


@dataclass(frozen=True)
class SubmittedCell:
    """Holds one method's sites for a task, a model and a variable."""

    folder: PurePosixPath
    task: str
    variable: str
    method: str
    model: CellModel
    entries: Sequence[SiteFiles] = ()
    manifest: Manifest | None = None
    """None for a cell in MIB's layout."""

    @property
    def shape(self) -> ModelShape:
        """Give the model's shape, which verification has found to be known."""
        assert self.model.shape is not None
        return self.model.shape

    @property
    def files(self) -> list[PurePosixPath]:
        return [file for entry in self.entries for file in entry.files.values()]

    @property
    def is_official(self) -> bool:
        """Say whether MIB's leaderboard has this cell."""
        is_mibs = all(entry.site.is_mibs for entry in self.entries)
        return is_mibs and self.model.short in MODELS_OF.get(self.task, ())

    @property
    def mib_folder(self) -> str:
        """Name the cell's folder in MIB's layout."""
        return f"{TASK_NAMES[self.task].folder}_{self.model.architecture}_{self.variable}"


def implied_model(word: str) -> CellModel | None:
    """Find the model that a transformers class, or one of MIB's names, stands for."""
    for short, architecture in MODEL_CLASSES.items():
        if word.casefold() == architecture.casefold() or short_name(word, "causal") == short:
            return CellModel(architecture, hub_id(short, "causal"), None, SHAPES[short])
    return CellModel(word) if re.fullmatch(_CLASS, word) else None


def named_cell(folder: PurePosixPath) -> SubmittedCell | None:
    """Read a folder's name as `<task>_<model>_<variable>`. Other words may precede the model."""
    words = re.findall(rf"{_CLASS}(?=_)|[^_]+", folder.name.strip())
    for at, word in enumerate(words):
        if model := implied_model(word):
            for end in range(at, 0, -1):
                with suppress(SteelyardError):
                    task = choose_task("_".join(words[:end]))
                    known = {name.casefold(): name for name in known_task(task).variables}
                    if variable := known.get("_".join(words[at + 1 :]).casefold()):
                        return SubmittedCell(folder, task, variable, "submission", model)
    return None


_SITE_FILE = re.compile(r"(.*?)_(inverse_featurizer|featurizer|indices)")
_CELL_NAME = (
    "a folder named <task>_<model>_<variable>, such as ioi_task_GPT2LMHeadModel_output_token"
)
_TOP = PurePosixPath()
MAX_MANIFESTS = 3
"""All of a submission's manifests may hold as much as so many of the largest."""


@dataclass
class CausalLayout:
    """Holds a submission's cells, and the problems and warnings found so far."""

    source: Source
    home: PurePosixPath = _TOP
    """The folder that holds the cells, the scripts and IOI's coefficients."""
    cells: list[SubmittedCell] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    manifest_budget: float = MAX_MANIFESTS

    @property
    def files(self) -> list[PurePosixPath]:
        return [path for path, size in self.source.entries.items() if size is not None]

    def local(self, file: PurePosixPath, *, may_be_empty: bool = False) -> Path:
        """Check that a file is a plain one inside the submission, downloading it if need be."""
        if file not in self.source.entries:
            raise ProblemError(file, "a file", "none")
        if not (self.source.entries[file] or may_be_empty):
            raise ProblemError(
                file, "a file with content", "an empty one, a broken link or no plain file"
            )
        path = self.source.fetch(file)
        if self.source.commit is None and not _is_inside(path, self.source.fetch(_TOP)):
            raise ProblemError(
                file, "a file of the submission", "a link that leads out of the folder"
            )
        return path

    def report(self, file: object, expected: str, found: str) -> None:
        """Add a problem, unless it is listed already."""
        if (problem := Problem(str(file), expected, found)) not in self.problems:
            self.problems.append(problem)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Let a problem, or a script's error, end the block and be reported."""
        try:
            yield
        except ProblemError as error:
            self.report(*error.parts)
        except ScriptError as error:
            self.report(self.home / error.script, "working code", f"that it {error.what}")


def read_layout(name: StrPath) -> CausalLayout:
    """List a submission's cells and their sites. No weights are read."""
    source = _as_whole_submission(list_source(name, _is_read))
    layout = CausalLayout(source, _home(source))
    folders = defaultdict(list)
    for file in layout.files:
        if file.name == FILE_NAME or _is_site_file(file):
            folders[file.parent].append(file)
    for folder, files in folders.items():
        if (file := folder / FILE_NAME) in files:
            files.remove(file)
            with layout.collecting():
                layout.cells.append(_our_cell(layout, file))
        if files:
            with layout.collecting():
                cell = _mib_cell(layout, folder)
                layout.cells.append(replace(cell, entries=_sites(layout, files)))

    used = {parent for folder in folders for parent in (folder, *folder.parents)}
    for path, size in source.entries.items():
        is_unused = size is None and path not in used
        if is_unused and path.parent == layout.home and named_cell(path):
            layout.report(path, "the files of at least one site", "none")
        elif is_unused and path.parent in used and path.name != "__pycache__":
            layout.warnings.append(f"The folder {path} holds no sites, so it is not scored.")
    if not layout.cells and not layout.problems:
        held = quote(", ".join(map(str, source.entries)), 200) if source.entries else "nothing"
        wanted = f"what `steelyard causal train --out` writes, or {_CELL_NAME}"
        layout.report(".", wanted, held)
    return layout


def _as_whole_submission(source: Source) -> Source:
    """Treat one of MIB's cells, named alone, as a submission of it and IOI's coefficients."""
    is_cell = any(map(_is_site_file, source.entries)) and not any(map(named_cell, source.entries))
    if source.commit is not None or not is_cell:
        return source
    here = as_path(source.name).resolve()
    cell = next(
        (folder for folder in (here, here.parent) if named_cell(PurePosixPath(folder.name))), None
    )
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
    """Find the folder of the cells. Unpacking an archive often leaves them one folder down."""
    named = [path for path, size in source.entries.items() if size is None and named_cell(path)]
    return min(named, key=lambda path: len(path.parts)).parent if named else _TOP


def _our_cell(layout: CausalLayout, file: PurePosixPath) -> SubmittedCell:
    local = layout.local(file)
    with expecting("a cell's manifest", file, local):
        share = check_json(local)
        if share > layout.manifest_budget:
            wanted = "manifests that together hold no more than a submission can need"
            raise ProblemError(
                file, wanted, "too many sites and indices; submit the cells in parts"
            )
        layout.manifest_budget -= share
        read = Manifest.load(local)
    if not read.sites:
        raise ProblemError(file, "at least one site", "none")
    entries: dict[Site, SiteFiles] = {}
    for name, record in read.sites.items():
        with layout.collecting():
            files = {"tensors": file.parent / record.tensors} if record.tensors else {}
            if (site := _site(name, file)) in entries:
                raise ProblemError(f"{file}, {name}", "each site once", f"{site} again")
            entries[site] = SiteFiles(site, f"{file}, {name}", files, record)
    model = CellModel(read.model.architecture, read.model.name, read.model.commit, read.model.shape)
    return SubmittedCell(
        file.parent, read.task, read.variable, read.method, model, [*entries.values()], read
    )


def _mib_cell(layout: CausalLayout, folder: PurePosixPath) -> SubmittedCell:
    inside = folder.relative_to(layout.home).parts if folder.is_relative_to(layout.home) else ()
    cell = named_cell(layout.home / inside[0]) if inside else None
    if cell is None:
        raise ProblemError(folder, f"sites in {_CELL_NAME}", "a name that tells no cell")
    if len(inside) > 2:
        raise ProblemError(folder, "sites in a cell's folder or one level down", "them deeper")
    method = folder.name.removesuffix(f"_{cell.model.architecture}_{cell.variable}")
    return replace(cell, folder=folder, method=method) if len(inside) == 2 else cell


def _sites(layout: CausalLayout, files: Sequence[PurePosixPath]) -> list[SiteFiles]:
    stems: dict[PurePosixPath, dict[str, PurePosixPath]] = defaultdict(dict)
    for file in files:
        if match := _SITE_FILE.fullmatch(file.name):
            stems[file.parent / match[1]][match[2]] = file
        else:
            ending = "a name that ends in _featurizer, _inverse_featurizer or _indices"
            layout.report(file, ending, "another ending")
    # The files of one site may differ in their separators, after a trip through Windows.
    by_site: dict[Site, dict[str, PurePosixPath]] = defaultdict(dict)
    entries: dict[Site, SiteFiles] = {}
    for stem, roles in stems.items():
        with layout.collecting():
            site = _site(stem.name, next(iter(roles.values())))
            with expecting("one of MIB's sites", stem):
                check_mibs([site], "Only Steelyard's own format can.")
            if by_site[site].keys() & roles.keys():
                raise ProblemError(stem, "each site once", f"{site} again")
            by_site[site] |= roles
            entries[site] = SiteFiles(site, str(stem), by_site[site])
    return sorted(entries.values(), key=lambda entry: (entry.site.layer, entry.site.head or 0))


def _site(name: str, file: PurePosixPath) -> Site:
    try:
        return Site.parse(name)
    except SteelyardError:
        examples = f"{Site(7, 'last_token')} or {Site(7, head=3)}"
        raise ProblemError(file, f"a site such as {examples}", quote(name, 100)) from None


def _is_read(path: PurePosixPath) -> bool:
    return path.suffix.lower() in (".py", ".json") or _is_site_file(path)


def _is_site_file(path: PurePosixPath) -> bool:
    """Match misspelt names too, but not backups or Windows's `Zone.Identifier` files."""
    named = re.match(r"(ResidualStream|AttentionHead).*_(featurizer|indices)", path.name)
    is_litter = path.name.endswith(("Zone.Identifier", "~", ".bak"))
    return bool(named or _SITE_FILE.fullmatch(path.name)) and not is_litter


def _is_inside(path: Path, root: Path) -> bool:
    """Allow for the hub's cache, which keeps a snapshot as links to the repository's `blobs`."""
    target, root = path.resolve(), root.resolve()
    blobs = [above.parent / "blobs" for above in root.parents if above.name == "snapshots"]
    return target.is_relative_to(root) or target.parent in blobs


def task_name(choice: CellOptions) -> str | None:
    """Name the chosen task, if one is chosen."""
    if task := own_task(choice.task):
        return task.name
    return None if choice.task is None else choose_task(choice.task)


def narrow(layout: CausalLayout, choice: CausalVerifyOptions, revision: str | None) -> None:
    """Keep the chosen cells, and drop the problems that lie in the others."""
    if choice.cells:
        _match_offered(layout, read_cells(choice.cells))
    cells = layout.cells
    names = {"task": task_name(choice), "variable": choice.variable, "method": choice.method}
    for kind, wanted in names.items():
        if cells and wanted:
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
        cells = [cell for cell in cells if cell.model.name == read_model(choice.model).name]
    elif cells and choice.model is not None:
        cells = _for_model(layout, cells, os.fspath(choice.model))
    if revision is not None:
        if len({cell.model.name for cell in cells}) > 1:
            raise SteelyardError("--revision is that of one model. Choose the model with --model.")
        cells = [replace(c, model=replace(c.model, revision=revision)) for c in cells]

    def is_chosen(file: PurePosixPath) -> bool:
        above = [cell for cell in layout.cells if file.is_relative_to(cell.folder)]
        if above:
            return max(above, key=lambda cell: len(cell.folder.parts)).folder in kept
        named = named_cell(file)
        return named is None or task_name(choice) in (None, named.task)

    kept = {cell.folder for cell in cells}
    layout.problems = [p for p in layout.problems if is_chosen(PurePosixPath(p.file))]
    layout.cells = cells


def score_names(cells: Sequence[SubmittedCell]) -> list[str]:
    """Name each cell `<task>/<variable>`, adding its model, method or folder if names clash."""
    names = [f"{cell.task}/{cell.variable}" for cell in cells]
    for parts in (
        [cell.model.short or Path(str(cell.model.name)).name for cell in cells],
        [cell.method for cell in cells],
        [str(cell.folder) for cell in cells],
    ):
        kinds = Counter(name for name, _ in set(zip(names, parts, strict=True)))
        names = [f"{n}/{part}" if kinds[n] > 1 else n for n, part in zip(names, parts, strict=True)]
    return names


def _match_offered(layout: CausalLayout, offered: Sequence[OfferedCell]) -> None:
    """Give each cell a server's model. What a submission says of its model only picks one."""
    models = {name: read_model(name) for name in {offer.model for offer in offered}}
    taken: dict[OfferedCell, SubmittedCell] = {}
    for cell in layout.cells:
        with layout.collecting():
            folder, claimed = cell.folder, cell.model
            named = OfferedCell(cell.task, cell.variable, claimed.name or claimed.architecture)
            found = [offer for offer in offered if str(offer) == str(named)]
            if not found and cell.manifest is None:  # MIB's folders give only the class
                alike = (o for o in offered if models[o.model].architecture == claimed.architecture)
                found = [offer for offer in alike if offer[:2] == named[:2]]
            if len(found) != 1:
                expected = f"one of the offered cells ({', '.join(map(str, offered))})"
                raise ProblemError(folder, expected, str(named))
            offer, model = found[0], models[found[0].model]
            with expecting("MIB's sites, on which a leaderboard ranks", folder):
                check_mibs((entry.site for entry in cell.entries), "Train it again at those.")
            if cell.manifest and not (model.shape and cell.shape.suits(model.shape)):
                expected = f"the shape of {offer.label} ({model.shape})"
                raise ProblemError(folder, expected, str(claimed.shape))
            if offer in taken:
                second = f"a second, beside {taken[offer].folder}"
                raise ProblemError(folder, f"one method for {offer}", second)
            taken[offer] = replace(cell, model=model)
    layout.cells = list(taken.values())


def _for_model(
    layout: CausalLayout, cells: Sequence[SubmittedCell], name: str
) -> list[SubmittedCell]:
    """Keep the cells that name this model. Failing those, it stands in for those of its class."""
    model = read_model(name)
    exact = [cell for cell in cells if _identity(cell.model) == _identity(model)]
    alike = [cell for cell in cells if cell.model.architecture == model.architecture]
    if not exact and not alike:
        held = ", ".join(dict.fromkeys(cell.model.architecture for cell in cells))
        raise SteelyardError(
            f"{name} is a {model.architecture}, and {layout.source.name} is for {held}."
        )
    chosen = [c for c in alike if c.manifest is None or c in exact or not exact]
    layout.warnings += [
        f"{cell.folder} was trained on {cell.model.name}, and is used with {name}."
        for cell in chosen
        if cell.manifest and cell not in exact
    ]
    return [cell if cell in exact else replace(cell, model=model) for cell in chosen]


def read_model(name: str) -> CellModel:
    if not is_folder(as_path(name)) and (known := implied_model(name)) and known.name:
        return known
    spec = ModelSpec(name, track="causal")
    if spec.interpbench_files:
        raise SteelyardError(f"{name} belongs to the circuit track.")
    empty = empty_model(spec.check())
    return CellModel(type(empty).__name__, spec.name, None, shape_of(empty))


def _identity(model: CellModel) -> object:
    path = as_path(model.name or "?")
    return path.resolve() if is_folder(path) else model.short or model.name


def read_coefficients(layout: CausalLayout, cell: SubmittedCell) -> LinearModel:
    """Read the IOI coefficients that a submission states for a cell."""
    if cell.manifest and cell.manifest.coefficients:
        return cell.manifest.coefficients
    file = layout.home / COEFFICIENTS_FILE
    if file not in layout.source.entries:
        # MIB's evaluator takes them from a JSON file of any name.
        others = [other for other in layout.files if _holds_coefficients(layout, other)]
        if len(others) != 1:
            found = f"none, and coefficients in {len(others)} other files" if others else "none"
            raise ProblemError(file, "this file of coefficients, which every IOI cell needs", found)
        file = others[0]
    local = layout.local(file)
    with expecting(f"IOI's coefficients for {cell.model.architecture}", file, local):
        return LinearModel.load(local, cell.model.architecture)


def _holds_coefficients(layout: CausalLayout, file: PurePosixPath) -> bool:
    size = layout.source.entries[file] or 0
    if file.parent == layout.home and file.suffix == ".json" and size < 2**20:
        with suppress(SteelyardError):
            record = read_json(layout.local(file), limit_mb=MAX_JSON_MB)
            entries = record.values() if isinstance(record, dict) else ()
            return any(isinstance(entry, dict) and "token_coeff" in entry for entry in entries)
    return False
