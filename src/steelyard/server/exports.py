"""A board's tables as JSON and as CSV."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from steelyard.core.board import Column
from steelyard.core.tables import to_csv
from steelyard.server.ranking import BoardLine, BoardTable, Figure
from steelyard.server.records import Origin
from steelyard.server.standings import FACTS, Listing, fact

EXPORT_FORMAT = 1
_ENDS = (" low", " high", " min", " max")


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
    unit: str = Field(description="What `average` is.")
    better: Literal["higher", "lower"] = Field(description="Which `average` is the better one.")
    rows: list[RankedRow]


class Export(BaseModel):
    """One view of a board, as `/BOARD.json` gives it."""

    format: int = EXPORT_FORMAT
    board: str
    view: str
    metric: str = Field(description="The view's name, as the board's page has it.")
    tables: list[RankedTable]


def _exported(figure: Figure | None) -> Number | None:
    return figure and Number.model_validate(dict(zip(Number.model_fields, figure, strict=True)))


def _unit(listing: Listing, table: BoardTable) -> str:
    return listing.metric.unit(table.basis).removesuffix(" in percent")  # exports hold fractions


def as_json(listing: Listing) -> str:
    """Write the tables as an `Export`."""
    tables = [
        RankedTable(
            conditions=table.conditions,
            private=table.private,
            paired=table.paired,
            columns=list(table.columns),
            counted=[column.key for column in table.counted],
            overall=table.overall,
            unit=_unit(listing, table),
            better=table.basis[0].better,
            rows=[_json_row(listing, table, line) for line in lines],
        )
        for table, lines in listing.scored().parts
    ]
    name, metric = listing.standings.board.name, listing.metric
    return Export(board=name, view=metric.key, metric=metric.label, tables=tables).model_dump_json()


def _json_row(listing: Listing, table: BoardTable, line: BoardLine) -> RankedRow:
    standings = listing.standings
    row, cells = standings.rows[line.row], standings.cells[listing.metric.key][line.row]
    return RankedRow(
        **{name: value for name, value in vars(row).items() if name != "cells"},
        rank=line.rank,
        covered=line.covered,
        average=_exported(line.average),
        score=_exported(line.squashed),
        cells={c.key: _exported(f) for c, f in zip(table.columns, line.figures, strict=True)},
        results={key: cell.result for key, cell in cells.items()},
    )


def as_csv(listing: Listing) -> str:
    """Write the tables as one CSV, with a line for each row."""
    records = [
        dict(_csv_fields(listing, number, table, line))
        for number, (table, lines) in enumerate(listing.scored().parts, 1)
        for line in lines
    ]
    first = ("Rank", listing.standings.board.subject.capitalize())
    header = dict.fromkeys([*first, *(name for record in records for name in record)])
    # A table without intervals or spreads gets no columns for them.
    filled = {name for record in records for name in record if record[name] is not None}
    names = [name for name in header if name in filled or not name.endswith(_ENDS)]
    return to_csv([names, *([record.get(name) for name in names] for record in records)])


def _csv_fields(
    listing: Listing, number: int, table: BoardTable, line: BoardLine
) -> Iterator[tuple[str, Any]]:
    board, row = listing.standings.board, listing.standings.rows[line.row]
    yield from (("Rank", line.rank), (board.subject.capitalize(), row.name))
    figures = [(table.overall.label if table.overall else "Average", line.average)]
    figures += [("Score", line.squashed)] * listing.metric.squashed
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
    yield from (("Id", row.id), ("Metric", listing.metric.label), ("Unit", _unit(listing, table)))
    yield from (("Better", table.basis[0].better), ("Ranks tested", table.paired))
