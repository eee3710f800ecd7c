"""One metric of a board as tables: one for each set of rows that can be ranked together."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from steelyard.core.board import Column, Metric
from steelyard.server.ranking.figures import Cell, Figure, Mean, Terms, figure_of, squashed_mean
from steelyard.server.ranking.ranks import tied_ranks

Cells = Mapping[str, Cell]
"""A row's cells of one metric, by their column's key."""


@dataclass(frozen=True, eq=False)
class Line:
    row: str
    figures: Sequence[Figure | None]
    """For each column of the table."""
    covered: int
    """How many of the table's `counted` columns it has. With fewer than all it is not ranked."""
    rank: int | None = None
    tied: bool = False
    average: Figure | None = None
    squashed: Figure | None = None


@dataclass(frozen=True, eq=False)
class Table:
    conditions: str
    columns: Sequence[Column]
    counted: Sequence[Column]
    """The columns that a row needs for a rank."""
    overall: Column | None
    """The column that stands for the average, and is then not among `columns`."""
    lines: Sequence[Line]
    """The best first, and then those without a rank."""
    private: bool
    paired: bool
    """Whether every rank rests on paired intervals, and none on the plain order."""


@dataclass
class _Group:
    terms: dict[str, Terms]
    """Of each column."""
    rows: list[str] = field(default_factory=list)

    @property
    def conditions(self) -> dict[str, None]:
        return dict.fromkeys(terms.conditions for terms in self.terms.values())

    def admits(self, other: "_Group") -> bool:
        shared = self.terms.keys() & other.terms.keys()
        return not self.conditions.keys().isdisjoint(other.conditions) and all(
            self.terms[key] == other.terms[key] for key in shared
        )


def rank(
    metric: Metric,
    rows: Mapping[str, Cells],
    offered: Sequence[Column] = (),
    *,
    run_here: Collection[str] = (),
    tasks: Collection[str] = (),
    models: Collection[str] = (),
) -> list[Table]:
    """Tables with rows that were `run_here` come first, and ask for every `offered` column.

    Any other table has the columns that its own rows have. `tasks` and `models` hide the other
    columns, and averages and ranks follow. Rows of equal value stay in the order given.
    """

    def visible(column: Column) -> bool:
        return (not tasks or column.task in tasks) and (not models or column.model in models)

    offered = [column for column in offered if column.metric == metric.key]
    tables = []
    for group in _groups(rows, run_here):
        own = {row: rows[row] for row in group.rows}
        known = _columns(offered, own.values(), ours=any(row in run_here for row in own))
        parts = [column for column in known if column.role != "overall"]
        shown = list(filter(visible, parts))
        overall = next((c for c in known if c.role == "overall" and shown == parts), None)
        if shown or overall:
            tables.append(_table(metric, "; ".join(group.conditions), own, shown, overall))
    return tables


def _groups(rows: Mapping[str, Cells], run_here: Collection[str]) -> list[_Group]:
    """Fuller rows found the groups, and each other row joins the first that it agrees with."""
    alike = defaultdict(list)
    for row, cells in rows.items():
        if cells:
            alike[frozenset((key, cell.terms) for key, cell in cells.items())].append(row)
    groups: list[_Group] = []
    for terms, same in sorted(alike.items(), key=lambda one: (-len(one[0]), -len(one[1]))):
        new = _Group({key: cell.terms for key, cell in rows[same[0]].items()}, same)
        if group := next((group for group in groups if group.admits(new)), None):
            group.terms |= dict(terms)
            group.rows += same
        else:
            groups.append(new)
    place = {row: index for index, row in enumerate(rows)}
    for group in groups:
        group.rows.sort(key=place.__getitem__)
    return sorted(groups, key=lambda g: (-sum(row in run_here for row in g.rows), -len(g.rows)))


def _columns(offered: Sequence[Column], rows: Iterable[Cells], *, ours: bool) -> list[Column]:
    fullest_first = sorted(rows, key=len, reverse=True)
    found = {key: cell.column for cells in fullest_first for key, cell in cells.items()}
    asked = {column.key for column in offered}
    if ours and asked & found.keys():
        # A column that is no longer on offer must not cost newer rows their rank.
        former = (found[key] for key in found if key not in asked)
        return [*offered, *(column.model_copy(update={"role": "apart"}) for column in former)]
    return list(found.values())


def counted_among(columns: Sequence[Column]) -> list[Column]:
    """Columns that stand apart are averaged only where no others are left, and never both ways."""
    chosen = [column for column in columns if column.role == "averaged"] or list(columns)
    return [column for column in chosen if column.better == chosen[0].better]


def _table(
    metric: Metric,
    conditions: str,
    rows: Mapping[str, Cells],
    columns: Sequence[Column],
    overall: Column | None,
) -> Table:
    counted = counted_among([overall] if overall and not columns else columns)
    basis = [overall] if overall else counted
    complete = {
        row: [cells[column.key] for column in basis]
        for row, cells in rows.items()
        if all(column.key in cells for column in (*counted, *basis))
    }
    means = {row: Mean.of(cells) for row, cells in complete.items()}
    higher_wins = basis[0].better == "higher"
    ranks = dict(zip(means, tied_ranks(list(means.values()), higher_wins=higher_wins), strict=True))
    sharing = Counter(ranks.values())
    private = any(cell.private for cells in rows.values() for cell in cells.values())

    def line(row: str) -> Line:
        cells = rows[row]
        figures = [figure_of(cells[c.key], metric) if c.key in cells else None for c in columns]
        covered = sum(column.key in cells for column in counted)
        if row not in complete:
            return Line(row, figures, covered)
        average = means[row].figure(metric)
        squashed = squashed_mean(complete[row], metric) if metric.squashed else None
        return Line(row, figures, covered, ranks[row], sharing[ranks[row]] > 1, average, squashed)

    def standing(line: Line) -> tuple[bool, float, float]:
        if line.rank is None:
            return True, -line.covered, 0
        return False, line.rank, means[line.row].value * (-1 if higher_wins else 1)

    lines = sorted(map(line, rows), key=standing)
    paired = all(mean.estimates for mean in means.values())
    return Table(conditions, columns, counted, overall, lines, private, paired)
