"""What only the operator may do: import, flag or hide rows, retry submissions, back up and restore.

A backup is one zip. It holds the database as a SQLite file, whichever kind the server uses.
"""

import json
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, get_args

import tomlkit
from sqlalchemy import insert, or_, select

from steelyard.core.board import Board, Row
from steelyard.core.errors import SteelyardError, choose, first_line, quote
from steelyard.core.files import StrPath, as_path, check_vacant, check_writable, drafting, too_new
from steelyard.core.options import accepts
from steelyard.core.redaction import public_name
from steelyard.core.result import Result
from steelyard.core.view import Grid
from steelyard.server.admission import clean_name, clean_text
from steelyard.server.config import Config, Home, read_text, write_privately
from steelyard.server.database import Database, DbRow, DbStatus, DbSubmission, DbTable, now
from steelyard.server.jobs import MeasuredResult
from steelyard.server.options import ImportOptions
from steelyard.server.records import BadInput, Conflict, NotFound, Origin, State
from steelyard.server.rows import bump_revision, publish
from steelyard.server.uploads import write_zip

FORMAT = 1
"""The version of a backup."""

_MANIFEST = "backup.json"
_ROWS_PER_BATCH = 50


@dataclass(frozen=True)
class JobRecord:
    """A job's last traceback and its whole Result. Both can hold private items."""

    cell: str | None
    traceback: str | None
    result: Result | None


class Admin:
    """The operator's commands on rows and submissions. They take effect while the server runs."""

    def __init__(self, database: Database, boards: Mapping[str, Board]) -> None:
        self._database, self._boards = database, boards

    @accepts(ImportOptions)
    def import_rows(self, board: str, rows: Sequence[Row], *, options: ImportOptions) -> list[str]:
        """Put all of these rows on a board, or none, and give their ids.

        A row of the same name, origin and conditions (and a model's commit and dtype) is extended,
        so importing again changes nothing.
        """
        target = self._boards[choose("board", board, self._boards)]
        origin = choose("origin", options.origin, get_args(Origin), {"run-here": "run here"})
        rows = [replace(row, name=options.name or row.name) for row in rows]
        if target.subject == "model":
            _require_distinct_names(rows)
        cells = []
        for row in rows:
            description = clean_text("description", options.description or row.description)
            for result in row.results:
                measured = _measure(target, row.name, result, options.private)
                facts = options.model_dump(include={"baseline", "parameters", "licence"})
                identity: dict[str, Any] = {"board": target.name, "origin": origin}
                identity["name"], facts["description"] = clean_name(row.name), description
                if target.subject == "model":
                    source = measured.public.provenance
                    identity |= {"commit": source.model_commit, "dtype": source.dtype}
                    facts["model"] = public_name(source.model) if source.model else row.name
                cells.append((measured, identity, facts))
        with self._database.write() as session:
            return list(dict.fromkeys(publish(session, *cell) for cell in cells))

    def retry(self, id: str) -> None:
        """Queue a FAILED submission again. Its finished cells are kept."""
        with self._database.write() as session:
            found = DbSubmission.find(session, id)
            if found.state != State.FAILED:
                raise Conflict(f"{found.id} is {found.state}. Only a FAILED one can be retried.")
            for job in found.jobs:
                if job.state != "done":
                    job.state, job.failures, job.losses, job.not_before = "waiting", 0, 0, now()
            found.move(State.PENDING, "Queued again by the operator.")

    def mark(self, id: str, mark: Literal["flag", "hidden"], reason: str | None) -> None:
        """Flag or hide a row, or a submission's rows, for a public reason. None undoes it."""
        if reason is not None and not (reason := clean_text("reason", reason)):
            raise BadInput("Give a reason, which everyone will see.")
        done = "Flagged" if mark == "flag" else "Hidden"
        remark = f"{done} by the operator: {reason}" if reason else f"No longer {done.lower()}."
        named = select(DbRow).where(or_(DbRow.id == id, DbRow.submission_id == id))
        with self._database.write() as session:
            if not (rows := session.scalars(named).all()):
                raise NotFound(
                    f"{quote(id)} is neither a row nor a FINISHED submission. See `admin rows`."
                )
            for row in rows:
                setattr(row, mark, reason)
            if rows[0].submission_id:
                DbSubmission.find(session, rows[0].submission_id).remark(remark)
            bump_revision(session)

    def listing(self) -> Grid:
        """List the rows of every board, hidden ones too."""
        names = ("id", "board", "name", "origin", "submission_id", "flag", "hidden")
        query = select(*(getattr(DbRow, name) for name in names))
        with self._database.read() as session:
            found = session.execute(query.order_by(DbRow.board, DbRow.published))
            rows = [[value or "" for value in row] for row in found]
        header = ("Row", "Board", "Name", "Origin", "Submission", "Flag", "Hidden")
        return Grid("Rows", header, rows, numeric=False)

    def jobs(self, id: str) -> list[JobRecord]:
        """Give the tracebacks and the whole Results of a submission, its check first."""
        with self._database.read() as session:
            return [
                JobRecord(
                    job.cell,
                    job.traceback,
                    MeasuredResult.model_validate_json(job.outcome).whole if job.outcome else None,
                )
                for job in DbSubmission.find(session, id).jobs
            ]


def _require_distinct_names(rows: Sequence[Row]) -> None:
    # A row is named after its model's folder, and many checkpoints are called `final`.
    folders: dict[str, str] = {}
    for row in rows:
        for model in filter(None, (result.provenance.model for result in row.results)):
            if public_name(model) == row.name:
                other = folders.setdefault(row.name, model)
                if as_path(other).resolve() != as_path(model).resolve():
                    raise SteelyardError(
                        f"The models {other} and {model} would share the row {quote(row.name)}. "
                        "Import each with a --name of its own."
                    )


def _measure(board: Board, name: str, result: Result, private: bool) -> MeasuredResult:
    if result.benchmark != board.name:
        raise SteelyardError(f"{quote(name)} is a result of {result.benchmark}, not {board.name}.")
    measured = MeasuredResult.of(board, result, private=private)
    if not measured.measures:
        raise SteelyardError(f"{quote(name)} has no score that the {board.name} board shows.")
    return measured


def write_backup(path: StrPath, home: Home, config: Config, source: Database) -> None:
    """Zip a copy of the database with the home's files, in a file that only its owner can read."""
    target = as_path(path)
    check_writable(target)
    if target.exists():
        raise SteelyardError(f"{path} is already there. Move it away, or name a new file.")
    try:
        with TemporaryDirectory(prefix=".steelyard-", dir=target.parent) as scratch:
            copy, draft = Path(scratch, home.sqlite.name), Path(scratch, "backup.zip")
            with closing(Database(copy)) as database:
                _copy_tables(source, database)
            with draft.open("wb") as file:
                with write_zip(file) as packed:
                    packed.writestr(_MANIFEST, json.dumps({"format": FORMAT}))
                    packed.write(copy, copy.name)
                    # Listed after the database is copied, so that no submission lacks its upload.
                    for member in _files(home, config):
                        packed.write(member, member.relative_to(home.folder))
                file.flush()
                os.fsync(file.fileno())
            draft.chmod(0o600)
            draft.replace(target)
    except OSError as error:
        raise SteelyardError(f"Cannot write the backup {path}: {error}.") from error


def restore(path: StrPath, home: StrPath, *, database: str | None = None) -> None:
    """Make a new home from a backup, on SQLite or on an empty `database`. Overwrite nothing."""
    check_vacant(home)
    with drafting(home) as folder:
        folder.mkdir(mode=0o700)
        draft = Home(folder)
        _extract(as_path(path), draft)
        config = tomlkit.parse(read_text(draft.config))
        config.pop("database", None)
        with closing(Database(draft.sqlite)) as source:
            if database:
                with closing(Database(database)) as target:
                    _copy_tables(source, target)
                config["database"] = database
        if database:
            draft.sqlite.unlink()
        write_privately(draft.config, tomlkit.dumps(config))
        draft.secret.chmod(0o600)


def _files(home: Home, config: Config) -> Iterator[Path]:
    named = (table.private_folder for table in config.boards.values())
    inside = [f for f in named if f and Path(os.path.normpath(f)).is_relative_to(home.folder)]
    yield from (home.config, home.secret)
    yield from sorted({f for top in (home.uploads, *inside) for f in top.rglob("*") if f.is_file()})


def _extract(path: Path, draft: Home) -> None:
    try:
        with zipfile.ZipFile(path) as packed:
            written = int(json.loads(packed.read(_MANIFEST))["format"])
            if written <= FORMAT:
                for needed in (draft.config, draft.secret, draft.sqlite):
                    packed.getinfo(needed.name)
                packed.extractall(draft.folder, set(packed.namelist()) - {_MANIFEST})
    except OSError as error:
        raise SteelyardError(f"Cannot restore {path}: {error.strerror}.") from error
    except Exception as error:  # zipfile and zlib share no base class
        raise SteelyardError(f"{path} is not a whole backup: {first_line(error)}.") from error
    if written > FORMAT:
        raise too_new(path, "backup", written, FORMAT)


def _copy_tables(source: Database, target: Database) -> None:
    tables = [table for table in DbTable.metadata.sorted_tables if table is not DbStatus.__table__]
    with source.read() as reader, target.write() as writer:
        if any(writer.execute(select(table).limit(1)).first() for table in tables):
            raise SteelyardError(f"The database {target} is in use. Name an empty one.")
        for table in tables:
            rows = reader.execute(select(table).execution_options(yield_per=_ROWS_PER_BATCH))
            for batch in rows.mappings().partitions():
                writer.execute(insert(table), [dict(row) for row in batch])
        bump_revision(writer)
