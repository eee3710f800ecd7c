"""Tell whether a table is wide, transposed or long, and take each benchmark's cells from it.

A wide table has a row for each model and a column for each benchmark, and a transposed one the
reverse. A long table has a row for each score, with columns that name its model and benchmark.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from steelyard.agreement import cures
from steelyard.agreement.names import plain
from steelyard.agreement.options import ReadOptions
from steelyard.agreement.tables import headings
from steelyard.agreement.tables.columns import (
    NoScoresError,
    distinct_names,
    has_questions,
    model_rows,
    prepare,
    score_columns,
    with_outcomes,
)
from steelyard.agreement.tables.header import TextTable
from steelyard.agreement.tables.table import Column, Indices, check_size, listing, numbered
from steelyard.agreement.tables.values import MEAN, ScoreCells, is_number
from steelyard.core.errors import SteelyardError, choose, quote

_CLEAR = 0.5  # a `model_likeness` beyond this settles whether names are models'
NamedCells = tuple[list[str], list[ScoreCells]]
"""A table's models, and each benchmark's cells."""


def read_layout(table: TextTable, source: str, options: ReadOptions) -> NamedCells:
    """Find which way a table lies, and give its models and each benchmark's cells."""
    layout, model_column, wanted = options.layout, options.model_column, options.column
    if model_column:
        label, transposed = table.names.index(choose("column", model_column, table.names)), False
    else:
        label, transposed = _label(table, settled=layout is not None)
    if layout == "transposed" or (transposed and not layout):
        table.say("the benchmarks are in rows and the models in columns")
        return _read_transposed(table, label, source, wanted)
    table, name = prepare(table, label), table.names[label]
    if name.casefold() != "model":
        table.say(
            f"the models are in {f'the column {quote(name)}' if name else f'column {label + 1}'}"
        )
    benchmark = None if layout == "wide" else benchmark_column(table, label)
    if benchmark is not None:
        table.say(
            f"each row is one score, of the benchmark in the column {quote(table.names[benchmark])}"
        )
        return _read_long(table, label, benchmark, source)
    if layout == "long":
        raise SteelyardError(
            f"{table.sheet.where} has no column of benchmarks. Call it 'benchmark'."
        )
    return _read_wide(table, label, source, wanted)


def no_model_column(where: str, names: list[str]) -> SteelyardError:
    """Make the error for a table in which no column names models."""
    return NoScoresError(
        f"{where} has no model column; found {listing(names)}. Call the column of models' names "
        f"'model'.{cures.MODEL_COLUMN}",
        "model_column",
        filter(None, names),
    )


def _label(table: TextTable, *, settled: bool) -> tuple[int, bool]:
    """Find the column that names the rows, and tell whether those rows are benchmarks."""
    kinds = [table.kind(place) for place in range(len(table.names))]
    texts = [name if kind == "text" else "" for name, kind in zip(table.names, kinds, strict=True)]
    heads = [
        name
        for name, kind in zip(table.names, kinds, strict=True)
        if kind == "numbers"
        and not headings.is_nameless(name)
        and not headings.describes_models(name)
        and not headings.is_statistic(name)
    ]
    across = headings.model_likeness(heads)

    def down(place: int) -> float:
        return headings.model_likeness(list(table.columns[place][:200]))

    models = headings.first_of(texts, headings.MODEL)
    if models is None:
        models = headings.first_of(table.names, headings.MODEL)
    if models is not None:
        # Papers put `Model` in the corner of a table whose columns are the models, too.
        transposed = len(heads) > 1 and across > _CLEAR and down(models) < 0
        if len(heads) > 1 and across - down(models) > _CLEAR and not (transposed or settled):
            table.say(
                "the rows were taken for models, though the headings look more like models' names. "
                f"If each row is a benchmark, {cures.LAYOUT}"
            )
        return models, transposed
    questions = headings.first_of(table.names, headings.QUESTION)
    if questions is not None and headings.model_likeness(table.names) > _CLEAR:
        return questions, True
    benchmarks = headings.first_of(texts, headings.BENCHMARK)
    maybe = headings.first_of(texts, headings.MODEL_OR_NOT)
    if maybe is not None and across <= _CLEAR:
        return maybe, False
    candidates = [place for place, kind in enumerate(kinds) if kind == "text"]
    likeliest = max(candidates, key=down, default=None)
    if likeliest is not None and down(likeliest) > _CLEAR and down(likeliest) > across:
        return likeliest, False
    is_scores = headings.first_of(heads, headings.SCORE) is not None
    if benchmarks is not None and len(heads) > 1 and not is_scores and across > -_CLEAR:
        return benchmarks, True
    if maybe is not None:
        return maybe, down(maybe) < across - _CLEAR
    if candidates:
        first = candidates[0]
        lean = down(first) - across
        if lean < -_CLEAR and len(heads) > 1 and not is_scores:
            return first, True
        is_free = benchmarks != first and not headings.describes_models(table.names[first])
        if (
            settled
            or headings.is_nameless(table.names[first])
            or (is_free and lean > _CLEAR and down(first) > 0)
        ):
            return first, False
    raise no_model_column(table.sheet.where, table.names)


def _read_wide(table: TextTable, label: int, source: str, wanted: Collection[str]) -> NamedCells:
    table.numeric.extend(
        name
        for place, name in enumerate(table.names)
        if place != label and not headings.is_nameless(name) and table.kind(place) == "numbers"
    )
    scores = score_columns(table, [label], wanted)
    names = distinct_names(table, label, headings.EDITION + headings.STAGE)
    kept = model_rows(table, names, scores)
    table, names = table.keep(kept), [names[row] for row in kept]
    models, rows = numbered(names)

    def place(column: int, row: int) -> str:
        return f"{table.place(row)} ({quote(names[row])}), column {quote(table.names[column])}"

    return models, [
        ScoreCells(
            Column(table.names[column], source),
            rows,
            table.columns[column],
            partial(place, column),
            None if errors is None else table.columns[errors],
        )
        for column, errors in scores.items()
    ]


def _read_transposed(
    table: TextTable, label: int, source: str, wanted: Collection[str]
) -> NamedCells:
    of_questions = headings.word(table.names[label]) in headings.QUESTION
    if of_questions:
        table = with_outcomes(table, label, by_name=False)
    scores = score_columns(table, [label], of_models=True)
    if summaries := headings.summaries(table.names[i] for i in scores):
        table.say(f"left out as summaries of the other columns: {listing(sorted(summaries))}")
    places = [i for i in scores if table.names[i] not in summaries]
    models, rows = numbered(table.names[i] for i in places)
    names = distinct_names(table, label, headings.BENCHMARK + headings.SETTING)
    lower = _directions(table)
    forced = {name.casefold() for name in wanted}

    def place(row: int, model: int) -> str:
        return (
            f"{table.place(row)} ({quote(names[row])}), column {quote(table.names[places[model]])}"
        )

    written, others = [], []
    for row, name in enumerate(names):
        cells = [table.columns[i][row] for i in places]
        if of_questions:
            is_other = bool(headings.summaries([name]))
        else:
            is_other = headings.describes_models(name, cells) or headings.is_statistic(name, cells)
        has_numbers = any(map(is_number, cells))
        if name and has_numbers and not of_questions:
            table.numeric.append(name)
        if (is_other and name.casefold() not in forced) or not has_numbers:
            others.append(name)
        elif not name:
            raise SteelyardError(f"{table.place(row)} has scores and names no benchmark.")
        else:
            errors = ["" if (at := scores[i]) is None else table.columns[at][row] for i in places]
            column, said = (
                Column(MEAN if of_questions else name, source),
                lower[row] if lower else None,
            )
            written.append(ScoreCells(column, rows, cells, partial(place, row), errors, lower=said))
    if any(others):
        table.say(f"left out as rows that hold no scores: {listing(filter(None, others), 50)}")
    return models, written


_TRUE, _FALSE = ("true", "yes", "y", "1", "1.0"), ("false", "no", "n", "0", "0.0")
_LOWER, _HIGHER = (
    ("lower", "min", "minimize", "down", "↓"),
    ("higher", "max", "maximize", "up", "↑"),
)
# For each heading, the cells that mean that lower is better, and those that mean the opposite.
_DIRECTIONS = {
    "lowerisbetter": (_TRUE, _FALSE),
    "higherisbetter": (_FALSE, _TRUE),
    "direction": (_LOWER, _HIGHER),
}
_ABOVE_ONE = re.compile(r"\s*(?:[1-9]\d|[2-9])")
_Groups = dict[str, list[int]]  # the rows of each benchmark


def benchmark_column(table: TextTable, label: int) -> int | None:
    """Find the column that names each row's benchmark, or None if the table is not long."""
    names = ["" if place == label else name for place, name in enumerate(table.names)]
    named = headings.first_of(names, headings.BENCHMARK)
    has_score = headings.first_of(names, headings.SCORE) is not None
    models = table.columns[label]
    distinct = len(set(models))
    if named is None and distinct == len(models):
        return None
    kinds = {
        place: table.kind(place)
        for place, name in enumerate(names)
        if name and not headings.describes_models(name) and not headings.is_statistic(name)
    }
    if named is not None and kinds.get(named) == "text":
        # One task for all, beside several columns of scores, only describes a wide table.
        several = list(kinds.values()).count("numbers") > 1
        return named if has_score or not several or len(set(table.columns[named])) > 1 else None
    if named is not None and has_score and distinct < len(models):
        return named  # the benchmarks are numbered
    if has_questions(table, label):
        return None
    # Whatever it is called, a column whose few values recur for model after model.
    for place in (place for place, kind in kinds.items() if kind == "text"):
        pairs = len(set(zip(models, table.columns[place], strict=True)))
        if pairs >= max(1.5 * distinct, 2 * len(set(table.columns[place]))):
            return place
    return None


def _read_long(table: TextTable, label: int, benchmark: int, source: str) -> NamedCells:
    table = _without_statistics(table, benchmark)
    qualifiers = [place for place in _qualifiers(table) if place not in (label, benchmark)]
    if has_questions(table, label):  # their subjects are parts of one benchmark
        qualifiers = [i for i in qualifiers if headings.word(table.names[i]) != "subject"]
    about = (headings.first_of(table.names, words) for words in (headings.TAG, tuple(_DIRECTIONS)))
    scores = _scores(table, [label, benchmark, *qualifiers, *(i for i in about if i is not None)])
    # Here a column `version` is likelier the task's than the model's.
    editions = tuple(w for w in headings.EDITION + headings.STAGE if w != "version")
    names = distinct_names(table, label, editions)
    kept = model_rows(table, names, scores)
    table, names = table.keep(kept), [names[row] for row in kept]
    models, rows = numbered(names)
    groups = _groups(table, benchmark)
    for qualifier in qualifiers:
        groups = _split(table, groups, qualifier, rows, table.columns[min(scores)])
    check_size(len(models), len(groups), table.sheet.where)

    def place(group: Sequence[int], column: int, at: int) -> str:
        row = group[at]
        which = f"{quote(names[row])} on {quote(table.columns[benchmark][row])}"
        return f"{table.place(row)} ({which}), column {quote(table.names[column])}"

    metric = headings.first_of(table.names, headings.METRIC)
    return models, [
        ScoreCells(
            one if len(scores) == 1 else replace(one, name=f"{one.name} ({table.names[column]})"),
            rows[group],
            [table.columns[column][row] for row in group],
            partial(place, group, column),
            None if errors is None else [table.columns[errors][row] for row in group],
            _shared(table, metric, group) or table.names[column],
            lower,
        )
        for (one, lower), group in zip(
            _benchmarks(table, groups, source), groups.values(), strict=True
        )
        for column, errors in scores.items()
    ]


def _without_statistics(table: TextTable, benchmark: int) -> TextTable:
    """Drop rows such as `acc_stderr` or `n_samples`, which a harness may list as metrics."""
    for column in {benchmark, headings.first_of(table.names, headings.METRIC) or benchmark}:
        names = table.texts(column)
        if (found := set(filter(headings.is_statistic, set(names)))) and found != set(names):
            table.say(f"left out as counts or measures of uncertainty: {listing(sorted(found))}")
            table = table.keep([row for row, name in enumerate(names) if name not in found])
    return table


def _qualifiers(table: TextTable) -> list[int]:
    """List the columns that may tell apart two scores of a model on a benchmark."""
    words = headings.BENCHMARK + headings.SETTING + headings.SOURCE
    return [
        place
        for place, name in enumerate(table.names)
        if headings.first_of([name], words) is not None
        and (table.kind(place) == "text" or headings.describes_models(name))
    ]


def _benchmarks(
    table: TextTable, groups: _Groups, source: str
) -> Iterator[tuple[Column, bool | None]]:
    """Yield each benchmark with whether lower is better, if the table says."""
    origin, tag = (headings.first_of(table.names, w) for w in (headings.SOURCE, headings.TAG))
    lower = _directions(table)
    for name, rows in groups.items():
        said = {lower[row] for row in rows} - {None} if lower else set()
        if len(said) > 1:
            raise SteelyardError(f"{table.sheet.where} gives both directions for {quote(name)}.")
        column = Column(name, _shared(table, origin, rows) or source, _shared(table, tag, rows))
        yield column, next(iter(said), None)


def _directions(table: TextTable) -> list[bool | None] | None:
    """Say for each row whether lower is better, if a column gives directions."""
    column = headings.first_of(table.names, tuple(_DIRECTIONS))
    if column is None:
        return None
    lower, higher = _DIRECTIONS[headings.word(table.names[column].partition("(")[0])]
    meaning = {"": None} | dict.fromkeys(lower, True) | dict.fromkeys(higher, False)
    cells = [
        text.casefold().replace("_", " ").removesuffix(" is better") for text in table.texts(column)
    ]
    if unknown := set(cells) - set(meaning):
        row = min(map(cells.index, unknown))
        raise SteelyardError(
            f"{table.place(row)}, column {quote(table.names[column])}: expected {lower[0]} or "
            f"{higher[0]}, found {quote(table.columns[column][row])}."
        )
    return [meaning[cell] for cell in cells]


def _scores(table: TextTable, taken: Sequence[int]) -> dict[int, int | None]:
    named = headings.first_of(table.names, headings.SCORE)
    if named is None or table.kind(named) != "numbers":
        return score_columns(table, taken)
    scores = score_columns(table, taken, [table.names[named]])
    if others := [table.names[i] for i in scores if i != named]:
        table.say(f"the scores are in {quote(table.names[named])}; left out: {listing(others)}")
    return {named: scores[named]}


def _groups(table: TextTable, benchmark: int) -> _Groups:
    spelled: _Groups = defaultdict(list)
    for row, name in enumerate(table.texts(benchmark)):
        spelled[name].append(row)
    if "" in spelled:
        raise SteelyardError(
            f"{table.place(spelled[''][0])}, column {quote(table.names[benchmark])}: the name "
            "is missing. Where cells are merged, write the name in every row."
        )
    groups: _Groups = defaultdict(list)
    first: dict[str, str] = {}
    for name, rows in spelled.items():
        if (same := first.setdefault(plain(name).rstrip("."), name)) != name:
            table.say(f"{quote(name)} and {quote(same)} were taken for one benchmark")
        groups[same] += rows
    return groups


def _split(
    table: TextTable, groups: _Groups, qualifier: int, models: Indices, scores: Sequence[str]
) -> _Groups:
    """Divide benchmarks by a qualifying column.

    Two metrics are two benchmarks. Two sources or settings are if a model has both, and two
    sources also if one gives fractions and the other percentages.
    """
    if len(set(table.columns[qualifier])) == 1:
        return groups
    details = table.texts(qualifier)
    split: _Groups = {}
    is_metric = headings.word(table.names[qualifier]) in headings.METRIC
    is_source = headings.word(table.names[qualifier]) in headings.SOURCE
    divided = []
    for name, rows in groups.items():
        parts, whose = [details[row] for row in rows], models[rows].tolist()
        above_one = {details[row] for row in rows if is_source and _ABOVE_ONE.match(scores[row])}
        if len(set(parts) - {""}) > 1 and (
            is_metric
            or 0 < len(above_one) < len(set(parts))
            or len(set(zip(whose, parts, strict=True))) > len(set(whose))
        ):
            divided.append(name)
            for row, detail in zip(rows, parts, strict=True):
                split.setdefault(f"{name} ({detail})" if detail else name, []).append(row)
        else:
            split.setdefault(name, []).extend(rows)
    if divided:
        table.say(f"the column {quote(table.names[qualifier])} divides {listing(divided)}")
    return split


def _shared(table: TextTable, column: int | None, rows: Sequence[int]) -> str:
    """Give the value that all these rows have in a column, or "" if they differ."""
    values = set() if column is None else {table.columns[column][row] for row in rows}
    return values.pop().strip() if len(values) == 1 else ""
