"""Lays out the Result of a run or of a submission."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from html import escape
from itertools import product
from typing import Any

from steelyard.circuits.cells import INTERPBENCH, OBJECTIVES, Cell
from steelyard.circuits.layouts.pages import (
    ABOVE_ONE,
    AREA_TITLES,
    AUROCS,
    BASELINE,
    INTERVALS,
    REPEAT_INTERVALS,
    TITLES,
    curve_chart,
    data_facts,
    line_style,
    model_grid,
    page,
)
from steelyard.circuits.results import GridResult, score_name
from steelyard.circuits.scoring import REPEATED, chance_areas
from steelyard.core.axes import same_axes
from steelyard.core.result import Score, format_score
from steelyard.core.view import Chart, Grid, View

_SEEN = "*"


def grid_view(result: GridResult) -> View:
    """Show MIB's tables, and the curves of each cell."""
    details, ablation = result.details, result.provenance.settings.get("ablation")
    cells = list(map(Cell.of, details["columns"]))
    known = [cell for cell in cells if cell.model == INTERPBENCH]
    scored: list[Cell | str] = [cell for cell in cells if cell not in known]
    scored += ["average"] if len(scored) > 1 and "revisions" not in details else []
    facts = [*data_facts(result), ablation and f"scored under {ablation} ablation"]
    if "methods" in details:
        title, summary = "Circuit methods", _method_grids(result, scored, known)
    else:
        title, summary = "Circuit submission", _submission_grids(result, scored, known)
        facts.insert(0, details["submission"]["source"] if "submission" in details else None)
    rows = [[score_name(f["method"], Cell.of(f)), f["reason"]] for f in details["failures"]]
    failed = [Grid("Failed", ["Cell", "Reason"], rows, numeric=False, urgent=True)] if rows else []
    charts = same_axes(list(_cell_charts(result, cells)))
    if "revisions" in details and (runs := {str(c): run for _, c, run in result.cells()}):
        summary.append(model_grid({str(c): runs[str(c)] for c in cells if str(c) in runs}))
        charts[:0] = same_axes(list(_revision_charts(result, cells)), "y")
    return page(result, title, facts, summary, [*failed, *charts])


def _method_grids(result: GridResult, scored: list[Cell | str], known: list[Cell]) -> list[Grid]:
    """Make the paper's tables: a row for each method, and a column for each cell."""
    labels = {row: _label(result, row) for row in result.details["rows"]}
    gap = "\n[" if len(scored) > 1 else " ["  # so that a terminal has room for more cells
    names = ["Average" if cell == "average" else str(cell) for cell in scored]
    grids = []
    for name, title in TITLES.items() if scored else ():
        rows = [
            [label, *(_entry(result, row, cell, name).replace(" [", gap) for cell in scored)]
            for row, label in labels.items()
        ]
        grids.append(Grid(name.upper(), [title, *names], rows, _grid_caption(result)))
    for cell in known:
        rows = [[text, *(_entry(result, r, cell, n) for n in AUROCS)] for r, text in labels.items()]
        grids.append(Grid("AUROC", [f"{cell} (higher is better)", "AUROC", "Rank AUROC"], rows))
    return grids


def _submission_grids(
    result: GridResult, scored: list[Cell | str], known: list[Cell]
) -> list[Grid]:
    areas = [[str(cell), *(_entry(result, None, cell, n) for n in AREA_TITLES)] for cell in scored]
    aurocs = [[str(cell), *(_entry(result, None, cell, n) for n in AUROCS)] for cell in known]
    chance = [["Random baseline", *(f"{chance_areas()[n]:.2f}" for n in AREA_TITLES)]] * bool(areas)
    is_above = any(n.endswith("/cpr") and score.value > 1 for n, score in result.scores.items())
    caption = f"{_grid_caption(result)} {BASELINE}" + f" {ABOVE_ONE}" * is_above
    grids = [
        Grid("Scores", ["Cell", *AREA_TITLES.values()], areas + chance, caption),
        Grid("AUROC", ["Cell", "AUROC", "Rank AUROC"], aurocs),
    ]
    return [grid for grid in grids if grid.rows]


def _score(result: GridResult, row: str | None, cell: Cell | str, name: str) -> Score | None:
    """Give the mean over a cell's repeats, or else the score of its one circuit."""
    repeated = result.scores.get(score_name(row, cell, REPEATED + name))
    return repeated or result.scores.get(score_name(row, cell, name))


def _entry(result: GridResult, row: str | None, cell: Cell | str, name: str) -> str:
    if score := _score(result, row, cell, name):
        return format_score(score) + _SEEN * _is_seen(result, row, cell)
    failed = [(failure["method"], Cell.of(failure)) for failure in result.details["failures"]]
    return "failed" if (row, cell) in failed else "-"


def _grid_caption(result: GridResult) -> str:
    is_seen = any(_is_seen(result, row, "average") for row in result.details["rows"])
    seen = f" {_SEEN} Not held out: the circuit was found with pairs that it is scored on."
    if any("repeats" in entry["result"]["details"] for entry in result.details["cells"]):
        return REPEAT_INTERVALS + seen * is_seen
    luck = (
        " Each is the score of one circuit, and its method may do otherwise on another sample. To "
        "compare methods, run with --repeats."
    )
    return INTERVALS + luck * ("methods" in result.details) + seen * is_seen


def _is_seen(result: GridResult, row: str | None, cell: Cell | str) -> bool:
    return any(
        entry["result"]["details"].get("seen_pairs")
        for entry in result.details["cells"]
        if entry["method"] == row and cell in ("average", Cell.of(entry))
    )


def _label(result: GridResult, row: str | None) -> str:
    method = result.details.get("methods", {}).get(row or "")
    return method["label"] if method else row or "Circuit"


def _cell_charts(result: GridResult, cells: Sequence[Cell]) -> Iterator[Chart]:
    finished = result.cells()
    for cell in cells:
        for ranking in OBJECTIVES:
            runs = {
                _label(result, method): run
                for method, place, run in finished
                if place == cell and ranking in run.details.get("curves", ())
            }
            if runs:
                chart = curve_chart(ranking, runs)
                yield replace(chart, title=f"{cell}: {chart.title}")


def _revision_charts(result: GridResult, cells: Sequence[Cell]) -> Iterator[Chart]:
    """Draw each method's CPR and CMD across the revisions, in the order given."""
    revisions = result.details["revisions"]
    ticks = [escape(revision, quote=False) for revision in revisions.values()]
    for task, (name, title) in product(dict.fromkeys(cell.task for cell in cells), TITLES.items()):
        traces: list[dict[str, Any]] = []
        for index, row in enumerate(result.details["rows"]):
            scores = [_score(result, row, Cell(task, label), name) for label in revisions]
            above = [s.high - s.value if s and s.high is not None else 0 for s in scores]
            below = [s.value - s.low if s and s.low is not None else 0 for s in scores]
            traces.append(
                {
                    "x": ticks,
                    "y": [score and score.value for score in scores],
                    "error_y": {"array": above, "arrayminus": below},
                    "name": escape(_label(result, row), quote=False),
                    "mode": "lines+markers",
                    "line": line_style(index),
                }
            )
        layout = {
            "height": 380,
            "xaxis": {"type": "category", "title": {"text": "Revision"}},
            "yaxis": {"title": {"text": title}},
        }
        caption = "Each revision has its own circuit and its own scale. Bars are 95% intervals."
        yield Chart(f"{task}: {name.upper()} across revisions", traces, layout, caption)
