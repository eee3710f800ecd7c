"""Long work that resumes: checkpoints inside one computation, and stored units of a run."""

import hashlib
import io
import json
import os
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from steelyard.core.errors import SteelyardError, first_line
from steelyard.core.executor import Call, Executor, using
from steelyard.core.files import (
    StrPath,
    as_path,
    check_writable,
    file_hash,
    make_folder,
    write_atomically,
)
from steelyard.core.hashing import code_hash, digest
from steelyard.core.progress import note

FOLDER_VARIABLE = "STEELYARD_CHECKPOINTS"
SAVE_EVERY_SECONDS = 30.0
KEEP_DAYS = 30

State = Mapping[str, NDArray[Any]]


class Checkpoint:
    """Holds the state of each stage of a run. The stages must always begin in the same order.

    Without a `save`, it keeps nothing.
    """

    def __init__(
        self, found: State | None = None, save: Callable[[State], None] | None = None
    ) -> None:
        self._arrays, self._save = dict(found or {}), save
        self._n_stages, self._saved_at, self._is_saved = 0, time.monotonic(), True

    def stage(self) -> tuple[State, Callable[[State], None]]:
        """Begin the next stage. Gives its saved state, and a function to call with each new one.

        The arrays are written later, so they must not be changed once handed over.
        """
        self._n_stages += 1
        prefix = f"{self._n_stages}."

        def update(state: State) -> None:
            if self._save is not None:
                self._arrays = self._arrays | {prefix + key: state[key] for key in state}
                self._is_saved = False
                if self.is_due:
                    self.flush()

        last = {k.removeprefix(prefix): v for k, v in self._arrays.items() if k.startswith(prefix)}
        return last, update

    @property
    def is_due(self) -> bool:
        """Whether a new state would be written at once. Ask before making a costly one."""
        return self._save is not None and time.monotonic() - self._saved_at >= SAVE_EVERY_SECONDS

    def flush(self) -> None:
        """Write the latest states now."""
        if self._save is None or self._is_saved:
            return
        try:
            self._save(self._arrays)
        except (OSError, SteelyardError) as error:
            note(f"This run cannot be resumed if it is stopped ({error}). Set {FOLDER_VARIABLE}.")
            self._save = None
        self._saved_at, self._is_saved = time.monotonic(), True


@contextmanager
def checkpointed(key: object, slow_key: Callable[[], str]) -> Iterator[Checkpoint]:
    """Open the checkpoint of the run that the two keys identify, and delete it on success.

    `slow_key` is called only if there is something to save or to resume.
    """
    path, stamp = checkpoint_folder() / f"{digest([code_hash(), key])}.npz", cache(slow_key)

    def save(arrays: State) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, stamp=stamp(), **arrays)
        write_atomically(path, buffer.getvalue())
        _remove_abandoned(path.parent)

    found = _read(path)
    if found and str(found.pop("stamp", "")) == stamp():
        note("Carrying on from where this run was stopped")
    else:
        found = {}
    checkpoint = Checkpoint(found, save)
    try:
        yield checkpoint
    except BaseException:
        checkpoint.flush()
        raise
    with suppress(OSError):
        path.unlink()


def checkpoint_folder() -> Path:
    """Give the folder that `STEELYARD_CHECKPOINTS` names, or else one in the user's cache."""
    if named := os.environ.get(FOLDER_VARIABLE):
        return as_path(named)
    return user_cache_path("steelyard") / "checkpoints"


def _read(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):  # absent or damaged: start again
        return {}


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob("[0-9a-f]" * 32 + ".npz"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > KEEP_DAYS * 86_400:
                path.unlink()


FORMAT = 1


@dataclass(frozen=True)
class Unit:
    """One piece of work, with all that it needs to run on another machine.

    A unit with a key returns an `Output`, which is stored, and its failure stops no other unit.
    A unit without a key behaves as a plain call: it may return anything that can be pickled,
    nothing is stored or printed, and its error is raised.
    """

    name: str
    key: Mapping[str, Any] | None
    """All that the output depends on, as JSON, apart from `inputs` and Steelyard's source."""
    function: Callable[[], Any]
    inputs: Sequence[Path] = ()
    """The files that the function reads. Their content is part of the key."""
    reads: Sequence[StrPath] = ()
    """Further files and folders that it reads, which `key` already accounts for."""
    device: str | None = None
    """The device of the unit's model, if it has one."""
    writes: Sequence[StrPath] = ()
    """The files that a unit without a key writes. They are copied back from a worker."""


@dataclass(frozen=True)
class Output:
    """What a unit with a key returns: a JSON value, and the content of any files by name."""

    value: Any
    files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class UnitOutcome:
    """A finished unit's value and stored files, or the reason for its failure."""

    index: int
    """The unit's place in the list."""
    value: Any = None
    files: Mapping[str, Path] = field(default_factory=dict)
    failure: str | None = None


class Store:
    """A folder of finished units.

    Every name is a hash and every write is atomic, so runs can share the folder without a lock.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        make_folder(folder)
        check_writable(folder / "record.json")

    def save(self, key: str, name: str, output: Output) -> None:
        """Write a unit's files, and then the record that names them."""
        files = {}
        for label, content in output.files.items():
            files[label] = hashlib.sha256(content).hexdigest() + Path(label).suffix
            write_atomically(self.folder / files[label], content)
        value = json.loads(json.dumps(output.value, allow_nan=False))  # as it will be read back
        body = {"format": FORMAT, "key": key, "name": name, "value": value, "files": files}
        record = json.dumps(body | {"checksum": digest(body, 64)})
        write_atomically(self.folder / f"{key}.json", record)

    def load(self, key: str) -> tuple[Any, dict[str, Path]] | None:
        """Read a unit's value and files. Gives None if any part is missing or damaged."""
        try:
            body = json.loads((self.folder / f"{key}.json").read_bytes())
            whole = body.pop("checksum") == digest(body, 64)
            if not whole or (body["format"], body["key"]) != (FORMAT, key):
                return None
            files = {label: self.folder / name for label, name in body["files"].items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None
        intact = all(file_hash(path) == path.stem for path in files.values())
        return (body["value"], files) if intact else None

    def forget(self, units: Iterable[Unit]) -> None:
        """Delete these units' records. Their files stay, since other units may share them."""
        for unit in units:
            with suppress(OSError):
                (self.folder / f"{_key(unit)}.json").unlink()

    def holds(self, path: Path) -> bool:
        """Tell whether some unit made a file with the same content as `path`."""
        return (self.folder / f"{file_hash(path)}{path.suffix}").exists()


@contextmanager
def cell_store() -> Iterator[Store]:
    """Open the store beside the checkpoints, or a temporary one if that cannot be written."""
    with ExitStack() as stack:
        try:
            store = Store(checkpoint_folder() / "cells")
        except SteelyardError as error:
            note(f"{error} Set {FOLDER_VARIABLE} to be able to resume this run.")
            store = Store(Path(stack.enter_context(TemporaryDirectory())))
        yield store


def run_units(
    units: Sequence[Unit],
    store: Store | None = None,
    executor: Executor | None = None,
    *,
    progress: bool = True,
) -> Iterator[UnitOutcome]:
    """Yield each unit's outcome: first those in the store, then the others as they finish.

    Put the units of one model side by side, since a process keeps only its last model. A failure
    is not stored, so the next run tries again. Only units with a key need a `store`.
    """
    say = note if progress else lambda message: None
    keys = {index: _key(unit) for index, unit in enumerate(units) if unit.key is not None}
    waiting = []
    for index, unit in enumerate(units):
        if store and index in keys and (stored := store.load(keys[index])):
            say(f"{unit.name}: already done")
            yield UnitOutcome(index, *stored)
        else:
            waiting.append(index)

    def calls() -> Iterator[Call[UnitOutcome]]:
        for number, index in enumerate(waiting, 1):
            unit = units[index]
            if index in keys:
                say(f"{unit.name} ({number} of {len(waiting)})")
            attempt = partial(_attempt, index, unit.function, may_fail=index in keys)
            yield Call(attempt, [*unit.inputs, *unit.reads], unit.writes, unit.device)

    with using(executor) as running:
        for outcome in running.map(calls()):
            unit = units[outcome.index]
            if outcome.index in keys and outcome.failure is None:
                assert store is not None, "a unit with a key needs a store"
                outcome = _keep(outcome, unit, keys[outcome.index], store)
            if outcome.failure is not None:
                say(f"{unit.name} failed: {outcome.failure}")
            yield outcome


def run_unit(unit: Unit, executor: Executor | None = None) -> Any:
    """Run one unit that has no key, and return its value."""
    (outcome,) = run_units([unit], None, executor)
    return outcome.value


def _attempt(index: int, function: Callable[[], Any], *, may_fail: bool) -> UnitOutcome:
    try:
        return UnitOutcome(index, function())
    except Exception as error:
        if not may_fail:
            raise
        # A failure travels as text: a traceback would hold on to the model.
        unexpected = f"{type(error).__name__}: {first_line(error)}"
        is_ours = isinstance(error, SteelyardError)
        return UnitOutcome(index, failure=str(error) if is_ours else unexpected)


def _keep(outcome: UnitOutcome, unit: Unit, key: str, store: Store) -> UnitOutcome:
    """Store the output and read it back. A full disk is no unit's fault, and stops the run."""
    failed = partial(UnitOutcome, outcome.index)
    if _key(unit) != key:
        return failed(failure="One of its files changed during the run.")
    try:
        store.save(key, unit.name, outcome.value)
    except SteelyardError:
        raise
    except (TypeError, ValueError) as error:
        return failed(failure=f"Its result cannot be stored as JSON: {first_line(error)}")
    if stored := store.load(key):
        return UnitOutcome(outcome.index, *stored)
    return failed(failure=f"Its record in {store.folder} could not be read back.")


def _key(unit: Unit) -> str:
    return digest([code_hash(), unit.key, [file_hash(path) for path in unit.inputs]], 64)
