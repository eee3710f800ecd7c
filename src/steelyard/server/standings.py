"""A board as visitors see it: ranked once, then filtered and sorted on request."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from math import inf
from operator import itemgetter
from typing import Any, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, Field

from steelyard.core.board import Board, Column, Metric, Offer
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.hosting import PRIVATE, is_private
from steelyard.server.ranking import (
    BoardCell,
    BoardLine,
    BoardTable,
    Figure,
    Reference,
    rank,
    squash,
    squashed_value,
)
from steelyard.server.records import NotFound, Origin, PublishedRow
from steelyard.server.service import Server

Item = TypeVar("Item")
Order = Literal["", "asc", "desc"]

FACTS = {"size": "parameters", "licence": "licence", "dtype": "dtype", "commit": "commit"}
"""The extra columns that a model's row can show, each with its field in `PublishedRow`."""

_RANKINGS_KEPT = 32


class Standings:
    """One board at one moment, ranked once for each choice of columns. Threads may share it.

    `is_on_offer` tells whether a row has the terms that a new entry would get, if that is known.
    """

    def __init__(
        self,
        board: Board,
        offered: Sequence[Column],
        published: Sequence[PublishedRow],
        is_on_offer: Callable[[PublishedRow], bool | None],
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
        self._is_on_offer, self._lock = is_on_offer, threading.Lock()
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

    @cached_property
    def distinctions(self) -> dict[str, list[str]]:
        """What tells each row from the others of its name or its model, if there are any."""
        found: dict[str, dict[str, None]] = {id: {} for id in self.rows}
        namesakes = defaultdict(list)
        for row in self.published:
            namesakes["name", row.name.casefold()].append(row)
            namesakes["model", (row.model or row.id).casefold()].append(row)
        for rows in (rows for rows in namesakes.values() if rows[1:]):
            for row, words in zip(rows, _told_apart(rows), strict=True):
                found[row.id] |= dict.fromkeys(words)
        return {id: list(words) for id, words in found.items()}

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
        """Rank the rows, and put first the table that a new entry would join."""
        run_here = {row.id for row in self.published if row.origin == "run here"}
        rows = self.cells[metric.key]
        found = rank(metric, rows, self.offered, run_here=run_here, tasks=tasks, models=models)
        return [table for _, table in sorted(map(self._placed, found), key=itemgetter(0))]

    def _placed(self, table: BoardTable) -> tuple[tuple[int, int], BoardTable]:
        """Give a table its place among the others, and mark it if its terms are no longer offered.

        First come rows that were run here on today's terms, then self-reported ones on those terms,
        then rows that were run here on other terms. The newest table of each kind is on top.
        """
        members = {line.row for line in table.lines}
        newest = {row.origin: at for at, row in enumerate(self.published) if row.id in members}
        if (at := newest.get("run here")) is not None:
            superseded = self._is_on_offer(self.published[at]) is False
            return (2 if superseded else 0, -at), replace(table, superseded=superseded)
        at = newest.get("self-reported")
        if at is not None and self._is_on_offer(self.published[at]):
            return (1, -at), table
        return (3, 0), table


def _told_apart(rows: Sequence[PublishedRow]) -> list[list[str]]:
    """List the facts in which the rows differ, and their days and ids while some are alike."""
    facts: list[Sequence[str | None]] = [
        [row.model if row.model != row.name else None for row in rows],
        [row.commit and f"commit {row.commit[:8]}" for row in rows],
        [row.dtype for row in rows],
    ]
    facts = [values for values in facts if len(set(values)) > 1]
    shown = [(row.name, row.origin, row.owner, row.conditions) for row in rows]
    for values in ([f"{r.published:%Y-%m-%d}" for r in rows], [f"row {r.id[:6]}" for r in rows]):
        if len(set(zip(shown, *facts, strict=True))) < len(rows) and len(set(values)) > 1:
            facts.append(values)
    return [[text for values in facts if (text := values[at])] for at in range(len(rows))]


class Boards:
    """Gives each board's `Standings`, which stays the same object until its rows change."""

    def __init__(self, server: Server) -> None:
        self._server, self._lock = server, threading.Lock()
        self._known: dict[str, Standings] = {}
        self._provenance = lru_cache(4096)(lambda cell: server.result(cell).provenance)

    def __getitem__(self, name: str) -> Standings:
        if name not in self._server.boards:
            raise NotFound(f"There is no board {quote(name)}.")
        with self._lock:
            rows, known = self._server.rows(name), self._known.get(name)
            if known is None or (known.published is not rows and known.published != rows):
                board, offer = self._server.boards[name], self._server.offers[name]
                known = Standings(board, board.columns(offer), rows, partial(self._is_on, offer))
            known.published, self._known[name] = rows, known
            return known

    def every(self) -> list[Standings]:
        """Give the standings of every offered board."""
        return [self[name] for name in self._server.boards]

    def _is_on(self, offer: Offer, row: PublishedRow) -> bool | None:
        """Tell whether a row has the offer's limit, data and protocol. None if it does not say."""
        sources = (self._provenance(cell.id) for cell in row.cells)
        try:
            source = next(one for one in sources if one.data_hash and "limit" in one.settings)
        except (StopIteration, NotFound):  # it has just been hidden
            return None
        limits = [source.settings["limit"]]
        # A circuit's Result counts the pairs that there were. Its conditions have the limit asked.
        if stated := re.search(r" split(?:, limit (\d+))?", row.conditions):
            limits.append(stated[1] and int(stated[1]))
        same_data = source.data == offer.data or (source.data == PRIVATE and is_private(offer))
        return same_data and source.protocol == offer.protocol and offer.limit in limits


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

    def scored(self) -> Self:
        """Give the lines MIB's Score, which is worked out only for those that are shown."""
        for _, lines in self.parts:
            squash(self.metric, lines)
        return self

    def with_references(
        self, table: BoardTable, lines: Sequence[BoardLine]
    ) -> list[BoardLine | Reference]:
        """Put a table's references among its lines by their value, or first in any other order."""
        sort, order = self.selection.sort, self.selection.order
        best_first = sort in ("", "rank", "average") and order in ("", usual_order(table, sort))
        sign = 1 if table.basis[0].better == "higher" else -1

        def merit(line: BoardLine | Reference) -> float:
            return sign * line.average.value if line.average else -inf

        merged: list[BoardLine | Reference] = list(lines)
        for reference in sorted(table.references, key=merit):
            ahead = (at for at, line in enumerate(lines, 1) if merit(line) > merit(reference))
            merged.insert(max(ahead, default=0) * best_first, reference)
        return merged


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
            parts.append(
                (table, in_order(lines, _sort_key(standings, metric, table, chosen.sort), order))
            )
    return Listing(standings, chosen, metric, parts)


def usual_order(table: BoardTable, sort: str) -> Order:
    """Choose the order that puts the best, the largest or the start of the alphabet first."""
    column = next((column for column in table.columns if column.key == sort), None)
    if column is None and sort in ("", "rank", "name", *FACTS):
        return "desc" if sort == "size" else "asc"
    return "desc" if (column or table.basis[0]).better == "higher" else "asc"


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


def _sort_key(
    standings: Standings, metric: Metric, table: BoardTable, sort: str
) -> Callable[[BoardLine], Any]:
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
    return partial(squashed_value, metric) if sort == "score" else lambda line: value(line.average)


def _spelled(
    kind: str, names: Sequence[str], known: Sequence[str], aliases: Mapping[str, str] | None = None
) -> tuple[str, ...]:
    if not known and any(names):
        raise SteelyardError(f"This view has no {kind}s to choose from. Leave that filter out.")
    usable = {alias: name for alias, name in (aliases or {}).items() if name in known}
    found = (name if name in known else choose(kind, name, known, usable) for name in names if name)
    return tuple(dict.fromkeys(found))


def _distinct(names: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, names)))
