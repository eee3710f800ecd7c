"""Work out what each row of a table of replies stands for: a reply, a count or a probability."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar, cast, get_args

from steelyard.core.errors import quote
from steelyard.core.rows import (
    Role,
    TableRow,
    Unread,
    column_key,
    left_out,
    names_total,
    refuse_unread,
    unread_columns,
    vocabulary,
)
from steelyard.humanlike.results import MeasureKind
from steelyard.humanlike.scales import SCALE_COLUMN
from steelyard.humanlike.trials import ID_COLUMNS, CellName, text_of

MAX_COUNT = 10**9
ROUNDING = 0.02
"""How far the shares in a table may be from adding up, since people round them."""

FORMAT_COLUMN = "Steelyard format"
"""The column that marks a table as written by `humanlike run`."""
CODE_COLUMNS = ("Coding", "Code")
REPLY_COLUMNS = ("Response", "Reply")
PARTICIPANT_COLUMNS = (
    *("Subject ID", "Participant", "Participant ID"),
    *("SubjID", "Respondent", "Respondent ID", "Worker ID", "Prolific PID"),
)
CONDITION_COLUMNS = ("Factor 1", "Condition")
_COUNT = ("count", "counts")
_PROBABILITY = ("Probability", "Proportion", "Rate")
# Beside single replies these mean other things, such as a trial's number or a word's frequency.
_LIKELY_COUNT = ("n", "frequency", "freq", "total", "tally", "votes")
_LIKELY_PROBABILITY = ("prob", "probs", "p", "prop", "share", "percent", "percentage", "pct")
_READ = (
    *(*ID_COLUMNS, *CODE_COLUMNS, *REPLY_COLUMNS, *PARTICIPANT_COLUMNS, *CONDITION_COLUMNS),
    *("Experiment", "Item", "Factor 2", "Stimuli 1", "Stimuli 2", "Measure", FORMAT_COLUMN),
    SCALE_COLUMN,
)
_WEIGHTS = {*_COUNT, *_LIKELY_COUNT, *_LIKELY_PROBABILITY} | vocabulary(
    "probability proportion responses respondents participants people occurrences"
)
_PEOPLE = vocabulary("subject subj person rater annotator worker user pid")
_SOURCES = {
    name + ending
    for name in ("model", "llm", "checkpoint", "engine", "experiment", "exp", "study", "task")
    for ending in ("", "name", "id", "version")
} - {"taskid"}  # on a crowd platform, each reply has its own
_CODINGS = vocabulary("code codes coded coding label category annotation")
_FRACTION = re.compile(r"0?[.,]\d+|[\d.,]+ ?%")

T = TypeVar("T")


def weight_columns(
    rows: Sequence[TableRow], cells: Sequence[CellName]
) -> tuple[str | None, str | None]:
    """Find the column of counts and that of probabilities. With neither, a row is one reply.

    An unknown column that might change the tallies is an error.
    """
    counts, shares = (first_column(rows, names) for names in (_COUNT, _PROBABILITY))
    if text_of(rows[0], FORMAT_COLUMN):
        return counts, shares
    unread = unread_columns(rows, (*_READ, *filter(None, (counts, shares))), _SOURCES)
    answers = list(map(_answer, rows))
    people = [text_of(row, *PARTICIPANT_COLUMNS) for row in rows]
    # Either a row is someone's one reply, or it stands for all who gave that answer.
    is_trials = all(people) and not _varies_within(zip(cells, people, strict=True), answers)
    is_summary = not is_trials and _lists_answers_once(rows, cells, answers)
    numbers = [c for c in unread if _holds_weights(c, cells) and c.noun not in _PEOPLE]
    if is_summary:
        counts = counts or _first_named(numbers, _LIKELY_COUNT)
        shares = shares or _first_named(numbers, _LIKELY_PROBABILITY)
        blank = first_column(rows, (*_PROBABILITY, *_LIKELY_COUNT, *_LIKELY_PROBABILITY))
        is_filled = counts or (shares and text_of(rows[0], shares))
        if blank and not is_filled and not first_column(rows, REPLY_COLUMNS):
            rows[0].require(rows[0].spelled(blank))  # or its codes would count alike
    # The same count in every row of a cell may be the cell's size.
    is_weighed = shares or (counts and _varies_within(cells, (text_of(r, counts) for r in rows)))
    taken = {column_key(name) for name in (counts, shares) if name}

    def holds_weights(column: Unread) -> bool:
        if column_key(column.name) in taken or not _is_numeric(column):
            return False
        if column.noun in ("weight", "weights"):
            return column.varies
        is_named = not _WEIGHTS.isdisjoint(column.words) and not is_trials
        if len(set(cells)) == len(cells):  # such as the share of Yes alone
            return not is_weighed and is_summary and all(map(_FRACTION.fullmatch, column.texts))
        # A number that is the same throughout each cell would change no proportion.
        differs = _varies_within(cells, column.texts)
        return not is_weighed and differs and (is_named or (is_summary and column in numbers))

    def holds_codes(column: Unread) -> bool:
        coded = any(text_of(row, *CODE_COLUMNS) for row in rows)
        return column.noun in _CODINGS and not coded and _varies_within(cells, column.texts)

    refuse_unread(
        rows,
        unread,
        Role("counts or probabilities", "Name it count or Probability", holds_weights),
        Role("the codes of the replies", "Name it Coding", holds_codes),
        Role(
            "more replies",
            "Give each reply a row of its own",
            lambda column: re.fullmatch(r"(?:response|reply)\d+", column_key(column.name)),
        ),
        Role(
            "several models or experiments",
            "Score one at a time, or name the column Experiment",
            lambda c: column_key(c.name) in _SOURCES and _varies_within(cells, c.texts),
        ),
    )
    return counts, shares


def row_weights(
    rows: Sequence[TableRow], cells: Sequence[CellName], column: str | None, shares: str | None
) -> list[tuple[MeasureKind, float]]:
    """Weigh each row by its count in `column`, or else by its probability in `shares`.

    Where a table has both, they must agree.
    """
    if column is None:
        return _shares(rows, cells, shares)
    if shares and not _varies_within(cells, (text_of(row, column) for row in rows)):
        return _shares(rows, cells, shares)  # the count is then the size of the cell
    counts = [_count(row, column) for row in rows]
    if shares and any(row.get(shares) is not None for row in rows):
        stated = [share for _, share in _shares(rows, cells, shares)]
        sizes, wholes = (
            {cell: sum(some) or 1 for cell, some in _by_cell(cells, numbers).items()}
            for numbers in (counts, stated)
        )
        for row, cell, count, share in zip(rows, cells, counts, stated, strict=True):
            if abs(count / sizes[cell] - share / wholes[cell]) > ROUNDING:
                raise row.error(
                    f"{row.spelled(column)!r} and {row.spelled(shares)!r} give different shares "
                    f"of {quote(cell.id)}. Delete one of the two columns"
                )
    return [("sampled", count) for count in counts]


def without_subtotals(
    rows: list[TableRow],
    cells: list[CellName],
    column: str,
    is_code: Callable[[CellName, str], bool],
    notes: list[str],
) -> tuple[list[TableRow], list[CellName]]:
    """Leave out each cell's row `Total`, if its `column` holds the sum of the other rows."""
    named = [
        names_total(answer, last=True) and not is_code(cell, answer)
        for cell, answer in zip(cells, map(_answer, rows), strict=True)
    ]
    weights = [_number(text_of(row, column).removesuffix("%")) for row in rows]
    totals = [at for at, is_total in enumerate(named) if is_total]
    others = _by_cell(cells, (0 if n else w for n, w in zip(named, weights, strict=True)))
    wrong = [
        rows[at]
        for at in totals
        if not math.isclose(weights[at], sum(others[cells[at]]), rel_tol=ROUNDING)
    ]
    for row in wrong:
        if names_total(text_of(row, *CODE_COLUMNS)):
            raise row.error(
                f"{quote(_answer(row))} is not the sum of its cell's other rows. Delete the "
                "row, or if it is a code, list it in a table of stimuli (--data)"
            )
    # Beside a single other answer, an "All" of the same size is no evidence of a sum.
    is_sure = any(names_total(_answer(rows[at])) or len(others[cells[at]]) > 2 for at in totals)
    if wrong or not is_sure:  # they are answers, such as "All" or "Average"
        return rows, cells
    notes += left_out([rows[at] for at in totals], "with totals")
    kept = [at for at, is_total in enumerate(named) if not is_total]
    return [rows[at] for at in kept], [cells[at] for at in kept]


def _answer(row: TableRow) -> str:
    return text_of(row, *REPLY_COLUMNS, *CODE_COLUMNS).casefold()


def first_column(rows: Sequence[TableRow], names: Iterable[str]) -> str | None:
    """Find the first of these columns that the table has."""
    present = {key for row in rows for key in row.cells}
    return next((name for name in names if column_key(name) in present), None)


def _by_cell(cells: Iterable[Hashable], values: Iterable[T]) -> dict[Hashable, list[T]]:
    found = defaultdict(list)
    for cell, value in zip(cells, values, strict=True):
        found[cell].append(value)
    return found


def _varies_within(cells: Iterable[Hashable], values: Iterable[str]) -> bool:
    return any(len(set(some) - {""}) > 1 for some in _by_cell(cells, values).values())


def _lists_answers_once(
    rows: Sequence[TableRow], cells: Sequence[CellName], answers: Sequence[str]
) -> bool:
    """Tell whether each answer comes once in a cell, or once in its group such as a country."""
    if len(set(zip(cells, answers, strict=True))) == len(cells):
        return True
    groups = ([str(row.cells.get(key)) for row in rows] for key in rows[0].cells)
    return any(
        len(set(zip(cells, group, strict=True))) <= len(cells) / 2
        and len(set(zip(cells, answers, group, strict=True))) == len(cells)
        for group in groups
    )


def _is_numeric(column: Unread) -> bool:
    """Tell whether most entries are numbers. One `n/a` is no reason to ignore the counts."""
    texts = list(filter(None, column.texts))
    return 2 * sum(bool(re.fullmatch(r"[\d.,eE+ %-]+", text)) for text in texts) >= len(texts)


def _holds_weights(column: Unread, cells: Sequence[CellName]) -> bool:
    """Tell whether a column holds numbers that do not just number the rows."""

    def counts_up(texts: Sequence[str]) -> bool:
        return any(texts == [str(start + n) for n in range(len(texts))] for start in (0, 1))

    groups = [column.texts], _by_cell(cells, column.texts).values()
    return _is_numeric(column) and not any(
        all(map(counts_up, group)) and max(map(len, group)) > 2 for group in groups
    )


def _first_named(columns: Sequence[Unread], names: Sequence[str]) -> str | None:
    spelled = {column_key(column.name): column.name for column in columns}
    return next((spelled[name] for name in names if name in spelled), None)


def _count(row: TableRow, column: str) -> float:
    text = "" if (cell := row.get(column)) is None else str(cell).strip()
    # 1,000 and 1.000 may each be a thousand or one.
    count = math.nan if re.search(r"[.,]\d{3}$", text) else _number(text)
    if not (0 <= count <= MAX_COUNT and count.is_integer()):
        raise row.error(
            f"a count is a whole number from 0 to {MAX_COUNT:,} in bare digits, not {quote(text)} "
            f"as in {row.spelled(column)!r}"
        )
    return count


def _shares(
    rows: Sequence[TableRow], cells: Sequence[CellName], column: str | None
) -> list[tuple[MeasureKind, float]]:
    """Read each row's probability. A row without one is a single reply."""
    texts = [text_of(row, column) if column else "" for row in rows]
    # Whether a cell's numbers are fractions or percentages shows in what they add up to.
    limits = {
        cell: min((math.inf, 0, 1), key=lambda above: abs(sum(_share(t, above) for t in some) - 1))
        for cell, some in _by_cell(cells, texts).items()
    }
    found: list[tuple[MeasureKind, float]] = []
    for row, cell, text in zip(rows, cells, texts, strict=True):
        if not 0 <= (share := _share(text, limits[cell])) <= 1:
            raise row.error(f"a probability is from 0 to 1, or from 0% to 100%, not {quote(text)}")
        named = text_of(row, "Measure").casefold()
        measure = cast(MeasureKind, named if named in get_args(MeasureKind)[1:] else "exact")
        found.append((measure, share) if text else ("sampled", 1))
    return found


def _share(text: str, above: float) -> float:
    """Read a probability. A bare number is a percentage if it is `above` this limit."""
    number = _number(text.removesuffix("%") or "0")
    return number / 100 if text.endswith("%") or number > above else number


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
