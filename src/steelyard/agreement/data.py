"""Join the user's tables to each other and to a catalog, with one row for each model."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, cast

import numpy as np

from steelyard.agreement.aliases import alias_targets, read_aliases
from steelyard.agreement.catalogs import Catalog
from steelyard.agreement.correlation import Floats, Mask
from steelyard.agreement.names import benchmark_key, match_names, plain
from steelyard.agreement.options import CatalogOptions, ReadOptions
from steelyard.agreement.results import BenchmarkRecord, DroppedColumn, JoinDetails
from steelyard.agreement.short_names import chat_twins, full_names, near_misses
from steelyard.agreement.tables.reading import read_scores, require_directions
from steelyard.agreement.tables.table import (
    Column,
    ScoreEntries,
    ScoreTable,
    gather,
    listing,
    numbered,
)
from steelyard.core.errors import SteelyardError, quote, warn
from steelyard.core.files import as_path
from steelyard.core.options import ProtocolName
from steelyard.core.result import Provenance
from steelyard.core.table_formats import DataFrameLike
from steelyard.core.tables import TableSource

UserTable = TableSource | ScoreTable
UserTables = UserTable | Sequence[UserTable] | None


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

    @cached_property
    def unmatched(self) -> dict[str, list[str]]:
        """The user's models that the catalog lacks, each with its near misses there."""
        from_user = np.array([column.from_user for column in self.table.columns])
        if from_user.all():
            return {}
        present, models = ~np.isnan(self.table.scores), np.array(self.table.models, dtype=object)
        yours, known = present[:, from_user].any(axis=1), present[:, ~from_user].any(axis=1)
        return near_misses(models[yours & ~known].tolist(), models[known & ~yours].tolist())


@dataclass
class CatalogChoice:
    """How a catalog was chosen. It stays empty if the user named one."""

    overlaps: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class ScoreInputs:
    """The user's tables and a catalog, and the joined scores that every command works on."""

    options: CatalogOptions
    user_tables: list[ScoreTable]
    paths: list[str] | None
    """The files of the user's tables, or None if one of them exists only in memory."""
    catalog: Catalog
    aliases: Mapping[str, str]
    choice: CatalogChoice = field(default_factory=CatalogChoice, init=False)

    @cached_property
    def short_names(self) -> dict[str, list[str]]:
        """The user's names that are short for a model of the catalog, each with its names there."""
        if self.options.upstream or not self.user_tables or not self.catalog.tables:
            return {}
        targets = alias_targets(self.aliases)
        written = dict.fromkeys(name for table in self.user_tables for name in table.models)
        names = [targets.get(plain(name), name) for name in written]
        found = full_names(names, [table.models for table in self.catalog.tables])
        # A name that the user's aliases mention is taken as it is.
        stated = {*targets, *map(plain, targets.values())}
        return {
            name: longer
            for name, longer in found.items()
            if stated.isdisjoint(map(plain, (name, *longer)))
        }

    @cached_property
    def joined(self) -> JoinedTable:
        """All the tables as one, with a record of what was merged and dropped."""
        return self._join(keep_repeats=False)

    @cached_property
    def table(self) -> ScoreTable:
        """The joined table, sorted so that no file's order of rows or columns changes a result."""
        return self._arranged(self.joined.table)

    @cached_property
    def with_repeats(self) -> ScoreTable:
        """The same table, but with every source's copy of a benchmark."""
        return self._arranged(self._join(keep_repeats=True).table)

    @cached_property
    def scores(self) -> Floats:
        """The table's scores as [benchmarks, models], turned so that higher is better."""
        return np.ascontiguousarray(self.table.oriented.T)

    @cached_property
    def yours(self) -> Mask:
        """Which benchmarks are the user's."""
        return np.array([column.from_user for column in self.table.columns])

    @cached_property
    def your_models(self) -> Mask:
        """Which models have a score in one of the user's benchmarks."""
        return np.any(~np.isnan(self.scores[self.yours]), axis=0)

    @cached_property
    def matches(self) -> dict[str, list[str]]:
        """The catalog's entries for each of the user's models that it has, one spelling of each."""
        if self.yours.all():
            return {}
        known = {name for table in self.catalog.tables for name in table.models}
        found = {}
        for model in np.compress(self.your_models, self.table.models).tolist():
            spellings = self.joined.merged.get(model, [model])
            entries = [full for name in spellings for full in self.short_names.get(name, ())]
            entries = entries or [name for name in spellings if name in known]
            key = match_names(entries)
            shortest_last = sorted(entries, key=lambda name: (name == model, -len(name), name))
            if entries and model not in self.joined.unmatched:
                found[model] = sorted({key[name]: name for name in shortest_last}.values())
        return found

    def describe(self, place: int) -> BenchmarkRecord:
        """Describe a benchmark for a Result's details."""
        column = self.table.columns[place]
        return {
            "name": column.name,
            "source": column.source,
            "tag": column.tag,
            "yours": column.from_user,
            "lower_is_better": column.lower_is_better,
        }

    def record(self, notes: list[str], cautions: list[str]) -> JoinDetails:
        """Record how the tables were joined, with further notes, and issue the cautions."""
        twins = self._chat_twins()
        if twins:
            notes = [
                *notes,
                f"Taken for base models, as written: {listing(twins)}. If you ran the chat "
                f"models, name them so, as in {quote(next(iter(twins.values())))}.",
            ]
        return {
            "notes": [*self.table.notes, *notes],
            "chat_twins": twins,
            "matches": self.matches,
            "overlaps": self.choice.overlaps,
            "sources": list(self.catalog.sources),
            "unmatched": self.joined.unmatched,
            "merged": self.joined.merged,
            "dropped": self.joined.dropped,
            "catalog_notes": list(self.joined.catalog_notes),
            "credit": self.catalog.credit,
            "warnings": [*self.choice.warnings, *map(warn, cautions)],
        }

    def provenance(
        self, command: str, used: dict[str, Any], *, in_files: bool = True
    ) -> Provenance:
        """Record a run. `used` holds what the options that were left open came to."""
        digest = hashlib.sha256(json.dumps([self.joined.keys, self.table.benchmarks]).encode())
        digest.update(np.nan_to_num(self.scores + 0.0, nan=np.inf).tobytes())
        paths = self.paths if in_files else None
        sources = dict.fromkeys(table.columns[0].source for table in self.user_tables)
        # The command names a catalog that was chosen, since a later choice may be another.
        is_chosen = self.choice.overlaps and self.options.command([]) is not None
        chosen = {"catalog": self.catalog.name} if is_chosen else {}
        return Provenance.of(
            None if paths is None else ["agreement", command, *paths],
            self.options,
            data=", ".join(paths or sources) or "official",
            data_hash=digest.hexdigest(),
            seed=getattr(self.options, "seed", 0),
            settings={"catalog": self.catalog.name, **used},
            **chosen,
        )

    def _chat_twins(self) -> dict[str, str]:
        if self.options.upstream or not self.matches:
            return {}
        yours = [name for table in self.user_tables for name in table.models]
        found = chat_twins(yours, [name for table in self.catalog.tables for name in table.models])
        stated = set(map(plain, self.aliases))
        return {name: found[name] for name in sorted(found) if plain(name) not in stated}

    def _join(self, *, keep_repeats: bool) -> JoinedTable:
        return join_tables(
            self.user_tables,
            _with_short_names(self.catalog, self.short_names),
            protocol=self.options.protocol,
            aliases=self.aliases,
            keep_repeats=keep_repeats,
        )

    def _arranged(self, table: ScoreTable) -> ScoreTable:
        lower = dict.fromkeys(find_all(table, self.options.higher_is_better), False)
        lower |= dict.fromkeys(find_all(table, self.options.lower_is_better), True)
        columns = tuple(
            replace(column, lower_is_better=lower[i], direction_known=True)
            if i in lower
            else column
            for i, column in enumerate(table.columns)
        )
        require_directions(columns, ", or give it to --lower-is-better or --higher-is-better")
        order = sorted(range(len(columns)), key=lambda i: (columns[i].name, columns[i].source))
        return replace(table, columns=columns).select(order)


def read_inputs(tables: UserTables, options: CatalogOptions) -> ScoreInputs:
    """Read the user's tables and aliases, with no catalog yet."""
    is_one = isinstance(tables, str | os.PathLike | ScoreTable | DataFrameLike)
    given: list[Any] = [tables] if is_one else list(cast(Any, tables) or ())
    if options.is_changed("data"):
        given.append(options.data)
    read = [table if isinstance(table, ScoreTable) else _read(table, options) for table in given]
    paths = [os.fspath(table) for table in given if isinstance(table, str | os.PathLike)]
    aliases = {} if options.aliases is None else options.aliases
    if not isinstance(aliases, Mapping):
        aliases = read_aliases(aliases)
    files = paths if len(paths) == len(read) else None
    return ScoreInputs(options, read, files, Catalog("none"), aliases)


def _read(source: TableSource, options: CatalogOptions) -> ScoreTable:
    # The benchmarks whose directions are given may be another table's, so read without them first.
    reading = options.part(ReadOptions, lower_is_better=(), higher_is_better=())
    table = read_scores(source, options=reading)
    lower, higher = (
        [name for name in _split(names, table) if table.find(name) is not None]
        for names in (options.lower_is_better, options.higher_is_better)
    )
    # The reader's notes and upstream's best scores depend on them. A pipe cannot be read again.
    if (lower or higher) and (isinstance(source, DataFrameLike) or as_path(source).is_file()):
        return read_scores(source, options=reading, lower_is_better=lower, higher_is_better=higher)
    return table


def find_all(table: ScoreTable, names: Sequence[str]) -> list[int]:
    """Find the columns of the benchmarks that an option names."""
    return list(dict.fromkeys(map(table.index, _split(names, table))))


def _split(names: Sequence[str], table: ScoreTable) -> Iterator[str]:
    """Split names at their commas, except at those within a benchmark's name."""
    known = set(table.benchmarks)
    for text in names:
        parts = text.split(",")
        while parts:
            stops = range(len(parts), 1, -1)
            stop = next((i for i in stops if ",".join(parts[:i]).strip() in known), 1)
            if name := ",".join(parts[:stop]).strip():
                yield name
            del parts[:stop]


def join_tables(
    tables: Sequence[ScoreTable],
    catalog: Catalog | None = None,
    *,
    protocol: ProtocolName = "corrected",
    aliases: Mapping[str, str] | None = None,
    keep_repeats: bool = False,
) -> JoinedTable:
    """Join the user's `tables`, which may be none, to each other and to a catalog."""
    catalog = catalog or Catalog("none")
    upstream = protocol == "upstream"
    if upstream:
        catalog = catalog.as_published()
    sources = [*tables, *catalog.tables]
    if not sources:
        raise SteelyardError("There is neither a table nor a catalog.")
    keys, notes = _keys(sources, aliases or {}, catalog.upstream_key if upstream else None)
    spellings = _spellings(sources, keys)
    first_spellings = _distinct([names[0] for names in spellings.values()])
    models = dict(zip(spellings, first_spellings, strict=True))
    user_notes = [*chain(*notes[: len(tables)]), *_unused(aliases or {}, sources)]
    stacked = replace(_stack(sources, keys, models, upstream), notes=tuple(user_notes))
    repeats = {} if keep_repeats else find_repeats(stacked, catalog.members)
    joined, dropped = _without(stacked, repeats)
    merged = {models[key]: names for key, names in spellings.items() if len(names) > 1}
    return JoinedTable(joined, tuple(models), merged, dropped, tuple(chain(*notes[len(tables) :])))


def _with_short_names(catalog: Catalog, meant: Mapping[str, Sequence[str]]) -> Catalog:
    """Give each short name one row in the catalog, with the mean of the models that it means."""
    short = {name: new for new, names in meant.items() for name in names}

    def renamed(table: ScoreTable) -> ScoreTable:
        if short.keys().isdisjoint(table.models):
            return table
        models, rows = numbered(short.get(name, name) for name in table.models)
        entries = ScoreEntries.of_table(table, rows)
        return replace(gather(models, table.columns, entries, "", means=True), notes=table.notes)

    return replace(catalog, tables=tuple(map(renamed, catalog.tables)))


def _keys(
    tables: Sequence[ScoreTable],
    aliases: Mapping[str, str],
    upstream_key: Callable[[str], str] | None,
) -> tuple[list[list[str]], list[list[str]]]:
    """Give, for each table, its models' keys and its notes."""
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
    table: ScoreTable, key_of: Mapping[str, str], identity: Callable[[str], str], upstream: bool
) -> tuple[list[str], list[str]]:
    """Key one table's models. Two spellings with different scores are two models.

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
