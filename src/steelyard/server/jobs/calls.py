"""What a job does. A call carries all that it needs, and raises nothing."""

import errno
import os
import shutil
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from steelyard.core.board import Board, Entry, Offer, Problem, Verdict, Workplace
from steelyard.core.errors import DownloadError, SteelyardError
from steelyard.core.files import is_disk_full, ran_out_of_room
from steelyard.server.content.archives import unpack
from steelyard.server.scored import Scored

DISK_FULL = "a disk is full"
"""The one failure that is never a job's fault."""


@dataclass(frozen=True)
class Failure:
    error: str
    """Public."""
    traceback: str | None = None
    """For the operator alone."""


Report = Verdict | Scored | Failure


def lacks_room(scratch: Path) -> bool:
    """Whether a disk that a job writes to is full. Libraries often fail there without saying so."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return any(map(is_disk_full, (str(scratch), tempfile.gettempdir(), HF_HUB_CACHE)))


@dataclass(frozen=True)
class Call:
    board: Board
    offer: Offer
    entry: Entry
    """Without its folder, which comes from `upload`."""
    digest: str
    scratch: Path
    """On the server. A worker that lacks the server's home uses a folder of its own."""
    upload: bytes | None = field(default=None, repr=False)
    cell: str | None = None
    """None for the check, which is given neither the seed nor the private files."""
    seed: int = field(default=0, repr=False)
    private_files: bytes | None = field(default=None, repr=False)

    def __call__(self) -> Report:
        is_private, scratch = False, self.scratch
        try:
            with self._workspace() as scratch:
                entry = self._entry(scratch)
                if self.cell is None:
                    verdict = self._check(entry)
                    is_in_doubt = verdict.problems and lacks_room(scratch)
                    return Failure(DISK_FULL) if is_in_doubt else verdict
                is_private = self.board.is_private(self.offer, entry.form)
                return self._run(entry, self.cell, scratch, is_private)
        except Exception as error:
            if ran_out_of_room(error):
                return Failure(DISK_FULL, traceback.format_exc())
            said = _category(error)
            if isinstance(error, SteelyardError) and not is_private:
                said += ": " + str(error).replace(f"{scratch}/", "")
            return Failure(said, traceback.format_exc())

    @contextmanager
    def _workspace(self) -> Iterator[Path]:
        scratch = self.scratch
        if not os.access(scratch.parent, os.W_OK):
            own = Path(tempfile.gettempdir(), f"steelyard-jobs-{os.getuid()}")
            own.mkdir(mode=0o700, exist_ok=True)
            scratch = own / scratch.name
        (scratch / "work").mkdir(parents=True, exist_ok=True)
        shutil.rmtree(scratch / "files", ignore_errors=True)
        try:
            yield scratch
        except Exception as error:
            if lacks_room(scratch):  # asked before the files go, which makes room
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise
        finally:
            shutil.rmtree(scratch / "files", ignore_errors=True)

    def _entry(self, scratch: Path) -> Entry:
        if self.upload is None:
            return self.entry
        folder, digest = unpack(self.upload, scratch / "files" / "upload", self.entry.form)
        if digest != self.digest:
            raise SteelyardError("The stored files are not those that were submitted.")
        return replace(self.entry, folder=folder)

    def _check(self, entry: Entry) -> Verdict:
        """The board's verdict, with the rules that hold whatever a board says."""
        verdict = self.board.verify(entry, self.offer)
        if verdict.problems:
            return verdict
        if verdict.runs_code and not self.offer.allow_code:
            problem = Problem(".", "data alone, as this server runs no submitted code", "Python")
            return replace(verdict, problems=[problem])
        if not verdict.cells:
            return replace(verdict, problems=[Problem(".", "a cell that is offered", "none")])
        return verdict

    def _run(self, entry: Entry, cell: str, scratch: Path, is_private: bool) -> Scored:
        private = None
        if self.private_files is not None:
            private, _ = unpack(self.private_files, scratch / "files" / "private")
        workplace = Workplace(self.seed, private, scratch / "work")
        result = self.board.run(entry, cell, self.offer, workplace)
        scored = Scored.of(self.board, result, private=is_private)
        if is_private and str(self.seed) in scored.public.to_json() + scored.conditions:
            raise RuntimeError(f"The {self.board.name} board would publish the private seed.")
        return scored


def _category(error: Exception) -> str:
    """One of a few fixed phrases, since even an exception's name can be made to carry an item."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "out of memory"
    if isinstance(error, DownloadError):
        return "a download failed"
    return "could not be evaluated" if isinstance(error, SteelyardError) else "internal error"
