"""What one job does: it checks a submission, or scores one of its cells.

This module runs in a child process or on a cluster's worker, and never opens the database.
"""

import errno
import os
import shutil
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from steelyard.core.board import Board, Entry, Measure, Offer, Problem, Verdict, Workplace
from steelyard.core.errors import DownloadError, SteelyardError
from steelyard.core.files import is_disk_full, ran_out_of_room
from steelyard.core.result import Result
from steelyard.server.uploads import unpack

MEASURES_VERSION = 5
"""Raise this when boards measure a Result in another way, so that stored measures are redone."""

DISK_FULL = "a disk is full"
"""The one failure that is never a job's fault."""


class MeasuredResult(BaseModel, frozen=True):
    """A Result with its board's measures of it and, if its items are private, its redacted form.

    Stored Results are read back as plain ones, so a stricter type never refuses an old row.
    """

    whole: Result
    redacted: Result | None
    measures: Sequence[Measure]
    conditions: str
    version: int = 1

    @classmethod
    def of(cls, board: Board, result: Result, *, private: bool) -> Self:
        """Have the board measure a Result."""
        return cls(
            whole=result,
            redacted=board.redact(result) if private else None,
            measures=board.measures(result),
            conditions=board.conditions(result),
            version=MEASURES_VERSION,
        )

    @property
    def public(self) -> Result:
        """The form of the Result that anyone may see."""
        return self.redacted or self.whole


@dataclass(frozen=True)
class JobFailure:
    """Why an attempt failed. The error is public, and the traceback is for the operator alone."""

    error: str
    traceback: str | None = None


JobReport = Verdict | MeasuredResult | JobFailure


@dataclass(frozen=True)
class JobCall:
    """A picklable call that carries all that its job needs, and reports errors without raising."""

    board: Board
    offer: Offer
    entry: Entry
    """The entry has no folder yet. The job unpacks `upload` into one."""
    digest: str
    scratch: Path
    """A folder on the server. A worker that lacks the server's home uses one of its own."""
    upload: bytes | None = field(default=None, repr=False)
    cell: str | None = None
    """None for the check, which is given neither the seed nor the private files."""
    seed: int = field(default=0, repr=False)
    private_files: bytes | None = field(default=None, repr=False)

    def __call__(self) -> JobReport:
        is_private, scratch = False, self.scratch
        try:
            with self._workspace() as scratch:
                entry = self._unpack(scratch)
                if self.cell is None:
                    verdict = self._check(entry)
                    is_in_doubt = verdict.problems and lacks_space(scratch)
                    return JobFailure(DISK_FULL) if is_in_doubt else verdict
                is_private = self.board.is_private(self.offer, entry.form)
                return self._score(entry, self.cell, scratch, is_private)
        except Exception as error:
            if ran_out_of_room(error):
                return JobFailure(DISK_FULL, traceback.format_exc())
            message = _fixed_phrase(error)
            if isinstance(error, SteelyardError) and not is_private:
                message += ": " + str(error).replace(f"{scratch}/", "")
            return JobFailure(message, traceback.format_exc())

    @contextmanager
    def _workspace(self) -> Iterator[Path]:
        scratch = self.scratch
        if not os.access(scratch.parent, os.W_OK):
            local = Path(tempfile.gettempdir(), f"steelyard-jobs-{os.getuid()}")
            local.mkdir(mode=0o700, exist_ok=True)
            scratch = local / scratch.name
        (scratch / "work").mkdir(parents=True, exist_ok=True)
        shutil.rmtree(scratch / "files", ignore_errors=True)
        try:
            yield scratch
        except Exception as error:
            if lacks_space(scratch):  # asked now, since deleting the files makes space
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise
        finally:
            shutil.rmtree(scratch / "files", ignore_errors=True)

    def _unpack(self, scratch: Path) -> Entry:
        if self.upload is None:
            return self.entry
        folder, digest = unpack(self.upload, scratch / "files" / "upload", self.entry.form)
        if digest != self.digest:
            raise SteelyardError("The stored files are not those that were submitted.")
        return replace(self.entry, folder=folder)

    def _check(self, entry: Entry) -> Verdict:
        """Ask the board for its verdict, and add the rules that hold on every board."""
        verdict = self.board.verify(entry, self.offer)
        if verdict.problems:
            return verdict
        if verdict.runs_code and not self.offer.allow_code:
            problem = Problem(".", "data alone, as this server runs no submitted code", "Python")
            return replace(verdict, problems=[problem])
        if not verdict.cells:
            return replace(verdict, problems=[Problem(".", "a cell that is offered", "none")])
        return verdict

    def _score(self, entry: Entry, cell: str, scratch: Path, is_private: bool) -> MeasuredResult:
        private = None
        if self.private_files is not None:
            private, _ = unpack(self.private_files, scratch / "files" / "private")
        workplace = Workplace(self.seed, private, scratch / "work")
        result = self.board.run(entry, cell, self.offer, workplace)
        measured = MeasuredResult.of(self.board, result, private=is_private)
        if is_private and str(self.seed) in measured.public.to_json() + measured.conditions:
            raise RuntimeError(f"The {self.board.name} board would publish the private seed.")
        return measured


def lacks_space(scratch: Path) -> bool:
    """Tell whether a disk that jobs write to is full. Libraries often fail without saying so."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return any(map(is_disk_full, (str(scratch), tempfile.gettempdir(), HF_HUB_CACHE)))


def _fixed_phrase(error: Exception) -> str:
    # Even an exception's name can be made to carry a private item.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "out of memory"
    if isinstance(error, DownloadError):
        return "a download failed"
    return "could not be evaluated" if isinstance(error, SteelyardError) else "internal error"
