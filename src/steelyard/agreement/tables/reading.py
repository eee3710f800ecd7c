"""A user's file to a `ScoreTable`."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from steelyard.agreement.spelling import benchmark_key
from steelyard.agreement.tables import headings
from steelyard.agreement.tables.columns import NoScoresError
from steelyard.agreement.tables.header import TextTable, find_header, frame_of
from steelyard.agreement.tables.layouts import LAYOUTS, no_model_column, read_frame
from steelyard.agreement.tables.table import (
    Column,
    Floats,
    ScoreEntries,
    ScoreTable,
    check_size,
    gather,
    listing,
)
from steelyard.agreement.tables.values import (
    MEAN,
    ScoreCells,
    as_one,
    check_scale,
    is_number,
    read_numbers,
)
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.files import StrPath, as_path
from steelyard.core.pasted import visible
from steelyard.core.result import choose_protocol
from steelyard.core.rows import Sheet
from steelyard.core.table_formats import only_sheet
from steelyard.core.tables import read_sheets

EXAMPLE = Path(__file__).with_name("simulated-example.csv")
"""Made-up models on made-up benchmarks."""
MAX_NAME_LENGTH = 1_000

_DECIMALS = {"point": ".", "comma": ","}
_ONE_RUN = re.compile(r"(|.*?[\W_])(?:seed|run|trial|fold|repeat)[\W_]*\d+\W*", re.IGNORECASE)
_MANY_QUESTIONS = 10
_Say = Callable[[str], None]
_Cells = tuple[list[str], list[ScoreCells]]  # the models, and each benchmark's cells


@dataclass(frozen=True)
class _Attempt:
    """What came of reading one sheet of a workbook, or one table of a document."""

    sheet: Sheet
    cells: _Cells | SteelyardError
    remarks: list[str]
    likelihood: int
    """0 if it holds no scores, 1 if it may, and 2 if it also speaks of models."""


def read_scores(
    path: StrPath,
    *,
    lower_is_better: Collection[str] = (),
    higher_is_better: Collection[str] = (),
    columns: Collection[str] = (),
    model_column: str | None = None,
    layout: str | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    protocol: str = "corrected",
) -> ScoreTable:
    """Read a table of scores as it was saved. Its `notes` say what had to be inferred.

    The word `starter` stands for a small simulated table. The options settle what a file leaves
    open: `columns` keeps only those benchmarks, `layout` is `wide`, `long` or `transposed`, and
    `decimal` is `point` or `comma`. Under the `upstream` protocol a repeated model keeps its best
    score, and only marks such as ↓ and % say what a column's direction and scale are.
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

    if sheet is not None:
        if not sheets[0].name:
            raise SteelyardError(f"{sheets[0].where} is not a workbook, so it has no sheets.")
        name = choose("sheet", sheet, [one.name for one in sheets])
        sheets = [one for one in sheets if one.name == name]
    read = partial(
        read_frame, source=file.name, layout=layout, model_column=model_column, wanted=columns
    )
    chosen = _choose([_attempt(one, model_column, read) for one in sheets], file, say)
    models, written = _combined(chosen, file, say)
    if columns:
        wanted = _named(columns, written)
        written = [one for one in written if one.column.name in wanted]
    upstream = choose_protocol(protocol) == "upstream"
    written = _by_benchmark(written, say, pool=not (columns or upstream))
    _check(models, written, chosen[0].sheet.where)
    asked = dict.fromkeys(_named(higher_is_better, written), False)
    asked |= dict.fromkeys(_named(lower_is_better, written), True)
    numbers, described = read_numbers(written, mark, say), []
    for one, (scores, _) in zip(written, numbers, strict=True):
        check_scale(one, models, scores, by_marks_alone=upstream)
        stated = replace(one, lower=asked.get(one.column.name, one.lower))
        described.append(directed(stated, scores, by_marks_alone=upstream))
    entries = ScoreEntries(
        np.concatenate([one.rows for one in written]),
        np.repeat(np.arange(len(written)), [len(one.rows) for one in written]),
        np.concatenate([scores for scores, _ in numbers]),
        np.concatenate([errors for _, errors in numbers]),
    )
    if np.isnan(entries.scores).all():
        raise SteelyardError(f"{chosen[0].sheet.where} holds no scores.")
    table = gather(models, described, entries, file.name, means=not upstream)
    _remark_on_columns(table, say)
    return replace(table, notes=tuple(dict.fromkeys([*notes, *table.notes])))


def _attempt(
    sheet: Sheet, model_column: str | None, read: Callable[[TextTable], _Cells]
) -> _Attempt:
    remarks: list[str] = []
    at = find_header(sheet, model_column)
    header, *rows = (cells for _, cells in sheet.lines[at or 0 :][:20])
    names = list(map(visible, header))
    is_headed = headings.first_of(names, headings.MODEL + headings.MODEL_OR_NOT[1:]) is not None
    if at is None:
        missing = NoScoresError(f"{sheet.where} has no column that holds scores.")
        return _Attempt(sheet, missing if is_headed else no_model_column(sheet.where, names), [], 0)
    try:
        cells = read(frame_of(sheet, at, remarks.append))
    except SteelyardError as error:
        # A mistake in the table that is wanted must not make way for another.
        has_numbers = any(is_number(cell) for row in rows for cell in row)
        may_score = has_numbers and not isinstance(error, NoScoresError)
        return _Attempt(sheet, error, [], may_score * (1 + is_headed))
    of_models = is_headed or headings.model_likeness(cells[0]) > 0
    return _Attempt(sheet, cells, remarks, bool(cells[1]) * (1 + of_models))


def _choose(attempts: Sequence[_Attempt], file: Path, say: _Say) -> list[_Attempt]:
    """The one sheet of a workbook that holds scores, or all the tables of a document that do."""
    best = max(attempt.likelihood for attempt in attempts)
    chosen = [attempt for attempt in attempts if attempt.likelihood == best][: None if best else 1]
    is_workbook = chosen[0].sheet.unit == "row"
    if is_workbook:
        only_sheet([attempt.sheet for attempt in chosen], file, "--sheet")
    if len(attempts) > 1:
        names = [attempt.sheet.name for attempt in chosen]
        others = [attempt.sheet.name for attempt in attempts if attempt.sheet.name not in names]
        what = "the sheet" if is_workbook else "the table"
        say(f"read {what} {listing(names)}{', and not ' * bool(others)}{listing(others)}")
    return chosen


def _combined(chosen: Sequence[_Attempt], file: Path, say: _Say) -> _Cells:
    """Tables may add models or benchmarks to each other, but not give a second score."""
    row_of: dict[str, int] = {}
    written: list[ScoreCells] = []
    earlier: dict[tuple[str, str], tuple[str, str]] = {}
    for attempt in chosen:
        if isinstance(attempt.cells, SteelyardError):
            raise attempt.cells
        for remark in attempt.remarks:
            say(remark)
        if len(chosen) == 1:
            return attempt.cells
        models, columns = attempt.cells
        rows = np.array([row_of.setdefault(model, len(row_of)) for model in models], dtype=np.intp)
        for one in columns:
            written.append(replace(one, rows=rows[one.rows]))
            for row, cell in zip(one.rows.tolist(), map(visible, one.cells), strict=True):
                if not is_number(cell):
                    continue
                key = (models[row].casefold(), one.column.name.casefold())
                table, first = earlier.setdefault(key, (attempt.sheet.name, cell))
                if table != attempt.sheet.name and first != cell:
                    raise SteelyardError(
                        f"{file}: the tables {listing([table, attempt.sheet.name])} give "
                        f"{quote(models[row])} different scores on {quote(one.column.name)}. "
                        "Choose one with --sheet, or give their columns different names."
                    )
    return list(row_of), written


def _by_benchmark(written: Sequence[ScoreCells], say: _Say, *, pool: bool) -> list[ScoreCells]:
    """With `pool`, columns such as `seed 1` and `seed 2`, or one for each question, become one."""
    names = [one.column.name for one in written]
    if pool:
        runs = [_ONE_RUN.fullmatch(name[:MAX_NAME_LENGTH]) for name in names]
        stems = [run and (run[1].strip(" _-(,/") or MEAN) for run in runs]
        pooled = [s if s and stems.count(s) > 1 else n for s, n in zip(stems, names, strict=True)]
        if len(names) >= _MANY_QUESTIONS and all(map(_is_one_question, written)):
            pooled = [MEAN] * len(names)
        if parts := [name for name, new in zip(names, pooled, strict=True) if name != new]:
            say(f"taken for runs or questions of a benchmark: {listing(parts)}")
        names = pooled
    groups = defaultdict(list)
    for name, one in zip(names, written, strict=True):
        groups[name].append(one)
    return [as_one(group, name) for name, group in groups.items()]


def _is_one_question(written: ScoreCells) -> bool:
    return headings.are_binary(written.cells) and len(np.unique(written.rows)) == len(written.rows)


def _check(models: Sequence[str], written: Sequence[ScoreCells], where: str) -> None:
    if not written or not models:
        raise SteelyardError(f"{where} holds no scores.")
    check_size(len(models), len(written), where)
    longest = max([*models, *(one.column.name for one in written)], key=len)
    if len(longest) > MAX_NAME_LENGTH:
        raise SteelyardError(
            f"{where}: the name {quote(longest)} is over the limit of "
            f"{MAX_NAME_LENGTH:,} characters."
        )


def _named(names: Collection[str], written: Sequence[ScoreCells]) -> set[str]:
    """The benchmarks that an option names, as the table spells them."""
    known = [one.column.name for one in written]
    by_key = {benchmark_key(name): name for name in known}
    return {
        name
        if name in known
        else by_key.get(benchmark_key(name)) or choose("benchmark", name, known)
        for name in ([names] if isinstance(names, str) else names)
    }


def directed(written: ScoreCells, scores: Floats, *, by_marks_alone: bool = False) -> Column:
    """The benchmark with its direction: as it is stated, or else as its measure's name implies."""
    labels = (written.column.name, written.measure)
    better = next(filter(None, map(headings.marked_direction, labels)), None)
    if written.lower is not None:
        better = "lower" if written.lower else "higher"
    elif not better and not by_marks_alone:
        better = next(filter(None, map(headings.named_direction, reversed(labels))), None)
        if better == "lower" and not (scores > 0).any() and (scores < 0).any():
            better = "higher"  # errors that were negated so that higher is better
    lower, known = better == "lower", better != "either"
    return replace(written.column, lower_is_better=lower, from_user=True, direction_known=known)


def require_directions(columns: Iterable[Column], options: str) -> None:
    """`options` are the caller's other ways to state a direction."""
    if unknown := [column.name for column in columns if not column.direction_known]:
        raise SteelyardError(
            f"Either the lowest or the highest score may be best in {listing(unknown)}. Put ↓ or "
            f"↑ after the name{options}."
        )


def _remark_on_columns(table: ScoreTable, say: _Say) -> None:
    if lower := [column.name for column in table.columns if column.lower_is_better]:
        say(f"lower is better in {listing(lower, 50)}")
    varies = np.fmax.reduce(table.scores) > np.fmin.reduce(table.scores)
    if constant := [
        name for name, differs in zip(table.benchmarks, varies, strict=True) if not differs
    ]:
        say(f"no two models differ in {listing(constant, 50)}, so there is no ranking in it")
