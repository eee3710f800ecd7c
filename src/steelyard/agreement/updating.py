"""Run the commands that keep the catalog `recent` up to date: `add`, `remove` and `sources`."""

import datetime
import os
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from steelyard.agreement import additions
from steelyard.agreement.additions import AddedTable, added_tables
from steelyard.agreement.catalogs import FILES, RECENT_SOURCES, recent_catalog
from steelyard.agreement.data import UserTable
from steelyard.agreement.joining import join_tables
from steelyard.agreement.names import benchmark_key
from steelyard.agreement.options import MIN_SHARED, AddOptions, ReadOptions
from steelyard.agreement.published import (
    ARENA,
    epoch_benchmark,
    read_arena_file,
    read_epoch_archive,
)
from steelyard.agreement.results import CatalogSources, SourceRecord, SourcesDetails
from steelyard.agreement.tables.reading import read_scores, require_directions
from steelyard.agreement.tables.table import ScoreTable, listing
from steelyard.core.errors import SteelyardError, count, quote
from steelyard.core.files import as_path
from steelyard.core.options import accepts
from steelyard.core.result import Provenance
from steelyard.core.tables import table_name

_METRIC = re.compile(r"\b(score|accuracy|correct|average|mean|rate|em|elo)\b|%", re.IGNORECASE)
_OTHER_NAMES = {"arena": "lmarena", "chatbotarena": "lmarena", "epochai": "epoch"}


@accepts(AddOptions)
def add(source: str, table: UserTable, *, options: AddOptions) -> CatalogSources:
    """Add a newer table of a source, or the table of a new source, to the catalog `recent`."""
    name = _source_name(source)
    tables = _read(name, table, options.part(ReadOptions))
    file = "a table in memory" if isinstance(table, ScoreTable) else table_name(table).name
    record: SourceRecord = {
        "name": name,
        "date": (options.date or _day_of(file)).isoformat(),
        "licence": options.licence,
        "credit": options.credit or f"Added from {file}",
        "added": True,
    }
    new = AddedTable.of(record, tables)
    if not new.benchmarks:
        raise SteelyardError(f"{file} holds no scores.")
    models = {model for benchmark in new.benchmarks for model in benchmark.scores}
    size = f"{count(len(new.benchmarks), 'benchmark')} and {count(len(models), 'model')}"
    stored = added_tables()
    others = [one for one in stored if one.path != new.path]
    for earlier in (one for one in stored if one.path == new.path):
        new = _together(earlier, new)
    links = _links([*others, new])
    new.save()
    notes = [note for one in tables for note in one.notes]
    notes.append(
        f"Added {size}. {new.path.stem} shares {links[-1]:,} models with the other tables."
    )
    return _listing(notes)


def remove(source: str, *, date: datetime.date | str | None = None) -> CatalogSources:
    """Take the tables that were added to a source, or the one of this `date`, out of `recent`."""
    name = _source_name(source)
    paths = sorted(additions.folder().glob("*.json"))
    # They are not read, so that a damaged one can be removed too.
    gone = [
        path for path in paths if re.fullmatch(rf"{name}_{re.escape(str(date or ''))}.*", path.stem)
    ]
    if not gone:
        known = f"These were added: {listing(path.stem for path in paths)}." if paths else ""
        on = f" on {date}" * bool(date)
        raise SteelyardError(f"No table of {quote(name)}{on} was added. {known}".strip())
    if kept := added_tables([path for path in paths if path not in gone]):
        _links(kept)
    for path in gone:
        path.unlink()
    return _listing([f"Removed {listing(path.stem for path in gone)}."])


def sources() -> CatalogSources:
    """List the sources of the catalog `recent`, with their dates and licences."""
    return _listing([])


def _day_of(file: str) -> datetime.date:
    """Take the day in a file's name, or else today. LiveBench keeps adding to its pinned table."""
    day = re.search(r"(20\d\d)[-_]?(\d\d)[-_]?(\d\d)(?!\d)", file)
    if day and not any(pinned.url.endswith(f"/{file}") for pinned in FILES["livebench"]):
        with suppress(ValueError):
            return datetime.date(*map(int, day.groups()))
    return datetime.date.today()


def _listing(notes: list[str]) -> CatalogSources:
    details: SourcesDetails = {
        "kind": "sources",
        "sources": [*RECENT_SOURCES, *(table.source for table in added_tables())],
        "folder": str(additions.folder()),
        "notes": notes,
    }
    return CatalogSources(
        benchmark="agreement", scores={}, details=details, provenance=Provenance()
    )


def _source_name(written: str) -> str:
    name = re.sub(r"[\s_-]", "", written.casefold())
    if not re.fullmatch("[a-z0-9]{1,40}", name):
        raise SteelyardError(
            f"A source's name has up to 40 letters and digits, and {quote(written)} does not. Name "
            "the source, such as livebench, epoch or lmarena, before the table."
        )
    return _OTHER_NAMES.get(name, name)


def _read(source: str, table: UserTable, options: ReadOptions) -> list[ScoreTable]:
    """Read a file in the source's own layout if it has that, or else as any table of scores."""
    if isinstance(table, str | os.PathLike) and (path := as_path(table)).is_file():
        if source == "epoch" and path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
            return read_epoch_archive(path)
        if source == "lmarena" and (ratings := read_arena_file(path)):
            return [ratings]
    if isinstance(table, ScoreTable):
        return [table]
    name = ARENA if source == "lmarena" else None
    if source == "epoch":
        name, headline = epoch_benchmark(table_name(table))
        if headline and not options.column:
            options = options.replace(column=headline)
    read = read_scores(table, options=options)
    require_directions(read.columns)
    # These sources head a lone column with its metric, such as Accuracy, and not its benchmark.
    is_named = source == "epoch" and not (options.column or _METRIC.search(read.benchmarks[0]))
    if name and len(read.columns) == 1 and not is_named:
        read = replace(read, columns=(replace(read.columns[0], name=name),))
    return [read]


def _together(earlier: AddedTable, new: AddedTable) -> AddedTable:
    """Join two tables of one source and day. No model may lose a score by it."""
    newer = {benchmark_key(one.name): one.scores.keys() for one in new.benchmarks}
    for one in earlier.benchmarks:
        if lost := one.scores.keys() - newer.get(benchmark_key(one.name), one.scores.keys()):
            raise SteelyardError(
                f"The table {earlier.path.stem} already has {quote(one.name)}, with models that "
                f"this one lacks: {listing(sorted(lost), 3)}. Give another --date to keep both, "
                "or remove the first."
            )
    kept = [one for one in earlier.benchmarks if benchmark_key(one.name) not in newer]
    return new.model_copy(update={"benchmarks": [*kept, *new.benchmarks]})


def _links(added: Sequence[AddedTable]) -> list[int]:
    """Count the models by which each added table hangs on the rest, and refuse one that does not.

    Bradley-Terry would put the models of such a table anywhere among the others.
    """
    table = join_tables([], recent_catalog(added, keep_older=True), keep_repeats=True).table
    origins, scored = np.array([c.source for c in table.columns]), ~np.isnan(table.scores)
    waiting = {one.path.stem: scored[:, origins == one.path.stem].any(1) for one in added}
    reached, links = scored[:, ~np.isin(origins, list(waiting))].any(1), {}
    while waiting:
        shared, name = max((int((models & reached).sum()), n) for n, models in waiting.items())
        if shared < MIN_SHARED:
            raise SteelyardError(
                f"The table {name} would share {count(shared, 'model')} with the rest of the "
                f"catalog, and {MIN_SHARED} are needed to put its models on the same scale. Its "
                "names must match as written, with their dates. Nothing was changed."
            )
        links[name] = shared
        reached |= waiting.pop(name)
    return [links[one.path.stem] for one in added]
