"""A model held to one version, so that the key of a unit of work can name it."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from steelyard.core.errors import SteelyardError
from steelyard.core.executor import resident
from steelyard.core.files import file_hash, is_stand_in
from steelyard.models import interpbench
from steelyard.models.loading import ModelSpec
from steelyard.models.model import Model

_MODEL_FILES = ("*.json", "*.safetensors", "*.bin", "*.model", "*.txt", "*.pkl", "*.pth", "*/*.pth")


@dataclass(frozen=True)
class Pinned:
    spec: ModelSpec
    version: str
    """A commit on the hub, or a stamp of the files on this machine."""

    @property
    def key(self) -> tuple[str, ...]:
        return self.spec.name, self.version, str(self.spec.device), str(self.spec.dtype)

    @property
    def device(self) -> str:
        return str(self.spec.device or "auto")

    def load(self) -> Model:
        """Once, for all the units that follow one another with this model."""
        return resident(self.key, self._load)

    def _load(self) -> Model:
        model, folder = self.spec.load(), self.spec.folder
        if folder and not is_stand_in(self.spec.name) and _stamp(folder) != self.version:
            raise SteelyardError(f"The files of {self.spec.name} changed during the run.")
        return model


def pin(spec: ModelSpec) -> Pinned:
    if spec.folder:
        return Pinned(spec, _stamp(spec.folder))
    if files := interpbench.find_files(spec.name, None, spec.revision):
        return Pinned(spec, f"{file_hash(files.config)} {file_hash(files.weights())}")
    return Pinned(replace(spec, revision=spec.commit), str(spec.commit))


def _stamp(folder: Path) -> str:
    """Reading every weight would take minutes. No write leaves a file's change time as it was."""
    files = sorted(file for kind in _MODEL_FILES for file in folder.glob(kind) if file.is_file())
    marks = [(str(f.relative_to(folder)), f.stat().st_size, f.stat().st_ctime_ns) for f in files]
    return hashlib.sha256(ascii(marks).encode()).hexdigest()
