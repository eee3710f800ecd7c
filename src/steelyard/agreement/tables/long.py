"""A row for each score, with columns that name its model and its benchmark."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial

from steelyard.agreement.names.spelling import plain
from steelyard.agreement.tables import headings
from steelyard.agreement.tables.entries import MAX_BENCHMARKS, Places, numbered
from steelyard.agreement.tables.frame import Frame
from steelyard.agreement.tables.roles import model_rows, score_columns, told_apart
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
_Groups = dict[str, list[int]]  # the rows of each benchmark


def benchmark_column(frame: Frame, label: int) -> int | None:
    """The column that names each row's benchmark, if the table is long."""
    names = ["" if place == label else name for place, name in enumerate(frame.names)]
    named = headings.first_of(names, headings.BENCHMARK)
    if (
        named is not None
        and frame.kind(named) == "text"
        and headings.first_of(names, headings.SCORE) is not None
    ):
        return named
    models = frame.columns[label]
    distinct = len(set(models))
    if distinct == len(models):
        return None
    # Whatever it is called, a column whose few values recur for model after model.
    texts = [
        place
        for place, name in enumerate(names)
        if name and not headings.describes_models(name) and frame.kind(place) == "text"
    ]
    has_scores = headings.first_of(names, headings.SCORE) is not None
    for place in [named, *texts] if named is not None and (named in texts or has_scores) else texts:
        pairs = len(set(zip(models, frame.columns[place], strict=True)))
        if pairs >= (1.5 * distinct if place != named else distinct + 1) and (
            place == named or pairs >= 2 * len(set(frame.columns[place]))
        ):
            return place
    return None


def read_long(
    frame: Frame, label: int, benchmark: int, source: str
) -> tuple[list[str], list[Written]]:
    qualifiers = [
        place
        for place, name in enumerate(frame.names)
        if place not in (label, benchmark)
        and headings.first_of([name], headings.BENCHMARK + headings.SETTING + headings.SOURCE)
        is not None
        and (frame.kind(place) == "text" or headings.describes_models(name))
    ]
    tag = headings.first_of(frame.names, headings.TAG)
    understood = (tag, headings.first_of(frame.names, tuple(_DIRECTIONS)))
    scores = _scores(
        frame, [label, benchmark, *qualifiers, *(i for i in understood if i is not None)]
    )
    names = told_apart(frame, label, tuple(w for w in headings.EDITION if w != "version"))
    kept = model_rows(frame, names, scores)
    frame, names = frame.keep(kept), [names[row] for row in kept]
    models, rows = numbered(names)
    groups = _groups(frame, benchmark)
    for qualifier in qualifiers:
        groups = _split(frame, groups, qualifier, rows)
    if len(groups) > MAX_BENCHMARKS:
        raise SteelyardError(
            f"{frame.sheet.where} has more than the limit of {MAX_BENCHMARKS:,} benchmarks."
        )
    origin, lower = headings.first_of(frame.names, headings.SOURCE), directions(frame)

    def place(group: Sequence[int], column: int, at: int) -> str:
        row = group[at]
        which = f"{quote(names[row])} on {quote(frame.columns[benchmark][row])}"
        return f"{frame.place(row)} ({which}), column {quote(frame.names[column])}"

    written = []
    for name, group in groups.items():
        said = {lower[row] for row in group} - {None} if lower else set()
        if len(said) > 1:
            raise SteelyardError(f"{frame.sheet.where} gives both directions for {quote(name)}.")
        about = _shared(frame, origin, group) or source, _shared(frame, tag, group), True in said
        for column, errors in scores.items():
            written.append(
                Written(
                    Column(name if len(scores) == 1 else f"{name} ({frame.names[column]})", *about),
                    rows[group],
                    [frame.columns[column][row] for row in group],
                    partial(place, group, column),
                    None if errors is None else [frame.columns[errors][row] for row in group],
                )
            )
    return models, written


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


def _scores(frame: Frame, taken: Collection[int]) -> dict[int, int | None]:
    named = headings.first_of(frame.names, headings.SCORE)
    if named is None:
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
        if (same := first.setdefault(plain(name), name)) != name:
            frame.say(f"{quote(name)} and {quote(same)} were taken for one benchmark")
        groups[same] += rows
    return groups


def _split(frame: Frame, groups: _Groups, qualifier: int, models: Places) -> _Groups:
    """Two metrics are two benchmarks; two sources or settings are if a model has both."""
    details, split = frame.texts(qualifier), {}
    is_metric = headings.word(frame.names[qualifier]) in headings.METRIC
    divided = []
    for name, rows in groups.items():
        own, whose = [details[row] for row in rows], models[rows].tolist()
        if len(set(own) - {""}) > 1 and (
            is_metric or len(set(zip(whose, own, strict=True))) > len(set(whose))
        ):
            divided.append(name)
            for row, detail in zip(rows, own, strict=True):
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
