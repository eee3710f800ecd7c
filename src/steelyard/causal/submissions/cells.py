"""One method's sites for a task, a model and a variable, and MIB's names for their folders."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from steelyard.causal.official import MODEL_CLASSES, MODELS_OF, TASK_NAMES
from steelyard.causal.sites import Site
from steelyard.causal.submissions.manifest import Manifest, Shape, SiteRecord
from steelyard.causal.tasks.registry import choose_task, load_task
from steelyard.core.board import Problem
from steelyard.core.errors import SteelyardError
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
