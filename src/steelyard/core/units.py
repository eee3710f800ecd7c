"""Long work as units that are stored as they finish, so that running again resumes it."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from steelyard.core.checkpoint import FOLDER_VARIABLE, checkpoint_folder
from steelyard.core.errors import SteelyardError, first_line
from steelyard.core.executor import Call, Executor
from steelyard.core.files import check_writable, file_hash, make_folder, write_atomically
from steelyard.core.hashing import code_hash
from steelyard.core.progress import note

FORMAT = 1


@dataclass(frozen=True)
class Output:
    """What a unit's function returns. It writes nothing itself, so it can run on any machine."""

    value: Any
    """Anything that JSON can hold."""
    files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Unit:
    name: str
    key: Mapping[str, Any]
    """As JSON, all that the output depends on, apart from `inputs` and Steelyard's own code."""
    function: Callable[[], Output]
    """Picklable: a partial of a module's function."""
    inputs: Sequence[Path] = ()
    """The files that it reads. Their content is part of the key."""
    reads: Sequence[str] = ()
    """Further files and folders, for which `key` already stands."""
    device: str | None = None


@dataclass(frozen=True)
class Outcome:
    index: int
    """The unit's place in the list."""
    value: Any = None
    files: Mapping[str, Path] = field(default_factory=dict)
    failure: str | None = None
    """Why there is no value."""


class Store:
    """A folder of finished units.

    Every name is a hash and every write is atomic, so runs can share one without a lock.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        make_folder(folder)
        check_writable(folder / "record.json")

    def save(self, key: str, name: str, output: Output) -> None:
        files = {}
        for label, content in output.files.items():
            files[label] = hashlib.sha256(content).hexdigest() + Path(label).suffix
            write_atomically(self.folder / files[label], content)
        value = json.loads(json.dumps(output.value, allow_nan=False))  # as it will be read back
        body = {"format": FORMAT, "key": key, "name": name, "value": value, "files": files}
        record = json.dumps(body | {"checksum": _digest(body)})
        write_atomically(self.folder / f"{key}.json", record)

    def load(self, key: str) -> tuple[Any, dict[str, Path]] | None:
        """A unit's value and files; None if it is missing or any part of it is damaged."""
        try:
            body = json.loads((self.folder / f"{key}.json").read_bytes())
            whole = body.pop("checksum") == _digest(body)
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
        """Whether some unit made a file of this content."""
        return (self.folder / f"{file_hash(path)}{path.suffix}").exists()


@contextmanager
def cell_store() -> Iterator[Store]:
    """Beside the checkpoints. Like them, it is not worth refusing a run for."""
    with ExitStack() as stack:
        try:
            store = Store(checkpoint_folder() / "cells")
        except SteelyardError as error:
            note(f"{error} Set {FOLDER_VARIABLE} to be able to resume this run.")
            store = Store(Path(stack.enter_context(TemporaryDirectory())))
        yield store


def run_units(
    units: Sequence[Unit], store: Store, executor: Executor, *, progress: bool = True
) -> Iterator[Outcome]:
    """An outcome for every unit: first those in the store, then the others as they finish.

    Put the units of one model side by side. A failure is not stored, so the next run tries again.
    """
    say = note if progress else lambda message: None
    keys = [_key(unit) for unit in units]
    waiting = []
    for index, key in enumerate(keys):
        if stored := store.load(key):
            say(f"{units[index].name}: already done")
            yield Outcome(index, *stored)
        else:
            waiting.append(index)

    def calls() -> Iterator[Callable[[], tuple[int, Output | str]]]:
        for number, index in enumerate(waiting, 1):
            unit = units[index]
            say(f"{unit.name} ({number} of {len(waiting)})")
            attempt = partial(_attempt, index, unit.function)
            yield Call(attempt, [*unit.inputs, *unit.reads], device=unit.device)

    for index, output in executor.map(calls()):
        unit, key = units[index], keys[index]
        failure = output if isinstance(output, str) else _keep(unit, key, output, store)
        if failure is None and (stored := store.load(key)):
            yield Outcome(index, *stored)
        else:
            failure = failure or f"Its record in {store.folder} could not be read back."
            say(f"{unit.name} failed: {failure}")
            yield Outcome(index, failure=failure)


def _attempt(index: int, function: Callable[[], Output]) -> tuple[int, Output | str]:
    # A failure travels as text: a traceback would hold on to the model.
    try:
        return index, function()
    except SteelyardError as error:
        return index, str(error)
    except Exception as error:
        return index, f"{type(error).__name__}: {first_line(error)}"


def _keep(unit: Unit, key: str, output: Output, store: Store) -> str | None:
    """Store the output, or say why not. A full disk is no unit's fault, and stops the run."""
    if _key(unit) != key:
        return "One of its files changed during the run."
    try:
        store.save(key, unit.name, output)
    except SteelyardError:
        raise
    except (TypeError, ValueError) as error:
        return f"Its result cannot be stored as JSON: {first_line(error)}"
    return None


def _key(unit: Unit) -> str:
    return _digest([code_hash(), unit.key, [file_hash(path) for path in unit.inputs]])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
