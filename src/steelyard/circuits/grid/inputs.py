"""Models and data, checked before long work and pinned, so that a unit's key can name them."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import huggingface_hub

from steelyard import tasks
from steelyard.circuits.cells import Cell
from steelyard.circuits.graph import Graph
from steelyard.core.defaults import BUILT_IN_DATA
from steelyard.core.downloads import fetch
from steelyard.core.errors import SteelyardError
from steelyard.core.executor import file_hash, resident
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.models import interpbench
from steelyard.models.loading import ModelSpec
from steelyard.models.model import Model
from steelyard.tasks.pairs import Pairs

_MODEL_FILES = ("*.json", "*.safetensors", "*.bin", "*.model", "*.txt", "*.pkl", "*.pth", "*/*.pth")


@dataclass(frozen=True)
class PinnedModel:
    spec: ModelSpec
    graph: Graph
    version: str
    """A commit on the hub, or a stamp of the files on this machine."""

    @classmethod
    def of(cls, name: str, revision: str | None, device: str | None, dtype: str | None) -> Self:
        spec = ModelSpec(name, revision, device or "auto", dtype or "float32")
        graph = Graph.from_config(spec.check())
        if folder := _folder(spec):
            return cls(spec, graph, _stamp(folder))
        if files := interpbench.find_files(spec.name, None, revision):
            return cls(spec, graph, f"{file_hash(files.config)} {file_hash(files.weights())}")
        # `check` has just put the config in the cache, where a snapshot is named for its commit.
        config = huggingface_hub.try_to_load_from_cache(spec.name, "config.json", revision=revision)
        commit = Path(str(config)).parent.name
        return cls(replace(spec, revision=commit), graph, commit)

    @property
    def key(self) -> tuple[str, ...]:
        return self.spec.name, self.version, str(self.spec.device), str(self.spec.dtype)

    def load(self) -> Model:
        return resident(self.key, self._load)

    def truth(self) -> Path:
        """InterpBench's true circuit, which lies beside its weights."""
        folder = _folder(self.spec)
        if folder is None:
            return fetch(interpbench.TRUTH, "name a folder with --model interpbench=FOLDER")
        if not (path := folder / interpbench.TRUTH.filename).is_file():
            raise SteelyardError(f"{self.spec.name} has no {path.name} with the true edges.")
        return path

    def _load(self) -> Model:
        model, folder = self.spec.load(), _folder(self.spec)
        if folder and _stamp(folder) != self.version:
            raise SteelyardError(f"The files of {self.spec.name} changed during the run.")
        return model


@dataclass(frozen=True)
class PinnedPairs:
    pairs: Pairs
    key: str

    @classmethod
    def load(cls, task: str, data: StrPath, **options: Any) -> Self:
        """As `tasks.load`, except that a folder may hold a folder for each task."""
        if not (isinstance(data, str) and data in BUILT_IN_DATA):
            own = (Path(data, name) for name in (task, task.replace("_", "-")))
            data = next((folder for folder in own if is_folder(as_path(folder))), data)
        pairs = tasks.load(task, data, **options)
        return cls(pairs, hashlib.sha256(ascii(vars(pairs)).encode()).hexdigest())


def ablation_files(
    given: StrPath | None, cells: Sequence[Cell], *, needed: bool
) -> dict[Cell, Path | None]:
    """Each cell's vectors for the optimal ablation, from a file or a folder of them."""
    if needed and given is None:
        raise SteelyardError(
            "The optimal ablation needs vectors from `steelyard circuits train-ablation`. Name "
            "them with --ablation-file."
        )
    if given is None:
        return dict.fromkeys(cells)
    if not needed:
        raise SteelyardError(
            "--ablation-file is for the optimal ablation, which nothing here uses."
        )
    path = as_path(given)
    if not os.path.lexists(path):
        raise SteelyardError(f"There is no file or folder {given}.")
    if not is_folder(path) and len(cells) == 1:
        return {cells[0]: path}
    found = {file.stem: file for file in sorted(path.glob("*"))}
    if missing := [cell.folder for cell in cells if cell.folder not in found]:
        raise SteelyardError(
            f"Each cell has its own optimal ablation, so {given} should be a folder with a file "
            f"named for each. It lacks {', '.join(missing)}."
        )
    return {cell: found[cell.folder] for cell in cells}


def _folder(spec: ModelSpec) -> Path | None:
    return path if is_folder(path := as_path(spec.name)) else None


def _stamp(folder: Path) -> str:
    """Reading every weight would take minutes. No write leaves a file's change time as it was."""
    files = sorted(file for kind in _MODEL_FILES for file in folder.glob(kind) if file.is_file())
    marks = [(str(f.relative_to(folder)), f.stat().st_size, f.stat().st_ctime_ns) for f in files]
    return hashlib.sha256(ascii(marks).encode()).hexdigest()
