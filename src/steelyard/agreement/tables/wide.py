"""A row for each model and a column for each benchmark, or the other way round."""

from collections.abc import Collection
from functools import partial

from steelyard.agreement.tables import headings
from steelyard.agreement.tables.cells import is_number
from steelyard.agreement.tables.entries import numbered
from steelyard.agreement.tables.frame import Frame
from steelyard.agreement.tables.long import directions
from steelyard.agreement.tables.roles import model_rows, score_columns, told_apart, with_outcomes
from steelyard.agreement.tables.table import Column, listing
from steelyard.agreement.tables.values import MEAN, Written
from steelyard.core.errors import SteelyardError, quote


def read_wide(
    frame: Frame, label: int, source: str, wanted: Collection[str]
) -> tuple[list[str], list[Written]]:
    scores = score_columns(frame, [label], wanted)
    names = told_apart(frame, label, headings.EDITION + headings.STAGE)
    kept = model_rows(frame, names, scores)
    frame, names = frame.keep(kept), [names[row] for row in kept]
    models, rows = numbered(names)

    def place(column: int, row: int) -> str:
        return f"{frame.place(row)} ({quote(names[row])}), column {quote(frame.names[column])}"

    return models, [
        Written(
            Column(frame.names[column], source),
            rows,
            frame.columns[column],
            partial(place, column),
            None if errors is None else frame.columns[errors],
        )
        for column, errors in scores.items()
    ]


def read_transposed(
    frame: Frame, label: int, source: str, wanted: Collection[str]
) -> tuple[list[str], list[Written]]:
    of_questions = headings.word(frame.names[label]) in headings.QUESTION
    if of_questions:
        frame = with_outcomes(frame, label, by_name=False)
    scores = score_columns(frame, [label], of_models=True)
    if summaries := headings.summaries(frame.names[i] for i in scores):
        frame.say(f"left out as summaries of the other columns: {listing(sorted(summaries))}")
    places = [i for i in scores if frame.names[i] not in summaries]
    models, rows = numbered(frame.names[i] for i in places)
    names = told_apart(frame, label, headings.BENCHMARK + headings.SETTING)
    lower = directions(frame)
    forced = {name.casefold() for name in wanted}

    def place(row: int, model: int) -> str:
        return (
            f"{frame.place(row)} ({quote(names[row])}), column {quote(frame.names[places[model]])}"
        )

    written, others = [], []
    for row, name in enumerate(names):
        cells = [frame.columns[i][row] for i in places]
        if of_questions:
            is_other = bool(headings.summaries([name]))
        else:
            is_other = headings.describes_models(name, cells) or headings.is_statistic(name, cells)
        if (is_other and name.casefold() not in forced) or not any(map(is_number, cells)):
            others.append(name)
        elif not name:
            raise SteelyardError(f"{frame.place(row)} has scores and names no benchmark.")
        else:
            errors = ["" if (at := scores[i]) is None else frame.columns[at][row] for i in places]
            column, said = (
                Column(MEAN if of_questions else name, source),
                lower[row] if lower else None,
            )
            written.append(Written(column, rows, cells, partial(place, row), errors, lower=said))
    if any(others):
        frame.say(f"left out as rows that hold no scores: {listing(filter(None, others), 50)}")
    return models, written
