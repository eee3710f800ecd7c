"""What only the operator may do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from steelyard.core.board import Board, Row
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.files import as_path
from steelyard.core.redaction import public_name
from steelyard.core.result import Result
from steelyard.core.view import Grid
from steelyard.server.admission import clean_name, clean_text
from steelyard.server.publishing import publish, touch
from steelyard.server.records import Origin, State
from steelyard.server.refusals import BadInput, Conflict, NotFound
from steelyard.server.scored import Scored
from steelyard.server.store import tables as t
from steelyard.server.store.database import Database
from steelyard.server.store.states import move, remark
from steelyard.server.submissions import find


@dataclass(frozen=True)
class JobRecord:
    """It can hold private items."""

    cell: str | None
    traceback: str | None
    result: Result | None


class Admin:
    def __init__(self, database: Database, boards: Mapping[str, Board]) -> None:
        self._database, self._boards = database, boards

    def import_rows(
        self,
        board: str,
        rows: Sequence[Row],
        *,
        origin: str = "imported",
        baseline: bool = False,
        private: bool = False,
        parameters: int | None = None,
        licence: str | None = None,
    ) -> list[str]:
        """All of them or none; gives the rows' ids. Importing again changes nothing.

        A row of the same name, origin and conditions (and a model's commit and dtype) is extended.
        Results on `private` items are published redacted.
        """
        target = self._boards[choose("board", board, self._boards)]
        shared = {
            "board": target.name,
            "origin": choose("origin", origin, get_args(Origin), {"run-here": "run here"}),
        }
        facts = {"baseline": baseline, "parameters": parameters, "licence": licence}
        if target.subject == "model":
            _require_distinct_names(rows)
        cells = []
        for row in rows:
            own = facts | {"description": clean_text("description", row.description)}
            for result in row.results:
                scored = _score(target, row.name, result, private)
                identity: dict[str, Any] = shared | {"name": clean_name(row.name)}
                made = scored.public.provenance
                if target.subject == "model":
                    identity |= {"commit": made.model_commit, "dtype": made.dtype}
                    own = own | {"model": public_name(made.model) if made.model else row.name}
                cells.append((scored, identity, own))
        with self._database.write() as session:
            return list(dict.fromkeys(publish(session, *cell) for cell in cells))

    def retry(self, id: str) -> None:
        """Queue a FAILED submission again. Its finished cells are kept."""
        with self._database.write() as session:
            found = find(session, id)
            if found.state != State.FAILED:
                raise Conflict(f"{found.id} is {found.state}. Only a FAILED one can be retried.")
            for job in found.jobs:
                if job.state != "done":
                    job.state, job.failures, job.losses, job.not_before = "waiting", 0, 0, t.now()
            move(found, State.PENDING, "Queued again by the operator.")

    def mark(self, id: str, mark: Literal["flag", "hidden"], reason: str | None) -> None:
        """Flag or hide a row, or a submission's rows, for a public reason. None undoes it."""
        if reason is not None and not (reason := clean_text("reason", reason)):
            raise BadInput("Give a reason, which everyone will see.")
        done = "Flagged" if mark == "flag" else "Hidden"
        said = f"{done} by the operator: {reason}" if reason else f"No longer {done.lower()}."
        with self._database.write() as session:
            rows = _rows(session, id)
            for row in rows:
                setattr(row, mark, reason)
            if rows[0].submission_id:
                remark(find(session, rows[0].submission_id), said)
            touch(session)

    def listing(self) -> Grid:
        """Every row, hidden ones too."""
        names = ("id", "board", "name", "origin", "submission_id", "flag", "hidden")
        query = select(*(getattr(t.Row, name) for name in names))
        with self._database.read() as session:
            found = session.execute(query.order_by(t.Row.board, t.Row.published))
            rows = [[value or "" for value in row] for row in found]
        header = ("Row", "Board", "Name", "Origin", "Submission", "Flag", "Hidden")
        return Grid("Rows", header, rows, numeric=False)

    def jobs(self, id: str) -> list[JobRecord]:
        with self._database.read() as session:
            return [
                JobRecord(
                    job.cell,
                    job.traceback,
                    Scored.model_validate_json(job.outcome).whole if job.outcome else None,
                )
                for job in find(session, id).jobs
            ]


def _require_distinct_names(rows: Sequence[Row]) -> None:
    """A row is named for its model's folder, and many checkpoints are called `final`."""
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


def _score(board: Board, name: str, result: Result, private: bool) -> Scored:
    if result.benchmark != board.name:
        raise SteelyardError(f"{quote(name)} is a result of {result.benchmark}, not {board.name}.")
    scored = Scored.of(board, result, private=private)
    if not scored.measures:
        raise SteelyardError(f"{quote(name)} has no score that the {board.name} board shows.")
    return scored


def _rows(session: Session, id: str) -> Sequence[t.Row]:
    rows = session.scalars(
        select(t.Row).where(or_(t.Row.id == id, t.Row.submission_id == id))
    ).all()
    if not rows:
        raise NotFound(f"{quote(id)} is neither a row nor a FINISHED submission. See `admin rows`.")
    return rows
