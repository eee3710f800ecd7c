"""The track's cells, each a task on a model, and how folders and options name them."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.models.names import short_name
from steelyard.tasks.loading import TASKS, choose_task

INTERPBENCH = "interpbench"

TRACK = {
    "ioi": ("gpt2", "qwen2.5", "gemma2", "llama3", INTERPBENCH),
    "mcqa": ("qwen2.5", "gemma2", "llama3"),
    "arithmetic_addition": ("llama3",),
    "arithmetic_subtraction": ("llama3",),
    "arc_easy": ("gemma2", "llama3"),
    "arc_challenge": ("llama3",),
}
"""Each task's models, in the order of the paper's columns."""

SHAPES: dict[str, tuple[int, int, int]] = {
    "gpt2": (12, 12, 768),
    "qwen2.5": (24, 14, 896),
    "gemma2": (26, 8, 2304),
    "llama3": (32, 32, 4096),
    INTERPBENCH: (6, 4, 0),  # its width is unconfirmed, so any is accepted
}
"""Each model's numbers of layers and heads, and its width."""

OBJECTIVES = ("cpr", "cmd")
OBJECTIVE_FOLDERS = {"cpr": "abs-False", "cmd": "abs-True"}
"""The folder that holds the circuits meant for one score alone. CMD ranks by absolute value."""

Names = StrPath | Iterable[StrPath] | None


class Cell(NamedTuple):
    """One task on one model, which is named by its label."""

    task: str
    model: str

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        """Read the cell from a record in a Result's details."""
        return cls(record["task"], record["model"])

    def __str__(self) -> str:
        return f"{self.task}/{self.model}"

    @property
    def folder(self) -> str:
        """The cell's folder name, which MIB's back end splits at its only underscore."""
        return f"{self.task.replace('_', '-')}_{self.model}"

    @property
    def in_track(self) -> bool:
        """Whether MIB's circuit track has this cell."""
        return self.model in TRACK.get(self.task, ())

    @property
    def on_leaderboard(self) -> bool:
        """Whether MIB's leaderboard scores this cell."""
        return self.in_track and self.model != INTERPBENCH


_DEFAULT = Cell("ioi", "gpt2")


def in_order(cells: Iterable[Cell]) -> list[Cell]:
    """Sort cells as the paper's columns, followed by any others by name."""
    track = [Cell(task, model) for task, models in TRACK.items() for model in models]
    given = set(cells)
    return [cell for cell in track if cell in given] + sorted(given.difference(track))


def read_cell(name: str, models: Collection[str] = ()) -> Cell:
    """Read the cell from a folder's name, such as `arc-easy_llama3` or `GPT2_IOI_final`.

    `models` are the labels of any models beyond the track's.
    """
    tasks, known = list(TASKS), list(dict.fromkeys([*SHAPES, *models]))
    # A label may begin like another, as gpt2-medium does, so a whole match comes first.
    for cell in (Cell(task, model) for task in tasks for model in known):
        if name == cell.folder:
            return cell
    # Failing its whole label, a model's first word will do, as in ioi_smollm2.
    begun = [label for label in known if _mentions(name, label.partition("-")[0])]
    default = begun[0] if len(begun) == 1 else None
    return Cell(_named("task", name, tasks), _named("model", name, known, default))


def names_another(name: str, cell: Cell) -> bool:
    """Tell whether a name mentions one of MIB's tasks or models that this cell does not have."""
    known = {*TRACK, *SHAPES}
    return any(_mentions(name, word) and not _mentions(cell.folder, word) for word in known)


def cell_for(path: str, task: str | None, model: str | None) -> Cell:
    """Choose a lone folder's cell: as asked, or else as it is named, or else IOI on GPT-2."""
    name = last_name(path)
    try:
        return Cell(
            task or _named("task", name, TRACK, _DEFAULT.task),
            model or _named("model", name, SHAPES, _DEFAULT.model),
        )
    except SteelyardError as error:
        raise SteelyardError(
            f"The folder {name} has {error}. Choose with --task and --model."
        ) from error


def cell_of_file(path: str) -> Cell:
    """Choose a circuit file's default cell. Only a folder with a cell's exact name counts."""
    folder = as_path(path).absolute().parent.name
    cells = (Cell(name, label) for name, labels in TRACK.items() for label in labels)
    return next((cell for cell in cells if cell.folder == folder), _DEFAULT)


def _named(kind: str, name: str, choices: Collection[str], default: str | None = None) -> str:
    named = [choice for choice in choices if _mentions(name, choice)]
    if len(named) > 1:
        raise SteelyardError(f"more than one {kind} in the name: {', '.join(named)}")
    if found := next(iter(named), default):
        return found
    raise SteelyardError(f"none of the {kind}s {', '.join(choices)} in the name")


def _mentions(name: str, choice: str) -> bool:
    """Look for `choice` at the start of a word, with any separators, and not in a longer number."""
    pattern = r"[-_. ]?".join(map(re.escape, re.findall(r"[^\W\d_]+|\d+", choice)))
    return re.search(rf"(?<![^\W_]){pattern}(?!\d)", name, re.IGNORECASE) is not None


def as_names(names: Names) -> list[str]:
    """Turn one name or path, or several, into a list."""
    is_one = isinstance(names, str) or not isinstance(names, Iterable | None)
    several: list[Any] = [names] if is_one else list(names or ())  # type: ignore[arg-type]
    for name in several:
        if not isinstance(name, str | os.PathLike):
            raise SteelyardError(f"Expected a name or a path, not {type(name).__name__}.")
    return [str(os.fspath(name)) for name in several]


def split_names(names: Names) -> list[str]:
    """List the distinct items that were given with commas, by repetition or both."""
    items = []
    for name in as_names(names):
        places = filter(None, (name, name.partition("=")[2]))
        is_path = any(os.path.lexists(as_path(place)) for place in places)  # it may hold a comma
        items += [name] if is_path else [part.strip() for part in name.split(",")]
    return list(dict.fromkeys(filter(None, items)))


def read_models(names: Names) -> dict[str, str]:
    """Map each model's label to its hub id or folder, from names and `LABEL=SOURCE` items."""
    models: dict[str, str] = {}
    for item in split_names(names):
        label, sign, source = item.partition("=")
        if not sign or os.path.lexists(as_path(item)):
            source = item
            label = short_name(item) or last_name(item)
        label = short_name(label) or slug(label)
        if not label or not source:
            raise SteelyardError(f"The model {quote(item)} should be a name or LABEL=SOURCE.")
        other = models.setdefault(label, source)
        if (short_name(other) or other) != (short_name(source) or source):
            raise SteelyardError(
                f"The models {other} and {source} would both be called {label}. Tell them apart "
                "with LABEL=SOURCE."
            )
    return models


def read_revisions(revisions: Names, models: Collection[str]) -> dict[str, str]:
    """Map a label such as `pythia-70m@step1000` to each revision, in the order given.

    `models` are the labels of the models, of which there must be one if a revision is named.
    """
    parts = (part.strip() for name in as_names(revisions) for part in name.split(","))
    names = list(dict.fromkeys(filter(None, parts)))
    if names and len(models) > 1:
        raise SteelyardError("--revision is that of one model, and there are several.")
    labelled = {f"{model}@{slug(name)}": name for model in models for name in names}
    if len(labelled) < len(names):
        raise SteelyardError(f"Two of the revisions {quote(names)} would share a folder's name.")
    return labelled


def read_cells(names: Names) -> tuple[list[Cell], dict[str, str]]:
    """Read `TASK/MODEL` items as the sorted cells and their models by label."""
    parts = [name.partition("/") for name in split_names(names)]
    if odd := [task for task, _, model in parts if not model]:
        raise SteelyardError(f"The cell {quote(odd[0])} should be TASK/MODEL, as in ioi/gpt2.")
    cells = [Cell(choose_task(task), next(iter(read_models(model)))) for task, _, model in parts]
    return in_order(cells), read_models([model for _, _, model in parts])


def spell_models(models: Mapping[str, str]) -> list[str]:
    """Write models back as the items that `read_models` takes."""
    return [name if is_mibs(label, name) else f"{label}={name}" for label, name in models.items()]


def is_mibs(label: str, name: str) -> bool:
    """Tell whether this is MIB's model for the label, rather than a stand-in."""
    return short_name(name) == label and not is_folder(as_path(name))


def last_name(path: str) -> str:
    """Give the last part of a path or a hub id, even of `.`. Links are not followed."""
    return Path(os.path.normpath(Path(path).absolute())).name


def slug(name: str) -> str:
    """Make a name safe as one part of a cell's folder name, which may hold no underscore."""
    return re.sub(r"(?:[^\w.]|_)+", "-", name).strip("-.")[:80]
