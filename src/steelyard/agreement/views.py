"""Lay out this benchmark's Results as tables, and choose the charts of their reports."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TypeVar, cast

from steelyard.agreement import charts, cures
from steelyard.agreement.charts import interval, marked
from steelyard.agreement.options import ENOUGH, TIERS
from steelyard.agreement.results import (
    MAX_MAPPED,
    AgreementMatrix,
    BenchmarkRanking,
    BenchmarkRecord,
    CatalogSources,
    CleanedTable,
    JoinDetails,
    PairSquares,
    RankedBenchmark,
    RankingDetails,
    Recommendation,
    RecommendationDetails,
    SourceRecord,
    SuiteDetails,
    UntestedBenchmark,
    kind_of,
    pair_record,
)
from steelyard.agreement.short_names import spelling_hint
from steelyard.agreement.tables.table import listing
from steelyard.agreement.wording import (
    catalog_choice,
    correlation_name,
    headline,
    models_used,
    p_value,
    standings_caption,
    verdict,
    verdict_sentence,
)
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.result import Result, provenance_grid
from steelyard.core.view import Chart, Grid, View

_Block = TypeVar("_Block", bound=Chart | Grid)
_Record = TypeVar("_Record", bound=BenchmarkRecord)

_DATA = {"official": None, "starter": "the simulated example"}
_AGGREGATES = {"mean-win-rate": "mean win rate", "bradley-terry": "Bradley-Terry"}
_NONE = "-"
_SINGLED_OUT = 3
_SQUARE_UP_TO = 8
_MOST_ROWS = 300
_MOST_NAMES = 50
_FATES = {
    "used": "used",
    "untested": "only in benchmarks that were not tested",
    "outside": "known, but outside the aggregate",
    "unknown": "unknown",
}


def view(result: Result) -> View:
    """Lay out the Result of any `agreement` command as tables and charts."""
    match result.typed():
        case BenchmarkRanking() as ranking:
            return _ranking_view(ranking)
        case AgreementMatrix() as matrix:
            return _matrix_view(matrix)
        case Recommendation(details=details):
            return _page(result, "Models to evaluate next", [_recommended_grid(details)], [])
        case CatalogSources(details=listed):
            kept = f"Tables that you add are kept in {listed['folder']}."
            return View("The catalog recent", kept, [sources_grid(listed["sources"])])
        case CleanedTable() as table:
            header, *rows = table.wide_rows()
            caption = f"The first {_MOST_ROWS} of {len(rows):,} models." * (len(rows) > _MOST_ROWS)
            grid = Grid("Scores", header, rows[:_MOST_ROWS], caption)
            notes = Grid("Notes", (), [[line] for line in remarks(table)], numeric=False)
            return View("A table of scores", table.provenance.data or "", [grid], [notes])
    raise SteelyardError("This is not a Result of `steelyard agreement`.")


def _page(result: Result, title: str, summary: list[Grid], figures: list[Chart | Grid]) -> View:
    """Add what every report ends with, and leave out the tables that have no rows."""
    rest = [*figures, *joining_grids(result), provenance_grid(result.provenance)]
    warnings = result.details["warnings"]
    return View(title, _subtitle(result), _filled(summary), _filled(rest), warnings)


def joining_grids(result: Result) -> list[Grid]:
    """Tabulate what could not be tested or matched, and how the tables were read."""
    untested = _untested_grid(result.details.get("untested", ()))
    sources = sources_grid(result.details.get("sources", ()), catalog_choice(result))
    grids = [untested, _unmatched_grid(result.details), _notes_grid(result.details), sources]
    return _filled(grids)


def remarks(result: Result) -> list[str]:
    """Say briefly, for a terminal, what was inferred and what was left out."""
    details = result.details
    lines = list(details["notes"])
    if kind_of(result) is CatalogSources:
        return lines
    if kind_of(result) is CleanedTable:
        models, benchmarks = len(details["models"]), len(details["benchmarks"])
        return [*lines, f"Read {models:,} x {benchmarks:,} (models x benchmarks)."]
    if chosen := catalog_choice(result):
        lines.append(chosen)
    if added := [source for source in details.get("sources", ()) if source["added"]]:
        named = ", ".join("{name} of {date}".format_map(source) for source in added)
        lines.append(f"The catalog includes the tables that you added: {named}.")
    if kind_of(result) is not BenchmarkRanking:  # which has a table of them
        matches = details.get("matches", {}).items()
        lines += [f"{quote(name)} was taken for {_entries(to)}." for name, to in matches if to[1:]]
    if unmatched := details["unmatched"]:
        lines.append(f"In no other table: {listing(unmatched, 5)}.{spelling_hint(unmatched)}")
    if theirs := [row["name"] for row in details.get("untested", ()) if not row["yours"]]:
        lines.append(f"Could not be tested, for reasons that a report gives: {listing(theirs, 3)}.")
    if dropped := [row["benchmark"] for row in details["dropped"]]:
        lines.append(f"Kept from only one of several sources: {listing(dropped, 3)}.")
    return lines


def _filled(blocks: Iterable[_Block]) -> list[_Block]:
    return [block for block in blocks if not isinstance(block, Grid) or block.rows]


def _subtitle(result: Result) -> str:
    source = result.provenance
    settings, parts = source.settings, [_DATA.get(source.data or "", source.data)]
    parts.append(
        "no catalog" if settings["catalog"] == "none" else f"catalog {settings['catalog']}"
    )
    if catalog_choice(result):
        parts[-1] = f"{parts[-1]}, which has most of your models"
    if aggregate := result.details.get("aggregate"):
        parts.append(
            f"{_AGGREGATES[settings['aggregate']]} aggregate of {len(aggregate['members'])} "
            f"benchmarks and {len(aggregate['scores']):,} models"
        )
    if (k := settings.get("k")) == 0:
        parts.append("all shared models")
    elif k:
        strategy = settings["strategy"]
        is_mean = strategy in ("random", "adjacent")
        parts.append(f"{k} {strategy} models" if is_mean else f"the {strategy} {k}")
    return " · ".join(filter(None, [*parts, f"{source.protocol} protocol"]))


def _ranking_view(result: BenchmarkRanking) -> View:
    details, correlation = result.details, correlation_name(result)
    rows, peers = _unmarked_if_all_yours(details["benchmarks"]), details["peers"]
    yours = [row for row in rows if row["yours"]]
    everyone = standings_grid("All benchmarks", rows, correlation, standings_caption(result))
    said = [verdict_sentence(result, row) for row in yours[:_SINGLED_OUT]]
    said.append(models_used(details))
    summary = [
        standings_grid("Your benchmarks", yours, correlation, " ".join(filter(None, said))),
        your_models_grid(details),
        disagreements_grid(sorted(yours or rows, key=_value)[: _SINGLED_OUT if yours else 1]),
        _suite_grid(details),
    ]
    choices = sorted(rows, key=lambda row: (not row["yours"], row["value"]))
    figures: list[Chart | Grid] = [
        charts.histogram(rows, choices, peers, correlation),
        charts.scatter([row for row in choices if "ranks" in row]),
        charts.forest(rows, peers, correlation),
    ]
    if analyses := details.get("analyses"):
        squares = _unmarked_squares(analyses["matrix"])
        figures += charts.heat_maps(squares, range(len(squares["benchmarks"])), correlation)
        figures += charts.analysis_charts(analyses)
    title = headline(yours[0]) if len(yours) == 1 else "Benchmark agreement"
    figures += [_subsets_grid(rows), _origins_grid(rows)]
    page = _page(result, title, summary if yours else [everyone, *summary], figures)
    # A terminal shows the end of a long output, and a report its beginning.
    return replace(page, background=[everyone] if yours else ())


def _value(row: RankedBenchmark) -> float:
    return row["value"]


def your_models_grid(details: RankingDetails) -> Grid:
    """Tabulate what became of each of the user's models."""
    groups, matches = details.get("your_models", {}), details.get("matches", {})

    def as_what(name: str) -> str:
        if near := details["unmatched"].get(name):
            return f"perhaps {' or '.join(near)}"
        is_base = name in details.get("chat_twins", ())
        return _entries(matches.get(name, ())) + ", the base model" * is_base

    lines = [
        [name, _FATES[fate], as_what(name)]
        for fate, names in groups.items()
        if fate != "used" or matches  # with no catalog, a used model is simply itself
        for name in names[:_MOST_NAMES]
    ]
    caption = ""
    if groups.get("outside"):
        caption += " The aggregate holds only models that enough of its members score."
    if any(entries[1:] for entries in matches.values()):
        caption += " A mean is taken on each benchmark, over the entries that it scores."
    if any(names[_MOST_NAMES:] for names in groups.values()):
        caption += f" Up to {_MOST_NAMES} of each kind are named here, and all in the JSON."
    header = ["Your model", "Was", "In the catalog"]
    return Grid("Your models", header, lines, caption.strip(), numeric=False)


def _entries(names: Sequence[str]) -> str:
    return "the mean of " * (len(names) > 1) + ", ".join(names)


def sources_grid(sources: Sequence[SourceRecord], caption: str = "") -> Grid:
    """Tabulate a catalog's sources, with their dates and licences."""
    lines = [
        [one["name"] + " (added)" * one["added"], one["date"], one["licence"], one["credit"]]
        for one in sources
    ]
    header = ["Source", "Date", "Licence", "Credit"]
    return Grid("The catalog's sources", header, lines, caption, numeric=False)


def _matrix_view(result: AgreementMatrix) -> View:
    details, correlation = result.details, correlation_name(result)
    shown, pairs = _unmarked_squares(details), _pairs_grid(details, correlation)
    if len(details["benchmarks"]) <= _SQUARE_UP_TO:
        summary, below = [_square_grid(details, correlation), pairs], []
    else:
        summary, below = [_neighbours_grid(shown, correlation)], [pairs]
    known = [[value for value in row if value is not None] for row in details["value"]]
    tested = [i for i, values in enumerate(known) if values]
    tested.sort(key=lambda i: (not details["benchmarks"][i]["yours"], -len(known[i])))
    order = sorted(tested[:MAX_MAPPED], key=lambda i: -fmean(known[i]))
    figures: list[Chart | Grid] = [*charts.heat_maps(shown, order, correlation), *below]
    title = "Agreement of every pair of benchmarks"
    return _page(result, title, [*summary, _suite_grid(details)], figures)


def _unmarked_if_all_yours(rows: list[_Record]) -> list[_Record]:
    """Drop the mark on the user's benchmarks where every row would have it."""
    if not all(row["yours"] for row in rows):
        return rows
    return cast(list[_Record], [{**row, "yours": False} for row in rows])


def _unmarked_squares(squares: PairSquares) -> PairSquares:
    return {**squares, "benchmarks": _unmarked_if_all_yours(squares["benchmarks"])}


def standings_grid(
    title: str, rows: Sequence[RankedBenchmark], correlation: str, caption: str = ""
) -> Grid:
    """Tabulate benchmarks' correlations, z-scores and verdicts."""
    lines = [
        [
            marked(row),
            str(row.get("rank", _NONE)),
            interval(row),
            _NONE if row["z"] is None else f"{row['z']:+z.2f}",
            verdict(row),
            f"{row.get('models', row['shared']):,}",
            p_value(row["p"]),
        ]
        for row in rows
    ]
    header = ["Benchmark", "Rank", correlation, "z", "Verdict", "Models", "p"]
    yours = [i for i, row in enumerate(rows) if row["yours"]]
    return Grid(title, header, lines, caption, marked=yours if len(yours) < len(rows) else ())


def disagreements_grid(rows: Sequence[RankedBenchmark]) -> Grid:
    """Tabulate the models that these benchmarks and the aggregate rank most differently."""
    lines = [
        [
            far["model"],
            row["name"],
            f"{far['score']:g}",
            f"{far['rank']:g} of {row['shared']}",
            f"{far['aggregate_rank']:g} of {row['shared']}",
        ]
        for row in rows
        for far in row["disagreements"]
    ]
    header = ["Model", "Benchmark", "Score", "Its rank", "Aggregate's"]
    caption = "The models whose two ranks differ most, among those shared. 1 is best."
    return Grid("Largest disagreements", header, lines, caption)


def _suite_grid(details: SuiteDetails) -> Grid:
    lines, captions = [], []
    if found := details["diversity"]:
        name = f"Diversity of {found['benchmarks']} benchmarks"
        lines.append([name, interval(found), f"{found['models']:,}"])
        captions.append("Diversity is 0 if they all rank alike, and near 1 if they are unrelated.")
    for name, found in details["separability"].items():
        lines.append([f"Separability of {name}", interval(found), f"{found['models']:,}"])
    if details["separability"]:
        captions.append("Separability is the share of model pairs whose 95% intervals lie apart.")
    return Grid("The suite itself", ["Measure", "Value", "Models"], lines, " ".join(captions))


def _subsets_grid(rows: Sequence[RankedBenchmark]) -> Grid:
    lines = [
        [
            marked(row),
            f"{row['subset_sd']:.2f}",
            "exact" if row["sampling_error"] is None else f"{row['sampling_error']:.4f}",
        ]
        for row in rows
        if row["subset_sd"] is not None
    ]
    caption = "How far one subset strays from the mean reported, and the error of that mean."
    header = ["Benchmark", "Standard deviation", "Sampling error"]
    return Grid("Subsets of models", header, lines, caption)


def _origins_grid(rows: Sequence[RankedBenchmark]) -> Grid:
    lines = [
        [
            marked(row),
            row["source"],
            "lower" if row["lower_is_better"] else "higher",
            "yes" * row["member"],
        ]
        for row in rows
    ]
    return Grid("Sources", ["Benchmark", "Source", "Better", "Member"], lines, numeric=False)


def _untested_grid(rows: Sequence[UntestedBenchmark]) -> Grid:
    lines = [[marked(row), f"It {row['reason']}.", ", ".join(row["add"])] for row in rows]
    return Grid("Not tested", ["Benchmark", "Why", "Models to add"], lines, numeric=False)


def _unmatched_grid(details: JoinDetails) -> Grid:
    names = list(details["unmatched"].items())
    lines = [[name, ", ".join(near) or _NONE] for name, near in names[:_MOST_ROWS]]
    caption = f"These are in no other table.{cures.ALIAS_FILE}"
    if names[_MOST_ROWS:]:
        caption += f" The JSON lists all {len(names):,}."
    header = ["Your model", "Similar names"]
    return Grid("Unmatched models", header, lines, caption, numeric=False)


def _notes_grid(details: JoinDetails) -> Grid:
    lines = [["Note", note] for note in details["notes"]]
    lines += [
        ["Repeated", "{benchmark} is from {kept_source}, not {source}.".format_map(dropped)]
        for dropped in details["dropped"]
    ]
    if merged := len(details["merged"]):
        text = f"{merged:,} models have several spellings. The JSON lists them under merged."
        lines.append(["Matched", text])
    if said := len(details["catalog_notes"]):
        lines.append(["Catalog", f"The JSON has {said:,} notes on it under catalog_notes."])
    if details["credit"] and not details.get("sources"):
        lines.append(["Credit", details["credit"]])
    return Grid("How the tables were read", (), lines, numeric=False)


def _square_grid(details: PairSquares, correlation: str) -> Grid:
    benchmarks = details["benchmarks"]
    lines = [
        [f"{i + 1} {row['name']}", *(_NONE if v is None else f"{v:z.2f}" for v in values)]
        for i, (row, values) in enumerate(zip(benchmarks, details["value"], strict=True))
    ]
    return Grid("All against all", [correlation, *map(str, range(1, len(lines) + 1))], lines)


def _neighbours_grid(details: PairSquares, correlation: str) -> Grid:
    benchmarks, lines = details["benchmarks"], []
    for row, values, low in zip(benchmarks, details["value"], details["low"], strict=True):
        others = {j: value for j, value in enumerate(values) if value is not None}
        if others:
            j = max(others, key=lambda j: others[j] if (end := low[j]) is None else end)
            mean = fmean(others.values())
            line = [marked(row), f"{mean:z.2f}", str(len(others)), benchmarks[j]["name"]]
            lines.append((not row["yours"], -mean, [*line, f"{values[j]:z.2f}"]))
    caption = (
        f"{correlation} with the others, each on the models that they share. The closest is the "
        "one whose 95% interval has the highest lower end."
    )
    header = ["Benchmark", "Mean", "Pairs", "Closest", "With it"]
    return Grid("Each benchmark", header, [line for *_, line in sorted(lines)], caption)


def _pairs_grid(details: PairSquares, correlation: str) -> Grid:
    """Tabulate the pairs that hold one of the user's benchmarks, strongest first."""
    benchmarks, found = details["benchmarks"], []
    for i, first in enumerate(benchmarks):
        for j, second in enumerate(benchmarks if first["yours"] else ()):
            if details["value"][i][j] is not None and (i < j or not second["yours"]):
                cell = pair_record(details, i, j)
                found.append((f"{first['name']} vs {second['name']}", cell))
    found.sort(key=lambda pair: -pair[1]["value"])
    lines = [
        [name, interval(cell), f"{cell['shared']:,}", p_value(cell["p"])]
        for name, cell in found[:_MOST_ROWS]
    ]
    caption = "In brackets: 95% intervals over the models. p is not adjusted for many pairs."
    if found[_MOST_ROWS:]:
        caption += f" The JSON has all {len(found):,}."
    return Grid("Your pairs", ["Pair", correlation, "Models", "p"], lines, caption)


def _recommended_grid(details: RecommendationDetails) -> Grid:
    lines = [
        [
            row["name"],
            str(row["benchmarks"]),
            str(row["tier"] or _NONE),
            str(row["references_reached"]),
        ]
        for row in details["models"]
    ]
    caption = (
        f"Evaluate them in this order. Tier 1 is the best of {TIERS} in the aggregate. Within "
        f"reach: the references, of {details['references']}, that then share {ENOUGH} models or "
        f"more with you ({details['references_reached']} do now)."
    )
    return Grid("Models", ["Model", "Benchmarks", "Tier", "Within reach"], lines, caption)
