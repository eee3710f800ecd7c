"""Putting rows on a board: those of a finished submission, and imported ones."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from steelyard.core.board import Board
from steelyard.core.result import Result
from steelyard.server.records import State
from steelyard.server.scored import VERSION, Scored
from steelyard.server.store import tables as t


def publish_submission(session: Session, submission: t.Submission, is_model: bool) -> None:
    twin = submission.duplicate_of
    for job in submission.jobs:
        if job.outcome is not None:
            scored = Scored.model_validate_json(job.outcome)
            identity = {
                "board": submission.board,
                "name": submission.name,
                "submission_id": submission.id,
                "origin": "self-reported" if submission.form == "responses" else "run here",
            }
            facts = {
                "owner": submission.owner,
                "description": submission.description,
                "flag": twin and f"The same content as submission {twin} of another account.",
                "model": (submission.address or submission.name) if is_model else None,
                "commit": submission.commit,
                "parameters": submission.parameters,
                "licence": submission.licence,
                "dtype": scored.public.provenance.dtype,
            }
            publish(session, scored, identity, facts)


def publish(
    session: Session, scored: Scored, identity: dict[str, Any], facts: dict[str, Any]
) -> str:
    """Add a cell to the row of this identity and these conditions, and give that row's id.

    It displaces any cell that fills one of its columns.
    """
    identity = identity | {"conditions": scored.conditions}
    row_id = _short_hash(identity)
    row = session.get(t.Row, row_id) or t.Row(id=row_id, description="", **identity)
    for name, value in facts.items():
        if value:
            setattr(row, name, value)
    cell = _cell(row_id, scored)
    if all(old.id != cell.id for old in row.cells):
        kept = [old for old in row.cells if not _columns(old.measures) & _columns(cell.measures)]
        row.cells = [*kept, cell]
    session.add(row)
    touch(session)
    return row_id


def remeasure(session: Session, boards: Mapping[str, Board]) -> None:
    """Measure again what an earlier release stored, so that old rows pair with new ones.

    Addresses stay. A cell that was imported as private has no whole Result, and is left as it is.
    """
    stale = select(t.Cell.id, t.Row).join(t.Row).where(t.Cell.version < VERSION)
    for id, row in session.execute(stale.where(t.Row.board.in_(boards))).all():
        cell = session.get_one(t.Cell, id)
        if whole := _whole_result(session, row, cell):
            scored = Scored.of(boards[row.board], whole, private=cell.private)
            fresh = _cell(row.id, scored)
            cell.measures, cell.draws, cell.result = fresh.measures, fresh.draws, fresh.result
            row.conditions = scored.conditions
        cell.version = VERSION
        session.flush()
        touch(session)
    unpublished = t.Submission.state != State.FINISHED, t.Submission.board.in_(boards)
    finished = select(t.Job).join(t.Submission).where(t.Job.outcome.is_not(None), *unpublished)
    for job in session.scalars(finished):
        scored = Scored.model_validate_json(job.outcome or "")
        if scored.version < VERSION:
            board, private = boards[job.submission.board], scored.redacted is not None
            job.outcome = Scored.of(board, scored.whole, private=private).model_dump_json()


def _whole_result(session: Session, row: t.Row, cell: t.Cell) -> Result | None:
    public = Result.model_validate_json(cell.result)
    if not cell.private:
        return public
    outcomes = session.scalars(
        select(t.Job.outcome).where(t.Job.submission_id == row.submission_id)
    )
    jobs = (Scored.model_validate_json(outcome) for outcome in outcomes if outcome)
    return next((scored.whole for scored in jobs if scored.public == public), None)


def touch(session: Session) -> None:
    """Tell every process's caches that the rows have changed."""
    session.execute(update(t.Pulse).values(revision=t.Pulse.revision + 1))


def _cell(row_id: str, scored: Scored) -> t.Cell:
    result = scored.public.model_dump_json()
    draws = [measure.draws or () for measure in scored.measures]
    measures = [
        measure.model_dump(mode="json", exclude={"draws"}) | {"draws": len(own)}
        for measure, own in zip(scored.measures, draws, strict=True)
    ]
    return t.Cell(
        id=_short_hash([row_id, result, measures]),
        private=scored.redacted is not None,
        measures=measures,
        draws=b"".join(np.asarray(own, dtype="<f8").tobytes() for own in draws),
        result=result,
        version=scored.version,
    )


def _columns(measures: Iterable[Any]) -> set[tuple[str, str]]:
    return {(measure["column"]["metric"], measure["column"]["key"]) for measure in measures}


def _short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
