"""A row for each score, with columns that name its model and its benchmark."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from steelyard.agreement.names.spelling import plain
from steelyard.agreement.tables import headings
from steelyard.agreement.tables.entries import Places, check_size, numbered
from steelyard.agreement.tables.frame import Frame
from steelyard.agreement.tables.roles import has_questions, model_rows, score_columns, told_apart
from steelyard.agreement.tables.table import Column, listing
from steelyard.agreement.tables.values import Written
from steelyard.core.errors import SteelyardError, quote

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


def benchmark_column(frame: Frame, label: int) -> int | None:
    """The column that names each row's benchmark, if the table is long."""
    names = ["" if place == label else name for place, name in enumerate(frame.names)]
    named = headings.first_of(names, headings.BENCHMARK)
    has_score = headings.first_of(names, headings.SCORE) is not None
    models = frame.columns[label]
    distinct = len(set(models))
    if named is None and distinct == len(models):
        return None
    kinds = {
        place: frame.kind(place)
        for place, name in enumerate(names)
        if name and not headings.describes_models(name) and not headings.is_statistic(name)
    }
    if named is not None and kinds.get(named) == "text":
        # One task for all, beside several columns of scores, only describes a wide table.
        several = list(kinds.values()).count("numbers") > 1
        return named if has_score or not several or len(set(frame.columns[named])) > 1 else None
    if named is not None and has_score and distinct < len(models):
        return named  # the benchmarks are numbered
    if has_questions(frame, label):
        return None
    # Whatever it is called, a column whose few values recur for model after model.
    for place in (place for place, kind in kinds.items() if kind == "text"):
        pairs = len(set(zip(models, frame.columns[place], strict=True)))
        if pairs >= max(1.5 * distinct, 2 * len(set(frame.columns[place]))):
            return place
    return None


def read_long(
    frame: Frame, label: int, benchmark: int, source: str
) -> tuple[list[str], list[Written]]:
    frame = _without_statistics(frame, benchmark)
    qualifiers = [place for place in _qualifiers(frame) if place not in (label, benchmark)]
    if has_questions(frame, label):  # their subjects are parts of one benchmark
        qualifiers = [i for i in qualifiers if headings.word(frame.names[i]) != "subject"]
    about = (headings.first_of(frame.names, words) for words in (headings.TAG, tuple(_DIRECTIONS)))
    scores = _scores(frame, [label, benchmark, *qualifiers, *(i for i in about if i is not None)])
    # Here a column `version` is likelier the task's than the model's.
    editions = tuple(w for w in headings.EDITION + headings.STAGE if w != "version")
    names = told_apart(frame, label, editions)
    kept = model_rows(frame, names, scores)
    frame, names = frame.keep(kept), [names[row] for row in kept]
    models, rows = numbered(names)
    groups = _groups(frame, benchmark)
    for qualifier in qualifiers:
        groups = _split(frame, groups, qualifier, rows, frame.columns[min(scores)])
    check_size(len(models), len(groups), frame.sheet.where)

    def place(group: Sequence[int], column: int, at: int) -> str:
        row = group[at]
        which = f"{quote(names[row])} on {quote(frame.columns[benchmark][row])}"
        return f"{frame.place(row)} ({which}), column {quote(frame.names[column])}"

    metric = headings.first_of(frame.names, headings.METRIC)
    return models, [
        Written(
            one if len(scores) == 1 else replace(one, name=f"{one.name} ({frame.names[column]})"),
            rows[group],
            [frame.columns[column][row] for row in group],
            partial(place, group, column),
            None if errors is None else [frame.columns[errors][row] for row in group],
            _shared(frame, metric, group) or frame.names[column],
            lower,
        )
        for (one, lower), group in zip(
            _benchmarks(frame, groups, source), groups.values(), strict=True
        )
        for column, errors in scores.items()
    ]


def _without_statistics(frame: Frame, benchmark: int) -> Frame:
    """A harness may give `acc_stderr` or `n_samples` a row, as if it were a metric."""
    for column in {benchmark, headings.first_of(frame.names, headings.METRIC) or benchmark}:
        names = frame.texts(column)
        if (found := set(filter(headings.is_statistic, set(names)))) and found != set(names):
            frame.say(f"left out as counts or measures of uncertainty: {listing(sorted(found))}")
            frame = frame.keep([row for row, name in enumerate(names) if name not in found])
    return frame


def _qualifiers(frame: Frame) -> list[int]:
    """The columns that may tell two scores of a model on a benchmark apart."""
    words = headings.BENCHMARK + headings.SETTING + headings.SOURCE
    return [
        place
        for place, name in enumerate(frame.names)
        if headings.first_of([name], words) is not None
        and (frame.kind(place) == "text" or headings.describes_models(name))
    ]


def _benchmarks(frame: Frame, groups: _Groups, source: str) -> Iterator[tuple[Column, bool | None]]:
    """Each with what the table says of its direction."""
    origin, tag = (headings.first_of(frame.names, w) for w in (headings.SOURCE, headings.TAG))
    lower = directions(frame)
    for name, rows in groups.items():
        said = {lower[row] for row in rows} - {None} if lower else set()
        if len(said) > 1:
            raise SteelyardError(f"{frame.sheet.where} gives both directions for {quote(name)}.")
        column = Column(name, _shared(frame, origin, rows) or source, _shared(frame, tag, rows))
        yield column, next(iter(said), None)


def directions(frame: Frame) -> list[bool | None] | None:
    """For each row whether lower is better, if a column says so."""
    column = headings.first_of(frame.names, tuple(_DIRECTIONS))
    if column is None:
        return None
    lower, higher = _DIRECTIONS[headings.word(frame.names[column].partition("(")[0])]
    meaning = {"": None} | dict.fromkeys(lower, True) | dict.fromkeys(higher, False)
    cells = [
        text.casefold().replace("_", " ").removesuffix(" is better") for text in frame.texts(column)
    ]
    if unknown := set(cells) - set(meaning):
        row = min(map(cells.index, unknown))
        raise SteelyardError(
            f"{frame.place(row)}, column {quote(frame.names[column])}: expected {lower[0]} or "
            f"{higher[0]}, found {quote(frame.columns[column][row])}."
        )
    return [meaning[cell] for cell in cells]


def _scores(frame: Frame, taken: Sequence[int]) -> dict[int, int | None]:
    named = headings.first_of(frame.names, headings.SCORE)
    if named is None or frame.kind(named) != "numbers":
        return score_columns(frame, taken)
    scores = score_columns(frame, taken, [frame.names[named]])
    if others := [frame.names[i] for i in scores if i != named]:
        frame.say(f"the scores are in {quote(frame.names[named])}; left out: {listing(others)}")
    return {named: scores[named]}


def _groups(frame: Frame, benchmark: int) -> _Groups:
    spelled: _Groups = defaultdict(list)
    for row, name in enumerate(frame.texts(benchmark)):
        spelled[name].append(row)
    if "" in spelled:
        raise SteelyardError(
            f"{frame.place(spelled[''][0])}, column {quote(frame.names[benchmark])}: the name "
            "is missing. Where cells are merged, write the name in every row."
        )
    groups: _Groups = defaultdict(list)
    first: dict[str, str] = {}
    for name, rows in spelled.items():
        if (same := first.setdefault(plain(name).rstrip("."), name)) != name:
            frame.say(f"{quote(name)} and {quote(same)} were taken for one benchmark")
        groups[same] += rows
    return groups


def _split(
    frame: Frame, groups: _Groups, qualifier: int, models: Places, scores: Sequence[str]
) -> _Groups:
    """Two metrics are two benchmarks. Two sources or settings are if a model has both, and two
    sources also if one gives fractions and the other percentages.
    """
    if len(set(frame.columns[qualifier])) == 1:
        return groups
    details = frame.texts(qualifier)
    split: _Groups = {}
    is_metric = headings.word(frame.names[qualifier]) in headings.METRIC
    is_source = headings.word(frame.names[qualifier]) in headings.SOURCE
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
        frame.say(f"the column {quote(frame.names[qualifier])} divides {listing(divided)}")
    return split


def _shared(frame: Frame, column: int | None, rows: Sequence[int]) -> str:
    """What all these rows say in a column, if they agree."""
    values = set() if column is None else {frame.columns[column][row] for row in rows}
    return values.pop().strip() if len(values) == 1 else ""
