"""Keep the newer tables that a user adds to the catalog `recent`, and merge them with its own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Self

import numpy as np
from platformdirs import user_data_path
from pydantic import BaseModel, FiniteFloat, field_validator

from steelyard.agreement.names import benchmark_key, match_names
from steelyard.agreement.published import epoch_suite
from steelyard.agreement.results import SourceRecord
from steelyard.agreement.tables.table import Column, ScoreTable
from steelyard.core.files import load_record, make_folder, write_atomically

FORMAT = 1
_MAX_MB = 1024

Edition = tuple[SourceRecord, list[ScoreTable]]
"""What one source had published by one day."""


class AddedBenchmark(BaseModel):
    """One benchmark of an added table, with its scores by model."""

    name: str
    tag: str
    lower_is_better: bool
    scores: dict[str, FiniteFloat]


class AddedTable(BaseModel):
    """A table that the user has added, as it is stored."""

    format: int = FORMAT
    source: SourceRecord
    benchmarks: list[AddedBenchmark]

    @field_validator("source")
    @classmethod
    def _check_day(cls, source: SourceRecord) -> SourceRecord:
        date.fromisoformat(source["date"])
        return source

    @classmethod
    def of(cls, source: SourceRecord, tables: Iterable[ScoreTable]) -> Self:
        """Take the benchmarks of these tables, without those that have no score."""
        benchmarks = [
            AddedBenchmark(
                name=column.name,
                tag=column.tag,
                lower_is_better=column.lower_is_better,
                scores={m: s for m, s in zip(table.models, scores, strict=True) if not np.isnan(s)},
            )
            for table in tables
            for column, scores in zip(table.columns, table.scores.T.tolist(), strict=True)
        ]
        return cls(source=source, benchmarks=[one for one in benchmarks if one.scores])

    @property
    def path(self) -> Path:
        """The file that holds it. A source has one table for each day."""
        return folder() / "{name}_{date}.json".format_map(self.source)

    def save(self) -> None:
        """Store the table for every later run."""
        make_folder(folder())
        write_atomically(self.path, self.model_dump_json(indent=1) + "\n")

    def tables(self) -> list[ScoreTable]:
        """Give its scores as a catalog holds them."""
        source, name = self.source["name"], self.path.stem
        models = tuple(dict.fromkeys(model for one in self.benchmarks for model in one.scores))
        columns = tuple(
            # Epoch AI collects many benchmarks. Any other source's columns are its sub-scores.
            Column(
                one.name,
                name,
                one.tag,
                one.lower_is_better,
                suite=epoch_suite(one.name) if source == "epoch" else source,
            )
            for one in self.benchmarks
        )
        scores = [[one.scores.get(model, np.nan) for one in self.benchmarks] for model in models]
        return [ScoreTable(models, columns, np.array(scores))]


def folder() -> Path:
    """Give the folder of added tables. It is not a cache, since they cannot be fetched again."""
    return user_data_path("steelyard") / "catalog"


def added_tables(paths: Sequence[Path] | None = None) -> list[AddedTable]:
    """Read these tables, or every one that the user has added."""
    paths = sorted(folder().glob("*.json")) if paths is None else paths
    return [load_record(AddedTable, p, "added table", FORMAT, limit_mb=_MAX_MB) for p in paths]


def merge(editions: Sequence[Edition]) -> list[ScoreTable]:
    """Give the editions' tables, with one column for each name of a benchmark.

    A source's newest edition of a benchmark has the name. An older one stays, under its date, only
    if it scores models that the newer ones lack: those link the generations.
    """
    key = match_names(name for _, tables in editions for table in tables for name in table.models)
    covered: dict[tuple[str, str], set[str]] = {}
    # A name that two sources use belongs to the first, so that adding a table renames no other's.
    owners = {
        benchmark_key(column.name): source["name"]
        for source, tables in reversed(editions)
        for table in tables
        for column in table.columns
    }
    merged = []
    newest_first = sorted(editions, key=lambda one: (one[0]["date"], one[0]["added"]), reverse=True)
    for source, tables in newest_first:
        for table in tables:
            kept = {}
            for place, column in enumerate(table.columns):
                benchmark = benchmark_key(column.name)
                rows = np.flatnonzero(~np.isnan(table.scores[:, place]))
                models = {key[table.models[row]] for row in rows}
                newer = covered.setdefault((source["name"], benchmark), set())
                if models <= newer:
                    continue
                marks = [source["name"]] * (owners[benchmark] != source["name"])
                marks += [source["date"]] * bool(newer)
                name = f"{column.name} ({', '.join(marks)})"
                kept[place] = replace(column, name=name, aliases=()) if marks else column
                newer |= models
            if kept:
                merged.append(replace(table.select(list(kept)), columns=tuple(kept.values())))
    return merged
