"""The folder that holds everything of one server, apart from a PostgreSQL database."""

import hmac
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

from filelock import FileLock

from steelyard.core.board import Board
from steelyard.core.errors import SteelyardError, first_line
from steelyard.core.files import (
    StrPath,
    as_path,
    decode,
    is_disk_full,
    ran_out_of_room,
    read_bytes,
    write_atomically,
)
from steelyard.server.config import default_text
from steelyard.server.refusals import Unavailable
from steelyard.server.store.states import log

_REMEMBERED_SECONDS = 60


class Home:
    def __init__(self, folder: StrPath) -> None:
        self.folder = as_path(folder).resolve()
        self.config = self.folder / "config.toml"
        self.secret = self.folder / "secret"
        self.sqlite = self.folder / "steelyard.db"
        self.uploads = self.folder / "uploads"
        self.scratch = self.folder / "scratch"
        self.logs = self.folder / "logs"

    @property
    def is_furnished(self) -> bool:
        return os.path.lexists(self.config)

    def upload(self, submission: str) -> Path:
        return self.uploads / f"{submission}.zip"

    @contextmanager
    def opening(self, boards: Mapping[str, Board], database: str | None) -> Iterator[None]:
        """Makes whatever is missing, for the operator's eyes alone. Other processes wait."""
        try:
            for folder in (self.folder, self.uploads, self.scratch, self.logs):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            turn = FileLock(self.folder / "opening.lock").acquire()
        except OSError as error:
            raise SteelyardError(
                f"Cannot use {self.folder} as the server's home: {error.strerror}."
            ) from error
        with turn:
            if not self.secret.exists():
                _write_privately(self.secret, secrets.token_hex(32) + "\n")
            if is_new := not self.is_furnished:
                _write_privately(self.config, default_text(boards, database))
            try:
                yield
            except SteelyardError:
                if is_new:  # it would remember a wrong database
                    self.config.unlink()
                raise

    def key(self, purpose: str) -> bytes:
        """Derived from the secret, which no key gives away."""
        secret = decode(read_bytes(self.secret, limit_mb=1), self.secret)[0].strip()
        return hmac.digest(secret.encode(), purpose.encode(), "sha256")


class Room:
    """Whether a server has room on its disks, by what is free and by the writes that fail."""

    def __init__(self, home: Home, sqlite: str | None) -> None:
        self._folders = {
            "the server's home": home.uploads,
            "the jobs' scratch folder": home.scratch,
            "temporary files": Path(tempfile.gettempdir()),
        } | ({"the database": Path(sqlite).parent} if sqlite else {})
        self._failed: dict[str, float] = {}

    def full_disk(self) -> str | None:
        """A public sentence, which names no path."""
        full = (name for name, folder in self._folders.items() if is_disk_full(folder))
        return next((f"The disk of {name} is full." for name in full), None)

    def shortage(self) -> str | None:
        """A quota or another machine's disk shows only in a write that has failed of late."""
        since = monotonic() - _REMEMBERED_SECONDS
        failed = (what for what, moment in self._failed.copy().items() if moment > since)
        sentences = (f"The disk is too full for {what}." for what in failed)
        return self.full_disk() or next(sentences, None)

    @contextmanager
    def writing(self, what: str) -> Iterator[None]:
        """Turns a write that finds no room into a refusal."""
        try:
            yield
        except Exception as error:
            if isinstance(error, Unavailable) or not ran_out_of_room(error):
                raise
            if not self.full_disk():
                self._failed[what] = monotonic()
            log.error("No room for %s: %s", what, first_line(error))
            raise no_room() from error
        self._failed.pop(what, None)


def no_room() -> Unavailable:
    return Unavailable(
        "The server's disk is full, so nothing was stored and no slot was used. Try again later."
    )


def _write_privately(path: Path, text: str) -> None:
    write_atomically(path, text)
    path.chmod(0o600)
