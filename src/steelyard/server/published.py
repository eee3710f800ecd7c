"""Reading a board's rows. Each cell's measures are read from the database once."""

import threading
from array import array
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from steelyard.core.board import Measure
from steelyard.server.records import PublishedCell, PublishedRow
from steelyard.server.store import tables as t
from steelyard.server.store.database import Database

_BATCH = 500


class Published:
    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._boards: dict[str, tuple[int, Sequence[PublishedRow]]] = {}

    def revision(self) -> int:
        with self._database.engine.connect() as connection:
            return connection.execute(select(t.Pulse.revision)).scalar_one()

    def rows(self, board: str) -> Sequence[PublishedRow]:
        with self._lock:
            revision = self.revision()
            seen, rows = self._boards.get(board, (None, ()))
            if seen != revision:
                with self._database.read() as session:
                    rows = _read(session, board, {c.id: c for row in rows for c in row.cells})
                self._boards[board] = revision, rows
            return rows


def _read(session: Session, board: str, known: dict[str, PublishedCell]) -> Sequence[PublishedRow]:
    shown = (t.Row.board == board, t.Row.hidden.is_(None))
    pairs = session.execute(select(t.Cell.row_id, t.Cell.id).join(t.Row).where(*shown)).all()
    missing = [id for _, id in pairs if id not in known]
    for start in range(0, len(missing), _BATCH):
        batch = select(t.Cell).where(t.Cell.id.in_(missing[start : start + _BATCH]))
        known |= {c.id: _cell(c) for c in session.scalars(batch.options(undefer(t.Cell.draws)))}
    cells = defaultdict(list)
    for row_id, id in sorted(map(tuple, pairs)):
        cells[row_id].append(known[id])
    rows = session.scalars(select(t.Row).where(*shown).order_by(t.Row.published, t.Row.id))
    return tuple(_row(row, cells[row.id]) for row in rows)


def _cell(cell: t.Cell) -> PublishedCell:
    # As Python floats, the draws of a large board would take four times the memory.
    draws = array("d", np.frombuffer(cell.draws, dtype="<f8").astype(float).tobytes())
    measures, start = [], 0
    for record in cell.measures:
        own = draws[start : (start := start + record["draws"])]
        measure = Measure.model_validate(record | {"draws": None})
        measures.append(measure.model_copy(update={"draws": own or None}))
    return PublishedCell(cell.id, cell.private, measures)


def _row(row: t.Row, cells: Sequence[PublishedCell]) -> PublishedRow:
    return PublishedRow(
        id=row.id,
        board=row.board,
        name=row.name,
        description=row.description,
        owner=row.owner,
        submission=row.submission_id,
        origin=row.origin,
        baseline=row.baseline,
        flag=row.flag,
        model=row.model,
        parameters=row.parameters,
        licence=row.licence,
        dtype=row.dtype,
        commit=row.commit,
        conditions=row.conditions,
        published=row.published,
        cells=cells,
    )
