"""Lays each kind of circuit Result out as tables and charts."""

from collections.abc import Callable, Mapping
from typing import Any

from steelyard.circuits import results
from steelyard.circuits.cells import Cell
from steelyard.circuits.layouts.comparison import comparison_view
from steelyard.circuits.layouts.grid import grid_view
from steelyard.circuits.layouts.measurement import measurement_view, positions_view, smallest_view
from steelyard.circuits.layouts.pages import (
    ABOVE_ONE,
    AREA_TITLES,
    AUROCS,
    BASELINE,
    INTERVALS,
    RANKINGS,
    curve_chart,
    ends_sentence,
    page,
    pictures,
    run_facts,
    strongest_grids,
    task_grids,
)
from steelyard.circuits.scoring import (
    RANDOM,
    REPEATED,
    SIZES,
    chance_areas,
    marked,
    percent,
    seen_sentence,
)
from steelyard.core.axes import same_axes
from steelyard.core.result import Result, Score, format_score
from steelyard.core.view import GREY, PALETTE, Chart, Grid, View
from steelyard.tasks.mib import verdict_view

_LABELS = {"faithfulness": "Faithfulness", **AREA_TITLES}
_FORMS = {"scores": "one file of scores", "members": "nine files of flags"}


def view(result: Result) -> View:
    """Lay out any circuit Result, a circuit's `discovery` or an ablation's `training`."""
    kind = results.kind_of(result)
    if kind is None:
        return result.view()
    return _VIEWS[kind](result if isinstance(result, kind) else kind(**dict(result)))


def _discovery_view(result: results.Discovery) -> View:
    settings = result.provenance.settings
    title = f"{settings['level'].capitalize()} scores by {settings['method']}"
    strongest = strongest_grids(result)
    summary = [*task_grids(result.details.get("task")), *strongest]
    return page(result, title, run_facts(result), summary, pictures(result))


def _evaluation_view(result: results.Evaluation | results.PublishedCurves) -> View:
    details = result.details
    runs: dict[str, Result] = {details.get("label", "Circuit"): result}
    if "repeats" in details:
        own = {key: value for key, value in details.items() if key != "repeats"}
        runs = {"Mean circuit": result.model_copy(update={"details": own}), "Repeats": result}
    charts = same_axes([curve_chart(ranking, runs) for ranking in details.get("curves", ())])
    sizes = _curve_grid(result) if charts else _edge_count_grid(details)
    summary = [*task_grids(details.get("task")), _score_grid(result), sizes, *_size_grids(result)]
    drawn = pictures(result) if "strongest_edges" in details else []
    return page(result, "Circuit faithfulness", run_facts(result), summary, [*charts, *drawn])


def _ablation_view(result: results.AblationTraining) -> View:
    losses = result.details["losses"]
    rows = [[row["sublayer"], f"{row['mean']:.3f}", f"{row['optimal']:.3f}"] for row in losses]
    caption = "Next-token cross-entropy with that sublayer alone ablated."
    grid = Grid("Losses", ["Sublayer", "Mean ablation", "Optimal ablation"], rows, caption)
    return page(result, "Optimal ablation", run_facts(result), [grid])


def _drawing_view(result: results.Drawing) -> View:
    details, level = result.details, result.provenance.settings["level"]
    flagged = f"{details['n_flagged']:,} edges flagged" if details["n_flagged"] else None
    facts, title = [details["graph"], f"{level} level", flagged], details["file"] or "Circuit"
    facts += run_facts(result)
    return page(result, title, facts, strongest_grids(result), pictures(result))


def _ensemble_view(result: results.EnsembleDiscovery) -> View:
    details, settings = result.details, result.provenance.settings
    rows = [
        [member["name"], f"{member['weight']:.3g}", f"{member['mean_magnitude']:.3g}"]
        for member in details["members"]
    ]
    members = Grid("Members", ["Circuit", "Weight", "Mean magnitude"], rows)
    facts = [details["graph"], f"{settings['level']} level", f"scale: {settings['scale']}"]
    summary = [members, *strongest_grids(result)]
    return page(result, f"Ensemble of {len(rows)} circuits", facts, summary, pictures(result))


def _verdict_view(result: results.CircuitVerdict) -> View:
    submission = result.details["submission"]
    rows = [
        [
            str(Cell.of(c)),
            c["folder"],
            _FORMS[c["form"]],
            " and ".join(map(str.upper, c["objectives"])),
        ]
        for c in submission["circuits"]
    ]
    valid = Grid("Valid circuits", ["Valid cell", "Folder", "Form", "For"], rows, numeric=False)
    return verdict_view(result, valid, submission["level"] and f"{submission['level']} level")


def _score_grid(result: results.Evaluation | results.PublishedCurves) -> Grid:
    details: Mapping[str, Any] = result.details
    scores = result.scores
    digits = details.get("digits")  # those that a redacted Result keeps; CMD has one more
    rows = [
        [label, format_score(scores[name], 4 if digits is None else digits + (name == "cmd"))]
        for name, label in _LABELS.items()
        if name in scores
    ]
    notes = [INTERVALS] if any(score.low is not None for score in scores.values()) else []
    if n_seen := details.get("seen_pairs"):
        notes.append(seen_sentence(n_seen, details["pairs"]["kept"]))
    names = [name for name in _LABELS if name in scores]
    columns = {marked(details.get("label", "Circuit"), details): [row[1] for row in rows]}
    if "repeats" in details:
        columns = {marked("Mean circuit", details): [row[1] for row in rows]}
        label = f"Mean over {len(details['repeats']['samples'])} repeats"
        columns[label] = [format_score(scores[REPEATED + name], 4) for name in names]
        notes.append(
            "The mean circuit ranks by the repeats' mean scores. The next column averages each "
            "repeat's own CPR or CMD, and its intervals also cover the choice of the samples."
        )
    if "cpr" in scores and scores["cpr"].value > 1:
        notes.append(ABOVE_ONE)
    if RANDOM + "cpr" in scores:
        columns["Random, measured"] = [format_score(scores[RANDOM + name], 4) for name in names]
    elif "curves" in details:
        columns["Random baseline"] = [f"{chance_areas()[name]:.2f}" for name in names]
        notes.append(BASELINE + " `evaluate --random 5` measures it." * (digits is None))
    table = list(zip((row[0] for row in rows), *columns.values(), strict=True))
    return Grid("Scores", ["Score", *columns], table, " ".join(notes))


def _edge_count_grid(details: Mapping[str, Any]) -> Grid:
    """Count the edges of one circuit that was run by its flags."""
    counts = [f"{round(details[key], 1):,}" for key in ("flagged_edges", "edges", "n_edges")]
    return Grid(
        "Size",
        ["", "Flagged", "After pruning", "In the model"],
        [["Edges", *counts]],
        "A faithfulness of 1 is the full model, and 0 is the empty circuit.",
    )


def _curve_grid(result: Result) -> Grid:
    curves = result.details["curves"]
    rows = [[percent(size)] for size in SIZES]
    for curve in curves.values():
        for i, row in enumerate(rows):
            point = Score(
                value=curve["faithfulness"][i], low=curve["low"][i], high=curve["high"][i]
            )
            row += [f"{round(curve['edges'][i], 1):,}", format_score(point, 2)]
    header = ["Size", *(name for ranking in curves for name in ("Edges", RANKINGS[ranking]))]
    if "metric" not in result.details:
        return Grid("Faithfulness", header, rows, "1 is the full model and 0 the empty circuit.")
    level, whose = result.provenance.settings["level"], "These are the mean circuit's. "
    weighted = ", by the share of neurons that they carry" * (level == "neuron")
    caption = f"{ends_sentence(result)} Edges are counted after pruning{weighted}."
    return Grid("Faithfulness", header, rows, whose * ("repeats" in result.details) + caption)


def _size_grids(result: Result) -> list[Grid]:
    """List the faithfulness at the user's own sizes, if there are any."""
    rows: dict[int, list[str]] = {}
    for point in result.details.get("sizes", ()):
        score = Score(value=point["value"], low=point["low"], high=point["high"])
        row = rows.setdefault(point["count"], [f"{point['count']:,}"])
        row += [f"{round(point['edges'], 1):,}", format_score(score, 2)]
    header = [f"Best {result.provenance.settings.get('level')}s"]
    header += [name for title in RANKINGS.values() for name in ("Edges", title)]
    return [Grid("Faithfulness at your sizes", header, list(rows.values()))] if rows else []


def _recovery_view(result: results.Recovery) -> View:
    details, source, roc = result.details, result.provenance, result.details["roc"]
    facts = [
        "InterpBench" if source.data == "official" or "cell" in details else source.data,
        f"{details['n_true_edges']:,} true edges of {details['n_edges']:,}",
        f"ranked by the magnitude of {source.settings['level']} scores",
    ]
    digits = details.get("digits", 4)
    scores = [[label, format_score(result.scores[name], digits)] for name, label in AUROCS.items()]
    caption = "In brackets: 95% intervals over the edges, taken as independent."
    columns = zip(roc["sizes"], roc["edges"], roc["tpr"], roc["fpr"], roc["precision"], strict=True)
    points = [
        [percent(size), f"{edges:,}", *("-" if rate is None else f"{rate:.3f}" for rate in rates)]
        for size, edges, *rates in columns
    ]
    header = ["Size", "Edges", "TPR (recall)", "FPR", "Precision"]
    summary = [
        Grid("Scores", ["Score", "Circuit"], scores, caption),
        Grid("Circuits", header, points, "Edges are counted after pruning."),
    ]
    chart = _roc_chart(roc, details["rank_roc"])
    return page(result, "Recovery of a known circuit", facts, summary, [chart])


def _roc_chart(roc: results.RocPoints, ranking: results.RocRates) -> Chart:
    traces: list[dict[str, Any]] = [
        {
            "x": roc["fpr"],
            "y": roc["tpr"],
            "customdata": roc["edges"],
            "name": "Ten greedy circuits",
            "mode": "lines+markers",
            "line": {"color": PALETTE[0]},
            "hovertemplate": "TPR %{y:.3f}, FPR %{x:.3f} with %{customdata:,} edges",
        },
        {
            "x": ranking["fpr"],
            "y": ranking["tpr"],
            "name": "Every edge by rank",
            "mode": "lines",
            "line": {"color": PALETTE[1]},
            "hovertemplate": "TPR %{y:.3f}, FPR %{x:.3f}",
        },
        {
            "x": [0, 1],
            "y": [0, 1],
            "name": "Chance",
            "mode": "lines",
            "line": {"color": GREY, "width": 1, "dash": "dot"},
            "hoverinfo": "skip",
        },
    ]
    layout = {
        "height": 460,
        "xaxis": {"title": {"text": "False positive rate"}},
        "yaxis": {"title": {"text": "True positive rate"}},
    }
    caption = "AUROC is the area under the ten circuits, and rank AUROC under the whole ranking."
    return Chart("ROC curves", traces, layout, caption, name="roc")


_VIEWS: dict[type[Result], Callable[[Any], View]] = {
    results.Discovery: _discovery_view,
    results.EnsembleDiscovery: _ensemble_view,
    results.Evaluation: _evaluation_view,
    results.PublishedCurves: _evaluation_view,
    results.AblationTraining: _ablation_view,
    results.Drawing: _drawing_view,
    results.Recovery: _recovery_view,
    results.CircuitComparison: comparison_view,
    results.GridResult: grid_view,
    results.Measurement: measurement_view,
    results.SmallestCircuit: smallest_view,
    results.PositionScores: positions_view,
    results.CircuitVerdict: _verdict_view,
}
