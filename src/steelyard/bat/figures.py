"""BenchBench's three figures, each as a page."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from steelyard.agreement import charts
from steelyard.agreement.records import nulls
from steelyard.bat.tester import SETTINGS
from steelyard.core.files import StrPath, as_path
from steelyard.core.progress import note
from steelyard.core.view import Chart, View, write_report

FOLDER = Path("figures")


def draw_bars(agreements: pd.DataFrame, path: StrPath | None) -> Path:
    drawn = []
    for setting, rows in agreements.groupby(SETTINGS):
        means = rows.groupby("ref_scenario")["correlation"].mean().sort_values()
        trace = {"type": "bar", "y": means.tolist(), "marker": {"color": charts.OTHERS}}
        names = charts.named_axis(means.index) | {"automargin": True}
        layout = {"xaxis": names, "yaxis": charts.axis("Mean correlation")}
        drawn.append(Chart("Agreement with each reference", [trace], layout, _caption(setting)))
    return _save(drawn, path, "agreements")


def draw_matrix(agreements: pd.DataFrame, path: StrPath | None) -> Path:
    drawn = []
    for setting, rows in agreements.groupby(SETTINGS):
        square = rows.pivot_table("correlation", "scenario", "ref_scenario")
        values = nulls(square.to_numpy().tolist())
        drawn.append(
            charts.agreement_map(list(square.index), list(square), values, _caption(setting))
        )
    return _save(drawn, path, "agreement_matrix")


def draw_overlaps(scores: pd.DataFrame, path: StrPath | None) -> Path:
    present = pd.crosstab(scores["scenario"], scores["model"]).clip(upper=1)
    shared = present @ present.T
    names = list(shared.sum().sort_values(ascending=False, kind="stable").index)
    chart = charts.overlap_map(names, shared.loc[names, names].to_numpy().tolist())
    return _save([chart], path, "overlapping_model_counts")


def _caption(setting: Sequence[object]) -> str:
    correlation, strategy, k = setting
    return f"{correlation}, {strategy}, {k or 'all shared'} models."


def _save(drawn: list[Chart], path: StrPath | None, name: str) -> Path:
    if path is None:
        path = FOLDER / f"{name}.html"
        with suppress(OSError):  # writing the page then says what is wrong
            FOLDER.mkdir(exist_ok=True)
    write_report(View("Benchmark agreement", "", (), drawn), path)
    note(f"Wrote the figure to {path}")
    return as_path(path)
