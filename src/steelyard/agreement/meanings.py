"""Give each model that a user names by a short name one row in the catalog."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from steelyard.agreement.aliases import alias_targets
from steelyard.agreement.catalogs import Catalog
from steelyard.agreement.names import match_names, parse, plain
from steelyard.agreement.short_names import full_names
from steelyard.agreement.tables.table import ScoreEntries, ScoreTable, gather, numbered


@dataclass(frozen=True)
class Meanings:
    """What the short names in the user's tables stand for."""

    entries: dict[str, list[str]] = field(default_factory=dict)
    """The catalog's names for each short name."""
    same: dict[str, str] = field(default_factory=dict)
    """The row that each short name joins: its only model's, or the first name's for several."""
    rows: dict[str, list[str]] = field(default_factory=dict)
    """The rows that each of the catalog's entries goes into, if it is one of several."""

    def applied_to(self, catalog: Catalog) -> Catalog:
        """Replace the entries that one name stands for with their mean."""
        return replace(catalog, tables=tuple(map(self._with_means, catalog.tables)))

    def _with_means(self, table: ScoreTable) -> ScoreTable:
        if self.rows.keys().isdisjoint(table.models):
            return table
        moves = [
            (i, to) for i, name in enumerate(table.models) for to in self.rows.get(name, [name])
        ]
        models, rows = numbered(to for _, to in moves)
        copies = replace(table, scores=table.scores[[i for i, _ in moves]], errors=None)
        entries = ScoreEntries.of_table(copies, rows)
        return replace(gather(models, table.columns, entries, "", means=True), notes=table.notes)


def find_meanings(
    tables: Sequence[Sequence[str]], catalog: Catalog, aliases: Mapping[str, str]
) -> Meanings:
    """Find what each table's names stand for. Each table has its own habits of naming."""
    targets = alias_targets(aliases)
    found = [_in_catalog(names, catalog, targets) for names in tables]
    tables = [[targets.get(plain(name), name) for name in names] for names in tables]
    if not any(found):
        return Meanings()
    # A name has one row, so where two tables mean different things by it the narrower counts.
    readings = defaultdict(list)
    for names, short in zip(tables, found, strict=True):
        for name in names:
            readings[parse(name)].append(short.get(name, []))
    written = sorted(set(chain(*tables)))
    meant = {n: min(readings[parse(n)], key=lambda one: (len(one), one)) for n in written}
    entries = {name: longer for name, longer in meant.items() if longer}
    key = match_names(chain(written, *entries.values()))
    same, first = {}, dict[frozenset[str], str]()
    for name, longer in entries.items():
        models = frozenset(key[entry] for entry in longer)
        same[name] = first.setdefault(models, name if len(models) > 1 else longer[0])
    # An entry that another table names in full keeps its own row too.
    in_full = {key[name] for name in written if name not in entries}
    in_full |= {model for models in first if len(models) == 1 for model in models}
    rows: dict[str, list[str]] = {}
    for name in (name for models, name in first.items() if len(models) > 1):
        for entry in entries[name]:
            rows.setdefault(entry, [entry] * (key[entry] in in_full)).append(name)
    return Meanings(entries, same, rows)


def _in_catalog(
    written: Sequence[str], catalog: Catalog, targets: Mapping[str, str]
) -> dict[str, list[str]]:
    names = [targets.get(plain(name), name) for name in written]
    found = full_names(names, [table.models for table in catalog.tables], written)
    if added := {"{name}_{date}".format_map(one) for one in catalog.sources if one["added"]}:
        # A short name stays short when an added table writes it too.
        pinned = [table.models for table in catalog.tables if table.columns[0].source not in added]
        for name, longer in full_names(names, pinned, written).items():
            found[name] = sorted({*longer, *found.get(name, ())})
    # An alias of itself, and an entry that an alias names, are taken as they are.
    stated = {*targets, *map(plain, targets.values())}
    return {
        name: longer
        for name, longer in found.items()
        if plain(name) not in targets and stated.isdisjoint(map(plain, longer))
    }
