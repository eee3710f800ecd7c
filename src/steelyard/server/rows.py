"""Writing rows to a board, and reading them back."""

import threading
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
from sqlalchemy import select, update
from sqlalchemy.orm import Session, undefer

from steelyard.core.board import Board, Measure
from steelyard.core.hashing import digest
from steelyard.core.redaction import Pathless
from steelyard.core.result import Result
from steelyard.server.database import Database, DbCell, DbJob, DbRow, DbStatus, DbSubmission
from steelyard.server.jobs import MEASURES_VERSION, MeasuredResult
from steelyard.server.records import PublishedCell, PublishedRow, State

_CELLS_PER_QUERY = 500
_ROW_COLUMNS = [field.name for field in fields(PublishedRow) if field.name in DbRow.__table__.c]


def publish(
    session: Session, measured: MeasuredResult, identity: dict[str, Any], facts: dict[str, Any]
) -> str:
    """Add a cell to the row that has this identity and its conditions, and give the row's id.

    The new cell replaces any cell that fills one of its columns.
    """
    identity = identity | {"conditions": measured.conditions}
    row_id = digest(identity, 16)
    row = session.get(DbRow, row_id) or DbRow(id=row_id, description="", **identity)
    for name, value in facts.items():
        if value:
            setattr(row, name, value)
    cell = _encode_cell(row_id, measured)
    if all(old.id != cell.id for old in row.cells):
        row.cells = [*(old for old in row.cells if not _columns(old) & _columns(cell)), cell]
    session.add(row)
    bump_revision(session)
    return row_id


def publish_submission(session: Session, submission: DbSubmission, board: Board) -> None:
    """Publish every cell of a submission whose jobs are all done."""
    original = submission.duplicate_of
    identity = {
        "board": submission.board,
        "name": submission.name,
        "submission_id": submission.id,
        "origin": "self-reported" if submission.form == "responses" else "run here",
    }
    copied = ("owner", "description", "commit", "parameters", "licence")
    facts = {name: getattr(submission, name) for name in copied} | {
        "flag": original and f"The same content as submission {original} of another account.",
        "model": (submission.address or submission.name) if board.subject == "model" else None,
    }
    for job in submission.jobs:
        if job.outcome is not None:
            measured = MeasuredResult.model_validate_json(job.outcome)
            dtype = measured.public.provenance.dtype
            publish(session, measured, identity, facts | {"dtype": dtype})


def remeasure(session: Session, boards: Mapping[str, Board]) -> None:
    """Measure again what an earlier release stored, so that old rows can be paired with new ones.

    Ids stay the same. A cell that was imported as private has no whole Result, so it keeps its
    figures. Its columns are named again, and it gains what is now shown beside them.
    """
    stale = select(DbCell.id, DbRow).join(DbRow).where(DbCell.version < MEASURES_VERSION)
    for id, row in session.execute(stale.where(DbRow.board.in_(boards))).all():
        cell = session.get_one(DbCell, id)
        if whole := _whole_result(session, row, cell):
            measured = MeasuredResult.of(boards[row.board], whole, private=cell.private)
            fresh = _encode_cell(row.id, measured)
            cell.measures, cell.draws, cell.result = fresh.measures, fresh.draws, fresh.result
            row.conditions = measured.conditions
        else:
            cell.measures = _renamed(cell, boards[row.board])
        cell.version = MEASURES_VERSION
        session.flush()
        bump_revision(session)
    unpublished = DbSubmission.state != State.FINISHED, DbSubmission.board.in_(boards)
    done = select(DbJob).join(DbSubmission).where(DbJob.outcome.is_not(None), *unpublished)
    for job in session.scalars(done):
        old = MeasuredResult.model_validate_json(job.outcome or "")
        if old.version < MEASURES_VERSION:
            board, private = boards[job.submission.board], old.redacted is not None
            job.outcome = MeasuredResult.of(board, old.whole, private=private).model_dump_json()


def bump_revision(session: Session) -> None:
    """Tell the caches of every process that the rows have changed."""
    session.execute(update(DbStatus).values(revision=DbStatus.revision + 1))


class RowCache:
    """Keeps each board's public rows in memory. A cell is read from the database only once."""

    def __init__(self, database: Database, pathless: Pathless) -> None:
        self._database, self._pathless, self._lock = database, pathless, threading.Lock()
        self._boards: dict[str, tuple[int, Sequence[PublishedRow]]] = {}

    def revision(self) -> int:
        """Read the counter that grows with every change to a row."""
        with self._database.engine.connect() as connection:
            return connection.execute(select(DbStatus.revision)).scalar_one()

    def rows(self, board: str) -> Sequence[PublishedRow]:
        """Give a board's rows, reading them again if the revision has changed."""
        with self._lock:
            revision = self.revision()
            seen, rows = self._boards.get(board, (None, ()))
            if seen != revision:
                with self._database.read() as session:
                    rows = self._read(session, board, {c.id: c for row in rows for c in row.cells})
                self._boards[board] = revision, rows
            return rows

    def _read(
        self, session: Session, board: str, known: dict[str, PublishedCell]
    ) -> Sequence[PublishedRow]:
        shown = (DbRow.board == board, DbRow.hidden.is_(None))
        pairs = session.execute(select(DbCell.row_id, DbCell.id).join(DbRow).where(*shown)).all()
        missing = [id for _, id in pairs if id not in known]
        for start in range(0, len(missing), _CELLS_PER_QUERY):
            batch = select(DbCell).where(DbCell.id.in_(missing[start : start + _CELLS_PER_QUERY]))
            for cell in session.scalars(batch.options(undefer(DbCell.draws))):
                known[cell.id] = _decode_cell(cell)
        cells, rows = defaultdict(list), []
        for row_id, id in sorted(map(tuple, pairs)):
            cells[row_id].append(known[id])
        for row in session.scalars(select(DbRow).where(*shown).order_by(DbRow.published, DbRow.id)):
            facts = {name: getattr(row, name) for name in _ROW_COLUMNS}
            public = self._pathless(PublishedRow(**facts, submission=row.submission_id, cells=()))
            # Cells hold only numbers and the board's labels, and must stay the same objects.
            rows.append(replace(public, cells=cells[row.id]))
        return tuple(rows)


def _whole_result(session: Session, row: DbRow, cell: DbCell) -> Result | None:
    public = Result.model_validate_json(cell.result)
    if not cell.private:
        return public
    stored = session.scalars(select(DbJob.outcome).where(DbJob.submission_id == row.submission_id))
    outcomes = (MeasuredResult.model_validate_json(outcome) for outcome in stored if outcome)
    return next((outcome.whole for outcome in outcomes if outcome.public == public), None)


def _renamed(cell: DbCell, board: Board) -> list[dict[str, Any]]:
    shown = board.measures(Result.model_validate_json(cell.result))
    by_column = {(measure.column.metric, measure.column.key): measure for measure in shown}

    def renamed(old: dict[str, Any]) -> dict[str, Any]:
        if (new := by_column.get((old["column"]["metric"], old["column"]["key"]))) is None:
            return old
        beside = {**new.beside, **old.get("beside", {})}
        return old | {"column": new.column.model_dump(mode="json"), "beside": beside}

    return list(map(renamed, cell.measures))


def _encode_cell(row_id: str, measured: MeasuredResult) -> DbCell:
    result = measured.public.model_dump_json()
    measures = [
        measure.model_dump(mode="json", exclude={"draws"}) | {"draws": len(measure.draws or ())}
        for measure in measured.measures
    ]
    return DbCell(
        id=digest([row_id, result, measures], 16),
        private=measured.redacted is not None,
        measures=measures,
        draws=b"".join(np.asarray(m.draws or (), dtype="<f8").tobytes() for m in measured.measures),
        result=result,
        version=measured.version,
    )


def _decode_cell(cell: DbCell) -> PublishedCell:
    # As Python floats, the draws of a large board would take four times the memory.
    all_draws = array("d", np.frombuffer(cell.draws, dtype="<f8").astype(float).tobytes())
    measures, start = [], 0
    for record in cell.measures:
        draws = all_draws[start : (start := start + record["draws"])]
        measure = Measure.model_validate(record | {"draws": None})
        measures.append(measure.model_copy(update={"draws": draws or None}))
    return PublishedCell(cell.id, cell.private, measures)


def _columns(cell: DbCell) -> set[tuple[str, str]]:
    return {(measure["column"]["metric"], measure["column"]["key"]) for measure in cell.measures}
