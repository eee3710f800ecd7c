"""Read a user's table of scores into a `ScoreTable`.

A sheet goes through `header` (where the header is), `layouts` (wide, long or transposed),
`columns` (which hold scores, as `headings` judges their names) and `values` (text to numbers).
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from steelyard.agreement import cures
from steelyard.agreement.correlation import Floats
from steelyard.agreement.names import benchmark_key
from steelyard.agreement.options import ReadOptions
from steelyard.agreement.tables import headings
from steelyard.agreement.tables.columns import NoScoresError
from steelyard.agreement.tables.header import find_header, text_table
from steelyard.agreement.tables.layouts import NamedCells, no_model_column, read_layout
from steelyard.agreement.tables.table import (
    Column,
    ScoreEntries,
    ScoreTable,
    check_size,
    gather,
    listing,
)
from steelyard.agreement.tables.values import (
    MEAN,
    AmbiguousTableError,
    Say,
    ScoreCells,
    as_one,
    check_scale,
    is_number,
    read_numbers,
)
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.options import accepts
from steelyard.core.rows import Sheet
from steelyard.core.table_formats import DataFrameLike, only_sheet, visible
from steelyard.core.tables import TableSource, read_sheets, table_name

EXAMPLE = Path(__file__).with_name("simulated-example.csv")
"""A table of made-up models on made-up benchmarks."""
MAX_NAME_LENGTH = 1_000

_DECIMALS = {"point": ".", "comma": ","}
_ONE_RUN = re.compile(r"(|.*?[\W_])(?:seed|run|trial|fold|repeat)[\W_]*\d+\W*", re.IGNORECASE)
_MANY_QUESTIONS = 10


@dataclass
class Choices:
    """What the options `sheet`, `model_column` and `column` could name in a file."""

    sheets: list[str] = field(default_factory=list)
    headings: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    benchmarks: list[str] = field(default_factory=list)
    """Those of the columns that were taken."""


@dataclass(frozen=True)
class _Attempt:
    """What came of reading one sheet of a workbook, or one table of a document."""

    sheet: Sheet
    cells: NamedCells | SteelyardError
    remarks: list[str]
    likelihood: int
    """0 if it holds no scores, 1 if it may, and 2 if it also speaks of models."""
    headings: Sequence[str] = ()
    numeric: Sequence[str] = ()


@accepts(ReadOptions)
def read_scores(
    path: TableSource, *, columns: Collection[str] = (), options: ReadOptions
) -> ScoreTable:
    """Read a table of scores from a file or a DataFrame. Its `notes` say what was inferred.

    The word `starter` stands for a small simulated table, and `columns` is the option `column`.
    Under the `upstream` protocol a repeated model keeps its best score, and only marks such as
    ↓ and % say what a column's direction and scale are.
    """
    return read_with_choices(
        path, options.replace(column=columns) if columns else options, Choices()
    )


def read_with_choices(path: TableSource, options: ReadOptions, choices: Choices) -> ScoreTable:
    """Read as `read_scores` does, and fill in `choices` on the way, even if an error follows."""
    if isinstance(path, DataFrameLike) and not (options.layout or options.model_column):
        # As after `set_index("model").T`, only the name of the columns' axis may say so.
        levels = [str(name) for name in path.columns.names]
        if headings.first_of(levels, headings.MODEL) is not None:
            options = options.replace(layout="transposed")
    file = table_name(path)
    if file == Path("starter") and not file.is_file():
        path = file = EXAMPLE
    sheets, notes = read_sheets(path)
    if file == EXAMPLE:
        notes.append("The example is simulated: its models, benchmarks and scores are made up.")

    def say(what: str) -> None:
        notes.append(f"{file.name}: {what}.")

    choices.sheets = [one.name for one in sheets if one.name]
    if options.sheet is not None:
        if not sheets[0].name:
            raise SteelyardError(f"{sheets[0].where} is not a workbook, so it has no sheets.")
        name = choose("sheet", options.sheet, [one.name for one in sheets])
        sheets = [one for one in sheets if one.name == name]
    chosen = _choose([_attempt(one, file.name, options) for one in sheets], file, say)
    choices.headings = list(dict.fromkeys(n for one in chosen for n in one.headings if n))
    choices.columns = list(dict.fromkeys(name for one in chosen for name in one.numeric))
    models, written = _combined(chosen, file, say)
    pooled = {} if options.upstream else _pooled(written)
    names = [*choices.columns, *(one.column.name for one in written)]
    choices.columns = list(dict.fromkeys(pooled.get(name, name) for name in names))
    written = _by_benchmark(written, pooled, options.column, say)
    names = choices.benchmarks = [one.column.name for one in written]
    _check(models, written, chosen[0].sheet.where)
    asked = dict.fromkeys(_named(options.higher_is_better, names), False)
    asked |= dict.fromkeys(_named(options.lower_is_better, names), True)
    numbers, described = read_numbers(written, _DECIMALS.get(options.decimal or ""), say), []
    for one, (scores, _) in zip(written, numbers, strict=True):
        stated = replace(one, lower=asked.get(one.column.name, one.lower))
        described.append(checked_column(stated, models, scores, by_marks_alone=options.upstream))
    entries = ScoreEntries.concatenate(
        ScoreEntries(one.rows, np.full(len(one.rows), place), *numbers[place])
        for place, one in enumerate(written)
    )
    if np.isnan(entries.scores).all():
        raise SteelyardError(f"{chosen[0].sheet.where} holds no scores.")
    table = gather(models, described, entries, file.name, means=not options.upstream)
    _remark_on_columns(table, say)
    return replace(table, notes=tuple(dict.fromkeys([*notes, *table.notes])))


def _attempt(sheet: Sheet, source: str, options: ReadOptions) -> _Attempt:
    remarks: list[str] = []
    at = find_header(sheet, options.model_column)
    header, *rows = (cells for _, cells in sheet.lines[at or 0 :][:20])
    names = list(map(visible, header))
    is_headed = headings.first_of(names, headings.MODEL + headings.MODEL_OR_NOT[1:]) is not None
    has_numbers = any(is_number(cell) for row in rows for cell in row)
    if at is None:
        missing = NoScoresError(f"{sheet.where} has no column that holds scores.")
        problem = missing if is_headed else no_model_column(sheet.where, names)
        return _Attempt(sheet, problem, [], 0, names if has_numbers else ())
    names, numeric = [], []
    try:
        table = text_table(sheet, at, remarks.append)
        names, numeric = table.names, table.numeric
        cells = read_layout(table, source, options)
    except SteelyardError as error:
        # A mistake in the table that is wanted must not make way for another.
        may_score = has_numbers and not isinstance(error, NoScoresError)
        return _Attempt(sheet, error, [], may_score * (1 + is_headed), names, numeric)
    of_models = is_headed or headings.model_likeness(cells[0]) > 0
    return _Attempt(sheet, cells, remarks, bool(cells[1]) * (1 + of_models), names, numeric)


def _choose(attempts: Sequence[_Attempt], file: Path, say: Say) -> list[_Attempt]:
    """Choose the one sheet of a workbook that holds scores, or all such tables of a document."""
    best = max(attempt.likelihood for attempt in attempts)
    chosen = [attempt for attempt in attempts if attempt.likelihood == best][: None if best else 1]
    is_workbook = chosen[0].sheet.unit == "row"
    names = [attempt.sheet.name for attempt in chosen]
    if is_workbook:
        try:
            only_sheet([attempt.sheet for attempt in chosen], file, "--sheet")
        except SteelyardError as error:
            raise AmbiguousTableError(str(error), "sheet", names) from None
    if len(attempts) > 1:
        others = [attempt.sheet.name for attempt in attempts if attempt.sheet.name not in names]
        what = "the sheet" if is_workbook else "the table"
        say(f"read {what} {listing(names)}{', and not ' * bool(others)}{listing(others)}")
    return chosen


def _combined(chosen: Sequence[_Attempt], file: Path, say: Say) -> NamedCells:
    """Join tables. They may add models or benchmarks to each other, but not a second score."""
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
                    raise AmbiguousTableError(
                        f"{file}: the tables {listing([table, attempt.sheet.name])} give "
                        f"{quote(models[row])} different scores on {quote(one.column.name)}. "
                        f"{cures.SHEET}, or give their columns different names.",
                        "sheet",
                        (one.sheet.name for one in chosen),
                    )
    return list(row_of), written


def _pooled(written: Sequence[ScoreCells]) -> dict[str, str]:
    """Map columns such as `seed 1` and `seed 2`, or single questions, to their benchmark."""
    names = [one.column.name for one in written]
    if len(names) >= _MANY_QUESTIONS and all(map(_is_one_question, written)):
        return dict.fromkeys(names, MEAN)
    runs = [(name, _ONE_RUN.fullmatch(name[:MAX_NAME_LENGTH])) for name in names]
    stems = [(name, run[1].strip(" _-(,/") or MEAN) for name, run in runs if run]
    sizes = Counter(stem for _, stem in stems)
    return {name: stem for name, stem in stems if sizes[stem] > 1}


def _by_benchmark(
    written: Sequence[ScoreCells], pooled: Mapping[str, str], only: Collection[str], say: Say
) -> list[ScoreCells]:
    """Join cells by benchmark. `only` may name whole benchmarks, or single runs of one."""
    wanted = _named(only, [*(one.column.name for one in written), *pooled.values()])
    groups, parts = defaultdict(list), []
    for one in written:
        own = one.column.name
        name = own if own in wanted else pooled.get(own, own)
        if name in wanted or not only:
            groups[name].append(one)
            parts += [own] * (name != own)
    if parts:
        say(f"taken for runs or questions of a benchmark: {listing(parts)}")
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


def _named(names: Collection[str], known: Sequence[str]) -> set[str]:
    """Find the benchmarks that an option names, as the table spells them."""
    by_key = {benchmark_key(name): name for name in known}
    return {
        name
        if name in known
        else by_key.get(benchmark_key(name)) or choose("benchmark", name, dict.fromkeys(known))
        for name in names
    }


def checked_column(
    written: ScoreCells, models: Sequence[str], scores: Floats, *, by_marks_alone: bool = False
) -> Column:
    """Check a benchmark's scale, and give it the direction that is stated or its name implies."""
    check_scale(written, models, scores, by_marks_alone=by_marks_alone)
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


def require_directions(columns: Iterable[Column], other_ways: str = "") -> None:
    """Refuse columns whose direction is unknown. `other_ways` ends the advice on stating one."""
    if unknown := [column.name for column in columns if not column.direction_known]:
        raise AmbiguousTableError(
            f"Either the lowest or the highest score may be best in {listing(unknown)}. Put ↓ or "
            f"↑ after the name{other_ways}.",
            "lower_is_better",
            unknown,
        )


def _remark_on_columns(table: ScoreTable, say: Say) -> None:
    if lower := [column.name for column in table.columns if column.lower_is_better]:
        say(f"lower is better in {listing(lower, 50)}")
    varies = np.fmax.reduce(table.scores) > np.fmin.reduce(table.scores)
    if constant := [
        name for name, differs in zip(table.benchmarks, varies, strict=True) if not differs
    ]:
        say(f"no two models differ in {listing(constant, 50)}, so there is no ranking in it")
