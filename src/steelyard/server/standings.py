"""A board as visitors see it: ranked once, then filtered, sorted and exported on request."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, Field

from steelyard.core.board import Board, Column, Metric
from steelyard.core.errors import choose, quote
from steelyard.core.tables import to_csv
from steelyard.server.ranking import BoardCell, BoardLine, BoardTable, Figure, rank
from steelyard.server.records import NotFound, Origin, PublishedRow
from steelyard.server.service import Server

Item = TypeVar("Item")
Order = Literal["", "asc", "desc"]

FACTS = {"size": "parameters", "licence": "licence", "dtype": "dtype", "commit": "commit"}
"""The extra columns that a model's row can show, each with its field in `PublishedRow`."""

EXPORT_FORMAT = 1
_RANKINGS_KEPT = 32
_ENDS = (" low", " high", " min", " max")


class Standings:
    """One board at one moment, ranked once for each choice of columns. Threads may share it."""

    def __init__(
        self, board: Board, offered: Sequence[Column], published: Sequence[PublishedRow]
    ) -> None:
        self.board, self.offered, self.published = board, offered, published
        self.rows = {row.id: row for row in published}
        self.origins = sorted({row.origin for row in published})
        by_metric: dict[str, dict[str, dict[str, BoardCell]]] = defaultdict(dict)
        for row in published:
            # A row's Results are stored in no order, but each one's measures are in the board's.
            for cell in sorted(row.cells, key=lambda c: [m.column.label for m in c.measures[:1]]):
                for measure in cell.measures:
                    cells = by_metric[measure.column.metric].setdefault(row.id, {})
                    cells[measure.column.key] = BoardCell.of(
                        measure, row.conditions, private=cell.private, result=cell.id
                    )
        self.cells = {metric.key: by_metric[metric.key] for metric in board.metrics}
        """The cells by metric, by row and by column."""
        self._row_models = sorted({row.model or row.name for row in published}, key=str.casefold)
        self._lock = threading.Lock()
        self._ranked = lru_cache(_RANKINGS_KEPT)(self._rank)

    @cached_property
    def columns(self) -> Sequence[Column]:
        """Every column that is on offer or that a row has."""
        rows = (cells for by_row in self.cells.values() for cells in by_row.values())
        found = [cell.measure.column for cells in rows for cell in cells.values()]
        every = [*self.offered, *found] if "run here" in self.origins else [*found, *self.offered]
        return list({(column.metric, column.key): column for column in every}.values())

    @cached_property
    def texts(self) -> dict[str, str]:
        """The text of each row that a search looks through."""
        return {
            id: " ".join(filter(None, (row.name, row.description, row.owner, row.model))).casefold()
            for id, row in self.rows.items()
        }

    def metric(self, key: str = "") -> Metric:
        """Find a metric by its key. The default is the first metric that a row has."""
        metrics = {metric.key: metric for metric in self.board.metrics}
        if key:
            return metrics[choose("view", key, metrics)]
        return next((m for m in metrics.values() if self.cells[m.key]), self.board.metrics[0])

    def tasks(self, metric: Metric) -> list[str]:
        """List the tasks of a metric's columns."""
        return _distinct(c.task for c in self.columns if c.metric == metric.key)

    def models(self, metric: Metric) -> list[str]:
        """List the models of the rows where rows are models, and otherwise of the columns."""
        if self.board.subject == "model":
            return self._row_models
        return _distinct(c.model for c in self.columns if c.metric == metric.key)

    def tables(
        self, metric: Metric, tasks: Collection[str] = (), models: Collection[str] = ()
    ) -> Sequence[BoardTable]:
        """Rank the rows on the columns of these tasks and models, or on all columns."""
        with self._lock:  # or every waiting visitor would rank the same rows
            return self._ranked(metric, frozenset(tasks), frozenset(models))

    def row(self, id: str) -> PublishedRow:
        """Find a row by its id."""
        if id not in self.rows:
            raise NotFound(f"The {self.board.name} board has no row {quote(id)}.")
        return self.rows[id]

    def row_with(self, cell: str) -> PublishedRow:
        """Find the row that has the cell of this id."""
        for row in self.published:
            if any(known.id == cell for known in row.cells):
                return row
        raise NotFound(f"The {self.board.name} board has no cell {quote(cell)}.")

    def _rank(
        self, metric: Metric, tasks: frozenset[str], models: frozenset[str]
    ) -> list[BoardTable]:
        run_here = {row.id for row in self.published if row.origin == "run here"}
        rows = self.cells[metric.key]
        return rank(metric, rows, self.offered, run_here=run_here, tasks=tasks, models=models)


class Boards:
    """Gives each board's `Standings`, which stays the same object until its rows change."""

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
        """Give the standings of every offered board."""
        return [self[name] for name in self._server.boards]


class Address(BaseModel, frozen=True):
    """The state of a page, all of which is in the query of its address."""

    def query(self, **changes: Any) -> dict[str, Any]:
        """Give the query of a link to the same page with these changes."""
        return self.__dict__ | changes

    def toggled(self, name: str, value: str) -> dict[str, Any]:
        """Give the query of a link that switches one value of a filter on or off."""
        values = getattr(self, name)
        others = [known for known in values if known != value]
        return self.query(**{name: others if value in values else [*others, value]})

    def but(self, **changes: Any) -> Self:
        """Make a copy with these changes."""
        return self.model_copy(update=changes)


class Selection(Address, frozen=True):
    """The view, filters, search and order that a visitor asks of a board."""

    view: str = Field(default="", description="A metric's key; by default the first with rows.")
    task: tuple[str, ...] = Field(default=(), description="Only these tasks' columns.")
    model: tuple[str, ...] = Field(default=(), description="Only these models' columns or rows.")
    origin: tuple[str, ...] = Field(default=(), description="run here, imported, self-reported.")
    q: str = Field(default="", max_length=200, description="Words that a row must have.")
    sort: str = Field(default="", description="rank, name, average, score, size or a column's key.")
    order: Order = ""
    show: tuple[str, ...] = Field(default=(), description="size, licence, dtype, commit.")


@dataclass(frozen=True, eq=False)
class Listing:
    """The lines of each table that a selection leaves, in its order. Their ranks are unchanged."""

    standings: Standings
    selection: Selection
    metric: Metric
    parts: Sequence[tuple[BoardTable, Sequence[BoardLine]]]

    def __len__(self) -> int:
        return sum(len(lines) for _, lines in self.parts)

    @property
    def lines(self) -> list[BoardLine]:
        """The lines of all the tables in turn."""
        return [line for _, lines in self.parts for line in lines]

    def keeping(self, lines: Iterable[BoardLine]) -> Self:
        """Leave out every other line, and any table that is then empty."""
        kept = set(lines)
        parts = [(table, [line for line in every if line in kept]) for table, every in self.parts]
        return replace(self, parts=[part for part in parts if part[1]])

    def to_json(self) -> str:
        """Write the tables as an `Export`."""
        tables = [
            RankedTable(
                conditions=table.conditions,
                private=table.private,
                paired=table.paired,
                columns=list(table.columns),
                counted=[column.key for column in table.counted],
                overall=table.overall,
                rows=[self._json_row(table, line) for line in lines],
            )
            for table, lines in self.parts
        ]
        name = self.standings.board.name
        return Export(board=name, view=self.metric.key, tables=tables).model_dump_json()

    def to_csv(self) -> str:
        """Write the tables as one CSV, with a line for each row."""
        records = [
            dict(self._csv_fields(number, table, line))
            for number, (table, lines) in enumerate(self.parts, 1)
            for line in lines
        ]
        first = ("Rank", self.standings.board.subject.capitalize())
        header = dict.fromkeys([*first, *(name for record in records for name in record)])
        # A table without intervals or spreads gets no columns for them.
        filled = {name for record in records for name in record if record[name] is not None}
        names = [name for name in header if name in filled or not name.endswith(_ENDS)]
        return to_csv([names, *([record.get(name) for name in names] for record in records)])

    def _json_row(self, table: BoardTable, line: BoardLine) -> "RankedRow":
        row, cells = self.standings.rows[line.row], self.standings.cells[self.metric.key][line.row]
        return RankedRow(
            **{name: value for name, value in vars(row).items() if name != "cells"},
            rank=line.rank,
            covered=line.covered,
            average=_exported(line.average),
            score=_exported(line.squashed),
            cells={c.key: _exported(f) for c, f in zip(table.columns, line.figures, strict=True)},
            results={key: cell.result for key, cell in cells.items()},
        )

    def _csv_fields(
        self, number: int, table: BoardTable, line: BoardLine
    ) -> Iterator[tuple[str, Any]]:
        board, row = self.standings.board, self.standings.rows[line.row]
        yield from (("Rank", line.rank), (board.subject.capitalize(), row.name))
        figures = [(table.overall.label if table.overall else "Average", line.average)]
        figures += [("Score", line.squashed)] * self.metric.squashed
        figures += zip((column.label for column in table.columns), line.figures, strict=True)
        for label, figure in figures:
            names = [label, *(label + end for end in _ENDS)]
            yield from zip(names, figure[:-1] if figure else [None] * len(names), strict=True)
            if figure:
                yield from ((f"{label} {name.lower()}", x) for name, x in figure.beside.items())
        yield "Coverage", f"{line.covered} of {len(table.counted)}"
        yield from (("Origin", row.origin), ("Baseline", row.baseline), ("Owner", row.owner))
        if board.subject == "model":
            yield from ((name.capitalize(), fact(row, name)) for name in FACTS)
        yield from (("Flag", row.flag), ("Table", number), ("Conditions", table.conditions))
        yield "Id", row.id


def select(standings: Standings, asked: Selection) -> Listing:
    """Apply a visitor's selection to a board, spelling each name in it as the board does."""
    metric = standings.metric(asked.view)
    keys = [column.key for column in standings.columns if column.metric == metric.key]
    aliases = getattr(standings.board, "task_aliases", {})  # a plug-in's board may have none
    sorts = ("rank", "name", "average", "score", *FACTS, *keys)
    chosen = asked.but(
        view="" if metric == standings.metric() else metric.key,
        task=_spelled("task", asked.task, standings.tasks(metric), aliases),
        model=_spelled("model", asked.model, standings.models(metric)),
        origin=_spelled("origin", asked.origin, get_args(Origin)),
        show=_spelled("fact", asked.show, list(FACTS)),
        sort=asked.sort and _spelled("column", [asked.sort], sorts)[0],
    )
    rows_are_models = standings.board.subject == "model"
    wanted = set(matching(chosen.q, standings.texts))
    if chosen.origin:
        wanted = {id for id in wanted if standings.rows[id].origin in chosen.origin}
    if rows_are_models and chosen.model:
        wanted &= {row.id for row in standings.published if (row.model or row.name) in chosen.model}
    parts = []
    for table in standings.tables(metric, chosen.task, () if rows_are_models else chosen.model):
        if lines := [line for line in table.lines if line.row in wanted]:
            order = chosen.order or usual_order(table, chosen.sort)
            parts.append((table, in_order(lines, _sort_key(standings, table, chosen.sort), order)))
    return Listing(standings, chosen, metric, parts)


def usual_order(table: BoardTable, sort: str) -> Order:
    """Choose the order that puts the best, the largest or the start of the alphabet first."""
    column = next((column for column in table.columns if column.key == sort), None)
    if column is None and sort in ("", "rank", "name", *FACTS):
        return "desc" if sort == "size" else "asc"
    return "desc" if (column or table.overall or table.counted[0]).better == "higher" else "asc"


def matching(words: str, texts: Mapping[Item, str]) -> list[Item]:
    """Find the items whose case-folded text has every one of the words."""
    found = list(texts)
    for word in words.casefold().split():
        found = [item for item in found if word in texts[item]]
    return found


def in_order(items: Sequence[Item], key: Callable[[Item], Any], order: Order) -> list[Item]:
    """Sort stably, with the items whose key is None last in either order."""
    keys = list(map(key, items))
    known = [index for index, value in enumerate(keys) if value is not None]
    known.sort(key=keys.__getitem__, reverse=order == "desc")
    return [items[i] for i in known] + [items[i] for i, value in enumerate(keys) if value is None]


def fact(row: PublishedRow, name: str) -> Any:
    """Read one of the `FACTS` from a row."""
    return getattr(row, FACTS[name])


def _sort_key(standings: Standings, table: BoardTable, sort: str) -> Callable[[BoardLine], Any]:
    def value(figure: Figure | None) -> float | None:
        return None if figure is None else figure.value

    for place, column in enumerate(table.columns):
        if column.key == sort:
            return lambda line: value(line.figures[place])
    if sort in FACTS:
        return lambda line: fact(standings.rows[line.row], sort)
    if sort == "name":
        return lambda line: standings.rows[line.row].name.casefold()
    if sort in ("", "rank"):
        return lambda line: line.rank
    return lambda line: value(line.score() if sort == "score" else line.average)


def _spelled(
    kind: str, names: Iterable[str], known: Sequence[str], aliases: Mapping[str, str] | None = None
) -> tuple[str, ...]:
    usable = {alias: name for alias, name in (aliases or {}).items() if name in known}
    found = (name if name in known else choose(kind, name, known, usable) for name in names if name)
    return tuple(dict.fromkeys(found))


def _distinct(names: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, names)))


class Number(BaseModel):
    """A score with its 95% interval. Rates are fractions, and private numbers are rounded."""

    value: float
    low: float | None
    high: float | None
    min: float | None = Field(description="The least of the numbers that the value is a mean of.")
    max: float | None
    beside: dict[str, float] = Field(description="Figures that are shown with it, by their labels.")


class RankedRow(BaseModel):
    """A row with its rank and its scores."""

    id: str
    rank: int | None = Field(description="Null if the row lacks a counted column.")
    name: str
    description: str
    origin: Origin
    baseline: bool
    flag: str | None
    owner: str | None
    submission: str | None
    published: datetime
    model: str | None
    parameters: int | None
    licence: str | None
    dtype: str | None
    commit: str | None
    covered: int
    average: Number | None
    score: Number | None = Field(description="MIB's mean of 1 / (1 + e^-x).")
    cells: dict[str, Number | None] = Field(description="The scores, by column key.")
    results: dict[str, str] = Field(description="The ID of /BOARD/cells/ID.json, by column key.")


class RankedTable(BaseModel):
    """Rows that were measured on equal terms. Ranks hold only within one table."""

    conditions: str
    private: bool
    paired: bool = Field(description="False where the ranks are the plain order.")
    columns: list[Column]
    counted: list[str]
    overall: Column | None = Field(description="The column that `average` holds, if any.")
    rows: list[RankedRow]


class Export(BaseModel):
    """One view of a board, as `/BOARD.json` gives it."""

    format: int = EXPORT_FORMAT
    board: str
    view: str
    tables: list[RankedTable]


def _exported(figure: Figure | None) -> Number | None:
    return figure and Number.model_validate(dict(zip(Number.model_fields, figure, strict=True)))
