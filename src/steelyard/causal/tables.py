"""The tables and charts of one task and variable, for a terminal, a report or a page."""

from collections.abc import Mapping
from typing import Any

from steelyard.causal import charts
from steelyard.core.result import Result, Score
from steelyard.core.view import Chart, Grid, format_score

METRICS = {"iia": "IIA (higher is better)", "mse": "MSE (lower is better)"}
_BASELINES = {"control": "Random subspace", "full_vector": "Full vector"}
_CHOSEN = {
    "validation": "Chosen on validation",
    "other half": "Chosen on the other half of the rows",
}


def cell_blocks(result: Result) -> tuple[list[Grid], list[Chart | Grid]]:
    """A View's summary and details."""
    details = result.details
    summary = [_score_grid(result), _set_grid(details)]
    if details["linear_model"]:
        summary.append(_linear_grid(details["linear_model"]))
    pictures = filter(
        None, (charts.heat_map(details), charts.profile(details), charts.losses(details))
    )
    return summary, [*pictures, _site_grid(details)]


def published_blocks(result: Result) -> tuple[list[Grid], list[Chart | Grid]]:
    """As `cell_blocks`, for what one of MIB's files says of a cell."""
    details, labels = result.details, {"best": "Best layer", "average": "Mean over layers"}
    rows = [[label, format_score(result.scores[key])] for key, label in labels.items()]
    grid = Grid("Scores", ["Score", METRICS[details["metric"]]], rows, "The file has no intervals.")
    picture = charts.heat_map(details) if details["sites"] else None
    return [grid], [picture] if picture else []


def _score_grid(result: Result) -> Grid:
    details, scores = result.details, result.scores
    runs, selection = details["sites"], details["selection"]
    baselines = [name for name in _BASELINES if f"{name}/best" in scores]
    best = runs[details["best"]]

    def row(label: str, key: str, where: str) -> list[str]:
        others = (scores.get(f"{name}/{key}") for name in baselines)
        return [label, where, *(format_score(s) if s else "" for s in (scores[key], *others))]

    rows = [
        row("Best on these pairs" if len(runs) > 1 else "Score", "best", charts.run_label(best))
    ]
    if selection and selection["on"]:
        where = "; ".join(charts.run_label(runs[index]) for index in selection["sites"])
        rows.append(row(_CHOSEN[selection["on"]], "selected", where))
    if len(layers := {run["layer"] for run in runs}) > 1:
        some = "all" if details["covers_every_layer"] else "only"
        rows.append(row("Mean over layers", "average", f"{some} {len(layers)} layers"))
    caption = "In brackets: 95% intervals over the rows."
    if baselines:
        gains = (format_score(scores[f"best_minus_{name}"]) for name in baselines)
        rows.append(["Best, less each baseline's best", "", "", *gains])
        caption += (
            f" The best site swaps {best['features']:,} features and has "
            f"{best['parameters']:,} parameters."
        )
    header = [
        METRICS[details["metric"]],
        "Site",
        details["method"],
        *(_BASELINES[name] for name in baselines),
    ]
    return Grid("Scores", header, rows, caption)


def _set_grid(details: Mapping[str, Any]) -> Grid:
    best = details["sites"][details["best"]]["sets"]
    rows = [
        [name, *(f"{counts[key]:,}" for key in ("total", "kept", "used")), f"{best[name]:.3f}"]
        for name, counts in details["sets"].items()
    ]
    outside = details["rows_outside_the_task"]
    caption = f"{outside:,} rows are outside the task and were left out." if outside else ""
    header = ["Counterfactual set", "Pairs", "Kept by the filter", "Scored", "At the best site"]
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
