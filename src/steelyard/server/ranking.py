"""Ranking a board's rows, and comparing two of them. Nothing here reads a file or the database."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy.special import expit

from steelyard.core import intervals
from steelyard.core.board import Column, Measure, Metric
from steelyard.core.intervals import Estimate, EstimateStack, Outcome
from steelyard.core.leads import leads
from steelyard.core.result import Score


class CellTerms(NamedTuple):
    """The terms on which a cell was measured. Two cells can be compared only on equal terms."""

    conditions: str
    items: str | None
    by_item: bool
    """Per-item scores cannot be paired with bootstrap draws."""


class Figure(NamedTuple):
    """A score as it may be published. On private data it has only the digits that a page shows."""

    value: float
    low: float | None
    high: float | None
    least: float | None
    most: float | None
    """`least` and `most` are the extremes of the numbers that the value is a mean of."""
    beside: Mapping[str, float]

    @classmethod
    def of(
        cls,
        score: Score,
        metric: Metric,
        private: bool,
        beside: Mapping[str, float],
        spread: tuple[float, float] | None = None,
    ) -> Self:
        """Gather a score and the numbers shown with it, rounding them if they are private."""

        def shown(number: float) -> float:
            return round(number, metric.digits + 2 * metric.percent) if private else number

        ends = score.low, score.high, *(spread or (None, None))
        low, high, least, most = (None if end is None else shown(end) for end in ends)
        others = {label: shown(number) for label, number in beside.items()}
        return cls(shown(score.value), low, high, least, most, others)


@dataclass(eq=False, slots=True)
class BoardCell:
    """One row's measure in one column. Its numbers are unrounded, so only `figure` is shown."""

    measure: Measure
    estimates: Sequence[Estimate]
    terms: CellTerms
    private: bool
    result: str
    """The id of the Result that it came from."""
    _shown: tuple[Metric, Figure] | None = None

    @classmethod
    def of(cls, measure: Measure, conditions: str, *, private: bool, result: str) -> Self:
        """Make a cell, turning a measure's bootstrap draws into an estimate if it has no other."""
        estimates = measure.estimates
        draws = np.asarray(() if measure.draws is None else measure.draws, np.float64)
        if not estimates and len(draws) > 1 and np.isfinite(draws).all():
            estimates = [Estimate.of_draws(measure.score.value, draws)]
        terms = CellTerms(conditions, measure.items, bool(measure.estimates))
        return cls(measure, estimates, terms, private, result)

    def figure(self, metric: Metric) -> Figure:
        """Give the cell's public numbers, which every choice of columns shares."""
        if self._shown is None or self._shown[0] is not metric:
            one = self.measure
            self._shown = metric, Figure.of(one.score, metric, self.private, one.beside, one.spread)
        return self._shown[1]


Cells = Mapping[str, BoardCell]
"""One row's cells of one metric, by the keys of their columns."""


class CellMean:
    """The average of some of a row's cells."""

    def __init__(self, cells: Sequence[BoardCell]) -> None:
        self.cells, self.private = cells, any(cell.private for cell in cells)
        self.value = fmean([cell.measure.score.value for cell in cells])
        self.parts = list(zip(*(cell.estimates for cell in cells), strict=False))
        """The cells' estimates of each kind that all of them have."""
        besides = [cell.measure.beside for cell in cells]
        shared = [label for label in besides[0] if all(label in beside for beside in besides)]
        self.beside = {label: fmean(beside[label] for beside in besides) for label in shared}

    def figure(self, metric: Metric, score: Score | None) -> Figure:
        """Give the average's public numbers. `score` has its interval, if there is one."""
        if len(self.cells) == 1:
            return self.cells[0].figure(metric)
        return Figure.of(score or Score(value=self.value), metric, self.private, self.beside)


@dataclass(eq=False, slots=True, weakref_slot=True)
class BoardLine:
    """A row's place in a table, with a figure or a gap for each of the table's columns."""

    row: str
    figures: Sequence[Figure | None]
    covered: int
    """How many of the table's `counted` columns the row has. It needs them all for a rank."""
    rank: int | None = None
    tied: bool = False
    average: Figure | None = None
    averaged: Sequence[BoardCell] = ()
    squashed: Figure | None = None
    """MIB's Score, once `squash` has been given the line."""


def squashed_value(metric: Metric, line: BoardLine) -> float | None:
    """Give MIB's Score, the mean of 1 / (1 + e^-x), as `squash` would but without its interval."""
    if not (line.averaged and metric.squashed):
        return None
    score = Score(value=fmean(expit([cell.measure.score.value for cell in line.averaged])))
    return Figure.of(score, metric, any(cell.private for cell in line.averaged), {}).value


def squash(metric: Metric, lines: Sequence[BoardLine]) -> None:
    """Give lines of one table MIB's Score, the mean of 1 / (1 + e^-x), if the metric has it.

    Its interval is by the delta method. That is slow, so only lines that are shown should get one.
    """
    lines = [line for line in lines if line.averaged and line.squashed is None]
    if not (lines and metric.squashed):
        return
    squashed = expit([[cell.measure.score.value for cell in line.averaged] for line in lines])
    values, scores = np.array([fmean(row) for row in squashed.tolist()]), {}
    if paired := [at for at, line in enumerate(lines) if all(c.estimates for c in line.averaged)]:
        slopes = (squashed * (1 - squashed) / squashed.shape[1]).clip(1e-30)[paired]
        parts = [[cell.estimates[0] for cell in lines[at].averaged] for at in paired]
        linear = EstimateStack.of_sums(parts, slopes)
        centred = linear._replace(value=values[paired], is_rate=np.zeros(len(paired), bool))
        scores = dict(zip(paired, centred.intervals(), strict=True))
    for at, line in enumerate(lines):
        private = any(cell.private for cell in line.averaged)
        line.squashed = Figure.of(scores.get(at) or Score(value=values[at]), metric, private, {})


class Reference(NamedTuple):
    """A score to read the rows by, such as that of guessing, in each of a table's columns."""

    label: str
    average: Figure | None
    figures: Sequence[Figure | None]


@dataclass(frozen=True, eq=False)
class BoardTable:
    """Rows that can be ranked together: the best first, and then those without a rank."""

    conditions: str
    columns: Sequence[Column]
    counted: Sequence[Column]
    """The columns that a row needs for a rank."""
    overall: Column | None
    """A column that stands for the average. It is not among `columns`."""
    lines: Sequence[BoardLine]
    private: bool
    paired: bool
    """Whether every rank rests on paired intervals, and none on the plain order."""
    references: Sequence[Reference]
    superseded: bool = False
    """Whether its rows were run here, with another limit, data or protocol than is now on offer."""

    @property
    def basis(self) -> Sequence[Column]:
        """The columns whose unit and direction the average has."""
        return [self.overall] if self.overall else self.counted


def rank(
    metric: Metric,
    rows: Mapping[str, Cells],
    offered: Sequence[Column] = (),
    *,
    run_here: Collection[str] = (),
    tasks: Collection[str] = (),
    models: Collection[str] = (),
) -> list[BoardTable]:
    """Rank rows on one metric, in one table for each group that was measured on equal terms.

    Tables with rows that were `run_here` come first, and ask for every `offered` column. Any other
    table has the columns that its rows have. `tasks` and `models` hide the other columns, and
    averages and ranks follow. Rows of equal value stay in the order given.
    """

    def visible(column: Column) -> bool:
        return (not tasks or column.task in tasks) and (not models or column.model in models)

    offered = [column for column in offered if column.metric == metric.key]
    tables = []
    for group in _group_rows(rows, run_here):
        members = {row: rows[row] for row in group.rows}
        asked = offered if any(row in run_here for row in members) else ()
        known = _columns(asked, members.values())
        parts = [column for column in known if column.role != "overall"]
        shown = list(filter(visible, parts))
        overall = next((c for c in known if c.role == "overall" and shown == parts), None)
        if shown or overall:
            tables.append(_table(metric, "; ".join(group.conditions), members, shown, overall))
    return tables


@dataclass
class _RowGroup:
    terms: dict[str, CellTerms]
    rows: list[str]

    @property
    def conditions(self) -> dict[str, None]:
        return dict.fromkeys(terms.conditions for terms in self.terms.values())

    def admits(self, other: Self) -> bool:
        shared = self.terms.keys() & other.terms.keys()
        agree = all(self.terms[key] == other.terms[key] for key in shared)
        return agree and not self.conditions.keys().isdisjoint(other.conditions)


def _group_rows(rows: Mapping[str, Cells], run_here: Collection[str]) -> list[_RowGroup]:
    """Let the fullest rows start groups, and each other row join the first that it agrees with."""
    alike = defaultdict(list)
    for row, cells in rows.items():
        if cells:
            alike[frozenset([(key, cell.terms) for key, cell in cells.items()])].append(row)
    groups: list[_RowGroup] = []
    for terms, same in sorted(alike.items(), key=lambda item: (-len(item[0]), -len(item[1]))):
        new = _RowGroup({key: cell.terms for key, cell in rows[same[0]].items()}, same)
        if group := next((group for group in groups if group.admits(new)), None):
            group.terms |= dict(terms)
            group.rows += same
        else:
            groups.append(new)
    place = {row: index for index, row in enumerate(rows)}
    for group in groups:
        group.rows.sort(key=place.__getitem__)
    return sorted(groups, key=lambda g: (-sum(row in run_here for row in g.rows), -len(g.rows)))


def _columns(offered: Sequence[Column], rows: Iterable[Cells]) -> list[Column]:
    last: dict[str, BoardCell] = {}
    for cells in sorted(rows, key=len, reverse=True):
        last |= cells
    found = {key: cell.measure.column for key, cell in last.items()}
    asked = {column.key for column in offered}
    if asked.isdisjoint(found):
        return list(found.values())
    # A column that is no longer on offer must not cost newer rows their rank.
    former = (found[key] for key in found if key not in asked)
    return [*offered, *(column.model_copy(update={"role": "apart"}) for column in former)]


def _counted(columns: Sequence[Column]) -> list[Column]:
    """Choose the columns to average: those apart only if no others are left, and one direction."""
    chosen = [column for column in columns if column.role == "averaged"] or list(columns)
    return [column for column in chosen if column.better == chosen[0].better]


def _table(
    metric: Metric,
    conditions: str,
    rows: Mapping[str, Cells],
    columns: Sequence[Column],
    overall: Column | None,
) -> BoardTable:
    counted = _counted([overall] if overall and not columns else columns)
    basis = [overall] if overall else counted
    needed = {column.key for column in (*counted, *basis)}
    means = {
        row: CellMean([cells[column.key] for column in basis])
        for row, cells in rows.items()
        if cells.keys() >= needed
    }
    tested = [row for row, mean in means.items() if mean.parts]
    kinds = zip(*(means[row].parts for row in tested), strict=False)
    stacks = list(map(EstimateStack.of_means, kinds))
    scores = dict(zip(tested, stacks[0].intervals(), strict=True)) if stacks and basis[1:] else {}
    higher_wins = basis[0].better == "higher"
    ranks = dict(zip(means, _ranks(list(means.values()), stacks, higher_wins), strict=True))
    sharing, keys = Counter(ranks.values()), [column.key for column in columns]

    def line(row: str) -> BoardLine:
        cells = rows[row]
        figures = [cells[key].figure(metric) if key in cells else None for key in keys]
        if row not in means:
            return BoardLine(row, figures, sum(column.key in cells for column in counted))
        tied, average = sharing[ranks[row]] > 1, means[row].figure(metric, scores.get(row))
        return BoardLine(row, figures, len(counted), ranks[row], tied, average, means[row].cells)

    def place(line: BoardLine) -> tuple[bool, float, float]:
        if line.rank is None:
            return True, -line.covered, 0
        return False, line.rank, means[line.row].value * (-1 if higher_wins else 1)

    lines = sorted(map(line, rows), key=place)
    private = any(cell.private for cells in rows.values() for cell in cells.values())
    paired = len(tested) == len(means)

    def reference(label: str, averaged: Sequence[Column]) -> Figure | None:
        """Take the median over the rows, since a simulated score varies a little between runs."""
        found = [
            [cells[c.key].measure.beside.get(label) for cells in rows.values() if c.key in cells]
            for c in averaged
        ]
        known = [[value for value in values if value is not None] for values in found]
        if not all(known):
            return None
        return Figure.of(Score(value=fmean(map(median, known))), metric, private, {})

    references = [
        Reference(label, reference(label, basis), [reference(label, [c]) for c in columns])
        for label in metric.references
    ]
    references = [one for one in references if one.average or any(one.figures)]
    return BoardTable(conditions, columns, counted, overall, lines, private, paired, references)


def _ranks(
    means: Sequence[CellMean], stacks: Sequence[EstimateStack], higher_wins: bool
) -> list[int]:
    """Give each mean the rank 1 + the number of others that are better.

    One is better than another if it leads in all of their estimates. Where either has none, the
    better value is enough. `stacks` has each kind of estimate, of the means that have any.
    """
    values = np.array([mean.value if higher_wins else -mean.value for mean in means])
    better = values[:, None] > values + intervals.ROUNDING  # [rows, rows]
    paired = [place for place, mean in enumerate(means) if mean.parts]
    if len(paired) > 1:
        among = np.ix_(paired, paired) if len(paired) < len(means) else ...
        for higher in map(leads, stacks):
            better[among] &= higher if higher_wins else higher.T
    return (1 + better.sum(axis=0)).tolist()


class RowDifference(NamedTuple):
    """How two rows differ in one column or, where `column` is None, in their average."""

    column: Column | None
    first: Figure | None
    second: Figure | None
    difference: Figure | None
    """The first less the second, with its paired interval."""
    verdict: Outcome | Literal["untested", "incomparable", "missing"]
    """Which row is better. `untested` has no interval, and `incomparable` unequal terms."""
    basis: Sequence[Column]
    """The column itself, or those that are averaged."""

    @property
    def leader(self) -> int | None:
        """The place of the row with the better value, shown or not: 0, 1, or None if equal."""
        if not self.difference or abs(self.difference.value) <= intervals.ROUNDING:
            return None
        return int((self.difference.value > 0) != (self.basis[0].better == "higher"))


def compare(metric: Metric, first: Cells, second: Cells) -> list[RowDifference]:
    """Compare two rows column by column.

    The first line sums the others up. It is the overall column, or else the average of the
    comparable columns, or else the only one of them that counts.
    """
    columns = {key: cell.measure.column for cells in (first, second) for key, cell in cells.items()}
    lines, comparable = [], []
    for key, column in columns.items():
        a, b = first.get(key), second.get(key)
        if a and b and a.terms == b.terms:
            comparable.append(column)
            lines.append(_difference(metric, [column], first, second))
        else:
            shown = a.figure(metric) if a else None, b.figure(metric) if b else None, None
            lines.append(
                RowDifference(column, *shown, "incomparable" if a and b else "missing", [column])
            )
    main = [column for column in comparable if column.role == "overall"] or _counted(comparable)
    if len(main) > 1:
        return [_difference(metric, main, first, second), *lines]
    return sorted(lines, key=lambda line: line.column not in main)


def _difference(metric: Metric, basis: Sequence[Column], *rows: Cells) -> RowDifference:
    a, b = (CellMean([cells[column.key] for column in basis]) for cells in rows)
    first, second = (list(map(intervals.mean_of, mean.parts)) for mean in (a, b))
    lead, verdict = Score(value=a.value - b.value), None
    if first and second:
        lead = intervals.difference(second[0], first[0])
        verdict = intervals.outcome(first, second, higher_wins=basis[0].better == "higher")
    others = (label for label in a.beside if label in b.beside and label not in metric.references)
    beside = {label: gap for label in others if (gap := a.beside[label] - b.beside[label])}
    figures = [
        mean.figure(metric, intervals.interval(estimates[0]) if estimates else None)
        for mean, estimates in ((a, first), (b, second))
    ]
    gap_figure = Figure.of(lead, metric, a.private or b.private, beside)
    column = None if basis[1:] else basis[0]
    return RowDifference(column, figures[0], figures[1], gap_figure, verdict or "untested", basis)
