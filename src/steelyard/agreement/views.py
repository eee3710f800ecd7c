"""Which tables and charts each kind of Result gets."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import TypeVar

from steelyard.agreement import charts
from steelyard.agreement.analyses import MAPPED
from steelyard.agreement.charts import Row, analysis_charts, interval, marked
from steelyard.agreement.stats.aggregates import ENOUGH, TIERS
from steelyard.agreement.tables.table import listing
from steelyard.agreement.untested import spelling_hint
from steelyard.core.result import Result, provenance_grid
from steelyard.core.view import Chart, Grid, View

Block = TypeVar("Block", bound=Chart | Grid)

_DATA = {"official": None, "starter": "the simulated example"}
_SINGLED_OUT = 3
CORRELATIONS = {"kendall": "Kendall's tau", "pearson": "Pearson's r", "spearman": "Spearman's rho"}
AGGREGATES = {"mean-win-rate": "mean win rate", "bradley-terry": "Bradley-Terry"}
NONE = "-"
_SQUARE_UP_TO = 8


def view(result: Result) -> View:
    """For the Result of `rank`, `matrix` or `recommend`."""
    details = result.details
    page = {"rank": _rank, "matrix": _matrix, "recommend": _recommend}[details["kind"]]
    title, summary, figures = page(result)
    rest = [
        untested_grid(details.get("untested", ())),
        unmatched_grid(details),
        notes_grid(details),
        provenance_grid(result.provenance),
    ]
    return View(
        title, _subtitle(result), _filled(summary), _filled([*figures, *rest]), details["warnings"]
    )


def remarks(result: Result) -> list[str]:
    """What was inferred and what was left out, in short, for a terminal."""
    details = result.details
    lines = list(details["notes"])
    if unmatched := details["unmatched"]:
        lines.append(f"In no other table: {listing(unmatched, 5)}.{spelling_hint(unmatched)}")
    if theirs := [row["name"] for row in details.get("untested", ()) if not row["yours"]]:
        lines.append(f"Could not be tested, for reasons that a report gives: {listing(theirs, 3)}.")
    if dropped := [row["benchmark"] for row in details["dropped"]]:
        lines.append(f"Kept from only one of several sources: {listing(dropped, 3)}.")
    return lines


def _filled(blocks: Iterable[Block]) -> list[Block]:
    return [block for block in blocks if not isinstance(block, Grid) or block.rows]


def _subtitle(result: Result) -> str:
    source = result.provenance
    settings, parts = source.settings, [_DATA.get(source.data or "", source.data)]
    parts.append(
        "no catalog" if settings["catalog"] == "none" else f"catalog {settings['catalog']}"
    )
    if aggregate := result.details.get("aggregate"):
        parts.append(
            f"{AGGREGATES[settings['aggregate']]} aggregate of {len(aggregate['members'])} "
            f"benchmarks and {len(aggregate['scores']):,} models"
        )
    if "k" in settings:
        parts.append(models_used(settings))
    return " · ".join(filter(None, [*parts, f"{source.protocol} protocol"]))


def _rank(result: Result) -> tuple[str, list[Grid], list[Chart | Grid]]:
    details = result.details
    rows, peers = details["benchmarks"], details["peers"]
    correlation = CORRELATIONS[result.provenance.settings["correlation"]]
    own = [row for row in rows if row["yours"]]
    if len(own) == len(rows):
        # With nobody else's benchmarks in the table, a mark on every row would say nothing.
        rows, own = [{**row, "yours": False} for row in rows], []
    caption = standings_caption(details)
    summary = [
        standings_grid("All benchmarks", rows, correlation, caption),
        standings_grid("Your benchmarks", own, correlation),
        your_models_grid(details),
        disagreements_grid(own[-_SINGLED_OUT:] or rows[-1:]),
        suite_grid(details),
    ]
    choices = sorted(rows, key=lambda row: (not row["yours"], row["value"]))
    figures: list[Chart | Grid] = [
        charts.histogram(rows, choices, peers, correlation),
        charts.scatter([row for row in choices if "ranks" in row]),
        charts.forest(rows, peers, correlation),
    ]
    if analyses := details.get("analyses"):
        matrix = analyses["matrix"]
        figures += charts.heat_maps(_marked(matrix), range(len(matrix["benchmarks"])), correlation)
        figures += analysis_charts(analyses)
    title = "Benchmark agreement"
    if len(own) == 1 and own[0]["verdict"]:
        doubt = "" if own[0]["firm"] else ", but not beyond doubt"
        title = f"{own[0]['name']} {own[0]['verdict']} with the other benchmarks{doubt}"
        title += f" (z = {own[0]['z']:+z.2f})"
    return title, summary, [*figures, subsets_grid(rows), sources_grid(rows)]


def _matrix(result: Result) -> tuple[str, list[Grid], list[Chart | Grid]]:
    details = result.details
    correlation = CORRELATIONS[result.provenance.settings["correlation"]]
    shown, pairs = _marked(details), pairs_grid(details, correlation)
    if len(details["benchmarks"]) <= _SQUARE_UP_TO:
        summary, below = [square_grid(details, correlation), pairs], []
    else:
        summary, below = [neighbours_grid(shown, correlation)], [pairs]
    known = [[value for value in row if value is not None] for row in details["value"]]
    tested = [i for i, values in enumerate(known) if values]
    tested.sort(key=lambda i: (not details["benchmarks"][i]["yours"], -len(known[i])))
    order = sorted(tested[:MAPPED], key=lambda i: -fmean(known[i]))
    figures: list[Chart | Grid] = [*charts.heat_maps(shown, order, correlation), *below]
    return "Agreement of every pair of benchmarks", [*summary, suite_grid(details)], figures


def _recommend(result: Result) -> tuple[str, list[Grid], list[Chart | Grid]]:
    return "Models to evaluate next", [recommended_grid(result.details)], []


def _marked(matrix: Row) -> Row:
    if not all(row["yours"] for row in matrix["benchmarks"]):
        return matrix
    return {**matrix, "benchmarks": [{**row, "yours": False} for row in matrix["benchmarks"]]}


_MOST_ROWS = 300
_MOST_NAMES = 48
_NAMES_A_LINE = 3
_FATES = {
    "used": "Used",
    "untested": "Only in benchmarks that were not tested",
    "outside": "Known, but outside the aggregate",
    "unknown": "Unknown to the catalog",
}


def standings_grid(title: str, rows: Sequence[Row], correlation: str, caption: str = "") -> Grid:
    lines = [
        [
            marked(row),
            interval(row),
            NONE if row["z"] is None else f"{row['z']:+z.2f}",
            verdict(row),
            f"{row['shared']:,}",
            p_value(row["p"]),
        ]
        for row in rows
    ]
    header = ["Benchmark", correlation, "z", "Verdict", "Models", "p"]
    own = [i for i, row in enumerate(rows) if row["yours"]]
    return Grid(title, header, lines, caption, marked=own if len(own) < len(rows) else ())


def standings_caption(details: Row) -> str:
    text = "In brackets: 95% intervals over the models. p tests for any relation at all."
    if (peers := details["peers"]) is None:
        return text
    return (
        f"A benchmark agrees if z > -1, which here is a correlation above {peers['cut']:.2f} (the "
        f"{len(details['benchmarks'])} benchmarks have a mean of {peers['mean']:.2f} and a "
        f"standard deviation of {peers['sd']:.2f}). A question mark means that its interval "
        f"reaches the other side, or 0. {text}"
    )


def disagreements_grid(rows: Sequence[Row]) -> Grid:
    lines = [
        [
            far["model"],
            row["name"],
            f"{far['score']:g}",
            _place_among(far["rank"], row),
            _place_among(far["aggregate_rank"], row),
        ]
        for row in rows
        for far in row["disagreements"]
    ]
    header = ["Model", "Benchmark", "Score", "Its rank", "Aggregate's"]
    caption = "The models whose two ranks differ most, among those shared. 1 is best."
    return Grid("Largest disagreements", header, lines, caption)


def _place_among(rank: float, row: Row) -> str:
    return f"{rank:g} of {row['shared']}"


def suite_grid(details: Row) -> Grid:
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


def subsets_grid(rows: Sequence[Row]) -> Grid:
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


def sources_grid(rows: Sequence[Row]) -> Grid:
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


def untested_grid(rows: Sequence[Row]) -> Grid:
    lines = [[marked(row), f"It {row['reason']}.", ", ".join(row["add"])] for row in rows]
    return Grid("Not tested", ["Benchmark", "Why", "Models to add"], lines, numeric=False)


def your_models_grid(details: Row) -> Grid:
    groups = {key: names for key, names in details.get("your_models", {}).items() if names}
    lines = [
        ["" if at else f"{_FATES[key]} ({len(names):,})", ", ".join(names[at : at + _NAMES_A_LINE])]
        for key, names in groups.items()
        for at in range(0, min(len(names), _MOST_NAMES), _NAMES_A_LINE)
    ]
    total = sum(map(len, groups.values()))
    caption = f"{len(groups.get('used', ())):,} of your {total:,} models were used."
    if "outside" in groups:
        caption += " The aggregate holds only models that enough of its members score."
    if any(names[_MOST_NAMES:] for names in groups.values()):
        caption += f" Up to {_MOST_NAMES} of each kind are named here, and all in the JSON."
    return Grid("Your models", ["Your models", "Names"], lines, caption, numeric=False)


def unmatched_grid(details: Row) -> Grid:
    names = list(details["unmatched"].items())
    lines = [[name, ", ".join(near) or NONE] for name, near in names[:_MOST_ROWS]]
    caption = "These are in no other table. If one is, under another name, give an alias file."
    if names[_MOST_ROWS:]:
        caption += f" The JSON lists all {len(names):,}."
    header = ["Your model", "Similar names"]
    return Grid("Unmatched models", header, lines, caption, numeric=False)


def notes_grid(details: Row) -> Grid:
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
    if details["credit"]:
        lines.append(["Credit", details["credit"]])
    return Grid("How the tables were read", (), lines, numeric=False)


def square_grid(details: Row, correlation: str) -> Grid:
    benchmarks = details["benchmarks"]
    lines = [
        [f"{i + 1} {row['name']}", *(NONE if v is None else f"{v:z.2f}" for v in values)]
        for i, (row, values) in enumerate(zip(benchmarks, details["value"], strict=True))
    ]
    return Grid("All against all", [correlation, *map(str, range(1, len(lines) + 1))], lines)


def neighbours_grid(details: Row, correlation: str) -> Grid:
    benchmarks, lines = details["benchmarks"], []
    for row, values, low in zip(benchmarks, details["value"], details["low"], strict=True):
        others = [j for j, value in enumerate(values) if value is not None]
        if others:
            j = max(others, key=lambda j: values[j] if low[j] is None else low[j])
            mean = fmean(values[j] for j in others)
            line = [marked(row), f"{mean:z.2f}", str(len(others)), benchmarks[j]["name"]]
            lines.append((not row["yours"], -mean, [*line, f"{values[j]:z.2f}"]))
    caption = (
        f"{correlation} with the others, each on the models that they share. The closest is the "
        "one whose 95% interval has the highest lower end."
    )
    header = ["Benchmark", "Mean", "Pairs", "Closest", "With it"]
    return Grid("Each benchmark", header, [line for *_, line in sorted(lines)], caption)


def pairs_grid(details: Row, correlation: str) -> Grid:
    """The pairs with one of the user's benchmarks, strongest first."""
    benchmarks, found = details["benchmarks"], []
    for i, own in enumerate(benchmarks):
        for j, other in enumerate(benchmarks if own["yours"] else ()):
            if details["value"][i][j] is not None and (i < j or not other["yours"]):
                cell = {key: details[key][i][j] for key in ("value", "low", "high", "p", "shared")}
                found.append((f"{own['name']} vs {other['name']}", cell))
    found.sort(key=lambda pair: -pair[1]["value"])
    lines = [
        [name, interval(cell), f"{cell['shared']:,}", p_value(cell["p"])]
        for name, cell in found[:_MOST_ROWS]
    ]
    caption = "In brackets: 95% intervals over the models. p is not adjusted for many pairs."
    if found[_MOST_ROWS:]:
        caption += f" The JSON has all {len(found):,}."
    return Grid("Your pairs", ["Pair", correlation, "Models", "p"], lines, caption)


def recommended_grid(details: Row) -> Grid:
    lines = [
        [
            row["name"],
            str(row["benchmarks"]),
            str(row["tier"] or NONE),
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


def p_value(p: float) -> str:
    if p < 1e-99:
        return "<1e-99"
    return f"{p:.3f}" if p >= 0.001 else f"{p:.0e}"


def verdict(row: Row) -> str:
    return NONE if row["verdict"] is None else row["verdict"] + "?" * (not row["firm"])


def models_used(settings: Row) -> str:
    k, strategy = settings["k"], settings["strategy"]
    if not k:
        return "all shared models"
    return f"{k} {strategy} models" if strategy in ("random", "adjacent") else f"the {strategy} {k}"
