"""Z-scores and figures from a `Tester`'s rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from steelyard.agreement.stats.aggregates import peers
from steelyard.bat import figures
from steelyard.bat.tester import SETTINGS
from steelyard.core.errors import SteelyardError, quote, warn
from steelyard.core.files import StrPath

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
    """Each figure is a self-contained page, by default in `figures/`, and its path is returned."""

    @staticmethod
    def get_all_z_scores(
        agreements: pd.DataFrame,
        aggragate_name: str = "aggregate",
        *,
        aggregate_name: str | None = None,
    ) -> pd.DataFrame:
        """Lowest first. Several settings are kept apart, and then named in columns of their own."""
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
        """The z-score, the correlation with the aggregate and its p-value."""
        rows = _z_scores(agreements, aggregate_name or aggragate_name, blacklist_sources)
        own = rows[rows["scenario"] == observed_scenario]
        if own.empty:
            raise SteelyardError(
                f"{quote(observed_scenario)} was not tested against the aggregate."
            )
        if len(own) > 1:
            raise SteelyardError(f"The agreements mix settings. Keep one of each of {SETTINGS}.")
        z, correlation, p = own[["z_score", "correlation", "p_value"]].iloc[0].tolist()
        return z, correlation, p

    @staticmethod
    def draw_agreements(
        agreements: pd.DataFrame,
        ref_sources: Sources = None,
        scenario_sources: Sources = None,
        path: StrPath | None = None,
    ) -> Path:
        return figures.draw_bars(_between(agreements, scenario_sources, ref_sources), path)

    @staticmethod
    def draw_agreements_for_one_source(
        agreements: pd.DataFrame,
        source_of_interest: Sources,
        ref_sources: Sources = None,
        path: StrPath | None = None,
    ) -> Path:
        return Reporter.draw_agreements(agreements, ref_sources, source_of_interest, path)

    @staticmethod
    def draw_agreement_matrix(
        agreements: pd.DataFrame, sources_hide: Sources = None, path: StrPath | None = None
    ) -> Path:
        """As in BenchBench, `sources_hide` names the sources to show."""
        return figures.draw_matrix(_between(agreements, sources_hide, sources_hide), path)


def _z_scores(agreements: pd.DataFrame, aggregate: str, blacklist: Sequence[str]) -> pd.DataFrame:
    rows = agreements[agreements["ref_scenario"] == aggregate].dropna(subset="correlation")
    if rows.empty and not agreements.empty:
        raise SteelyardError(f"No scenario was tested against one named {quote(aggregate)}.")
    rows = rows.reset_index(drop=True).assign(z_score=np.nan)
    for _, alike in rows.groupby(SETTINGS):
        voting = alike[~alike["scenario_source"].isin(list(blacklist))]
        if group := peers(voting["correlation"].to_numpy()):
            rows.loc[alike.index, "z_score"] = group.z(alike["correlation"])
        else:
            warn("There are no z-scores: they need two scenarios whose correlations differ.")
    return rows


def _between(agreements: pd.DataFrame, sources: Sources, references: Sources) -> pd.DataFrame:
    """Without `references`, the chosen sources are compared with all the rest."""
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
