"""Load the catalogs: published tables of scores that a benchmark can be tested against.

Their files are pinned by checksum in `downloads`, so nothing about their layout is inferred.
"""

import csv
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from steelyard.agreement.names import july_model_key, november_model_key, scenario_key
from steelyard.agreement.tables.table import Column, ScoreEntries, ScoreTable, gather, numbered
from steelyard.core.downloads import Dataset, WebFile, fetch_all
from steelyard.core.errors import choose

_PINS = json.loads((Path(__file__).parent / "pins.json").read_bytes())
_BENCHBENCH = "BenchBench (Perlitz et al., 2024), Apache-2.0 licence"


def _files(*folders: str) -> list[WebFile]:
    return [
        WebFile(f"agreement/{folder}/{name}", _PINS[folder]["address"] + name, sha256)
        for folder in folders
        for name, sha256 in sorted(_PINS[folder]["sha256"].items())
    ]


FILES = {
    "2024-11": _files("catalog-2024-11", "meta"),
    "2024-07": _files("catalog-2024-07"),
    "holistic": _files("holistic"),
    "epoch": _files("epoch-2025-12"),
    "livebench": _files("livebench-2026"),
}
CREDITS = {
    "2024-11": _BENCHBENCH,
    "2024-07": _BENCHBENCH,
    "holistic": _BENCHBENCH,
    "epoch": "Epoch AI's benchmark-stitching data, MIT licence",
    "livebench": "LiveBench (White et al., 2024), CC BY-SA 4.0",
}
DATASETS = {f"catalog-{name}": Dataset(files, CREDITS[name]) for name, files in FILES.items()}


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

    def as_published(self) -> "Catalog":
        """Give the catalog as BenchBench reads it: no lvbench, and AirBench not reversed."""
        tables = tuple(
            replace(table, columns=tuple(replace(c, lower_is_better=False) for c in table.columns))
            for table in self.tables
            if not table.columns[0].source.startswith("lvbench")
        )
        return replace(self, tables=tables)


_JULY_LABELS = {
    "arena_elo": "LMSys Arena",
    "alpacav1": "AlpacaEval V1",
    "alpacav2": "AlpacaEval V2",
    "alpacaeval2_lc": "AlpacaEval V2 Length Adjusted",
    "hugging_6": "HF OpenLLM V1",
}
# Every other file of Epoch's calls its headline column `Score`.
_EPOCH_HEADLINES = {
    "aider_polyglot": "Percent correct",
    "arc_ai2": "Challenge score",
    "balrog": "Average progress",
    "bbh": "Average",
    "cadeval": "Overall pass (%)",
    "cybench": "Unguided % Solved",
    "deepresearch": "Average score",
    "factorio_learning_environment": "Lab Success %",
    "fictionlivebench": "16k token score",
    "geobench": "ACW Country %",
    "gsm8k": "EM",
    "gso_bench": "Score OPT@1",
    "hellaswag": "Overall accuracy",
    "lech_mazur_writing": "Mean score",
    "livebench": "Global average",
    "mcbench": "ELO",
    "metr": "Time horizon",
    "mmlu": "EM",
    "openbookqa": "Accuracy",
    "osuniverse": "Weighted Score",
    "simple_bench": "Score (AVG@5)",
    "terminal_bench": "Accuracy mean",
    "the_agent_company": "% Resolved",
    "triviaqa": "EM",
    "videomme": "Overall (no subtitles)",
    "vpct": "Correct",
    "weirdml": "Accuracy",
    "winogrande": "Accuracy",
}

_ScoreRow = tuple[str, str, str]  # model, benchmark, score


def _read_november(paths: Sequence[Path]) -> list[ScoreTable]:
    *tables, labels_file = paths
    labels = json.loads(labels_file.read_bytes())

    def column(name: str, path: Path) -> Column:
        key = scenario_key(name)
        if key == "average":  # of which benchmark, only the file's name says
            key = f"{path.stem.partition('_')[0]}_average"
        tag, refusals = path.stem.rpartition("_")[2], path.name.startswith("helm_airbench")
        return Column(labels.get(key, key), path.name, tag, refusals, aliases=(key,))

    read = [(path, _wide(path)) for path in tables]
    return [
        _table(scores, {name: column(name, path) for name in names}, path.name)
        for path, (names, scores) in read
    ]


def _read_july(paths: Sequence[Path]) -> list[ScoreTable]:
    sources: dict[str, list[dict[str, str]]] = {}
    for path in paths:
        for row in _records(path):
            sources.setdefault(row["source"], []).append(row)

    def column(name: str, source: str, tag: str) -> Column:
        key = scenario_key(name)
        return Column(key, source, tag, aliases=(_JULY_LABELS.get(key, key),))

    tables = []
    for source, rows in sorted(sources.items()):
        tags = {row["scenario"]: row.get("tag", "holistic") for row in rows}
        scores = [(row["model"], row["scenario"], row["score"]) for row in rows]
        tables.append(
            _table(scores, {n: column(n, source, tag) for n, tag in tags.items()}, source)
        )
    return tables


def _read_epoch(paths: Sequence[Path]) -> list[ScoreTable]:
    tables = []
    for path in paths:
        if path.name == "benchmarks_runs.csv":
            headline = "Best score (across scorers)"
            scores = [(row["model"], row["task"], row[headline]) for row in _records(path)]
        else:
            name = path.stem.removeprefix("external_benchmark_")
            headline = _EPOCH_HEADLINES.get(name, "Score")
            scores = [(row["Model version"], name, row[headline]) for row in _records(path)]
        # Each of Epoch's own runs is a benchmark in its own right, not a sub-score.
        for name in dict.fromkeys(score[1] for score in scores):
            scored = [score for score in scores if score[1] == name]
            source = f"epoch/{name}"
            tables.append(_table(scored, {name: Column(name, source)}, source))
    return tables


def _read_livebench(paths: Sequence[Path]) -> list[ScoreTable]:
    categories, path = paths
    tags = {
        task: tag for tag, tasks in json.loads(categories.read_bytes()).items() for task in tasks
    }
    names, scores = _wide(path)
    source = "livebench_2026_01_08"
    return [_table(scores, {name: Column(name, source, tags[name]) for name in names}, source)]


def _records(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def _wide(path: Path) -> tuple[list[str], list[_ScoreRow]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        (_, *names), *rows = csv.reader(file)
    return names, [(row[0], *cell) for row in rows for cell in zip(names, row[1:], strict=False)]


def _table(scores: Sequence[_ScoreRow], columns: Mapping[str, Column], source: str) -> ScoreTable:
    given = [score for score in scores if score[2].strip() not in ("", "-")]
    named = [score for score in given if score[0].strip()]
    nameless = len(given) - len(named)
    notes = [f"{source}: {nameless} scores name no model and were left out."] if nameless else []
    models, rows = numbered(score[0].strip() for score in named)
    place = {name: i for i, name in enumerate(columns)}
    values = np.array([float(score[2].rstrip("%")) for score in named])
    places = np.array([place[score[1]] for score in named])
    entries = ScoreEntries(rows, places, values, np.full(len(values), np.nan))
    return gather(models, list(columns.values()), entries, source, notes)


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
_FileReader = Callable[[Sequence[Path]], list[ScoreTable]]
_KNOWN: list[tuple[Catalog, _FileReader]] = [
    (Catalog("2024-11", members=_NOVEMBER, min_members=2), _read_november),
    (Catalog("2024-07", (), _HOLISTIC, 5, july_model_key), _read_july),
    (Catalog("holistic", (), (*_HOLISTIC, "biggen_mwr"), 5, july_model_key), _read_july),
    (Catalog("epoch"), _read_epoch),
    (Catalog("livebench"), _read_livebench),
]
CATALOGS = (*(catalog.name for catalog, _ in _KNOWN), "none")
_ALIASES = {
    **{f"{prefix}-{name}": name for prefix in ("catalog", "benchbench") for name in CATALOGS[:3]},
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
    catalog, layout = _KNOWN[CATALOGS.index(name)]
    paths = fetch_all(FILES[name], "test your columns against each other with --catalog none")
    if name == "holistic":
        paths = [path for path in paths if path.stem.endswith("20240708")]
    return replace(catalog, tables=tuple(layout(paths)), credit=CREDITS[name])
