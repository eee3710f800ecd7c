"""Choose what a table is tested against: the catalog, and the members of its aggregate."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from steelyard.agreement import cures
from steelyard.agreement.aggregates import Aggregator
from steelyard.agreement.catalogs import CANDIDATES, Catalog, load_catalog
from steelyard.agreement.correlation import Floats
from steelyard.agreement.data import (
    ScoreInputs,
    UserTables,
    find_all,
    read_inputs,
)
from steelyard.agreement.joining import find_repeats
from steelyard.agreement.names import benchmark_key
from steelyard.agreement.options import (
    DEFAULT_CATALOG,
    MIN_SHARED,
    AggregateKind,
    CatalogOptions,
    MemberOptions,
)
from steelyard.agreement.results import AggregateRanking
from steelyard.agreement.tables.headings import summaries
from steelyard.agreement.tables.reading import EXAMPLE
from steelyard.agreement.tables.table import listing
from steelyard.core.errors import DownloadError, SteelyardError, warn
from steelyard.core.progress import track

SPARSE = 0.5
"""Past this share of empty cells, a win rate says more of a model's rivals than of the model."""
_ROUNDING = 0.051


def load_inputs(tables: UserTables, options: CatalogOptions) -> ScoreInputs:
    """Read the user's tables, and load the catalog that they name or that fits them best."""
    inputs = read_inputs(tables, options)
    asked = options.catalog
    if asked is None:
        if any(table.columns[0].source == EXAMPLE.name for table in inputs.user_tables):
            asked = "none"  # the example's models are made up, so no catalog has them
        else:
            asked = CANDIDATES if inputs.user_tables and not options.upstream else DEFAULT_CATALOG
    if isinstance(asked, tuple | list) and inputs.user_tables and len(asked) > 1:
        return _best_fit(inputs, asked)
    inputs = replace(
        inputs, catalog=_loaded(asked[0] if isinstance(asked, tuple | list) else asked)
    )
    if not inputs.user_tables and not inputs.catalog.tables:
        raise SteelyardError("Without a catalog there is nothing to test. Give a table of scores.")
    return inputs


def _loaded(catalog: Catalog | str) -> Catalog:
    return catalog if isinstance(catalog, Catalog) else load_catalog(catalog)


def _best_fit(inputs: ScoreInputs, catalogs: Sequence[Catalog | str]) -> ScoreInputs:
    """Take the catalog whose aggregate holds most of the user's models, or the first of equals."""
    fits: list[tuple[int, ScoreInputs]] = []
    missing: dict[str, DownloadError] = {}
    unfit = []
    for catalog in catalogs:
        try:
            one = replace(inputs, catalog=_loaded(catalog))
        except DownloadError as error:
            missing[str(catalog)] = error
            continue
        try:
            find_all(one.table, getattr(inputs.options, "only", ()))
            held = build_reference(one, inputs.options.part(MemberOptions)).aggregator.models
        except SteelyardError as error:  # such as an option that names another's benchmark
            unfit.append(error)
        else:
            fits.append((int((held & one.your_models).sum()), one))
    if not fits:
        raise [*unfit, *missing.values()][0]
    # If too few are shared anyway, a catalog with dates can at least say which models to add.
    _, best = max(fits, key=lambda f: (f[0], f[0] < MIN_SHARED and bool(f[1].catalog.released)))
    best.choice.overlaps = {one.catalog.name: shared for shared, one in fits}
    best.choice.warnings = [
        warn(f"The catalog {name} could not be tried, and may fit your models better. {error}")
        for name, error in missing.items()
    ]
    return best


def votes(peers: Sequence[str]) -> Floats:
    """Weigh benchmarks so that those with one `Column.peer` share one vote."""
    sizes = Counter(peers)
    return np.array([1 / sizes[peer] for peer in peers])


@dataclass(frozen=True, eq=False)
class Reference:
    """The aggregate that benchmarks are tested against."""

    inputs: ScoreInputs
    places: list[int]
    """The benchmarks that are its members."""
    aggregator: Aggregator
    kind: AggregateKind
    min_members: int
    notes: list[str]

    @cached_property
    def whole(self) -> Floats:
        """The aggregate [models] of all the members."""
        return self.aggregator.aggregate(self.kind)

    def for_each_benchmark(self, *, progress: bool) -> Floats:
        """Give each benchmark's reference [benchmarks, models]: the aggregate of the others."""
        references = np.tile(self.whole, (len(self.inputs.scores), 1))
        with track("Leaving each member out", len(self._left_out), show=progress) as advance:
            for place, rows in self._left_out.items():
                references[place] = self._without(rows)
                advance(1)
        return references

    def replaced(self) -> list[tuple[str, Floats, Floats]]:
        """Give the peer, scores and reference of each benchmark that one of the user's replaces."""
        columns = self.inputs.table.columns
        places = [i for i in _replacing(self.inputs) if columns[i].from_user]
        return [
            (columns[place].peer, scores, self._without(self._rows(place, {columns[place].peer})))
            for place, scores in zip(places, _member_scores(self.inputs, places), strict=True)
        ]

    def notes_on_copies(self) -> list[str]:
        """Say which of the user's benchmarks are tested without others of the catalog."""
        columns, named = self.inputs.table.columns, defaultdict(list)
        for place, rows in self._left_out.items():
            members = [columns[self.places[row]] for row in rows]
            if columns[place].from_user and not all(one.from_user for one in members):
                sizes = Counter(one.peer for one in members)
                theirs = listing(one.peer if sizes[one.peer] > 1 else one.name for one in members)
                named[theirs].append(columns[place].name)
        return [
            f"The aggregate that tests {listing(yours)} leaves out {theirs}, which may be a copy."
            for theirs, yours in named.items()
        ]

    @cached_property
    def _left_out(self) -> dict[int, tuple[int, ...]]:
        """The members to leave out for each benchmark that is a member, or a copy of one."""
        copies = _copies(self.inputs) if self._leave_together else {}
        found = {
            place: self._rows(place, copies.get(place, {column.peer}))
            for place, column in enumerate(self.inputs.table.columns)
        }
        return {place: rows for place, rows in found.items() if rows}

    @cached_property
    def _leave_together(self) -> bool:
        """Whether sub-scores share a vote. Left in, they would test each other on their twins."""
        peers = {self.inputs.table.columns[place].peer for place in self.places}
        return self.inputs.catalog.spans_years and len(peers) > 1

    def _rows(self, place: int, peers: Collection[str]) -> tuple[int, ...]:
        """Find the members to leave out for a benchmark. Upstream leaves out none."""
        columns = self.inputs.table.columns
        return tuple(
            row
            for row, member in enumerate(() if self.inputs.options.upstream else self.places)
            if (columns[member].peer in peers if self._leave_together else member == place)
        )

    @cached_property
    def _without(self) -> Callable[[tuple[int, ...]], Floats]:
        return cache(lambda rows: self.aggregator.aggregate(self.kind, rows or None))

    def settings(self) -> dict[str, Any]:
        """Give what the options that were left open came to, for the provenance."""
        return {"aggregate": self.kind, "min_members": self.min_members}

    def record(self) -> AggregateRanking:
        """Describe the aggregate for a Result's details."""
        table = self.inputs.table
        best_first = np.argsort(-self.whole, kind="stable")[: (~np.isnan(self.whole)).sum()]
        return {
            "members": [table.benchmarks[place] for place in self.places],
            "empty_share": self.aggregator.empty_share,
            "scores": {table.models[model]: float(self.whole[model]) for model in best_first},
        }


def build_reference(inputs: ScoreInputs, options: MemberOptions) -> Reference:
    """Choose the members, and merge them into one ranking of models."""
    names = inputs.table.benchmarks
    places, notes = _members(inputs, options)
    scores = _member_scores(inputs, places)
    if not options.upstream:
        # A member that orders nobody would only pull its models towards the middle.
        varies = np.fmax.reduce(scores, axis=1) > np.fmin.reduce(scores, axis=1)
        flat = [names[place] for place in np.compress(~varies, places)]
        if flat and (options.members or inputs.yours[np.compress(~varies, places)].any()):
            notes.append(f"Left out of the aggregate, with one score for all: {listing(flat)}.")
        places, scores = np.compress(varies, places).tolist(), scores[varies]
        if not places:
            raise SteelyardError(
                f"There is nothing to build an aggregate from: {listing(flat)} "
                f"{'is' if len(flat) == 1 else 'are'} constant, with one score for every model."
            )
    asked = inputs.catalog.min_members if options.min_members is None else options.min_members
    least = max(1, min(asked or 1, len(places)))
    spans_years = inputs.catalog.spans_years and not options.upstream
    weights = votes([inputs.table.columns[i].peer for i in places]) if spans_years else None
    tie = 0 if options.upstream else 0.5
    aggregator = Aggregator(scores, least, tie, weights, spans_years=spans_years)
    if not aggregator.counted.any():
        raise SteelyardError(
            f"The aggregate is empty: {aggregator.models.sum()} models have scores in {least} of "
            f"its {len(places)} members. {cures.MEMBERS}"
        )
    if idle := [names[place] for place in np.compress(~aggregator.counted, places)]:
        notes.append(f"Members with under two of the aggregate's models: {listing(idle)}.")
    kind = options.aggregate
    if kind == "auto":
        is_sparse = aggregator.empty_share > SPARSE and not options.upstream
        kind = "bradley-terry" if is_sparse or spans_years else "mean-win-rate"
    return Reference(inputs, places, aggregator, kind, least, notes)


def _members(inputs: ScoreInputs, options: MemberOptions) -> tuple[list[int], list[str]]:
    """Find the benchmarks that make the aggregate, with notes on those that were left out."""
    table = inputs.table
    everything = options.members == ("all",) and table.find("all") is None
    if not everything and (places := find_all(table, options.members)):
        return sorted(places), []
    if everything or not inputs.catalog.members:
        known = _replacing(inputs)
        if not inputs.yours.all():
            return [i for i, yours in enumerate(inputs.yours) if not yours or i in known], []
        # A column of averages would bring each benchmark into the aggregate that tests it.
        sums = set() if options.upstream else summaries(table.benchmarks)
        parts = [i for i, name in enumerate(table.benchmarks) if name not in sums]
        if sums and len(parts) > 1:
            return parts, [f"Left out of the aggregate, as summaries: {listing(sorted(sums))}."]
        return list(range(len(table.columns))), []
    found = {name: table.find(name) for name in inputs.catalog.members}
    absent = [name for name, place in found.items() if place is None]
    notes = [f"The catalog lacks the usual members {listing(absent)}."] if absent else []
    return sorted({place for place in found.values() if place is not None}), notes


def _replacing(inputs: ScoreInputs) -> list[int]:
    """Find the benchmarks that a catalog's copy gave way to."""
    return sorted({inputs.table.index(dropped["benchmark"]) for dropped in inputs.joined.dropped})


def _copies(inputs: ScoreInputs) -> dict[int, set[str]]:
    """Name, for each of the user's benchmarks, its own source and the peers that hold a copy of it.

    One name must begin with the words of the other, as `MMLU (5-shot)` does with `mmlu`. A source's
    task can have a name as common as `python`, so there most scores must be the same too.
    """
    table = inputs.table
    full = inputs.with_repeats if inputs.joined.dropped else table
    theirs = {i: column for i, column in enumerate(full.columns) if not column.from_user}
    sizes = Counter(column.peer for column in theirs.values())
    found = {i: {column.source} for i, column in enumerate(table.columns) if column.from_user}
    names = {i: (table.columns[i].keys[0], _beginnings(table.columns[i].name)) for i in found}
    for copy, column in theirs.items():
        keys, beginnings = column.keys, _beginnings(column.name)
        is_task = sizes[column.peer] > 1 and not keys[0].startswith(column.peer)
        for place, (key, starts) in names.items():
            if key in beginnings or not starts.isdisjoint(keys):
                gaps = np.abs(table.scores[:, place] - full.scores[:, copy])
                if not is_task or 2 * (gaps < _ROUNDING).sum() > (~np.isnan(gaps)).sum():
                    found[place].add(column.peer)
    return found


def _beginnings(name: str) -> set[str]:
    """Give the keys of a name's first word, its first two words, and so on."""
    return {benchmark_key(name[: word.end()]) for word in re.finditer(r"[^\W_]+", name)}


def _member_scores(inputs: ScoreInputs, places: list[int]) -> Floats:
    """Take the members' scores. Where a user's column replaces one, the catalog's copy counts."""
    scores = inputs.scores[places]
    if inputs.joined.dropped and inputs.yours[places].any():
        full = inputs.with_repeats
        theirs = full.select([i for i, column in enumerate(full.columns) if not column.from_user])
        repeats = find_repeats(theirs, inputs.catalog.members)
        for row in np.flatnonzero(inputs.yours[places]):
            copy = theirs.find(inputs.table.benchmarks[places[row]])
            if copy is not None:
                scores[row] = theirs.oriented[:, repeats.get(copy, copy)]
    return scores
