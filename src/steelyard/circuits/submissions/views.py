"""A submission's verdict and its scores as tables."""

from dataclasses import replace

from steelyard.circuits.cells import INTERPBENCH, OBJECTIVES, Cell
from steelyard.circuits.grid import views as grid
from steelyard.core.errors import count
from steelyard.core.result import Result, provenance_grid
from steelyard.core.view import Grid, View

_FORMS = {"scores": "one file of scores", "members": "nine files of flags"}


def submission_view(result: Result) -> View:
    return _verdict(result) if "problems" in result.details else _scores(result)


def _scores(result: Result) -> View:
    cells = grid.columns(result)
    shown: list[Cell | str] = [cell for cell in cells if cell.model != INTERPBENCH]
    shown += ["average"] if len(shown) > 1 else []
    rows = [[str(cell), *(grid.entry(result, None, cell, n) for n in OBJECTIVES)] for cell in shown]
    tables = (
        [Grid("Scores", ["Cell", *grid.TITLES.values()], rows, grid.caption(result))]
        if rows
        else []
    )
    known = [
        [str(cell), *(grid.entry(result, None, cell, name) for name in ("auroc", "rank_auroc"))]
        for cell in cells
        if cell.model == INTERPBENCH
    ]
    tables += [Grid("AUROC", ["Cell", "AUROC", "Rank AUROC"], known)] if known else []
    page = grid.page("Circuit submission", result, tables)
    return replace(page, subtitle=f"{result.details['submission']['source']} · {page.subtitle}")


def _verdict(result: Result) -> View:
    submission, problems = result.details["submission"], result.details["problems"]
    circuits = [
        [
            str(Cell(item["task"], item["model"])),
            item["folder"],
            _FORMS[item["form"]],
            " and ".join(map(str.upper, item["objectives"])),
        ]
        for item in submission["circuits"]
    ]
    valid = Grid("Valid circuits", ["Valid cell", "Folder", "Form", "For"], circuits, numeric=False)
    # A terminal gets the problems as the command's error.
    rows = [[problem["file"], problem["expected"], problem["found"]] for problem in problems]
    wrong = [Grid("Problems", ["File", "Expected", "Found"], rows, numeric=False)] if rows else []
    level = submission["level"] and f"{submission['level']} level"
    return View(
        f"Not a valid submission: {count(len(rows), 'problem')}" if rows else "A valid submission",
        " · ".join(filter(None, [submission["source"], level])),
        [valid] if circuits else [],
        [*wrong, provenance_grid(result.provenance)],
        result.details["warnings"],
    )
