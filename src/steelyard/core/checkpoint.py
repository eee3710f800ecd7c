"""What one long run has finished so far, kept on disk so that the same run can carry on."""

import hashlib
import io
import json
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

from steelyard.core.errors import SteelyardError
from steelyard.core.files import as_path, write_atomically
from steelyard.core.hashing import code_hash
from steelyard.core.progress import note

FOLDER_VARIABLE = "STEELYARD_CHECKPOINTS"
SAVE_EVERY_SECONDS = 30.0
KEEP_DAYS = 30

State = Mapping[str, NDArray[Any]]


class Checkpoint:
    """The states of a run's stages, which must begin in the same order every time.

    Without a `save`, it keeps nothing.
    """

    def __init__(
        self, found: State | None = None, save: Callable[[State], None] | None = None
    ) -> None:
        self._arrays, self._save = dict(found or {}), save
        self._n_stages, self._saved_at, self._is_saved = 0, time.monotonic(), True

    def stage(self) -> tuple[State, Callable[[State], None]]:
        """The next stage's last state, and the function that takes each newer one.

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

        own = {k.removeprefix(prefix): v for k, v in self._arrays.items() if k.startswith(prefix)}
        return own, update

    @property
    def is_due(self) -> bool:
        """Whether a newer state would be written at once, for states that are dear to make."""
        return self._save is not None and time.monotonic() - self._saved_at >= SAVE_EVERY_SECONDS

    def flush(self) -> None:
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
    """The checkpoint of the run that the two keys identify. It is deleted when the run ends well.

    `slow_key` is asked for only if there is something to save or to resume.
    """
    digest = hashlib.sha256(json.dumps([code_hash(), key], sort_keys=True).encode()).hexdigest()
    path, stamp = checkpoint_folder() / f"{digest[:32]}.npz", cache(slow_key)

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
    _remove(path)


def checkpoint_folder() -> Path:
    if named := os.environ.get(FOLDER_VARIABLE):
        return as_path(named)
    import platformdirs

    return platformdirs.user_cache_path("steelyard") / "checkpoints"


def _read(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):  # absent or damaged: start again
        return {}


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob("[0-9a-f]" * 32 + ".npz"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > KEEP_DAYS * 86_400:
                path.unlink()
