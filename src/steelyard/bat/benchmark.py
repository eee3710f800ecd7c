"""Scores of models on scenarios, as one long frame."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from steelyard.agreement.catalogs import load_catalog
from steelyard.agreement.spelling import july_model_key, scenario_key
from steelyard.agreement.stats.aggregates import Aggregator
from steelyard.agreement.tables.reading import read_scores
from steelyard.agreement.tables.table import ScoreTable, listing
from steelyard.bat import figures, frames
from steelyard.core.errors import SteelyardError, choose, quote, warn
from steelyard.core.files import StrPath, as_path
from steelyard.core.progress import note

_PACKAGED_CATALOG = "assets/benchmarks"


class Benchmark:
    """`df` has the columns model, scenario, score, source and aggragated_from, and may be
    filtered and assigned back. Names get the keys of BenchBench's leaderboard. A scenario in which
    lower is better, such as an error rate, is scaled to run from 1 to 0, so that higher is.
    """

    standardize_model_name = staticmethod(july_model_key)
    standardize_scenario_name = staticmethod(scenario_key)

    def __init__(
        self,
        df: pd.DataFrame | None = None,
        data_source: str | None = None,
        normalized_names: bool = False,
    ) -> None:
        self.df: Any = None
        self._reversed: set[frames.Scenario] = set()
        if df is not None and len(df):
            self.assign_df(df, data_source, normalized_names)

    @property
    def is_empty(self) -> bool:
        return self.df is None or self.df.empty

    def assign_df(
        self,
        df: pd.DataFrame,
        data_source: str | None = None,
        normalized_names: bool = False,
        lower_is_better: bool = False,
    ) -> None:
        self._assign(
            *frames.tidy(df, data_source, keyed=normalized_names, lower_is_better=lower_is_better)
        )

    def _assign(self, frame: pd.DataFrame, lower: set[frames.Scenario]) -> None:
        self.df, self._reversed = frame, lower
        if lower:
            note(f"Reversed, since lower is better: {listing(sorted(name for name, _ in lower))}.")
            frame["score"] = frame["score"].mask(self._is_reversed(), 1 - self._scaled())

    def _is_reversed(self) -> np.ndarray:
        return pd.MultiIndex.from_frame(self.df[["scenario", "source"]]).isin(self._reversed)

    def _scaled(self) -> pd.Series:
        scores = rows_of(self).groupby(["scenario", "source"])["score"]
        low, high = scores.transform("min"), scores.transform("max")
        return ((self.df["score"] - low) / (high - low)).where(high > low, 1.0)

    @classmethod
    def from_tables(cls, tables: Sequence[ScoreTable]) -> Self:
        """From what `steelyard.agreement.read_scores` has read."""
        benchmark = cls()
        benchmark._assign(*frames.from_tables(tables))
        return benchmark

    def load_local_catalog(self, catalog_rel_path: StrPath = _PACKAGED_CATALOG) -> None:
        """Add the catalog of July 2024, which is downloaded once, or else a folder's CSV files."""
        if catalog_rel_path == _PACKAGED_CATALOG:
            tables = load_catalog("2024-07").tables
        else:
            tables = tuple(map(read_scores, sorted(as_path(catalog_rel_path).glob("*.csv"))))
        if not tables:
            raise SteelyardError(f"There are no CSV files in {catalog_rel_path}.")
        self.extend(Benchmark.from_tables(tables))

    def extend(self, other: "Benchmark") -> Self:
        if not isinstance(other, Benchmark):
            raise TypeError(f"Only a Benchmark can extend a Benchmark, not {quote(other)}.")
        if parts := [benchmark.df for benchmark in (self, other) if not benchmark.is_empty]:
            self.df = pd.concat(parts, ignore_index=True)
        self._reversed |= other._reversed
        return self

    def add_aggregate(
        self,
        new_col_name: str,
        scenario_blacklist: Sequence[str] = (),
        scenario_whitelist: Sequence[str] = (),
        mean_or_mwr: str = "mwr",
        agg_source_name: str | None = None,
        min_scenario_for_models_to_appear_in_agg: int = 0,
    ) -> None:
        """Add a scenario: each model's mean win rate, in which a tie earns nothing, or its mean."""
        by_wins = choose("aggregate", mean_or_mwr, ("mwr", "mean")) == "mwr"
        sources = rows_of(self)["source"].unique()
        if not agg_source_name and len(sources) > 1:
            raise SteelyardError("The scenarios have several sources, so give an agg_source_name.")
        chosen = self._members(list(scenario_blacklist), list(scenario_whitelist))
        scenarios, models, scores = frames.to_scores(frames.without_repeats(chosen))
        members = Aggregator(scores, min_scenario_for_models_to_appear_in_agg, tie=0)
        if by_wins:
            values = members.aggregate("mean-win-rate")
            if idle := np.compress(~members.counted, scenarios).tolist():
                note(f"Members with under two of the aggregate's models: {listing(idle)}.")
        else:
            values = np.where(members.models, np.nanmean(scores, axis=0), np.nan)
        added = pd.DataFrame({"model": models, "scenario": new_col_name, "score": values}).dropna()
        if added.empty:
            raise SteelyardError("The aggregate is empty: no two models are in enough members.")
        added["source"] = agg_source_name or sources[0]
        added[frames.PARTS] = [list(scenarios) for _ in range(len(added))]
        self.df = pd.concat([self.df, added], ignore_index=True)

    def add_aggragete(
        self,
        new_col_name: str,
        scenario_blacklist: Sequence[str] = (),
        mean_or_mwr: str = "mwr",
        agg_source_name: str | None = None,
        min_scenario_for_models_to_appear_in_agg: int = 0,
        scenario_whitelist: Sequence[str] = (),
    ) -> None:
        """`add_aggregate` as BenchBench's leaderboard spells it, and in that order of arguments."""
        self.add_aggregate(
            new_col_name,
            scenario_blacklist,
            scenario_whitelist,
            mean_or_mwr,
            agg_source_name,
            min_scenario_for_models_to_appear_in_agg,
        )

    def _members(self, blacklist: list[str], whitelist: list[str]) -> pd.DataFrame:
        if blacklist and whitelist:
            raise SteelyardError("Give a scenario_blacklist or a scenario_whitelist, not both.")
        known = set(self.df["scenario"])
        names = [name if name in known else scenario_key(name) for name in blacklist or whitelist]
        listed = self.df["scenario"].isin(names)
        chosen = self.df[listed if whitelist else ~listed]
        if chosen.empty:
            raise SteelyardError(f"None of {listing(sorted(known))} is left for the aggregate.")
        if whitelist and (unknown := [name for name in names if name not in known]):
            warn(f"The aggregate goes without {listing(unknown)}: there is no such scenario.")
        return chosen

    def clear_repeated_scenarios(self, source_to_keep: str | None = None) -> None:
        self.df = frames.without_repeats(rows_of(self), source_to_keep)

    def normalize_scores_per_scenario(self, lower_is_better: bool = False) -> pd.DataFrame:
        """Scale each scenario to run from 0 to 1, in place; a constant one becomes 1.

        `lower_is_better` reverses those that were not reversed when they were read.
        """
        scaled = self._scaled()
        if lower_is_better:
            scaled = scaled.where(self._is_reversed(), 1 - scaled)
        self.df = self.df.assign(score=scaled)
        return self.df

    def get_models(self) -> np.ndarray:
        return np.asarray(rows_of(self)["model"].unique(), dtype=object)

    def get_scenarios(self) -> np.ndarray:
        return np.asarray(rows_of(self)["scenario"].unique(), dtype=object)

    def get_model_appearances_count(self) -> dict[str, int]:
        return self._counts("model")

    def get_scenario_appearances_count(self) -> dict[str, int]:
        return self._counts("scenario")

    get_model_appearences_count = get_model_appearances_count
    get_scenario_appearences_count = get_scenario_appearances_count

    def _counts(self, column: str) -> dict[str, int]:
        counts = rows_of(self).groupby(column).size()
        return counts.sort_values(ascending=False, kind="stable").to_dict()

    def show_overlapping_model_counts(self, path: StrPath | None = None) -> Path:
        return figures.draw_overlaps(rows_of(self), path)


def rows_of(benchmark: Benchmark) -> pd.DataFrame:
    if benchmark.is_empty:
        raise SteelyardError("This Benchmark has no scores.")
    return benchmark.df
