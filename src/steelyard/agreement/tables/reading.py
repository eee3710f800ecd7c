"""A user's file to a `ScoreTable`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from steelyard.agreement.names import benchmark_key
from steelyard.agreement.tables import headings
from steelyard.agreement.tables.cells import is_number
from steelyard.agreement.tables.entries import Entries, check_size, gather, numbered
from steelyard.agreement.tables.header import find_header, frame_of
from steelyard.agreement.tables.layout import LAYOUTS, no_model_column, read_frame
from steelyard.agreement.tables.table import Column, ScoreTable, listing
from steelyard.agreement.tables.values import Written, read_numbers
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.files import StrPath, as_path
from steelyard.core.rows import Sheet
from steelyard.core.sheets import read_sheets

EXAMPLE = Path(__file__).with_name("simulated-example.csv")
"""Made-up models on made-up benchmarks."""
MAX_NAME_LENGTH = 1_000

_DECIMALS = {"point": ".", "comma": ","}
_Say = Callable[[str], None]


def read_scores(
    path: StrPath,
    *,
    lower_is_better: Collection[str] = (),
    columns: Collection[str] = (),
    model_column: str | None = None,
    layout: str | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
) -> ScoreTable:
    """Read a table of scores as it was saved. Its `notes` say what had to be inferred.

    The word `starter` stands for a small simulated table. The options settle what a file leaves
    open: `columns` keeps only those benchmarks, `layout` is `wide`, `long` or `transposed`, and
    `decimal` is `point` or `comma`.
    """
    file = as_path(path)
    if file == Path("starter") and not file.is_file():
        file = EXAMPLE
    layout = layout and choose("layout", layout, LAYOUTS)
    mark = (
        decimal
        and _DECIMALS[choose("decimal mark", decimal, _DECIMALS, {".": "point", ",": "comma"})]
    )
    sheets, notes = read_sheets(file)
    if file == EXAMPLE:
        notes.append("The example is simulated: its models, benchmarks and scores are made up.")

    def say(what: str) -> None:
        notes.append(f"{file.name}: {what}.")

    chosen, header = _choose_sheet(sheets, sheet, model_column, say)
    frame = frame_of(chosen, header, say)
    models, written = read_frame(frame, file.name, layout, model_column, columns)
    if columns:
        wanted = _named(columns, written)
        written = [one for one in written if one.column.name in wanted]
    _check(models, written, chosen.where)
    lower = _named(lower_is_better, written)
    described, places = numbered(_described(one.column, lower) for one in written)
    numbers = read_numbers(written, mark, say)
    entries = Entries(
        np.concatenate([one.rows for one in written]),
        np.repeat(places, [len(one.rows) for one in written]),
        np.concatenate([scores for scores, _ in numbers]),
        np.concatenate([errors for _, errors in numbers]),
    )
    if np.isnan(entries.scores).all():
        raise SteelyardError(f"{chosen.where} holds no scores.")
    table = gather(models, described, entries, file.name)
    _remark_on_columns(table, say)
    return replace(table, notes=tuple(dict.fromkeys([*notes, *table.notes])))


def _choose_sheet(
    sheets: Sequence[Sheet], name: str | None, model_column: str | None, say: _Say
) -> tuple[Sheet, int]:
    """The sheet that is named, or the first with a model column, and its header's place."""
    if name is not None:
        if not sheets[0].name:
            raise SteelyardError(f"{sheets[0].where} is not a workbook, so it has no sheets.")
        name = choose("sheet", name, [sheet.name for sheet in sheets])
        sheets = [sheet for sheet in sheets if sheet.name == name]
    headed = [(s, at) for s in sheets if (at := find_header(s, model_column)) is not None]
    if not headed:
        if headings.first_of(list(sheets[0].lines[0][1]), headings.MODEL) is not None:
            raise SteelyardError(f"{sheets[0].where} has no column that holds scores.")
        raise no_model_column(sheets[0].where, list(sheets[0].lines[0][1]))

    def merit(candidate: tuple[Sheet, int]) -> tuple[bool, bool]:
        header, *rows = (cells for _, cells in candidate[0].lines[candidate[1] :][:20])
        has_numbers = any(is_number(cell) for cells in rows for cell in cells)
        return has_numbers, headings.first_of(list(header), headings.MODEL) is not None

    chosen, header = max(headed, key=merit) if len(headed) > 1 else headed[0]
    if others := [sheet.name for sheet in sheets if sheet is not chosen]:
        say(f"read the sheet {quote(chosen.name)}, and not {listing(others)}")
    return chosen, header


def _check(models: Sequence[str], written: Sequence[Written], where: str) -> None:
    if not written or not models:
        raise SteelyardError(f"{where} holds no scores.")
    check_size(len(models), len(written), where)
    longest = max([*models, *(one.column.name for one in written)], key=len)
    if len(longest) > MAX_NAME_LENGTH:
        raise SteelyardError(
            f"{where}: the name {quote(longest)} is over the limit of "
            f"{MAX_NAME_LENGTH:,} characters."
        )


def _named(names: Collection[str], written: Sequence[Written]) -> set[str]:
    """The benchmarks that an option names, as the table spells them."""
    known = [one.column.name for one in written]
    by_key = {benchmark_key(name): name for name in known}
    return {
        name
        if name in known
        else by_key.get(benchmark_key(name)) or choose("benchmark", name, known)
        for name in ([names] if isinstance(names, str) else names)
    }


def _described(column: Column, lower: Collection[str]) -> Column:
    is_lower = column.lower_is_better or column.name in lower or headings.says_lower(column.name)
    return replace(column, lower_is_better=is_lower, from_user=True)


def _remark_on_columns(table: ScoreTable, say: _Say) -> None:
    if lower := [column.name for column in table.columns if column.lower_is_better]:
        say(f"lower is better in {listing(lower, 50)}")
    if doubtful := [n for n in table.benchmarks if n not in lower and headings.hints_lower(n)]:
        say(f"higher counts as better in {listing(doubtful)}; if it is not, use --lower-is-better")
    varies = np.fmax.reduce(table.scores) > np.fmin.reduce(table.scores)
    if constant := [
        name for name, differs in zip(table.benchmarks, varies, strict=True) if not differs
    ]:
        say(f"no two models differ in {listing(constant, 50)}, so there is no ranking in it")
