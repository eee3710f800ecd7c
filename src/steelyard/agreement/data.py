"""Read the user's tables, and hold them with a catalog as the input of every command."""

import hashlib
import json
import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from steelyard.agreement import cures
from steelyard.agreement.aliases import alias_targets, read_aliases
from steelyard.agreement.catalogs import Catalog
from steelyard.agreement.correlation import Floats, Mask
from steelyard.agreement.joining import JoinedTable, join_tables
from steelyard.agreement.meanings import Meanings, find_meanings
from steelyard.agreement.names import match_names, plain
from steelyard.agreement.options import CatalogOptions, ReadOptions
from steelyard.agreement.results import BenchmarkRecord, JoinDetails
from steelyard.agreement.short_names import chat_twins
from steelyard.agreement.tables.reading import read_scores, require_directions
from steelyard.agreement.tables.table import ScoreTable, listing
from steelyard.core.errors import warn
from steelyard.core.files import as_path
from steelyard.core.result import Provenance
from steelyard.core.table_formats import DataFrameLike
from steelyard.core.tables import TableSource

UserTable = TableSource | ScoreTable
UserTables = UserTable | Sequence[UserTable] | None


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
    def meanings(self) -> Meanings:
        """What the user's short names stand for in the catalog."""
        if self.options.upstream or not self.catalog.tables:
            return Meanings()
        return find_meanings([t.models for t in self.user_tables], self.catalog, self.aliases)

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
        targets, found = alias_targets(self.aliases), {}
        for model in np.compress(self.your_models, self.table.models).tolist():
            spellings = self.joined.merged.get(model, [model])
            meant = [targets.get(plain(name), name) for name in spellings]
            entries = [full for name in meant for full in self.meanings.entries.get(name, ())]
            entries = entries or [name for name in meant if name in known]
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
                "models, add Instruct or Chat to these names.",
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
        known = [name for table in self.catalog.tables for name in table.models]
        found = ChainMap(*(chat_twins(table.models, known) for table in self.user_tables))
        stated = set(map(plain, self.aliases))
        return {name: found[name] for name in sorted(found) if plain(name) not in stated}

    def _join(self, *, keep_repeats: bool) -> JoinedTable:
        return join_tables(
            self.user_tables,
            self.meanings.applied_to(self.catalog),
            protocol=self.options.protocol,
            aliases=self.aliases,
            same=self.meanings.same,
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
        require_directions(columns, cures.DIRECTION)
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
