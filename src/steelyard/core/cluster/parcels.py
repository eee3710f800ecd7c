"""A call and its answer as bytes. Dask carries them without importing what they hold."""

import hashlib
import io
import os
import pickle
import socket
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import cloudpickle

from steelyard.core.errors import SteelyardError, SteelyardWarning, warn
from steelyard.core.executor import Call
from steelyard.core.files import StrPath, as_path, is_folder, standing_in, write_atomically
from steelyard.core.hashing import code_hash

_CACHED = type(lru_cache(print))


@dataclass(frozen=True)
class Cargo:
    """A file or a folder that a call reads."""

    source: Path
    files: Sequence[str]
    """Relative to the source's parent."""
    stamp: str
    """Changes whenever a file does."""

    @classmethod
    def of(cls, name: StrPath) -> Self:
        source = Path(os.path.abspath(as_path(name)))  # noqa: PTH100 (a link keeps its name)
        paths = sorted(_files_in(source)) if is_folder(source) else [source]
        try:
            marks = [(path, (s := path.stat()).st_size, s.st_ctime_ns) for path in paths]
        except OSError as error:
            raise SteelyardError(f"Cannot read {error.filename}: {error.strerror}.") from error
        stamp = hashlib.sha256(ascii([socket.gethostname(), source, marks]).encode()).hexdigest()
        return cls(source, [str(path.relative_to(source.parent)) for path in paths], stamp[:32])


@dataclass(frozen=True)
class Parcel:
    function: bytes = field(repr=False)
    reads: Mapping[str, Cargo]
    writes: Sequence[str]
    code: str

    @classmethod
    def of(cls, call: Call[Any]) -> Self:
        buffer = io.BytesIO()
        try:
            _Packer(buffer, {name for name in call.reads if isinstance(name, Path)}).dump(
                call.function
            )
        except (pickle.PicklingError, TypeError) as error:
            raise SteelyardError(f"This work cannot be sent to a cluster: {error}.") from error
        reads = {os.fspath(name): Cargo.of(name) for name in call.reads}
        return cls(buffer.getvalue(), reads, [os.fspath(name) for name in call.writes], code_hash())

    def open(self, hold: Path) -> bytes:
        """Make the call where the cargo lies in `hold`, and give a pickled `Answer`."""
        with (
            tempfile.TemporaryDirectory(dir=hold) as folder,
            warnings.catch_warnings(record=True, action="always") as said,
        ):
            copies = {name: hold / own.stamp / own.source.name for name, own in self.reads.items()}
            drafts = {
                name: Path(folder, f"{number}{Path(name).suffix}")
                for number, name in enumerate(self.writes)
            }
            try:
                with standing_in(copies | drafts):
                    value = _Unpacker(self.function, as_path).load()()
                files = {name: path.read_bytes() for name, path in drafts.items()}
                ours = [str(w.message) for w in said if w.category is SteelyardWarning]
                return _Renamer.dumps(Answer(value, files, ours), copies | drafts)
            except SteelyardError as error:
                return _Renamer.dumps(Answer(error=SteelyardError(str(error))), copies | drafts)
            except Exception:
                failure = RuntimeError(f"On {socket.gethostname()}: {traceback.format_exc()}")
                return pickle.dumps(Answer(error=failure))

    def deliver(self, reply: bytes) -> Any:
        """The call's value, leaving this machine as if the call had been made here."""
        answer = _Unpacker(reply, str).load()
        if answer.error is not None:
            raise answer.error
        for name in self.writes:
            write_atomically(name, answer.files[name])
        for message in answer.warnings:
            warn(message)
        return answer.value


@dataclass(frozen=True)
class Answer:
    value: Any = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    error: Exception | None = None


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from filter(Path.is_file, (Path(parent, name) for name in names))


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, travelling: set[Path]) -> None:
        super().__init__(file)
        self._travelling = travelling

    def persistent_id(self, value: object) -> str | None:
        return str(value) if isinstance(value, Path) and value in self._travelling else None

    def reducer_override(self, value: Any) -> Any:
        # pickle knows a cached function only by its name, which need not lead back to it.
        if isinstance(value, _CACHED):
            module, name = sys.modules.get(value.__module__), getattr(value, "__qualname__", "")
            if getattr(module, name, None) is not value:
                return _cached, (value.__wrapped__, value.cache_parameters()["maxsize"])
        return super().reducer_override(value)


class _Renamer(cloudpickle.Pickler):  # type: ignore[misc]
    """Puts the user's names back wherever a Result or a message names a copy."""

    names: Mapping[str, str]

    @classmethod
    def dumps(cls, answer: Answer, copies: Mapping[str, Path]) -> bytes:
        pickler = cls(buffer := io.BytesIO())
        pickler.names = {str(path): name for name, path in copies.items()}
        pickler.dump(answer)
        return buffer.getvalue()

    def persistent_id(self, value: object) -> str | None:
        if not isinstance(value, str) or not any(path in value for path in self.names):
            return None
        for path, name in self.names.items():
            value = value.replace(path, name)
        return value


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, restore: Callable[[str], object]) -> None:
        super().__init__(io.BytesIO(data))
        self._restore = restore

    def persistent_load(self, name: str) -> object:
        return self._restore(name)


def _cached(function: Callable[..., Any], size: int | None) -> Callable[..., Any]:
    return lru_cache(size)(function)
