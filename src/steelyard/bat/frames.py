"""To and from the long frame that a `Benchmark` holds."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from steelyard.agreement.spelling import july_model_key, scenario_key
from steelyard.agreement.stats.correlation import Floats
from steelyard.agreement.tables import headings
from steelyard.agreement.tables.columns import prepared, score_columns, told_apart
from steelyard.agreement.tables.header import TextTable
from steelyard.agreement.tables.layouts import benchmark_column
from steelyard.agreement.tables.reading import directed, require_directions
from steelyard.agreement.tables.table import Column, ScoreTable, listing, rounded
from steelyard.agreement.tables.values import ScoreCells, check_scale
from steelyard.core.errors import SteelyardError, quote, warn
from steelyard.core.progress import note
from steelyard.core.rows import Sheet

PARTS = "aggragated_from"
_KEY = ["model", "scenario", "source"]
_KNOWN = (*_KEY, "score", "tag", PARTS)
_MISSING = ("", "-", "\N{EN DASH}", "\N{EM DASH}", "n/a")
_DIVIDING = headings.METRIC + headings.SETTING
_EDITIONS = headings.EDITION + headings.STAGE

Scenario = tuple[str, str]
"""Its name and its source."""


def tidy(
    given: pd.DataFrame, source: str | None, *, keyed: bool, lower_is_better: bool
) -> tuple[pd.DataFrame, set[Scenario]]:
    """A new long frame from a wide or a long one, and the scenarios in which lower is better."""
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
    """Each scenario with its direction, once its scores are known to be on one scale."""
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
        check_scale(written, models, scores)
        columns.append(directed(written, scores))
    require_directions(columns, "")
    return columns


def _place(models: Sequence[str], scenario: str, row: int) -> str:
    return f"The score of {quote(models[row])} on {quote(scenario)}"


def _keyed(frame: pd.DataFrame) -> pd.DataFrame:
    models, scenarios = frame["model"].map(july_model_key), frame["scenario"].map(scenario_key)
    return frame.assign(model=models, scenario=scenarios)


def _finished(frame: pd.DataFrame) -> pd.DataFrame:
    """With the first of a model's scores in a scenario, and with BenchBench's columns."""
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
    cells = prepared(cells, label)
    frame = frame.iloc[cells.lines].reset_index(drop=True)
    frame["model"] = [name or None for name in told_apart(cells, label, _EDITIONS)]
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
    """The frame as text, so that its columns and rows are judged as a file's are."""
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


def from_tables(tables: Sequence[ScoreTable]) -> tuple[pd.DataFrame, set[Scenario]]:
    """As `tidy`, for tables that have been read. Of names with one key, the best score stays."""
    columns = [column for table in tables for column in table.columns]
    require_directions(columns, "")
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


def without_repeats(frame: pd.DataFrame, source_to_keep: str | None = None) -> pd.DataFrame:
    """Of each scenario's sources: the one named, or the one whose models are scored most often."""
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
    """Scenarios and models in the order of their names, and the scores [scenarios, models]."""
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
