"""What a visitor asks of a board, which is all in the address: view, filters, search and order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, Field

from steelyard.core.board import Metric
from steelyard.core.errors import choose
from steelyard.server.ranking import Figure, Line, Table
from steelyard.server.records import Origin, PublishedRow
from steelyard.server.standings import Standings

Item = TypeVar("Item")
Order = Literal["", "asc", "desc"]

FACTS = {"size": "parameters", "licence": "licence", "dtype": "dtype", "commit": "commit"}
"""What a model's row can show, and its field."""


class Address(BaseModel, frozen=True):
    """A page's state."""

    def query(self, **changes: Any) -> dict[str, Any]:
        """For a link to the same page with these changes."""
        return self.__dict__ | changes

    def toggled(self, name: str, value: str) -> dict[str, Any]:
        values = getattr(self, name)
        others = [known for known in values if known != value]
        return self.query(**{name: others if value in values else [*others, value]})

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Selection(Address, frozen=True):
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
    """Search, origin and a choice of rows only leave lines out: ranks stay as they are."""

    standings: Standings
    selection: Selection
    """With every name as the board spells it."""
    metric: Metric
    parts: Sequence[tuple[Table, Sequence[Line]]]

    def __len__(self) -> int:
        return sum(len(lines) for _, lines in self.parts)

    def keeping(self, lines: Iterable[Line]) -> "Listing":
        kept = set(lines)
        parts = [(table, [one for one in own if one in kept]) for table, own in self.parts]
        return Listing(self.standings, self.selection, self.metric, [p for p in parts if p[1]])

    @property
    def lines(self) -> list[Line]:
        return [line for _, lines in self.parts for line in lines]


def select(standings: Standings, asked: Selection) -> Listing:
    metric = standings.metric(asked.view)
    keys = [column.key for column in standings.columns if column.metric == metric.key]
    sorts = ("rank", "name", "average", "score", *FACTS, *keys)
    chosen = asked.but(
        view="" if metric == standings.metric() else metric.key,
        task=_spelled("task", asked.task, standings.tasks(metric)),
        model=_spelled("model", asked.model, standings.models(metric)),
        origin=_spelled("origin", asked.origin, get_args(Origin)),
        show=_spelled("fact", asked.show, list(FACTS)),
        sort=asked.sort and _spelled("column", [asked.sort], sorts)[0],
    )
    by_row = standings.board.subject == "model"

    wanted = set(matching(chosen.q, standings.texts))
    if chosen.origin:
        wanted = {id for id in wanted if standings.rows[id].origin in chosen.origin}
    if by_row and chosen.model:
        wanted &= {row.id for row in standings.published if (row.model or row.name) in chosen.model}

    parts = []
    for table in standings.tables(metric, chosen.task, () if by_row else chosen.model):
        if lines := [line for line in table.lines if line.row in wanted]:
            order = chosen.order or usual_order(table, chosen.sort)
            parts.append((table, in_order(lines, _key(standings, table, chosen.sort), order)))
    return Listing(standings, chosen, metric, parts)


def usual_order(table: Table, sort: str) -> Order:
    """The best, the largest or the alphabet first."""
    column = next((column for column in table.columns if column.key == sort), None)
    if column is None and sort in ("", "rank", "name", "licence", "dtype", "commit"):
        return "asc"
    if column is None and sort == "size":
        return "desc"
    return "desc" if (column or table.overall or table.counted[0]).better == "higher" else "asc"


def matching(words: str, texts: Mapping[Item, str]) -> list[Item]:
    """Those whose text, which is case-folded, has every word."""
    found = list(texts)
    for word in words.casefold().split():
        found = [item for item in found if word in texts[item]]
    return found


def in_order(items: Sequence[Item], key: Callable[[Item], Any], order: Order) -> list[Item]:
    """Blanks come last either way, and equals stay as they were."""
    keys = list(map(key, items))
    known = [index for index, value in enumerate(keys) if value is not None]
    known.sort(key=keys.__getitem__, reverse=order == "desc")
    return [items[i] for i in known] + [items[i] for i, value in enumerate(keys) if value is None]


def fact(row: PublishedRow, name: str) -> Any:
    return getattr(row, FACTS[name])


def _key(standings: Standings, table: Table, sort: str) -> Callable[[Line], Any]:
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
    return lambda line: value(line.squashed if sort == "score" else line.average)


def _spelled(kind: str, names: Iterable[str], known: Sequence[str]) -> tuple[str, ...]:
    found = (name if name in known else choose(kind, name, known) for name in names if name)
    return tuple(dict.fromkeys(found))
