"""Telling one model's weights from another's, so that stored work is reused only for the same."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor

from steelyard.core.errors import SteelyardError
from steelyard.core.executor import resident
from steelyard.core.files import file_hash, make_folder, write_atomically
from steelyard.core.hashing import digest
from steelyard.models import adapters
from steelyard.models.copies import private_copy
from steelyard.models.decoder import Model
from steelyard.models.loading import ModelSpec

# Responses are stored under a hash of these files, so the list must not change.
_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer.*", "vocab.*")
_OTHER_FILES = ("merges.txt", "*tokens*.json", "*.model", "*.index.json")
_LARGE_FILE_BYTES = 2**25
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def weights_id(model: ModelSpec | Model | Any, tokenizer: Any = None) -> str:
    """Return the hub commit of a model, or a hash of its files or of its tensors.

    An adapter's includes that of its base.

    Args:
        model: a `ModelSpec`, a `Model` or a transformers model. One in memory is identified by its
            tensors and not by its name, since they may have been changed after loading.
        tokenizer: for a model in memory; by default a `Model`'s.
    """
    if isinstance(model, ModelSpec):
        if files := model.interpbench_files:
            return _hash_files([files.config, files.weights(), *_find(model, _MODEL_FILES)])
        own = f"{model.name}@{model.own_commit}"
        if model.folder:
            own = _hash_files(_find(model, [*_MODEL_FILES, *adapters.WEIGHTS * bool(model.base)]))
        return f"{own} on {weights_id(model.base)}" if model.base else own
    if isinstance(model, Model):
        if model.module is None:
            return fingerprint([model.decoder])
        return weights_id(model.module, model.tokenizer if tokenizer is None else tokenizer)
    model = adapters.merged(model)
    config = model.config.to_dict() | {"_name_or_path": None, "transformers_version": None}
    end_tokens = getattr(model.generation_config, "eos_token_id", None)
    vocabulary = None if tokenizer is None else tokenizer.get_vocab()
    tensors = fingerprint(list(private_copy(model).state_dict().values()))  # some may be on disk
    return digest([tensors, repr(config), end_tokens, vocabulary])


@dataclass(frozen=True)
class Pinned:
    """A model that is not loaded yet, held to the weights that it had when the run began."""

    spec: ModelSpec
    version: str
    """Its `weights_id`, with a hash of the tokenizer's remaining files."""

    @property
    def key(self) -> tuple[str, ...]:
        """All that a unit's result depends on of the model."""
        return self.spec.name, self.version, str(self.spec.device), str(self.spec.dtype)

    @property
    def device(self) -> str:
        return str(self.spec.device or "auto")

    def load(self) -> Model:
        """Load the model, or return the copy that this process kept from the previous unit."""
        return resident(self.key, self._load)

    def _load(self) -> Model:
        model = self.spec.load()
        if self.spec.folders and _version(self.spec) != self.version:
            raise SteelyardError(f"The files of {self.spec.name} changed during the run.")
        return model


def pin(spec: ModelSpec) -> Pinned:
    """Fix a model's version, so that every unit of a run loads the same weights."""
    commit = None if spec.interpbench_files else spec.commit
    return Pinned(replace(spec, revision=commit) if commit else spec, _version(spec))


def _version(spec: ModelSpec) -> str:
    others = [path for part in (spec, spec.base) if part for path in _find(part, _OTHER_FILES)]
    return f"{weights_id(spec)} {_hash_files(others)}"


def _find(spec: ModelSpec, patterns: Iterable[str]) -> list[Path]:
    folder = spec.folder
    return sorted({path for glob in patterns for path in folder.glob(glob)}) if folder else []


def _hash_files(paths: Iterable[Path]) -> str:
    return digest([(path.name, _hash_file(path)) for path in paths])


def _hash_file(path: Path) -> str | None:
    with suppress(OSError):
        if path.stat().st_size >= _LARGE_FILE_BYTES:
            return _hash_large_file(path, file_stamp(path))
    return file_hash(path)


def file_stamp(path: Path) -> str:
    """Hash a file's name, size and change time. Every write moves the change time."""
    status = path.stat()
    return digest([str(path.resolve()), status.st_size, status.st_ino, status.st_ctime_ns])


@cache
def _hash_large_file(path: Path, stamp: str) -> str | None:
    """Reading a large model takes minutes, so each file's hash is kept in the user's cache."""
    record = platformdirs.user_cache_path("steelyard") / "hashes" / stamp
    with suppress(OSError, ValueError):
        if len(known := bytes.fromhex(record.read_text())) == hashlib.sha256().digest_size:
            return known.hex()
    if found := file_hash(path):
        with suppress(SteelyardError):  # without a cache, the file is read again next time
            make_folder(record.parent)
            write_atomically(record, found)
    return found


def fingerprint(values: Sequence[object]) -> str:
    """Return a quick checksum of tensors and the dataclasses that hold them.

    It guards against accidents, not against forgery.
    """
    return hashlib.sha256(repr(list(_parts(values))).encode()).hexdigest()


def _parts(value: object) -> Iterator[object]:
    if isinstance(value, Tensor):
        # A sum would be quicker, but blind to shuffled rows and flipped signs: common controls.
        bits = value.detach().cpu().contiguous().view(_INTEGERS[value.itemsize])
        yield value.shape, zlib.crc32(bits.numpy().data)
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
