"""Scores that were read from a leaderboard's file, which holds nothing else."""

from steelyard.core.result import Result, provenance_grid
from steelyard.core.view import Grid, View, data_label
from steelyard.robustness.benchmark import DESIGNS
from steelyard.robustness.views.figures import NAMES, percent


def published_view(result: Result) -> View:
    source = result.provenance
    rows = [
        [f"{DESIGNS[dataset].title}: {NAMES[figure].lower()}", percent(score.value)]
        for key, score in result.scores.items()
        for dataset, figure in [key.split("/")]
    ]
    grid = Grid("Scores", ["Score", "Percent"], rows, "As the file gives them, with no interval.")
    return View(
        "SCORE", f"{source.model} · {data_label(source.data)}", [grid], [provenance_grid(source)]
    )
