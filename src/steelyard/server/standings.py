"""A board's published rows, ranked once for each choice of columns and not on each view."""

import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache

from steelyard.core.board import Board, Column, Metric
from steelyard.core.errors import choose, quote
from steelyard.server.ranking import Cell, Cells, Table, rank
from steelyard.server.records import PublishedRow
from steelyard.server.refusals import NotFound
from steelyard.server.service import Server

_RANKINGS_KEPT = 32


class Standings:
    """One board at one moment. Safe to share among threads."""

    def __init__(
        self, board: Board, offered: Sequence[Column], published: Sequence[PublishedRow]
    ) -> None:
        self.board, self.offered, self.published = board, offered, published
        self.rows = {row.id: row for row in published}
        self.cells: dict[str, dict[str, Cells]] = {metric.key: {} for metric in board.metrics}
        """By metric and row."""
        for row in published:
            for metric, cells in self._cells_of(row).items():
                self.cells.get(metric, {})[row.id] = cells
        self._lock = threading.Lock()
        self._ranked = lru_cache(_RANKINGS_KEPT)(self._rank)

    @cached_property
    def columns(self) -> Sequence[Column]:
        """Every column that is on offer or that a row has."""
        found = [
            c.column for rows in self.cells.values() for r in rows.values() for c in r.values()
        ]
        every = [*self.offered, *found] if "run here" in self.origins else [*found, *self.offered]
        return list({(column.metric, column.key): column for column in every}.values())

    @cached_property
    def origins(self) -> list[str]:
        return sorted({row.origin for row in self.published})

    @cached_property
    def texts(self) -> dict[str, str]:
        """What a search looks through, for each row."""
        return {
            id: " ".join(filter(None, (r.name, r.description, r.owner, r.model))).casefold()
            for id, r in self.rows.items()
        }

    def metric(self, key: str = "") -> Metric:
        """By default the first that a row has."""
        metrics = {metric.key: metric for metric in self.board.metrics}
        if key:
            return metrics[choose("view", key, metrics)]
        return next((m for m in metrics.values() if self.cells[m.key]), self.board.metrics[0])

    def tasks(self, metric: Metric) -> list[str]:
        return _distinct([c.task for c in self.columns if c.metric == metric.key])

    def models(self, metric: Metric) -> list[str]:
        """Of the rows where a row is a model, and else of the columns."""
        if self.board.subject == "model":
            return self._row_models
        return _distinct([c.model for c in self.columns if c.metric == metric.key])

    def tables(
        self, metric: Metric, tasks: Collection[str] = (), models: Collection[str] = ()
    ) -> Sequence[Table]:
        with self._lock:  # or every waiting visitor would rank the same rows
            return self._ranked(metric, frozenset(tasks), frozenset(models))

    def row(self, id: str) -> PublishedRow:
        if id not in self.rows:
            raise NotFound(f"The {self.board.name} board has no row {quote(id)}.")
        return self.rows[id]

    def row_with(self, cell: str) -> PublishedRow:
        for row in self.published:
            if any(own.id == cell for own in row.cells):
                return row
        raise NotFound(f"The {self.board.name} board has no cell {quote(cell)}.")

    @cached_property
    def _row_models(self) -> list[str]:
        return sorted({row.model or row.name for row in self.published}, key=str.casefold)

    def _cells_of(self, row: PublishedRow) -> dict[str, dict[str, Cell]]:
        """A row's Results are stored in no order, but each one's measures are in the board's."""
        found: dict[str, dict[str, Cell]] = defaultdict(dict)
        for cell in sorted(row.cells, key=lambda cell: [m.column.label for m in cell.measures[:1]]):
            for measure in cell.measures:
                found[measure.column.metric][measure.column.key] = Cell.of(
                    measure, row.conditions, private=cell.private, result=cell.id
                )
        return found

    def _rank(self, metric: Metric, tasks: frozenset[str], models: frozenset[str]) -> list[Table]:
        ours = {row.id for row in self.published if row.origin == "run here"}
        rows = self.cells[metric.key]
        return rank(metric, rows, self.offered, run_here=ours, tasks=tasks, models=models)


class Boards:
    """Each board's `Standings`, which is the same object until that board's rows change."""

    def __init__(self, server: Server) -> None:
        self._server, self._lock = server, threading.Lock()
        self._known: dict[str, Standings] = {}

    def __getitem__(self, name: str) -> Standings:
        if name not in self._server.boards:
            raise NotFound(f"There is no board {quote(name)}.")
        with self._lock:
            rows, known = self._server.rows(name), self._known.get(name)
            if known is None or (known.published is not rows and known.published != rows):
                board = self._server.boards[name]
                known = Standings(board, board.columns(self._server.offers[name]), rows)
            known.published, self._known[name] = rows, known
            return known

    def every(self) -> list[Standings]:
        return [self[name] for name in self._server.boards]


def _distinct(names: Sequence[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, names)))
