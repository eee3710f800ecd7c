"""Join the user's tables to each other and to a catalog, with one row for each model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from steelyard.agreement.aliases import alias_targets
from steelyard.agreement.catalogs import Catalog
from steelyard.agreement.correlation import Mask
from steelyard.agreement.names import benchmark_key, match_names, plain
from steelyard.agreement.results import DroppedColumn
from steelyard.agreement.short_names import near_misses
from steelyard.agreement.tables.table import (
    Column,
    ScoreEntries,
    ScoreTable,
    gather,
    listing,
)
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.options import ProtocolName


@dataclass(frozen=True, eq=False)
class JoinedTable:
    """Several tables as one, with what was merged and dropped on the way."""

    table: ScoreTable
    """Models are in the order of their keys, in the user's spelling if there is one. No
    benchmark's name appears twice. The notes are those about the user's tables."""
    keys: tuple[str, ...]
    """The key under which each model was matched."""
    merged: dict[str, list[str]]
    """Every spelling of each model that has more than one."""
    dropped: list[DroppedColumn]
    catalog_notes: tuple[str, ...]
    """What was merged, kept apart or left out within the catalog."""
    known: Mask
    """Which models the catalog has, if only in a benchmark that gave way."""

    @cached_property
    def unmatched(self) -> dict[str, list[str]]:
        """The user's models that the catalog lacks, each with its near misses there."""
        if not self.known.any():
            return {}
        from_user = [column.from_user for column in self.table.columns]
        yours = ~np.isnan(self.table.scores[:, from_user]).all(axis=1)
        models, known = np.array(self.table.models, dtype=object), self.known
        return near_misses(models[yours & ~known].tolist(), models[known & ~yours].tolist())


def join_tables(
    tables: Sequence[ScoreTable],
    catalog: Catalog | None = None,
    *,
    protocol: ProtocolName = "corrected",
    aliases: Mapping[str, str] | None = None,
    same: Mapping[str, str] | None = None,
    keep_repeats: bool = False,
) -> JoinedTable:
    """Join the user's `tables`, which may be none, to each other and to a catalog.

    `same` maps names, exactly as written or as `aliases` give them, to the names that they mean.
    """
    catalog = catalog or Catalog("none")
    upstream = protocol == "upstream"
    if upstream:
        catalog = catalog.as_published()
    sources = [*tables, *catalog.tables]
    if not sources:
        raise SteelyardError("There is neither a table nor a catalog.")
    aliases, same = aliases or {}, same or {}
    meant = [[same.get(n, n) for n in names] for names in _meant(tables, catalog, aliases)]
    keys, notes = _keys(sources, meant, catalog.upstream_key if upstream else None)
    spellings = _spellings(sources, keys)
    # If two models are spelt alike, the user's keeps its name.
    yours = set(chain(*keys[: len(tables)]))
    order = sorted(spellings, key=lambda key: key not in yours)
    models = dict(sorted(zip(order, _distinct([spellings[key][0] for key in order]), strict=True)))
    user_notes = [*chain(*notes[: len(tables)]), *_unused(aliases, sources)]
    stacked = replace(_stack(sources, keys, models, upstream), notes=tuple(user_notes))
    repeats = {} if keep_repeats else find_repeats(stacked, catalog.members)
    joined, dropped = _without(stacked, repeats)
    merged = {models[key]: names for key, names in spellings.items() if len(names) > 1}
    theirs, held = tuple(chain(*notes[len(tables) :])), set(chain(*keys[len(tables) :]))
    known = np.array([key in held for key in models], dtype=bool)
    return JoinedTable(joined, tuple(models), merged, dropped, theirs, known)


def _meant(
    tables: Sequence[ScoreTable], catalog: Catalog, aliases: Mapping[str, str]
) -> list[list[str]]:
    """Follow each table's aliases. One for a name of the user's leaves the catalog's as it is."""
    if not aliases:
        return [list(table.models) for table in (*tables, *catalog.tables)]
    targets = alias_targets(aliases)
    yours = {plain(name) for table in tables for name in table.models}
    theirs = {alias: model for alias, model in targets.items() if alias not in yours}
    return [
        [used.get(plain(name), name) for name in table.models]
        for group, used in ((tables, targets), (catalog.tables, theirs))
        for table in group
    ]


def _keys(
    tables: Sequence[ScoreTable], meant: list[list[str]], upstream_key: Callable[[str], str] | None
) -> tuple[list[list[str]], list[list[str]]]:
    """Give, for each table, its models' keys and its notes. `meant` holds their true names."""
    names = dict.fromkeys(chain(*meant))
    key = {name: upstream_key(name) for name in names} if upstream_key else match_names(names)
    within = [
        _keys_within(table, models, key, bool(upstream_key))
        for table, models in zip(tables, meant, strict=True)
    ]
    notes = [[*table.notes, *said] for table, (_, said) in zip(tables, within, strict=True)]
    return [keys for keys, _ in within], notes


def _spellings(tables: Sequence[ScoreTable], keys: list[list[str]]) -> dict[str, list[str]]:
    """List the spellings of each key, with the keys in order."""
    spellings: dict[str, dict[str, None]] = defaultdict(dict)
    for table, table_keys in zip(tables, keys, strict=True):
        for name, key in zip(table.models, table_keys, strict=True):
            spellings[key][name] = None
    return {key: list(spellings[key]) for key in sorted(spellings)}


def _unused(aliases: Mapping[str, str], tables: Sequence[ScoreTable]) -> list[str]:
    known = {plain(name) for table in tables for name in table.models} if aliases else set()
    unused = [alias for alias in aliases if plain(alias) not in known]
    return [f"No table has a model for the aliases {listing(unused)}."] if unused else []


def _keys_within(
    table: ScoreTable, meant: list[str], key_of: Mapping[str, str], upstream: bool
) -> tuple[list[str], list[str]]:
    """Key one table's models. Two spellings with different scores are two models.

    Names that are `meant` alike are merged whatever their scores, as all are under upstream.
    """
    keys = [key_of[name] for name in meant]
    if len(set(keys)) == len(keys):
        return keys, []
    identity = dict(zip(table.models, keys if upstream else map(plain, meant), strict=True))
    groups = defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    source, notes = table.columns[0].source, []
    for key, rows in groups.items():
        if len(rows) == 1:
            continue
        names = [table.models[row] for row in rows]
        scores = table.scores[rows]
        differ = (np.fmax.reduce(scores) > np.fmin.reduce(scores)).any()
        if not differ or len({identity[name] for name in names}) == 1:
            kept = "mean" if table.columns[0].from_user and not upstream else "best"
            how = f"; the {kept} score was kept" if differ else ""
            notes.append(f"{source}: {listing(names, 50)} were taken for one model{how}.")
            continue
        first = min(names, key=lambda name: (len(name), name))
        for row, name in zip(rows, names, strict=True):
            if identity[name] != identity[first]:
                keys[row] = f"{key} as {identity[name]}"
        notes.append(
            f"{source}: {listing(names, 50)} look like one model but have different scores, so "
            f"they were kept apart. Other tables' scores go with {quote(first, 80)}."
        )
    return keys, notes


def _distinct(names: list[str]) -> list[str]:
    """Put a number after each repeat of a name."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return numbered


def _stack(
    tables: Sequence[ScoreTable], keys: list[list[str]], models: dict[str, str], upstream: bool
) -> ScoreTable:
    """Put the tables side by side. `models` maps each key to its row's name, in order."""
    row_of = {key: row for row, key in enumerate(models)}
    columns: list[Column] = []
    blocks = []
    for table, table_keys in zip(tables, keys, strict=True):
        rows = np.array([row_of[key] for key in table_keys], dtype=np.intp)
        blocks.append(ScoreEntries.of_table(table, rows, len(columns)))
        columns += table.columns
    means = [column.from_user and not upstream for column in columns]
    names, entries = list(models.values()), ScoreEntries.concatenate(blocks)
    return gather(names, _told_apart(columns), entries, "The joined table", means=means)


def _told_apart(columns: list[Column]) -> list[Column]:
    """Where two of the user's tables use one name, keep both columns and add their sources."""
    counts = Counter(column.name for column in columns if column.from_user)
    yours = [c for c in columns if c.from_user]
    names = iter(
        _distinct([f"{c.name} ({c.source})" if counts[c.name] > 1 else c.name for c in yours])
    )
    return [replace(c, name=next(names)) if c.from_user else c for c in columns]


def _without(
    table: ScoreTable, repeats: Mapping[int, int]
) -> tuple[ScoreTable, list[DroppedColumn]]:
    """Drop the columns that give way. A user's column takes over the names of those it replaces."""
    columns, notes, dropped = list(table.columns), list(table.notes), []
    for place, kept in repeats.items():
        lost, winner = columns[place], columns[kept]
        dropped.append(
            DroppedColumn(benchmark=lost.name, source=lost.source, kept_source=winner.source)
        )
        if winner.from_user:
            names = (*winner.aliases, lost.name, *lost.aliases)
            columns[kept] = replace(winner, aliases=names, suite=lost.peer)
            notes.append(
                f"Your {quote(winner.name)} replaces the catalog's {quote(lost.name)} from "
                f"{lost.source}. Rename your column to keep both."
            )
    table = replace(table, columns=tuple(columns), notes=tuple(notes))
    return table.select([i for i in range(len(columns)) if i not in repeats]), dropped


def find_repeats(table: ScoreTable, members: Collection[str] = ()) -> dict[int, int]:
    """Where several sources hold a benchmark, map each column that gives way to the one kept.

    A user's column is always kept. Among the others, the one whose models are scored most often
    is kept, and then the first source by name. For a member of the aggregate only the members'
    scores count, as in BenchBench.
    """
    columns = table.columns
    keys = [benchmark_key(column.name) for column in columns]
    groups = defaultdict(list)
    for place, column in enumerate(columns):
        if not column.from_user:
            groups[keys[place]].append(place)
    users = {keys[i]: i for i in reversed(range(len(columns))) if columns[i].from_user}
    present = ~np.isnan(table.scores)
    member_keys = set(map(benchmark_key, members))
    is_member = np.array([key in member_keys for key in keys])
    repeats: dict[int, int] = {}
    for key, group in groups.items():
        names = columns[group[0]].keys if users else ()
        kept = next((users[name] for name in names if name in users), None)
        if kept is None and len(group) > 1:
            counts = (present[:, is_member] if key in member_keys else present).sum(axis=1)
            kept = min((-counts[present[:, i]].sum(), columns[i].source, i) for i in group)[2]
        if kept is not None:
            repeats |= {place: kept for place in group if place != kept}
    return repeats
