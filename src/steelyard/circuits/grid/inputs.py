"""Models and data, checked before long work and pinned, so that a unit's key can name them."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from steelyard import tasks
from steelyard.circuits.cells import Cell
from steelyard.circuits.graph import Graph
from steelyard.core.defaults import BUILT_IN_DATA
from steelyard.core.downloads import fetch
from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.models import names
from steelyard.models.identity import Pinned, pin
from steelyard.models.loading import ModelSpec
from steelyard.tasks.pairs import Pairs


@dataclass(frozen=True)
class PinnedModel(Pinned):
    graph: Graph

    @classmethod
    def of(cls, name: str, revision: str | None, device: str | None, dtype: str | None) -> Self:
        spec = ModelSpec(name, revision, device or "auto", dtype or "float32")
        graph = Graph.from_config(spec.check())
        pinned = pin(spec)
        return cls(pinned.spec, pinned.version, graph)

    def truth(self) -> Path:
        """InterpBench's true circuit, which lies beside its weights."""
        folder = self.spec.folder
        if folder is None:
            return fetch(names.TRUTH, "name a folder with --model interpbench=FOLDER")
        if not (path := folder / names.TRUTH.filename).is_file():
            raise SteelyardError(f"{self.spec.name} has no {path.name} with the true edges.")
        return path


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
