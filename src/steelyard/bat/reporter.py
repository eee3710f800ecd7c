"""Compute z-scores and draw BenchBench's figures from a `Tester`'s rows."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from steelyard.agreement import charts
from steelyard.agreement.results import nulls
from steelyard.agreement.scoring import peers
from steelyard.core.errors import SteelyardError, quote, warn
from steelyard.core.files import StrPath, as_path
from steelyard.core.progress import note
from steelyard.core.result import write_report
from steelyard.core.view import Chart, View

SETTINGS = ["corr_type", "model_select_strategy", "model_subset_size_requested"]
"""The columns that tell apart the rows of one pair of scenarios."""
FOLDER = Path("figures")

Sources = str | Sequence[str] | None

_Z_COLUMNS = {
    "scenario": "scenario",
    "z_score": "z_score",
    "correlation": "corr_with_agg",
    "p_value": "p_value_of_corr_with_agg",
    "n_models": "n_models_of_corr_with_agg",
    "scenario_source": "source",
}


class Reporter:
    """Computes z-scores, and writes figures as HTML pages, by default in `figures/`."""

    @staticmethod
    def get_all_z_scores(
        agreements: pd.DataFrame,
        aggragate_name: str = "aggregate",
        *,
        aggregate_name: str | None = None,
    ) -> pd.DataFrame:
        """Tabulate z-scores, lowest first. Several settings are kept apart, and get columns."""
        rows = _z_scores(agreements, aggregate_name or aggragate_name, ())
        apart = SETTINGS if len(rows[SETTINGS].drop_duplicates()) > 1 else []
        rows = rows.sort_values([*apart, "z_score", "scenario"], ignore_index=True)
        return rows[[*_Z_COLUMNS, *apart]].rename(columns=_Z_COLUMNS)

    @staticmethod
    def get_z_score(
        agreements: pd.DataFrame,
        observed_scenario: str,
        aggragate_name: str = "aggregate",
        blacklist_sources: Sequence[str] = (),
        *,
        aggregate_name: str | None = None,
    ) -> tuple[float, float, float]:
        """Give a scenario's z-score, its correlation with the aggregate and the p-value."""
        rows = _z_scores(agreements, aggregate_name or aggragate_name, blacklist_sources)
        observed = rows[rows["scenario"] == observed_scenario]
        if observed.empty:
            raise SteelyardError(
                f"{quote(observed_scenario)} was not tested against the aggregate."
            )
        if len(observed) > 1:
            raise SteelyardError(f"The agreements mix settings. Keep one of each of {SETTINGS}.")
        z, correlation, p = observed[["z_score", "correlation", "p_value"]].iloc[0].tolist()
        return z, correlation, p

    @staticmethod
    def draw_agreements(
        agreements: pd.DataFrame,
        ref_sources: Sources = None,
        scenario_sources: Sources = None,
        path: StrPath | None = None,
    ) -> Path:
        """Draw the mean correlation with each reference, and return the page's path."""
        drawn = []
        for setting, rows in _between(agreements, scenario_sources, ref_sources).groupby(SETTINGS):
            means = rows.groupby("ref_scenario")["correlation"].mean().sort_values()
            trace = {"type": "bar", "y": means.tolist(), "marker": {"color": charts.OTHERS}}
            names = charts.named_axis(means.index) | {"automargin": True}
            layout = {"xaxis": names, "yaxis": charts.axis("Mean correlation")}
            drawn.append(Chart("Agreement with each reference", [trace], layout, _caption(setting)))
        return _save(drawn, path, "agreements")

    @staticmethod
    def draw_agreements_for_one_source(
        agreements: pd.DataFrame,
        source_of_interest: Sources,
        ref_sources: Sources = None,
        path: StrPath | None = None,
    ) -> Path:
        """Draw how one source's scenarios agree with the others, and return the page's path."""
        return Reporter.draw_agreements(agreements, ref_sources, source_of_interest, path)

    @staticmethod
    def draw_agreement_matrix(
        agreements: pd.DataFrame, sources_hide: Sources = None, path: StrPath | None = None
    ) -> Path:
        """Draw all pairs' correlations. As in BenchBench, `sources_hide` are those to show."""
        drawn = []
        for setting, rows in _between(agreements, sources_hide, sources_hide).groupby(SETTINGS):
            square = rows.pivot_table("correlation", "scenario", "ref_scenario")
            names, values = list(square.index), nulls(square.to_numpy())
            drawn.append(charts.agreement_map(names, list(square), values, _caption(setting)))
        return _save(drawn, path, "agreement_matrix")


def _z_scores(agreements: pd.DataFrame, aggregate: str, blacklist: Sequence[str]) -> pd.DataFrame:
    rows = agreements[agreements["ref_scenario"] == aggregate].dropna(subset="correlation")
    if rows.empty and not agreements.empty:
        raise SteelyardError(f"No scenario was tested against one named {quote(aggregate)}.")
    rows = rows.reset_index(drop=True).assign(z_score=np.nan)
    for _, alike in rows.groupby(SETTINGS):
        voting = alike[~alike["scenario_source"].isin(list(blacklist))]
        if group := peers(voting["correlation"].to_numpy()):
            rows.loc[alike.index, "z_score"] = (alike["correlation"] - group["mean"]) / group["sd"]
        else:
            warn("There are no z-scores: they need two scenarios whose correlations differ.")
    return rows


def _between(agreements: pd.DataFrame, sources: Sources, references: Sources) -> pd.DataFrame:
    """Select pairs by source. Without `references`, the sources are compared with all others."""
    rows = agreements.dropna(subset="correlation")
    if sources:
        rows = rows[rows["scenario_source"].isin(np.ravel(sources))]
    if references:
        rows = rows[rows["ref_source"].isin(np.ravel(references))]
    elif sources:
        rows = rows[~rows["ref_source"].isin(np.ravel(sources))]
    if rows.empty:
        raise SteelyardError("There is nothing to draw: no pair of these sources was tested.")
    return rows


def draw_overlaps(scores: pd.DataFrame, path: StrPath | None) -> Path:
    """Draw how many models every two scenarios share, and return the page's path."""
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
