"""The folder that holds everything of one server, apart from a PostgreSQL database."""

import hmac
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from steelyard.core.board import Board
from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, as_path, decode, read_bytes, write_atomically
from steelyard.server.config import default_text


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


def _write_privately(path: Path, text: str) -> None:
    write_atomically(path, text)
    path.chmod(0o600)
