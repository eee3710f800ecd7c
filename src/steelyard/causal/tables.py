"""The tables and charts of one task and variable, for a terminal, a report or a page."""

from collections.abc import Mapping
from typing import Any

from steelyard.causal import charts
from steelyard.core.result import Result, Score, format_score
from steelyard.core.view import Chart, Grid

METRICS = {"iia": "IIA (higher is better)", "mse": "MSE (lower is better)"}
_BASELINES = {"control": "Random subspace", "full_vector": "Full vector"}
_CHOSEN = {
    None: "Score",
    "validation": "Selected on validation",
    "other half": "Selected on the other half of the rows",
}
_BEST = "Best on these pairs (biased upward)"


def cell_blocks(result: Result) -> tuple[list[Grid], list[Chart | Grid]]:
    """A View's summary and details. No score on a pair that was trained on is shown."""
    details = result.details
    if unseen := details.get("unseen"):
        runs = zip(details["sites"], unseen, strict=True)
        details = details | {"sites": [run | figures for run, figures in runs]}
    summary = [_score_grid(result), _set_grid(details)]
    if details["linear_model"]:
        summary.append(_linear_grid(details["linear_model"]))
    pictures = filter(
        None, (charts.heat_map(details), charts.profile(details), charts.losses(details))
    )
    return summary, [*pictures, _site_grid(details)]


def published_blocks(result: Result) -> tuple[list[Grid], list[Chart | Grid]]:
    """As `cell_blocks`, for what one of MIB's files says of a cell."""
    details, scores = result.details, result.scores
    labels = {"selected": "Selected site", "best": _BEST, "average": "Mean over layers"}
    rows = [[label, format_score(scores[key])] for key, label in labels.items() if key in scores]
    caption = "MIB's files have no intervals."
    grid = Grid("Scores", ["Score", METRICS[details["metric"]]], rows, caption)
    picture = charts.heat_map(details) if details["sites"] else None
    return [grid], [picture] if picture else []


def trained_on_mark(details: Mapping[str, Any]) -> str:
    """What follows the name over a score that is not a held-out one."""
    share = details.get("trained_on")
    return f" (trained on {share:.0%} of these pairs)" if share else ""


def _score_grid(result: Result) -> Grid:
    details, scores = result.details, result.scores
    runs, selection = details["sites"], details["selection"]
    baselines = [name for name in _BASELINES if f"{name}/best" in scores]
    leading = [runs[index] for index in charts.leading_sites(details)]

    def row(label: str, where: str, key: str) -> list[str]:
        others = (scores.get(f"{name}/{key}") for name in baselines)
        return [label, where, *(format_score(s) if s else "" for s in (scores[key], *others))]

    def gains(key: str) -> list[list[str]]:
        found = (scores[f"{key}_minus_{name}"] for name in baselines)
        return [["Less each baseline", "", "", *map(format_score, found)]] if baselines else []

    rows = []
    # Results of 0.1.0, and those of a single row, have baselines only for `best`.
    compared = "best" if baselines and "control/selected" not in scores else "selected"
    if selection:
        where = "; ".join(map(charts.run_label, leading))
        rows.append(row(_CHOSEN[selection["on"]], where, "selected" if runs[1:] else compared))
        rows += gains(compared) if compared == "selected" or not runs[1:] else []
    caption = "In brackets: 95% intervals over the rows."
    if details.get("unseen"):
        caption += " Cross-validated: each row is scored by featurizers trained without it."
    elif runs[1:]:
        rows.append(row(_BEST, charts.run_label(runs[details["best"]]), "best"))
        rows += gains(compared) if compared == "best" else []
        if len(layers := {run["layer"] for run in runs}) > 1:
            some = "all" if details["covers_every_layer"] else "only"
            rows.append(row("Mean over layers", f"{some} {len(layers)} layers", "average"))
    if baselines:
        caption += (
            f" At {charts.run_label(leading[0])}, the method swaps {leading[0]['features']:,} "
            f"features and has {leading[0]['parameters']:,} parameters."
        )
    header = [
        METRICS[details["metric"]],
        "Site",
        details["method"] + trained_on_mark(details),
        *(_BASELINES[name] for name in baselines),
    ]
    return Grid("Scores", header, rows, caption, marked=[0] if selection else [])


def _set_grid(details: Mapping[str, Any]) -> Grid:
    leading = [details["sites"][index] for index in charts.leading_sites(details)]
    rows = [
        [
            name,
            *(f"{counts[key]:,}" for key in ("total", "kept", "used")),
            *(f"{run['sets'][name]:.3f}" for run in leading),
        ]
        for name, counts in details["sets"].items()
    ]
    outside = details["rows_outside_the_task"]
    caption = f"{outside:,} rows are outside the task and were left out." if outside else ""
    header = ["Counterfactual set", "Pairs", "Kept by the filter", "Scored"]
    header += [f"At {charts.run_label(run)}" for run in leading]
    return Grid("Pairs", header, rows, caption)


def _linear_grid(model: Mapping[str, float | None]) -> Grid:
    values = (model[key] for key in ("bias", "token_coeff", "position_coeff", "score"))
    row = ["Logit difference", *("not given" if v is None else f"{v:z.3f}" for v in values)]
    return Grid("Linear model", ["Target", "Bias", "Token", "Position", "R²"], [row])


def _site_grid(details: Mapping[str, Any]) -> Grid:
    baselines = [name for name in _BASELINES if name in details["sites"][0]]
    rows = [
        [
            charts.run_label(run),
            format_score(Score(**run)),
            *(f"{value:.3f}" for value in (*run["sets"].values(), *map(run.get, baselines))),
            f"{run['features']:,}",
            f"{run['parameters']:,}",
        ]
        for run in details["sites"]
    ]
    names = [*details["sets"], *(_BASELINES[name] for name in baselines)]
    return Grid(
        "Every site", ["Site", details["metric"].upper(), *names, "Features", "Parameters"], rows
    )
