"""The server's home folder: its `config.toml`, its secret, and the free space on its disks."""

import hmac
import logging
import os
import re
import secrets
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any, Literal

import tomlkit
from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from steelyard.core import files
from steelyard.core.board import Board, Offer
from steelyard.core.errors import SteelyardError, choose, explain, first_line
from steelyard.core.files import StrPath, as_path
from steelyard.core.hosting import GENERATED, PRIVATE, PUBLIC, data_kind
from steelyard.core.redaction import is_local, public_name
from steelyard.server.records import Unavailable

log = logging.getLogger(__name__)

FORMAT = 1
NO_SPACE = "The server's disk is full, so nothing was stored and no slot was used. Try again later."
_NAMED_DATA = (GENERATED, *PUBLIC)
_FAILED_WRITE_SECONDS = 60


class _ConfigTable(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class UploadLimits(_ConfigTable, frozen=True):
    """The `[limits]` table, which bounds the size of one submission."""

    upload_mb: int = Field(default=512, gt=0)
    unpacked_mb: int = Field(default=4096, gt=0)
    files: int = Field(default=10_000, gt=0)


class JobsConfig(_ConfigTable, frozen=True):
    """The `[jobs]` table. One check runs beside the `workers` that score cells."""

    workers: int = Field(default=1, ge=1)
    attempts: int = Field(default=3, ge=1)
    retry_seconds: float = Field(default=10, ge=0, le=86_400)
    run_minutes: float = Field(default=720, gt=0)
    check_minutes: float = Field(default=20, gt=0)


class BoardConfig(Offer, frozen=True):
    """A `[boards.NAME]` table, which is an offer and a quota."""

    quota: int = Field(ge=0)

    @property
    def offer(self) -> Offer:
        """The offer as the board gets it, with the operator's paths and keys."""
        return Offer(**self.model_dump(exclude={"quota"}))

    @property
    def public_offer(self) -> Offer:
        """The offer without any path, and without any setting that could be an address or a key."""
        settings = {
            name: value
            for name, value in self.settings.items()
            if isinstance(value, int | float)
            or re.fullmatch(r"[a-z]{1,16}", str(value))
            or (name == "tasks" and re.fullmatch(r"[A-Za-z_ ,'\[\]-]+", str(value)))
        }
        public = {
            "cells": [_public_cell(cell)[0] for cell in self.cells],
            "models": list(map(public_name, self.models)),
            "data": data_kind(self),
            "settings": settings,
            "device": None,
        }
        return self.offer.model_copy(update=public)

    @property
    def paths(self) -> dict[str, str]:
        """The public name of each folder that the offer names, under each spelling of its path."""
        names = {model: public_name(model) for model in self.models if is_local(model)}
        for cell, folder in map(_public_cell, self.cells):
            names |= {folder: cell.rpartition("/")[2]} if folder else {}
        names |= {self.data: PRIVATE} if self.private_folder else {}
        return names | {str(as_path(path).resolve()): name for path, name in names.items()}

    @property
    def private_folder(self) -> Path | None:
        """The operator's folder of private items, if `data` names one."""
        return None if self.data in _NAMED_DATA else Path(self.data)


class Config(_ConfigTable, frozen=True):
    """The whole of `config.toml`. docs/hosting.md explains each setting."""

    format: int = FORMAT
    title: str = "Steelyard"
    contact: str = ""
    signup: Literal["closed", "approval", "open"] = "closed"
    signups_per_address: int = Field(default=3, ge=1)
    signups_per_day: int = Field(default=100, ge=1)
    database: str | None = None
    agreement: bool = True
    notices: Mapping[str, str] = Field(default_factory=dict)
    limits: UploadLimits = UploadLimits()
    jobs: JobsConfig = JobsConfig()
    boards: Mapping[str, BoardConfig] = Field(default_factory=dict)


def read_config(path: Path, boards: Mapping[str, Board]) -> Config:
    """Read a config, make its private folders absolute, and have each board accept its offer."""
    try:
        record = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SteelyardError(f"{path} is not valid TOML: {error}.") from error
    written = record.get("format")
    if not isinstance(written, int):
        raise SteelyardError(f"{path} should begin with the line `format = {FORMAT}`.")
    if written > FORMAT:
        raise files.too_new(path, "config", written, FORMAT)
    try:
        if isinstance(texts := record.get("notices"), dict):
            known = [*boards, "agreement"]
            record["notices"] = {choose("board", name, known): text for name, text in texts.items()}
        if isinstance(tables := record.get("boards"), dict):
            named = ((choose("board", name, boards), table) for name, table in tables.items())
            record["boards"] = {n: _with_defaults(boards[n], t, path.parent) for n, t in named}
        config = Config.model_validate(record)
    except ValidationError as error:
        raise SteelyardError(f"{path}, {explain(error)}.") from error
    except SteelyardError as error:
        raise SteelyardError(f"{path}: {error}") from error
    for name, table in config.boards.items():
        try:
            boards[name].columns(table.offer)
        except SteelyardError as error:
            raise SteelyardError(f"{path}: [boards.{name}]: {error}") from error
    return config


def read_text(path: Path) -> str:
    """Read a small file that the operator may have edited, in whichever encoding it was saved."""
    return files.decode(files.read_bytes(path, limit_mb=1), path)[0]


class Home:
    """The folder that holds everything of one server, apart from a PostgreSQL database."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = as_path(folder).resolve()
        self.config = self.folder / "config.toml"
        self.secret = self.folder / "secret"
        self.sqlite = self.folder / "steelyard.db"
        self.uploads = self.folder / "uploads"
        self.scratch = self.folder / "scratch"
        self.logs = self.folder / "logs"

    def exists(self) -> bool:
        """Tell whether a server has been set up in this folder."""
        return os.path.lexists(self.config)

    def upload(self, submission: str) -> Path:
        """Give the path of a submission's stored files."""
        return self.uploads / f"{submission}.zip"

    def key(self, purpose: str) -> bytes:
        """Derive a key from the server's secret. No key gives the secret away."""
        return hmac.digest(read_text(self.secret).strip().encode(), purpose.encode(), "sha256")

    @contextmanager
    def opening(self, boards: Mapping[str, Board], database: str | None) -> Iterator[None]:
        """Make whatever is missing, readable by the operator alone. Other processes wait."""
        try:
            for folder in (self.folder, self.uploads, self.scratch, self.logs):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = FileLock(self.folder / "opening.lock").acquire()
        except OSError as error:
            message = f"Cannot use {self.folder} as the server's home: {error.strerror}."
            raise SteelyardError(message) from error
        with lock:
            if not self.secret.exists():
                write_privately(self.secret, secrets.token_hex(32) + "\n")
            if is_new := not self.exists():
                write_privately(self.config, _default_config(boards, database))
            try:
                yield
            except SteelyardError:
                if is_new:  # the config would remember a wrong database
                    self.config.unlink()
                raise


def write_privately(path: Path, text: str) -> None:
    """Write a file that only its owner may read."""
    files.write_atomically(path, text)
    path.chmod(0o600)


class DiskSpace:
    """Watches the server's disks, by their free space and by the writes that fail."""

    def __init__(self, home: Home, sqlite: str | None) -> None:
        self._folders = {
            "the server's home": home.uploads,
            "the jobs' scratch folder": home.scratch,
            "temporary files": Path(tempfile.gettempdir()),
        } | ({"the database": Path(sqlite).parent} if sqlite else {})
        self._failed_at: dict[str, float] = {}

    def full_disk(self) -> str | None:
        """Say which disk is full, if any, in a public sentence that names no path."""
        full = (name for name, folder in self._folders.items() if files.is_disk_full(folder))
        return next((f"The disk of {name} is full." for name in full), None)

    def problem(self) -> str | None:
        """Name a full disk, or a recent failed write: a quota or a remote disk shows only so."""
        since = monotonic() - _FAILED_WRITE_SECONDS
        failed = (what for what, moment in self._failed_at.copy().items() if moment > since)
        sentences = (f"The disk is too full for {what}." for what in failed)
        return self.full_disk() or next(sentences, None)

    @contextmanager
    def writing(self, what: str) -> Iterator[None]:
        """Turn a write that finds no space into a refusal, and remember it for `problem`."""
        try:
            yield
        except Exception as error:
            if isinstance(error, Unavailable) or not files.ran_out_of_room(error):
                raise
            if not self.full_disk():
                self._failed_at[what] = monotonic()
            log.error("No room for %s: %s", what, first_line(error))
            raise Unavailable(NO_SPACE) from error
        self._failed_at.pop(what, None)


def _default_config(boards: Mapping[str, Board], database: str | None) -> str:
    record = Config(database=database, signup="approval").model_dump(exclude_none=True)
    record["boards"] = {name: _default_table(board) for name, board in boards.items()}
    return (
        "# Read when the server starts. docs/hosting.md explains every setting.\n"
        "# A board without a [boards.NAME] table is not offered.\n" + tomlkit.dumps(record)
    )


def _default_table(board: Board) -> dict[str, Any]:
    quota = 2 if board.subject == "method" else 5  # a method can be tuned to the private split
    return {"quota": quota} | board.default.model_dump(mode="json", exclude_none=True)


def _with_defaults(board: Board, table: Any, home: Path) -> Any:
    if not isinstance(table, dict):
        return table  # pydantic says what is wrong with it
    # Only the rules have defaults. A limit that suits a CPU ends when its line is deleted.
    rules = ("quota", "data", "min_models", "min_tasks")
    table = {key: value for key, value in _default_table(board).items() if key in rules} | table
    if isinstance(table["data"], str) and table["data"] not in _NAMED_DATA:
        folder = home / as_path(table["data"])
        if not files.is_folder(folder) or home.is_relative_to(folder.resolve()):
            raise SteelyardError(
                f"boards.{board.name}.data should be {', '.join(_NAMED_DATA)} or a folder of "
                f"private items, and {folder} is not one."
            )
        table["data"] = str(folder)
    return table


def _public_cell(cell: str) -> tuple[str, str | None]:
    """Put a label in place of the model's folder in a cell's name, and give that folder too."""
    for mark in re.finditer("[/=]", cell):
        head, source = cell[: mark.start()], cell[mark.end() :].strip()
        if mark[0] == "=" and public_name(source) != source:
            return head, source
        if source and is_local(source):
            return f"{head}/{public_name(source)}", source
    return cell, None
