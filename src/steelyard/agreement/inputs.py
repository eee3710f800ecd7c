"""The user's tables and a catalog, joined and put in an order that no file's layout can change."""

import hashlib
import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from steelyard.agreement.catalogs import Catalog, Joined, join_tables, load_catalog
from steelyard.agreement.catalogs.joining import with_short_names
from steelyard.agreement.names import full_names, match_names, read_aliases
from steelyard.agreement.names.aliases import alias_targets
from steelyard.agreement.names.spelling import plain
from steelyard.agreement.settings import Settings
from steelyard.agreement.stats.ranks import Flags, Floats
from steelyard.agreement.tables import EXAMPLE, ScoreTable, read_scores
from steelyard.agreement.tables.reading import require_directions
from steelyard.agreement.tables.table import listing
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath, as_path
from steelyard.core.result import Provenance, choose_protocol

DEFAULT_CATALOG = "2024-11"

Tables = StrPath | ScoreTable | Sequence[StrPath | ScoreTable] | None


@dataclass(frozen=True, eq=False)
class Inputs:
    settings: Settings
    own: list[ScoreTable]
    paths: list[str] | None
    """None if a table exists only in memory."""
    catalog: Catalog
    aliases: Mapping[str, str]

    @cached_property
    def short_names(self) -> dict[str, list[str]]:
        """The user's names that are short for a model of the catalog, each with its names there."""
        if self.settings.upstream or not self.own or not self.catalog.tables:
            return {}
        targets = alias_targets(self.aliases)
        written = dict.fromkeys(name for table in self.own for name in table.models)
        names = [targets.get(plain(name), name) for name in written]
        found = full_names(names, [table.models for table in self.catalog.tables])
        # The user's own word on a name is final.
        stated = {*targets, *map(plain, targets.values())}
        return {
            name: longer
            for name, longer in found.items()
            if stated.isdisjoint(map(plain, (name, *longer)))
        }

    @cached_property
    def joined(self) -> Joined:
        return self._join(keep_repeats=False)

    @cached_property
    def table(self) -> ScoreTable:
        """Benchmarks by name and models by key."""
        return self._arranged(self.joined.table)

    @cached_property
    def with_repeats(self) -> ScoreTable:
        """The same models, with every source's copy of a benchmark."""
        return self._arranged(self._join(keep_repeats=True).table)

    @cached_property
    def scores(self) -> Floats:
        """[benchmarks, models], higher for better."""
        return np.ascontiguousarray(self.table.oriented.T)

    @cached_property
    def yours(self) -> Flags:
        return np.array([column.from_user for column in self.table.columns])

    def describe(self, place: int) -> dict[str, Any]:
        column = self.table.columns[place]
        return {
            "name": column.name,
            "source": column.source,
            "tag": column.tag,
            "yours": column.from_user,
            "lower_is_better": column.lower_is_better,
        }

    def record(self) -> dict[str, Any]:
        """All that was inferred, merged or dropped on the way."""
        return {
            "notes": [*self.table.notes, *map(_taken_for, self.short_names.items())],
            "short_names": self.short_names,
            "unmatched": self.joined.unmatched,
            "merged": self.joined.merged,
            "dropped": [asdict(dropped) for dropped in self.joined.dropped],
            "catalog_notes": list(self.joined.catalog_notes),
            "credit": self.catalog.credit,
        }

    def provenance(self, command: str, settings: dict[str, Any], *extra: str) -> Provenance:
        digest = hashlib.sha256(json.dumps([self.joined.keys, self.table.benchmarks]).encode())
        digest.update(np.nan_to_num(self.scores + 0.0, nan=np.inf).tobytes())
        options, repeat = self.settings.options(), None
        if options is not None and self.paths is not None:
            words = [command, *map(shlex.quote, self.paths), *options, *extra]
            repeat = f"steelyard agreement {' '.join(words)}"
        sources = dict.fromkeys(table.columns[0].source for table in self.own)
        return Provenance(
            data=", ".join(self.paths or sources) or "official",
            data_hash=digest.hexdigest(),
            protocol=choose_protocol(self.settings.protocol),
            settings={"catalog": self.catalog.name, **settings},
            seed=self.settings.seed,
            command=repeat,
        )

    def _join(self, *, keep_repeats: bool) -> Joined:
        return join_tables(
            self.own,
            with_short_names(self.catalog, self.short_names),
            protocol=self.settings.protocol,
            aliases=self.aliases,
            keep_repeats=keep_repeats,
        )

    def _arranged(self, table: ScoreTable) -> ScoreTable:
        lower = dict.fromkeys(find_all(table, self.settings.higher_is_better), False)
        lower |= dict.fromkeys(find_all(table, self.settings.lower_is_better), True)
        columns = tuple(
            replace(column, lower_is_better=lower[i], direction_known=True)
            if i in lower
            else column
            for i, column in enumerate(table.columns)
        )
        require_directions(columns, ", or give it to --lower-is-better or --higher-is-better")
        order = sorted(range(len(columns)), key=lambda i: (columns[i].name, columns[i].source))
        return replace(table, columns=columns).select(order)


def _taken_for(short: tuple[str, list[str]]) -> str:
    name, longer = short
    key = match_names([name, *longer])
    models = {key[other]: other for other in longer if key[other] != key[name]}
    how = "the mean of " * (len(models) > 1)
    return f"{quote(name)} was taken for {how}{listing(models.values())}."


def load_inputs(tables: Tables, settings: Settings) -> Inputs:
    given = [tables] if isinstance(tables, str | os.PathLike | ScoreTable) else list(tables or ())
    own = [table if isinstance(table, ScoreTable) else _read(table, settings) for table in given]
    paths = [os.fspath(table) for table in given if not isinstance(table, ScoreTable)]
    aliases, catalog = settings.aliases or {}, settings.catalog
    if not isinstance(aliases, Mapping):
        aliases = read_aliases(aliases)
    if catalog is None:
        # The example's models are made up, so no catalog has them.
        simulated = any(table.columns[0].source == EXAMPLE.name for table in own)
        catalog = "none" if simulated else DEFAULT_CATALOG
    if not isinstance(catalog, Catalog):
        catalog = load_catalog(catalog)
    if not own and not catalog.tables:
        raise SteelyardError("Without a catalog there is nothing to test. Give a table of scores.")
    return Inputs(settings, own, paths if len(paths) == len(own) else None, catalog, aliases)


def _read(path: StrPath, settings: Settings) -> ScoreTable:
    read = partial(
        read_scores,
        path,
        columns=_listed(settings.column),
        model_column=settings.model_column,
        layout=settings.layout,
        sheet=settings.sheet,
        decimal=settings.decimal,
        protocol=settings.protocol,
    )
    table = read()
    # The reader's notes and upstream's best scores depend on the directions, but the names given
    # may be another table's. A pipe cannot be read again.
    lower, higher = (
        [name for name in _split(names, table) if table.find(name) is not None]
        for names in (settings.lower_is_better, settings.higher_is_better)
    )
    if (lower or higher) and as_path(path).is_file():
        return read(lower_is_better=lower, higher_is_better=higher)
    return table


def find_all(table: ScoreTable, names: str | Sequence[str]) -> list[int]:
    return list(dict.fromkeys(map(table.index, _split(names, table))))


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _split(names: str | Sequence[str], table: ScoreTable) -> Iterator[str]:
    """Commas part names, except within a benchmark's own."""
    known = set(table.benchmarks)
    for text in _listed(names):
        parts = text.split(",")
        while parts:
            stops = range(len(parts), 1, -1)
            stop = next((i for i in stops if ",".join(parts[:i]).strip() in known), 1)
            if name := ",".join(parts[:stop]).strip():
                yield name
            del parts[:stop]
