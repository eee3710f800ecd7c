"""Keep visitors' files and their answers about them in memory, and read each file as told."""

import hashlib
import threading
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator
from starlette.datastructures import FormData

from steelyard.agreement import ScoreTable, board
from steelyard.agreement.options import ReadOptions
from steelyard.agreement.tables.reading import MAX_NAME_LENGTH, Choices, read_with_choices
from steelyard.core.downloads import UNPRINTABLE
from steelyard.core.errors import SteelyardError
from steelyard.server.records import BadInput, NotFound
from steelyard.server.standings import Address
from steelyard.web.api import uploads_of

NO_MATCH = "-"
"""As the model that a name stands for, this refuses every match."""
KEPT_BYTES = 128 * 2**20
_LEAST_BYTES = 2**17  # so that the number of uploads has a limit too


class UploadAnswers(Address, frozen=True):
    """What a visitor says of an upload: how to read it, and which models its names mean."""

    sheet: str = Field(default="", description="The workbook's sheet, or the document's table.")
    model_column: str = Field(default="", description="The column of the models' names.")
    layout: str = Field(default="", description="wide, long or transposed.")
    decimal: str = Field(default="", description="point or comma.")
    column: tuple[str, ...] = Field(default=(), description="Only these columns are benchmarks.")
    lower_is_better: tuple[str, ...] = ()
    higher_is_better: tuple[str, ...] = ()
    alias: tuple[str, ...] = Field(default=(), description="A model's name in the upload.")
    model: tuple[str, ...] = Field(
        default=(), description=f"For each alias, the catalog's name, or {NO_MATCH} for no match."
    )

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if len(self.alias) != len(self.model):
            raise ValueError("Give one model for each alias")
        return self

    @property
    def meant(self) -> dict[str, str]:
        """The model that the visitor says each name stands for."""
        return {name: model for name, model in zip(self.alias, self.model, strict=True) if model}

    def read_options(self) -> ReadOptions:
        """Give the answers that the reader takes."""
        return ReadOptions(**{k: v for k, v in self if v and k in ReadOptions.model_fields})

    def answered(self, form: FormData) -> Self:
        """Take in one of the page's forms: about the layout, the names or the columns."""

        def rows(*fields: str) -> list[Any]:
            said = ([str(one)[:MAX_NAME_LENGTH] for one in form.getlist(name)] for name in fields)
            return list(zip(*said, strict=False))

        if "layout" in form:
            shape = {name: str(form.get(name, "")) for name in ("sheet", "model_column", "layout")}
            said = self.but(**shape, decimal=str(form.get("decimal", "")))
            if self == self.but(**shape):
                return said
            # Another sheet or layout has other columns.
            return said.but(column=(), lower_is_better=(), higher_is_better=())
        if names := rows("alias", "picked", "typed"):
            meant = {name: typed.strip() or picked for name, picked, typed in names}
            meant = {name: model for name, model in meant.items() if model}
            return self.but(alias=tuple(meant), model=tuple(meant.values()))
        ticked, better = tuple(map(str, form.getlist("column"))), dict(rows("offered", "better"))
        if not ticked:
            raise BadInput("Tick at least one column as a benchmark.")
        return self.but(
            column=ticked,
            lower_is_better=tuple(name for name in ticked if better.get(name) == "lower"),
            higher_is_better=tuple(name for name in ticked if better.get(name) == "higher"),
        )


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


class Upload(NamedTuple):
    """A file with its visitor's answers, which are too long and too private for an address."""

    file: UploadedFile
    answers: UploadAnswers = UploadAnswers()


class UploadStore:
    """The uploads that were last used, each of which only its own visitor can find."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, str], tuple[Upload, int]] = {}
        self._lock = threading.Lock()

    def keep(self, visitor: str, upload: Upload) -> str:
        """Keep an upload and give its id. Other answers get another id, so Back undoes them."""
        whole = repr((visitor, upload)).encode() + upload.file.content
        name = hashlib.sha256(whole).hexdigest()[:16]
        with self._lock:
            self._kept.pop((visitor, name), None)
            self._kept[visitor, name] = upload, max(len(whole), _LEAST_BYTES)
            while sum(size for _, size in self._kept.values()) > KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
        return name

    def find(self, visitor: str, name: str) -> Upload | None:
        """Find this visitor's upload by its id. An empty id gives None."""
        with self._lock:
            if found := self._kept.pop((visitor, name), None):
                self._kept[visitor, name] = found  # now the last to be pushed out
                return found[0]
        if name:
            raise NotFound(
                "This address names an upload of another browser, or one that is no longer kept. "
                "Upload the table again."
            )
        return None

    def remove(self, visitor: str) -> None:
        """Delete a visitor's uploads, with those that later ones took the place of."""
        with self._lock:
            self._kept = {key: kept for key, kept in self._kept.items() if key[0] != visitor}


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
