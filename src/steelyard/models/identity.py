"""Which weights a model has, so that stored work is reused only for the same ones."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from steelyard.core.errors import SteelyardError
from steelyard.core.executor import resident
from steelyard.core.files import file_hash, is_stand_in
from steelyard.models import names
from steelyard.models.decoder import Decoder, Model
from steelyard.models.loading import ModelSpec

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(weights: Decoder | Sequence[object]) -> str:
    """A checksum of the weights and settings. It guards against accidents, not forgery."""
    return hashlib.sha256(repr(list(_parts(weights))).encode()).hexdigest()


def _parts(value: object) -> Iterator[object]:
    if isinstance(value, Tensor):
        # The bits are added as integers: that needs no copy, and no order of adding changes it.
        bits = value.view(_INTEGERS[value.itemsize])
        yield value.shape, int(bits.sum(dtype=bits.dtype))
    elif isinstance(value, torch.nn.Module):
        yield type(value).__name__
        yield from _parts(list(value.buffers()))
    elif is_dataclass(value):
        yield from _parts([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, Sequence) and not isinstance(value, str):
        for item in value:
            yield from _parts(item)
    elif not callable(value):
        yield value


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
    if files := names.find_files(spec.name, None, spec.revision):
        return Pinned(spec, f"{file_hash(files.config)} {file_hash(files.weights())}")
    return Pinned(replace(spec, revision=spec.commit), str(spec.commit))


def _stamp(folder: Path) -> str:
    """Reading every weight would take minutes. No write leaves a file's change time as it was."""
    files = sorted(file for kind in _MODEL_FILES for file in folder.glob(kind) if file.is_file())
    marks = [(str(f.relative_to(folder)), f.stat().st_size, f.stat().st_ctime_ns) for f in files]
    return hashlib.sha256(ascii(marks).encode()).hexdigest()
