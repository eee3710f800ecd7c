"""Keep visitors' files in memory, and read each as its visitor says."""

import re
import secrets
import threading
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from starlette.datastructures import FormData

from steelyard.agreement import ScoreTable, board
from steelyard.agreement.options import ReadOptions
from steelyard.agreement.tables.reading import Choices, read_with_choices
from steelyard.core.downloads import UNPRINTABLE
from steelyard.core.errors import SteelyardError
from steelyard.server.records import BadInput, NotFound
from steelyard.web.api import uploads_of

UPLOADS_KEPT = 64
_SENTENCE_END = re.compile(r"""(?<=[.?]) (?=[A-Z`'"])""")
_QUOTED = re.compile(r"""(?<!\w)(['"]).*?\1(?!\w)""")
_FOR_A_TERMINAL = re.compile(r"(?<![\w-])--[a-z]|`[a-z]+ [a-z]|alias file")


@dataclass(frozen=True, eq=False)
class UploadedFile:
    """A visitor's file. Its name is its scores' source, and names a column that has no name."""

    name: str
    content: bytes = field(repr=False)

    @classmethod
    def of(cls, form: FormData) -> Self:
        """Take the file of a form."""
        for sent in uploads_of(form):
            name = UNPRINTABLE.sub("", sent.name.replace("\\", "/").rpartition("/")[2])
            return cls(name[-60:].lstrip(". ") or "upload", sent.file.read())
        raise BadInput("Choose a file of scores to upload.")


class UploadStore:
    """The files that were last used, each of which only its own visitor can find."""

    def __init__(self) -> None:
        self._files: dict[tuple[str, str], UploadedFile] = {}
        self._lock = threading.Lock()

    def keep(self, visitor: str, file: UploadedFile) -> str:
        """Keep a file until others push it out, and give its id."""
        name = secrets.token_hex(8)
        with self._lock:
            self._files[visitor, name] = file
            if len(self._files) > UPLOADS_KEPT:
                del self._files[next(iter(self._files))]
        return name

    def find(self, visitor: str, name: str) -> UploadedFile | None:
        """Find the file that this visitor uploaded under an id. No id names no file."""
        with self._lock:
            if found := self._files.pop((visitor, name), None):
                self._files[visitor, name] = found  # now the last to be pushed out
        if name and found is None:
            raise NotFound(
                "This address names an upload of another browser, or one that is no longer kept. "
                "Upload the table again."
            )
        return found

    def remove(self, visitor: str) -> None:
        """Delete a visitor's files, with those that later uploads took the place of."""
        with self._lock:
            self._files = {key: file for key, file in self._files.items() if key[0] != visitor}


@dataclass(frozen=True, eq=False)
class Reading:
    """A file's table or the reason why it has none, and the other ways to read it."""

    outcome: ScoreTable | SteelyardError
    choices: Choices

    @property
    def table(self) -> ScoreTable | None:
        """The table, if the file could be read."""
        return self.outcome if isinstance(self.outcome, ScoreTable) else None

    def require(self) -> ScoreTable:
        """Give the table, or raise the reason."""
        if isinstance(self.outcome, SteelyardError):
            raise copy(self.outcome)  # a traceback would keep the request alive in the cache
        return self.outcome


def read_upload(file: UploadedFile, options: ReadOptions) -> Reading:
    """Read a visitor's table, within the page's limits. No message gives the path of its copy."""
    choices = Choices()
    with TemporaryDirectory() as folder:
        (path := Path(folder, file.name)).write_bytes(file.content)
        try:
            table = read_with_choices(path, options, choices)
            _check_size(table, file.name)
        except SteelyardError as error:
            error.args = (str(error).replace(str(path), file.name),)
            return Reading(copy(error), choices)
    notes = tuple(note.replace(str(path), file.name) for note in table.notes)
    return Reading(replace(table, notes=notes), choices)


def _check_size(table: ScoreTable, name: str) -> None:
    for size, limit, what in (
        (len(table.models), board.MAX_UPLOAD_MODELS, "models"),
        (len(table.columns), board.MAX_UPLOAD_BENCHMARKS, "benchmarks"),
    ):
        if size > limit:
            raise SteelyardError(
                f"{name} has {size:,} {what}, and this page takes up to {limit:,}."
            )


def for_visitors(text: object) -> str:
    """Leave out a message's sentences about flags and commands, which a visitor cannot use."""
    sentences = _SENTENCE_END.split(str(text))
    return " ".join(one for one in sentences if not _FOR_A_TERMINAL.search(_QUOTED.sub("", one)))
