"""Read the files of each published source of scores, in the layout that its makers gave them."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path

import numpy as np

from steelyard.agreement.names import benchmark_key, scenario_key
from steelyard.agreement.tables.table import Column, ScoreEntries, ScoreTable, gather, numbered
from steelyard.core.errors import SteelyardError, first_line
from steelyard.core.files import read_bytes

MAX_MB = 256
ARENA = "LMArena"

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

# LiveBench comes in two editions, and OpenCompass has a file for each of its sub-scores.
_IN_SEVERAL_FILES = re.compile(r"livebench|opencompass(?!_academic|_arena)")
_ARENA_NAMES = ("LMSys Arena", "Chatbot Arena", "Arena Elo", "Arena Score", "LMSys")

_ScoreRow = tuple[str, str, str]  # model, benchmark, score


def read_november(paths: Sequence[Path]) -> list[ScoreTable]:
    """Read BenchBench's wide tables. The last file has the benchmarks' labels."""
    *tables, labels_file = paths
    labels = json.loads(labels_file.read_bytes())

    def column(name: str, path: Path) -> Column:
        key = scenario_key(name)
        if key == "average":  # of which benchmark, only the file's name says
            key = f"{path.stem.partition('_')[0]}_average"
        tag, refusals = path.stem.rpartition("_")[2], path.name.startswith("helm_airbench")
        suite = several[0] if (several := _IN_SEVERAL_FILES.match(path.name)) else ""
        return Column(labels.get(key, key), path.name, tag, refusals, (key,), suite=suite)

    read = [(path, _wide(path)) for path in tables]
    return [
        _table(scores, {name: column(name, path) for name in names}, path.name)
        for path, (names, scores) in read
    ]


def read_july(paths: Sequence[Path], *, are_sub_scores: bool = True) -> list[ScoreTable]:
    """Read BenchBench's long tables, in which every row names its source."""
    sources: dict[str, list[dict[str, str]]] = {}
    for path in paths:
        for row in _records(path):
            sources.setdefault(row["source"], []).append(row)

    def column(name: str, source: str, tag: str) -> Column:
        key = scenario_key(name)
        # BLZ is a collection of other people's benchmarks.
        suite = "" if are_sub_scores and not source.startswith("BLZ") else key
        return Column(key, source, tag, aliases=(_JULY_LABELS.get(key, key),), suite=suite)

    tables = []
    for source, rows in sorted(sources.items()):
        tags = {row["scenario"]: row.get("tag", "holistic") for row in rows}
        scores = [(row["model"], row["scenario"], row["score"]) for row in rows]
        tables.append(
            _table(scores, {n: column(n, source, tag) for n, tag in tags.items()}, source)
        )
    return tables


def read_epoch(paths: Sequence[Path]) -> list[ScoreTable]:
    """Read Epoch AI's own runs, and its file for each benchmark that others ran."""
    scores = []
    for path in paths:
        if path.name == "benchmarks_runs.csv":
            headline = "Best score (across scorers)"
            scores += [(row["model"], row["task"], row[headline]) for row in _records(path)]
        else:
            name, column = epoch_benchmark(path)
            headline = column or "Score"
            scores += [(row["Model version"], name, row[headline]) for row in _records(path)]
    return _epoch_tables(scores)


def read_epoch_archive(path: Path) -> list[ScoreTable]:
    """Read Epoch AI's `benchmark_data.zip`, whose index says where each benchmark's scores are."""
    with zipfile.ZipFile(path) as archive:
        files = {Path(file.filename).name: file for file in reversed(archive.infolist())}
        if sum(file.file_size for file in archive.infolist()) > MAX_MB << 20:
            raise SteelyardError(f"{path} unpacks to more than the limit of {MAX_MB} MB.")

        def rows(name: str) -> Iterable[dict[str, str]]:
            text = archive.read(files[name]).decode("utf-8-sig")
            return csv.DictReader(io.StringIO(text, newline=""), restval="")

        try:
            return _epoch_tables(
                (row["Model version"], entry["benchmark"], row[entry["score_column"]])
                for entry in rows("benchmark_metadata.csv")
                if entry["source_file"] in files
                for row in rows(entry["source_file"])
            )
        except KeyError as missing:
            raise SteelyardError(f"{path} lacks {missing}, which Epoch AI's archive has.") from None
        except (ValueError, csv.Error, zipfile.BadZipFile) as error:
            raise SteelyardError(f"Cannot read {path}: {first_line(error)}.") from error


def _epoch_tables(scores: Iterable[_ScoreRow]) -> list[ScoreTable]:
    by_name: dict[str, list[_ScoreRow]] = {}
    for score in scores:
        by_name.setdefault(score[1], []).append(score)
    return [
        _table(
            rows, {name: Column(name, f"epoch/{name}", suite=epoch_suite(name))}, f"epoch/{name}"
        )
        for name, rows in by_name.items()
    ]


def epoch_benchmark(file: Path) -> tuple[str, str | None]:
    """Tell from the name of one of Epoch AI's files its benchmark, and the column that counts."""
    name = file.stem.removeprefix("external_benchmark_").removesuffix("_external")
    return name, None if name == file.stem else _EPOCH_HEADLINES.get(name)


def epoch_suite(name: str) -> str:
    """Name the benchmark that one of Epoch AI's belongs to. Most stand alone."""
    key = benchmark_key(name)
    return "frontiermath" if key.startswith("frontiermath") else key


def epoch_releases(path: Path) -> dict[str, date]:
    """Read the day on which each of Epoch AI's models came out."""
    days = {row["id"].strip(): row["Version release date"] for row in _records(path)}
    return {name: date.fromisoformat(day) for name, day in days.items() if day}


def read_arena_file(path: Path) -> ScoreTable | None:
    """Read LMArena's history or its leaderboard in JSON, or give None for any other file."""
    data = read_bytes(path, limit_mb=MAX_MB)
    try:
        if re.match(rb",[^\n]*\n20\d{6},", data):
            return read_arena(path)[0]
        if data.lstrip().startswith(b"{") and b'"full"' in data:
            overall = json.loads(data)["full"].items()
            return _arena_table(
                [(name, ARENA, str(row["rating"])) for name, row in overall], "lmarena"
            )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SteelyardError(f"Cannot read {path} as LMArena's: {first_line(error)}.") from error
    return None


def read_arena(path: Path) -> tuple[ScoreTable, dict[str, date]]:
    """Read LMArena's history: the last day's ratings, and the day when each model first had one.

    Ratings of different days are on different scales, so a model that was retired has none.
    """
    _, cells = _wide(path)
    rated = sorted(cell for cell in cells if float(cell[2] or 0) > 0)  # 0 stands for no rating
    last = rated[-1][0]
    scores = [(model, ARENA, rating) for day, model, rating in rated if day == last]
    first = {model: day for day, model, _ in reversed(rated)}
    days = {model: date.fromisoformat(day) for model, day in first.items()}
    return _arena_table(scores, f"lmarena_{last}"), days


def _arena_table(scores: Sequence[_ScoreRow], source: str) -> ScoreTable:
    column = Column(ARENA, source, aliases=_ARENA_NAMES, suite="lmarena")
    return _table(scores, {ARENA: column}, source)


def read_livebench(paths: Sequence[Path]) -> list[ScoreTable]:
    """Read LiveBench's categories and its table of tasks."""
    categories, path = paths
    tags = {
        task: tag for tag, tasks in json.loads(categories.read_bytes()).items() for task in tasks
    }
    names, scores = _wide(path)
    source = "livebench_2026_01_08"
    columns = {name: Column(name, source, tags[name], suite="livebench") for name in names}
    return [_table(scores, columns, source)]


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
    places = np.array([place[score[1]] for score in named], dtype=np.intp)
    entries = ScoreEntries(rows, places, values, np.full(len(values), np.nan))
    return gather(models, list(columns.values()), entries, source, notes)
