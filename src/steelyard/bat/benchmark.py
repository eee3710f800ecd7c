"""Hold the scores of models on scenarios, BenchBench's word for benchmarks, as one long frame."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from steelyard.agreement.aggregates import Aggregator
from steelyard.agreement.catalogs import load_catalog
from steelyard.agreement.correlation import Floats
from steelyard.agreement.names import july_model_key, scenario_key
from steelyard.agreement.tables import headings
from steelyard.agreement.tables.columns import distinct_names, prepare, score_columns
from steelyard.agreement.tables.header import TextTable
from steelyard.agreement.tables.layouts import benchmark_column
from steelyard.agreement.tables.reading import checked_column, read_scores, require_directions
from steelyard.agreement.tables.table import Column, ScoreTable, listing, rounded
from steelyard.agreement.tables.values import ScoreCells
from steelyard.bat.reporter import draw_overlaps
from steelyard.core.errors import SteelyardError, choose, quote, warn
from steelyard.core.files import StrPath, as_path
from steelyard.core.progress import note
from steelyard.core.rows import Sheet

_PACKAGED_CATALOG = "assets/benchmarks"
PARTS = "aggragated_from"  # BenchBench's spelling
_KEY = ["model", "scenario", "source"]
_KNOWN = (*_KEY, "score", "tag", PARTS)
_MISSING = ("", "-", "\N{EN DASH}", "\N{EM DASH}", "n/a")
_DIVIDING = headings.METRIC + headings.SETTING
_EDITIONS = headings.EDITION + headings.STAGE

Scenario = tuple[str, str]
"""A scenario's name and its source."""


class Benchmark:
    """The scores of models on scenarios, in the frame `df`.

    `df` has the columns model, scenario, score, source and aggragated_from, and may be filtered
    and assigned back. Names get the keys of BenchBench's leaderboard. A scenario in which lower is
    better, such as an error rate, is scaled to run from 1 to 0, so that higher is better.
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
        self._reversed: set[Scenario] = set()
        if df is not None and len(df):
            self.assign_df(df, data_source, normalized_names)

    @property
    def is_empty(self) -> bool:
        """Whether there are no scores."""
        return self.df is None or self.df.empty

    def assign_df(
        self,
        df: pd.DataFrame,
        data_source: str | None = None,
        normalized_names: bool = False,
        lower_is_better: bool = False,
    ) -> None:
        """Replace the scores with those of a wide or a long frame."""
        self._assign(
            *_tidy(df, data_source, keyed=normalized_names, lower_is_better=lower_is_better)
        )

    def _assign(self, frame: pd.DataFrame, lower: set[Scenario]) -> None:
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
        """Build a Benchmark from what `steelyard.agreement.read_scores` has read."""
        benchmark = cls()
        benchmark._assign(*_from_tables(tables))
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
        """Add another Benchmark's scores to this one, and return this one."""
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
        scenarios, models, scores = to_scores(_without_repeats(chosen))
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
        added[PARTS] = [list(scenarios) for _ in range(len(added))]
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
        """Call `add_aggregate` by the name and order of arguments of BenchBench's leaderboard."""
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
        """Keep one source of each scenario: `source_to_keep`, or else the best connected."""
        self.df = _without_repeats(rows_of(self), source_to_keep)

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
        """List the models."""
        return np.asarray(rows_of(self)["model"].unique(), dtype=object)

    def get_scenarios(self) -> np.ndarray:
        """List the scenarios."""
        return np.asarray(rows_of(self)["scenario"].unique(), dtype=object)

    def get_model_appearances_count(self) -> dict[str, int]:
        """Count each model's scores, with the highest count first."""
        return self._counts("model")

    def get_scenario_appearances_count(self) -> dict[str, int]:
        """Count each scenario's scores, with the highest count first."""
        return self._counts("scenario")

    get_model_appearences_count = get_model_appearances_count
    get_scenario_appearences_count = get_scenario_appearances_count

    def _counts(self, column: str) -> dict[str, int]:
        counts = rows_of(self).groupby(column).size()
        return counts.sort_values(ascending=False, kind="stable").to_dict()

    def show_overlapping_model_counts(self, path: StrPath | None = None) -> Path:
        """Draw how many models every two scenarios share, and return the page's path."""
        return draw_overlaps(rows_of(self), path)


def rows_of(benchmark: Benchmark) -> pd.DataFrame:
    """Give a Benchmark's frame, or raise if it has no scores."""
    if benchmark.is_empty:
        raise SteelyardError("This Benchmark has no scores.")
    return benchmark.df


def _tidy(
    given: pd.DataFrame, source: str | None, *, keyed: bool, lower_is_better: bool
) -> tuple[pd.DataFrame, set[Scenario]]:
    """Make a long frame from a wide or long one, and find the scenarios where lower is better."""
    frame = _long(given)
    if source:
        frame["source"] = source
    elif "source" not in frame:
        raise SteelyardError("Give a data_source, or a frame with a column named source.")
    frame["score"] = _numbers(frame)
    frame = frame.dropna(subset="score")
    if nameless := int(frame[_KEY].isna().any(axis=1).sum()):
        warn(f"Left out {nameless} scores that lack a model, a scenario or a source.")
    frame = frame.dropna(subset=_KEY).astype(dict.fromkeys(_KEY, str))
    lower = {
        (column.name if keyed else scenario_key(column.name), column.source)
        for column in _checked(frame, lower_is_better)
        if column.lower_is_better
    }
    written = frame["model"]
    frame = frame if keyed else _keyed(frame)
    if (repeated := frame.duplicated(_KEY, keep=False)).any():
        warn(f"Took the mean of several scores for {listing(written[repeated])}.")
        means = frame[repeated].groupby(_KEY)["score"].transform("mean").map(rounded)
        frame.loc[repeated, "score"] = means
    return _finished(frame), lower


def _checked(frame: pd.DataFrame, lower_is_better: bool) -> list[Column]:
    """Check that each scenario's scores are on one scale, and find its direction."""
    for name in (name for name in frame if headings.word(str(name)) in _DIVIDING):
        if (frame.groupby(_KEY)[name].nunique() > 1).any():
            raise SteelyardError(
                f"A model has scores for several values of {quote(name)} in one scenario. Keep "
                "one value, or add it to the scenario's name."
            )
    columns = []
    for (scenario, source), rows in frame.groupby(["scenario", "source"], sort=False):
        models, scores = rows["model"].tolist(), rows["score"].to_numpy()
        column = Column(str(scenario), str(source))
        written = ScoreCells(
            column,
            np.arange(len(rows)),
            list(map(str, scores)),
            partial(_place, models, column.name),
            measure=str(rows["metric"].iloc[0]) if "metric" in rows else "",
            lower=lower_is_better or None,
        )
        columns.append(checked_column(written, models, scores))
    require_directions(columns)
    return columns


def _place(models: Sequence[str], scenario: str, row: int) -> str:
    return f"The score of {quote(models[row])} on {quote(scenario)}"


def _keyed(frame: pd.DataFrame) -> pd.DataFrame:
    models, scenarios = frame["model"].map(july_model_key), frame["scenario"].map(scenario_key)
    return frame.assign(model=models, scenario=scenarios)


def _finished(frame: pd.DataFrame) -> pd.DataFrame:
    """Keep the first of a model's scores in a scenario, and lay out BenchBench's columns."""
    frame = frame.drop_duplicates(_KEY).sort_index().reset_index(drop=True)
    frame[PARTS] = [[] for _ in range(len(frame))]
    return frame[["model", "scenario", "score", "source", PARTS, *["tag"] * ("tag" in frame)]]


def _long(given: pd.DataFrame) -> pd.DataFrame:
    folded = {name: str(name).strip().lower() for name in given.columns}
    frame = given.drop(columns=[name for name in folded if folded[name] == "unnamed: 0"])
    known = (*_KNOWN, "metric")
    frame = frame.rename(columns={name: key for name, key in folded.items() if key in known})
    if "model" not in frame:
        raise SteelyardError(f"There is no column named model among {listing(map(str, folded))}.")
    if "scenario" in frame and "score" not in frame:
        raise SteelyardError("A frame with a column named scenario needs one named score.")
    cells = _cells(frame)
    label = cells.names.index("model")
    cells = prepare(cells, label)
    frame = frame.iloc[cells.lines].reset_index(drop=True)
    frame["model"] = [name or None for name in distinct_names(cells, label, _EDITIONS)]
    if "scenario" in frame:
        if extra := [str(name) for name in frame if name not in _KNOWN]:
            note(f"Ignored the columns {listing(extra)}.")
        return frame
    labels = [name for name in ("model", "source", "tag") if name in frame]
    taken = list(map(cells.names.index, labels))
    rest = [place for place in range(len(cells.names)) if place not in taken]
    if not rest:
        raise SteelyardError("The frame has no column of scores.")
    if (benchmark := benchmark_column(cells, label)) not in (None, *taken):
        raise SteelyardError(
            f"The column {quote(cells.names[benchmark or 0])} seems to name benchmarks. Call it "
            "scenario, and the column of scores score."
        )
    if any(cells.kind(place) == "numbers" for place in rest):
        rest = list(score_columns(cells, taken))
    wide = frame[labels].assign(**{cells.names[place]: cells.columns[place] for place in rest})
    long = wide.melt(labels, var_name="scenario", value_name="\0score")
    return long.rename(columns={"\0score": "score"})


def _cells(frame: pd.DataFrame) -> TextTable:
    """Turn a frame into text, so that its columns and rows are judged as a file's are."""
    texts = frame.astype(object).map(str).mask(frame.isna(), "")
    return TextTable(
        Sheet("The frame", [], "row"),
        list(map(str, frame.columns)),
        list(texts.to_numpy().T.tolist()),
        list(range(len(frame))),
        lambda what: note(f"The frame: {what}."),
    )


def _numbers(frame: pd.DataFrame) -> pd.Series:
    cells = frame["score"]
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    empty = cells.isna() | cells.astype(str).str.strip().str.lower().isin(_MISSING)
    if (wrong := ~np.isfinite(numbers) & ~empty).any():
        row = frame[wrong].iloc[0]
        raise SteelyardError(
            f"The score of {quote(row['model'])} on {quote(row['scenario'])} must be numeric, not "
            f"{quote(str(row['score']))}."
        )
    return cells.mask(empty).astype(float)  # pandas' own parser may lose a last digit


def _from_tables(tables: Sequence[ScoreTable]) -> tuple[pd.DataFrame, set[Scenario]]:
    """Do what `_tidy` does for tables that were read. Names with one key keep the best score."""
    columns = [column for table in tables for column in table.columns]
    require_directions(columns)
    rows = [
        (model, column.name, score, column.source, column.tag, merit)
        for table in tables
        for column, scores, merits in zip(
            table.columns, table.scores.T, table.oriented.T, strict=True
        )
        for model, score, merit in zip(table.models, scores, merits, strict=True)
    ]
    frame = pd.DataFrame(rows, columns=["model", "scenario", "score", "source", "tag", "merit"])
    frame = _keyed(frame.dropna()).sort_values("merit", ascending=False, kind="stable")
    lower = {(scenario_key(c.name), c.source) for c in columns if c.lower_is_better}
    return _finished(frame), lower


def _without_repeats(frame: pd.DataFrame, source_to_keep: str | None = None) -> pd.DataFrame:
    """Keep the named source of each scenario, or the one whose models are scored most often."""
    weights = frame.assign(weight=frame["model"].map(frame["model"].value_counts()))
    columns = weights.groupby(["scenario", "source"], as_index=False)["weight"].sum()
    columns["named"] = columns["source"] == source_to_keep
    columns = columns.sort_values(["named", "weight", "source"], ascending=[False, False, True])
    kept = columns.drop_duplicates("scenario").set_index("scenario")["source"]
    stays = frame["source"] == frame["scenario"].map(kept)
    for scenario, lost in frame[~stays].groupby("scenario")["source"]:
        note(f"Kept {quote(scenario)} from {quote(kept[scenario])}, not from {listing(lost)}.")
    return frame[stays].reset_index(drop=True)


def to_scores(frame: pd.DataFrame) -> tuple[list[str], list[str], Floats]:
    """Give the sorted scenarios, the sorted models and the scores [scenarios, models]."""
    sources = frame.groupby("scenario")["source"].nunique()
    if (sources > 1).any():
        raise SteelyardError(
            f"Several sources have {listing(sources.index[sources > 1])}. "
            "Call clear_repeated_scenarios() first."
        )
    if (twice := frame.duplicated(_KEY)).any():
        raise SteelyardError(f"One scenario scores {listing(frame['model'][twice])} twice.")
    wide = frame.pivot(index="scenario", columns="model", values="score")
    return list(wide.index), list(wide.columns), wide.to_numpy(dtype=float)
