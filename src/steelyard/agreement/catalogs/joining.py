"""Users' tables and a catalog as one table, with a row for each model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from steelyard.agreement.catalogs.catalog import Catalog
from steelyard.agreement.catalogs.repeats import find_repeats
from steelyard.agreement.names import match_names, near_misses
from steelyard.agreement.names.aliases import alias_targets
from steelyard.agreement.names.spelling import plain
from steelyard.agreement.tables.entries import Entries, gather, numbered
from steelyard.agreement.tables.table import Column, ScoreTable, listing
from steelyard.core.errors import SteelyardError, choose, quote


@dataclass(frozen=True)
class Dropped:
    """A catalog's copy of a benchmark that another source has too."""

    benchmark: str
    source: str
    kept_source: str


@dataclass(frozen=True, eq=False)
class Joined:
    table: ScoreTable
    """Models in the order of their keys, and no benchmark's name twice. A model has the user's
    spelling, if there is one. The notes are those about the user's tables."""
    keys: tuple[str, ...]
    """For each model."""
    merged: dict[str, list[str]]
    """Every spelling of each model that has more than one."""
    dropped: list[Dropped]
    catalog_notes: tuple[str, ...]
    """What was merged, kept apart or left out within the catalog."""

    @cached_property
    def unmatched(self) -> dict[str, list[str]]:
        """The user's models that the catalog lacks, each with its near misses there."""
        from_user = np.array([column.from_user for column in self.table.columns])
        if from_user.all():
            return {}
        present, models = ~np.isnan(self.table.scores), np.array(self.table.models, dtype=object)
        own, known = present[:, from_user].any(axis=1), present[:, ~from_user].any(axis=1)
        return near_misses(models[own & ~known].tolist(), models[known & ~own].tolist())


def join_tables(
    tables: Sequence[ScoreTable],
    catalog: Catalog | None = None,
    *,
    protocol: str = "corrected",
    aliases: Mapping[str, str] | None = None,
    keep_repeats: bool = False,
) -> Joined:
    """Join the user's `tables`, which may be none, to each other and to a catalog."""
    catalog = catalog or Catalog("none")
    upstream = choose("protocol", protocol, ("corrected", "upstream")) == "upstream"
    if upstream:
        catalog = catalog.as_published()
    sources = [*tables, *catalog.tables]
    if not sources:
        raise SteelyardError("There is neither a table nor a catalog.")
    keys, notes = _keys(sources, aliases or {}, catalog.upstream_key if upstream else None)
    spellings = _spellings(sources, keys)
    models = _distinct([names[0] for names in spellings.values()])
    own_notes = [note for said in notes[: len(tables)] for note in said]
    own_notes += _unused(aliases or {}, sources)
    joined = replace(
        _stack(sources, keys, list(spellings), models, upstream), notes=tuple(own_notes)
    )
    joined, dropped = _without(
        joined, {} if keep_repeats else find_repeats(joined, catalog.members)
    )
    merged = {
        m: names for m, names in zip(models, spellings.values(), strict=True) if len(names) > 1
    }
    catalog_notes = tuple(note for said in notes[len(tables) :] for note in said)
    return Joined(joined, tuple(spellings), merged, dropped, catalog_notes)


def with_short_names(catalog: Catalog, meant: Mapping[str, Sequence[str]]) -> Catalog:
    """With one row for each short name, which holds the mean of the models that it stands for."""
    short = {name: new for new, names in meant.items() for name in names}

    def renamed(table: ScoreTable) -> ScoreTable:
        if short.keys().isdisjoint(table.models):
            return table
        models, rows = numbered(short.get(name, name) for name in table.models)
        entries = Entries.of_block(rows, np.arange(len(table.columns)), table.scores, table.errors)
        return replace(gather(models, table.columns, entries, "", means=True), notes=table.notes)

    return replace(catalog, tables=tuple(map(renamed, catalog.tables)))


def _keys(
    tables: Sequence[ScoreTable],
    aliases: Mapping[str, str],
    upstream_key: Callable[[str], str] | None,
) -> tuple[list[list[str]], list[list[str]]]:
    """For each table, its models' keys and its notes."""
    names = list(dict.fromkeys(name for table in tables for name in table.models))
    targets = alias_targets(aliases)
    meant = [targets.get(plain(name), name) for name in names] if targets else names
    found = {name: upstream_key(name) for name in meant} if upstream_key else match_names(meant)
    key_of = {name: found[model] for name, model in zip(names, meant, strict=True)}

    def identity(name: str) -> str:
        return key_of[name] if upstream_key else plain(targets.get(plain(name), name))

    within = [_keys_within(table, key_of, identity, bool(upstream_key)) for table in tables]
    notes = [[*table.notes, *said] for table, (_, said) in zip(tables, within, strict=True)]
    return [keys for keys, _ in within], notes


def _spellings(tables: Sequence[ScoreTable], keys: list[list[str]]) -> dict[str, list[str]]:
    """In the order of the keys."""
    spellings: dict[str, dict[str, None]] = defaultdict(dict)
    for table, own in zip(tables, keys, strict=True):
        for name, key in zip(table.models, own, strict=True):
            spellings[key][name] = None
    return {key: list(spellings[key]) for key in sorted(spellings)}


def _unused(aliases: Mapping[str, str], tables: Sequence[ScoreTable]) -> list[str]:
    known = {plain(name) for table in tables for name in table.models} if aliases else set()
    unused = [alias for alias in aliases if plain(alias) not in known]
    return [f"No table has a model for the aliases {listing(unused)}."] if unused else []


def _keys_within(
    table: ScoreTable, key_of: Mapping[str, str], identity: Callable[[str], str], upstream: bool
) -> tuple[list[str], list[str]]:
    """A table that gives two spellings different scores on one benchmark means two models.

    Names of one `identity` are merged whatever their scores.
    """
    keys = [key_of[name] for name in table.models]
    if len(set(keys)) == len(keys):
        return keys, []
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
        if not differ or len(set(map(identity, names))) == 1:
            kept = "mean" if table.columns[0].from_user and not upstream else "best"
            how = f"; the {kept} score was kept" if differ else ""
            notes.append(f"{source}: {listing(names, 50)} were taken for one model{how}.")
            continue
        first = min(names, key=lambda name: (len(name), name))
        for row, name in zip(rows, names, strict=True):
            if identity(name) != identity(first):
                keys[row] = f"{key} as {identity(name)}"
        notes.append(
            f"{source}: {listing(names, 50)} look like one model but have different scores, so "
            f"they were kept apart. Other tables' scores go with {quote(first, 80)}."
        )
    return keys, notes


def _distinct(names: list[str]) -> list[str]:
    """With a number after each repeat."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return numbered


def _stack(
    tables: Sequence[ScoreTable],
    keys: list[list[str]],
    order: list[str],
    models: list[str],
    upstream: bool,
) -> ScoreTable:
    row_of = {key: row for row, key in enumerate(order)}
    columns: list[Column] = []
    blocks = []
    for table, own in zip(tables, keys, strict=True):
        rows = np.array([row_of[key] for key in own], dtype=np.intp)
        places = len(columns) + np.arange(len(table.columns))
        blocks.append(Entries.of_block(rows, places, table.scores, table.errors))
        columns += table.columns
    entries = Entries(
        np.concatenate([block.rows for block in blocks]),
        np.concatenate([block.columns for block in blocks]),
        np.concatenate([block.scores for block in blocks]),
        np.concatenate([b.scores * np.nan if b.errors is None else b.errors for b in blocks]),
    )
    means = [column.from_user and not upstream for column in columns]
    return gather(models, _told_apart(columns), entries, "The joined table", means=means)


def _told_apart(columns: list[Column]) -> list[Column]:
    """Where two of the user's tables use one name, both stay, each with its source."""
    counts = Counter(column.name for column in columns if column.from_user)
    own = [c for c in columns if c.from_user]
    names = iter(
        _distinct([f"{c.name} ({c.source})" if counts[c.name] > 1 else c.name for c in own])
    )
    return [replace(c, name=next(names)) if c.from_user else c for c in columns]


def _without(table: ScoreTable, repeats: Mapping[int, int]) -> tuple[ScoreTable, list[Dropped]]:
    columns, notes, dropped = list(table.columns), list(table.notes), []
    for place, kept in repeats.items():
        lost, winner = columns[place], columns[kept]
        dropped.append(Dropped(lost.name, lost.source, winner.source))
        if winner.from_user:
            columns[kept] = replace(winner, aliases=(*winner.aliases, lost.name, *lost.aliases))
            notes.append(
                f"Your {quote(winner.name)} replaces the catalog's {quote(lost.name)} from "
                f"{lost.source}. Rename your column to keep both."
            )
    table = replace(table, columns=tuple(columns), notes=tuple(notes))
    return table.select([i for i in range(len(columns)) if i not in repeats]), dropped
