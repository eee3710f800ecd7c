"""A board's tables as JSON and as CSV, with the numbers that its page may show."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from steelyard.core.board import Column
from steelyard.core.tables import to_csv
from steelyard.server.ranking import Figure, Line, Table
from steelyard.server.records import Origin
from steelyard.server.selection import FACTS, Listing, fact

FORMAT = 1
_ENDS = ("low", "high", "min", "max")


class Number(BaseModel):
    """Rates are fractions. On private data every number is rounded."""

    value: float
    low: float | None = Field(description="Of the 95% interval.")
    high: float | None
    min: float | None = Field(description="Of what the value is a mean of.")
    max: float | None
    beside: dict[str, float] = Field(description="Figures that belong with it, by their labels.")


class RankedRow(BaseModel):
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
    cells: dict[str, Number | None] = Field(description="By column key.")
    results: dict[str, str] = Field(description="By column key: ID of /BOARD/cells/ID.json.")


class RankedTable(BaseModel):
    """Ranks hold within one table."""

    conditions: str
    private: bool
    paired: bool = Field(description="False where the ranks are the plain order.")
    columns: list[Column]
    counted: list[str]
    overall: Column | None = Field(description="The column that `average` holds, if any.")
    rows: list[RankedRow]


class Export(BaseModel):
    format: int = FORMAT
    board: str
    view: str
    tables: list[RankedTable]


def as_json(listing: Listing) -> str:
    tables = [
        RankedTable(
            conditions=table.conditions,
            private=table.private,
            paired=table.paired,
            columns=list(table.columns),
            counted=[column.key for column in table.counted],
            overall=table.overall,
            rows=[_row(listing, table, line) for line in lines],
        )
        for table, lines in listing.parts
    ]
    board = listing.standings.board
    return Export(board=board.name, view=listing.metric.key, tables=tables).model_dump_json()


def as_csv(listing: Listing) -> str:
    records = [
        dict(_fields(listing, number, table, line))
        for number, (table, lines) in enumerate(listing.parts, 1)
        for line in lines
    ]
    first = ("Rank", listing.standings.board.subject.capitalize())
    header = dict.fromkeys([*first, *(name for record in records for name in record)])
    # A table without intervals or spreads gets no columns for them.
    filled = {name for record in records for name, value in record.items() if value is not None}
    ends = tuple(f" {end}" for end in _ENDS)
    names = [name for name in header if name in filled or not name.endswith(ends)]
    return to_csv([names, *([record.get(name) for name in names] for record in records)])


def _number(figure: Figure | None) -> Number | None:
    return figure and Number.model_validate(dict(zip(Number.model_fields, figure, strict=True)))


def _row(listing: Listing, table: Table, line: Line) -> RankedRow:
    row = listing.standings.rows[line.row]
    cells = listing.standings.cells[listing.metric.key][row.id]
    return RankedRow(
        **{name: value for name, value in vars(row).items() if name != "cells"},
        rank=line.rank,
        covered=line.covered,
        average=_number(line.average),
        score=_number(line.squashed),
        cells={c.key: _number(f) for c, f in zip(table.columns, line.figures, strict=True)},
        results={key: cell.result for key, cell in cells.items()},
    )


def _fields(listing: Listing, number: int, table: Table, line: Line) -> Iterator[tuple[str, Any]]:
    board, row = listing.standings.board, listing.standings.rows[line.row]
    yield from (("Rank", line.rank), (board.subject.capitalize(), row.name))
    figures = [(table.overall.label if table.overall else "Average", line.average)]
    figures += [("Score", line.squashed)] * listing.metric.squashed
    figures += zip((column.label for column in table.columns), line.figures, strict=True)
    for label, figure in figures:
        names = [label, *(f"{label} {end}" for end in _ENDS)]
        yield from zip(names, figure[:-1] if figure else [None] * len(names), strict=True)
        if figure:
            yield from ((f"{label} {name.lower()}", value) for name, value in figure.beside.items())
    yield "Coverage", f"{line.covered} of {len(table.counted)}"
    yield from (("Origin", row.origin), ("Baseline", row.baseline), ("Owner", row.owner))
    if board.subject == "model":
        yield from ((name.capitalize(), fact(row, name)) for name in FACTS)
    yield from (("Flag", row.flag), ("Table", number), ("Conditions", table.conditions))
    yield "Id", row.id
