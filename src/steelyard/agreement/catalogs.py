"""Load the catalogs: published tables of scores that a benchmark can be tested against.

Their files are pinned by checksum. Only `recent` ever changes, by the tables that a user adds.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import chain
from pathlib import Path

from steelyard.agreement import published
from steelyard.agreement.additions import AddedTable, added_tables, merge
from steelyard.agreement.names import july_model_key, november_model_key, parse
from steelyard.agreement.results import SourceRecord
from steelyard.agreement.short_names import lineage, same_runs
from steelyard.agreement.tables.table import ScoreTable
from steelyard.core.downloads import Dataset, WebFile, fetch_all
from steelyard.core.errors import choose

_PINS = json.loads((Path(__file__).parent / "pins.json").read_bytes())
_MANY_UNDATED = 0.25


def _files(*folders: str) -> list[WebFile]:
    return [
        WebFile(f"agreement/{folder}/{name}", _PINS[folder]["address"] + name, sha256)
        for folder in folders
        for name, sha256 in sorted(_PINS[folder]["sha256"].items())
    ]


def _source(name: str, day: str, licence: str, credit: str) -> SourceRecord:
    return {"name": name, "date": day, "licence": licence, "credit": credit, "added": False}


def _benchbench(day: str) -> tuple[SourceRecord]:
    return (_source("benchbench", day, "Apache-2.0", "BenchBench (Perlitz et al., 2024)"),)


_LIVEBENCH = _source("livebench", "2026-07-01", "CC BY-SA 4.0", "LiveBench (White et al., 2024)")
_EPOCH = _source("epoch", "2025-11-17", "MIT", "Epoch AI's benchmark-stitching data")
_ARENA = _source(
    "lmarena", "2025-02-27", "MIT", "LMArena (Chiang et al., 2024), from nakasyou/lmarena-history"
)
RECENT_SOURCES = (_LIVEBENCH, _EPOCH, _ARENA)
*_EPOCH_SCORES, _EPOCH_RELEASES = _files("epoch-2025-12")

FILES = {
    "2024-11": _files("catalog-2024-11", "meta"),
    "recent": [*_files("livebench-2026", "lmarena-2025-05"), _EPOCH_RELEASES, *_EPOCH_SCORES],
    "2024-07": _files("catalog-2024-07"),
    "holistic": _files("holistic"),
    "epoch": _EPOCH_SCORES,
    "livebench": _files("livebench-2026"),
}
CANDIDATES = ("2024-11", "recent")
"""The catalogs that a table is matched to. The others hold older or partial copies of these."""


@dataclass(frozen=True)
class Catalog:
    """Published scores of models on benchmarks, from several sources."""

    name: str
    tables: tuple[ScoreTable, ...] = ()
    """One table for each source. Several may hold a benchmark, and models are not matched yet."""
    members: tuple[str, ...] = ()
    """The benchmarks of BenchBench's own aggregate; empty where it defines none."""
    min_members: int | None = None
    """How many of those members must score a model, in BenchBench's aggregate."""
    upstream_key: Callable[[str], str] = november_model_key
    """How BenchBench matches models' names in this catalog."""
    credit: str = ""
    sources: tuple[SourceRecord, ...] = ()
    spans_years: bool = False
    """Whether its sources score different generations of models, and meet in only a few."""
    released: Mapping[str, date] = field(default_factory=dict)
    """The first day on which each model is known to have existed. A few models have none."""

    def as_published(self) -> "Catalog":
        """Give the catalog as BenchBench reads it: no lvbench, and AirBench not reversed."""
        tables = tuple(
            replace(table, columns=tuple(replace(c, lower_is_better=False) for c in table.columns))
            for table in self.tables
            if not table.columns[0].source.startswith("lvbench")
        )
        return replace(self, tables=tables)


_HOLISTIC = (
    *("agieval", "alpacaeval2_lc", "alpacav1", "alpacav2", "arc_c", "arena_elo", "arena_hard"),
    *("bbh", "eq_benchv2", "gpt4all", "hugging_6", "llmonitor", "magi", "mixeval", "mmlu"),
    *("mmlu_pro", "mt_bench", "olmes_average"),
)
# BenchBench's list names two more, which its catalog does not hold.
_NOVEMBER = (
    *("AlphacaEval v2lc", "Helm Classic", "Helm Lite", "HF OpenLLM v2", "LMSys Arena"),
    "OpenCompass Academic",
)
_KNOWN = {
    catalog.name: replace(
        catalog, credit="; ".join("{credit}, {licence}".format_map(s) for s in catalog.sources)
    )
    for catalog in (
        Catalog("2024-11", (), _NOVEMBER, 2, sources=_benchbench("2024-11-26")),
        Catalog("recent", sources=RECENT_SOURCES, spans_years=True),
        Catalog("2024-07", (), _HOLISTIC, 5, july_model_key, sources=_benchbench("2024-07-25")),
        Catalog(
            "holistic",
            (),
            (*_HOLISTIC, "biggen_mwr"),
            5,
            july_model_key,
            sources=_benchbench("2024-07-08"),
        ),
        Catalog("epoch", sources=(_EPOCH,)),
        Catalog("livebench", sources=(_LIVEBENCH,)),
    )
}
_READERS: dict[str, Callable[[Sequence[Path]], list[ScoreTable]]] = {
    "2024-11": published.read_november,
    "2024-07": published.read_july,
    "holistic": lambda paths: published.read_july(paths[1:], are_sub_scores=False),
    "epoch": published.read_epoch,
    "livebench": published.read_livebench,
}
CATALOGS = (*_KNOWN, "none")
DATASETS = {f"catalog-{name}": Dataset(FILES[name], _KNOWN[name].credit) for name in _KNOWN}
_ALIASES = {
    **{f"{prefix}-{name}": name for prefix in ("catalog", "benchbench") for name in _KNOWN},
    "november": "2024-11",
    "july": "2024-07",
    "epoch-2025-12": "epoch",
    "livebench-2026": "livebench",
}


def load_catalog(name: str) -> Catalog:
    """Load a catalog, and download it on first use. `none` is empty and needs no network."""
    name = choose("catalog", name, CATALOGS, _ALIASES)
    if name == "none":
        return Catalog(name)
    if name == "recent":
        return recent_catalog(added_tables())
    return replace(_KNOWN[name], tables=tuple(_READERS[name](_fetch(name))))


def _fetch(name: str) -> list[Path]:
    return fetch_all(FILES[name], "test your columns against each other with --catalog none")


def recent_catalog(added: Sequence[AddedTable], *, keep_older: bool = False) -> Catalog:
    """Join the pinned sources and these tables. `keep_older` keeps superseded editions too."""
    categories, tasks, history, releases, *epoch = _fetch("recent")
    arena, first_rated = published.read_arena(history)
    pinned = [published.read_livebench([categories, tasks]), published.read_epoch(epoch), [arena]]
    editions = [*zip(RECENT_SOURCES, pinned, strict=True), *((a.source, a.tables()) for a in added)]
    names = [list(dict.fromkeys(n for t in tables for n in t.models)) for _, tables in editions]
    same = same_runs(names)
    linked = [
        (source, [replace(t, models=tuple(same.get(n, n) for n in t.models)) for t in tables])
        for source, tables in editions
    ]
    days = first_rated | published.epoch_releases(releases)
    released: dict[str, date] = {}
    for name, day in _release_days(names, [source for source, _ in editions], days).items():
        model = same.get(name, name)
        released[model] = min(day, released.get(model, day))
    every = [table for _, tables in linked for table in tables]
    return replace(
        _KNOWN["recent"],
        tables=tuple(merge(linked) if added and not keep_older else every),
        sources=tuple(source for source, _ in editions),
        released=released,
    )


def _release_days(
    names: Sequence[Sequence[str]], sources: Sequence[SourceRecord], days: Mapping[str, date]
) -> dict[str, date]:
    """Date each source's models by the `days` known, by their names, or by their other runs."""
    found = {name: day for name in chain(*names) if (day := days.get(name) or _day_in(name))}
    first = {lineage(name): found[name] for name in sorted(found, key=found.__getitem__)[::-1]}
    found |= {n: first[lineage(n)] for n in chain(*names) if n not in found and lineage(n) in first}
    for source, models in sorted(zip(sources, names, strict=True), key=lambda one: one[0]["date"]):
        # Many models without a date are newer than the lists of dates. A few are merely obscure.
        undated = [name for name in models if name not in found]
        if len(undated) >= _MANY_UNDATED * len(models):
            found |= dict.fromkeys(undated, date.fromisoformat(source["date"]))
    return found


def _day_in(name: str) -> date | None:
    """Take the middle of the month that a model's name gives. Its day may not exist."""
    model = parse(name)
    return date(int(model.year), int(model.day[:2]), 15) if model.year and model.day else None
