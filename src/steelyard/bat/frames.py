"""To and from the long frame that a `Benchmark` holds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from steelyard.agreement.names import july_model_key, scenario_key
from steelyard.agreement.stats.ranks import Floats
from steelyard.agreement.tables import ScoreTable
from steelyard.agreement.tables.table import listing
from steelyard.core.errors import SteelyardError, quote, warn
from steelyard.core.progress import note

PARTS = "aggragated_from"
_KEY = ["model", "scenario", "source"]
_KNOWN = (*_KEY, "score", "tag", PARTS)
_MISSING = ("", "-", "\N{EN DASH}", "\N{EM DASH}", "n/a")


def tidy(
    given: pd.DataFrame, source: str | None, *, keyed: bool, lower_is_better: bool
) -> pd.DataFrame:
    """A new long frame from a wide or a long one."""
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
    written = frame["model"]
    if not keyed:
        frame = frame.assign(
            model=written.map(july_model_key), scenario=frame["scenario"].map(scenario_key)
        )
    if (repeated := frame.duplicated(_KEY, keep=False)).any():
        warn(f"Kept the best of several scores for {listing(written[repeated])}.")
        frame = frame.sort_values("score", ascending=lower_is_better, kind="stable")
        frame = frame.drop_duplicates(_KEY).sort_index()
    frame[PARTS] = [[] for _ in range(len(frame))]
    columns = ["model", "scenario", "score", "source", PARTS, *["tag"] * ("tag" in frame)]
    return frame[columns].reset_index(drop=True)


def _long(given: pd.DataFrame) -> pd.DataFrame:
    folded = {name: str(name).strip().lower() for name in given.columns}
    frame = given.drop(columns=[name for name in folded if folded[name] == "unnamed: 0"])
    frame = frame.rename(columns={name: key for name, key in folded.items() if key in _KNOWN})
    if "model" not in frame:
        raise SteelyardError(f"There is no column named model among {listing(map(str, folded))}.")
    if "scenario" in frame:
        if "score" not in frame:
            raise SteelyardError("A frame with a column named scenario needs one named score.")
        if extra := [str(name) for name in frame if name not in _KNOWN]:
            note(f"Ignored the columns {listing(extra)}.")
        return frame.reset_index(drop=True)
    labels = [name for name in ("model", "source", "tag") if name in frame]
    if len(labels) == len(frame.columns):
        raise SteelyardError("The frame has no column of scores.")
    long = frame.melt(labels, var_name="scenario", value_name="\0score")
    return long.rename(columns={"\0score": "score"})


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
    return numbers


def from_tables(tables: Sequence[ScoreTable]) -> pd.DataFrame:
    rows = [
        (model, column.name, score, column.source, column.tag)
        for table in tables
        for column, scores in zip(table.columns, table.scores.T.tolist(), strict=True)
        for model, score in zip(table.models, scores, strict=True)
    ]
    return pd.DataFrame(rows, columns=["model", "scenario", "score", "source", "tag"])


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
