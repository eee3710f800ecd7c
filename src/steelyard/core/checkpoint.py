"""Checkpoints, which let one long computation carry on after it was stopped."""

import io
import os
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from steelyard.core.errors import SteelyardError
from steelyard.core.files import as_path, write_atomically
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
