"""The Result of many cells as the paper's tables: a row for each method, a column for each cell."""

from collections.abc import Iterator
from dataclasses import replace

from steelyard.circuits.cells import INTERPBENCH, OBJECTIVES, Cell
from steelyard.circuits.curves import curve_chart
from steelyard.circuits.grid.results import RowName, key
from steelyard.core.result import Result, format_score, provenance_grid
from steelyard.core.view import Chart, Grid, View, data_label

TITLES = {"cpr": "CPR (higher is better)", "cmd": "CMD (lower is better)"}
SEEN = "*"


def run_view(result: Result) -> View:
    cells = columns(result)
    scored = [cell for cell in cells if cell.model != INTERPBENCH]
    tables = [_table(result, name, scored) for name in OBJECTIVES] if scored else []
    tables += [_auroc_table(result, cell) for cell in cells if cell not in scored]
    return page("Circuit methods", result, tables)


def page(title: str, result: Result, tables: list[Grid]) -> View:
    source = result.provenance
    parts = (
        data_label(source.data),
        source.split and f"{source.split} split",
        (ablation := source.settings.get("ablation")) and f"scored under {ablation} ablation",
    )
    failures = [
        [key(failure["method"], failure["task"], failure["model"]), failure["reason"]]
        for failure in result.details["failures"]
    ]
    failed = [Grid("Failed", ["Cell", "Reason"], failures, numeric=False)] if failures else []
    rest: list[Chart | Grid] = [*failed, *_charts(result), provenance_grid(source)]
    return View(title, " · ".join(filter(None, parts)), tables, rest, result.details["warnings"])


def columns(result: Result) -> list[Cell]:
    return [Cell(**column) for column in result.details["columns"]]


def entry(result: Result, row: RowName, cell: Cell | str, name: str) -> str:
    """A missing score is never shown as a number."""
    if score := result.scores.get(key(row, cell, name)):
        return format_score(score) + SEEN * _is_seen(result, row, cell)
    failed = [(f["method"], Cell(f["task"], f["model"])) for f in result.details["failures"]]
    return "failed" if (row, cell) in failed else "-"


def caption(result: Result) -> str:
    is_seen = any(_is_seen(result, row, "average") for row in result.details["rows"])
    seen = f" {SEEN} Not held out: the circuit was found with pairs that it is scored on."
    return "In brackets: 95% intervals over the pairs." + seen * is_seen


def _is_seen(result: Result, row: RowName, cell: Cell | str) -> bool:
    return any(
        record["result"]["details"].get("seen_pairs")
        for record in result.details["cells"]
        if record["method"] == row and cell in ("average", Cell(record["task"], record["model"]))
    )


def _label(result: Result, row: RowName) -> str:
    return "Circuit" if row is None else result.details["methods"][row]["label"]


def _table(result: Result, name: str, cells: list[Cell]) -> Grid:
    shown: list[Cell | str] = [*cells, "average"] if len(cells) > 1 else [*cells]
    gap = "\n[" if len(cells) > 1 else " ["  # so that a terminal has room for more cells
    rows = [
        [_label(result, row), *(entry(result, row, c, name).replace(" [", gap) for c in shown)]
        for row in result.details["rows"]
    ]
    header = [TITLES[name], *map(str, cells), "Average"][: len(shown) + 1]
    return Grid(name.upper(), header, rows, caption(result))


def _auroc_table(result: Result, cell: Cell) -> Grid:
    rows = [
        [_label(result, row), *(entry(result, row, cell, n) for n in ("auroc", "rank_auroc"))]
        for row in result.details["rows"]
    ]
    return Grid("AUROC", [f"{cell} (higher is better)", "AUROC", "Rank AUROC"], rows)


def _charts(result: Result) -> Iterator[Chart]:
    for cell in columns(result):
        for name in OBJECTIVES:
            runs = {
                _label(result, record["method"]): Result(**record["result"])
                for record in result.details["cells"]
                if Cell(record["task"], record["model"]) == cell
                and name in record["result"]["details"].get("curves", ())
            }
            if runs:
                chart = curve_chart(name, runs)
                yield replace(chart, title=f"{cell}: {chart.title}")
