"""Which tables and charts each kind of Result gets."""

from collections.abc import Iterable
from statistics import fmean
from typing import TypeVar

from steelyard.agreement.analyses import MAPPED
from steelyard.agreement.tables.table import listing
from steelyard.agreement.untested import spelling_hint
from steelyard.agreement.views import charts, grids
from steelyard.agreement.views.analyses import analysis_charts
from steelyard.agreement.views.words import AGGREGATES, CORRELATIONS, Row, models_used
from steelyard.core.result import Result, provenance_grid
from steelyard.core.view import Chart, Grid, View

Block = TypeVar("Block", bound=Chart | Grid)

_DATA = {"official": None, "starter": "the simulated example"}
_SINGLED_OUT = 3
_SQUARE_UP_TO = 8


def view(result: Result) -> View:
    """For the Result of `rank`, `matrix` or `recommend`."""
    details = result.details
    page = {"rank": _rank, "matrix": _matrix, "recommend": _recommend}[details["kind"]]
    title, summary, figures = page(result)
    rest = [
        grids.untested(details.get("untested", ())),
        grids.unmatched(details),
        grids.notes(details),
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
    caption = grids.standings_caption(details)
    summary = [
        grids.standings("All benchmarks", rows, correlation, caption),
        grids.standings("Your benchmarks", own, correlation),
        grids.your_models(details),
        grids.disagreements(own[-_SINGLED_OUT:] or rows[-1:]),
        grids.suite(details),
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
    return title, summary, [*figures, grids.subsets(rows), grids.sources(rows)]


def _matrix(result: Result) -> tuple[str, list[Grid], list[Chart | Grid]]:
    details = result.details
    correlation = CORRELATIONS[result.provenance.settings["correlation"]]
    shown, pairs = _marked(details), grids.pairs(details, correlation)
    if len(details["benchmarks"]) <= _SQUARE_UP_TO:
        summary, below = [grids.square(details, correlation), pairs], []
    else:
        summary, below = [grids.neighbours(shown, correlation)], [pairs]
    known = [[value for value in row if value is not None] for row in details["value"]]
    tested = [i for i, values in enumerate(known) if values]
    tested.sort(key=lambda i: (not details["benchmarks"][i]["yours"], -len(known[i])))
    order = sorted(tested[:MAPPED], key=lambda i: -fmean(known[i]))
    figures: list[Chart | Grid] = [*charts.heat_maps(shown, order, correlation), *below]
    return "Agreement of every pair of benchmarks", [*summary, grids.suite(details)], figures


def _recommend(result: Result) -> tuple[str, list[Grid], list[Chart | Grid]]:
    return "Models to evaluate next", [grids.recommended(result.details)], []


def _marked(matrix: Row) -> Row:
    if not all(row["yours"] for row in matrix["benchmarks"]):
        return matrix
    return {**matrix, "benchmarks": [{**row, "yours": False} for row in matrix["benchmarks"]]}
