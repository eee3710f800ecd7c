"""Lays out the causal track's Results as tables and charts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from steelyard.causal import charts
from steelyard.causal.charts import run_label
from steelyard.causal.options import FULL_VECTOR
from steelyard.causal.results import (
    AggregatedCell,
    CausalAggregate,
    CausalComparison,
    CausalResult,
    CausalSubmissionResult,
    CausalVerdict,
    Difference,
    PublishedCausalResult,
    ValidCellRecord,
    kind_of,
)
from steelyard.causal.sites import Site
from steelyard.core.errors import SteelyardError, count, printable
from steelyard.core.gate import with_gate
from steelyard.core.result import Provenance, Result, Score, format_score, provenance_grid
from steelyard.core.view import Chart, Grid, View, data_label, latex_text
from steelyard.tasks.mib import verdict_view

_METRICS = {"iia": "IIA (higher is better)", "mse": "MSE (lower is better)"}
_BASELINES = {"control": "Random subspace", "full_vector": "Full vector"}
_CHOSEN = {
    None: "Score",
    "validation": "Selected on validation",
    "other half": "Selected on the other half of the rows",
}
_BEST = "Best on these pairs (biased upward)"
_OVERALL = {"selected": "Selected site", "best": _BEST, "average": "Mean over layers"}
_COEFFICIENTS = {
    "bias": "Bias",
    "token_coeff": "Token",
    "position_coeff": "Position",
    "score": "R²",
}

Blocks = tuple[list[Grid], list[Chart | Grid]]
"""A View's summary, which a terminal shows too, and its details."""


def view(result: Result) -> View:
    """Lay out any causal Result for a terminal, a notebook, a report or the site."""
    if kind := kind_of(result):  # not validated, since a server shows rows of any age
        result = kind.model_construct(**dict(result))
    if isinstance(result, CausalVerdict):
        return _verdict_view(result)
    if isinstance(result, CausalSubmissionResult):
        return _submission_view(result)
    if isinstance(result, CausalComparison):
        return _comparison_view(result)
    if isinstance(result, CausalAggregate):
        return _aggregate_view(result)
    if isinstance(result, PublishedCausalResult):
        summary, rest = _published_blocks(result)
    elif isinstance(result, CausalResult):
        summary, rest = _cell_blocks(result)
    else:
        raise SteelyardError("This is not a Result of the causal variable track.")
    details, source = result.details, result.provenance
    title = f"Causal variable {details['variable']}, by {details['method']}"
    subtitle = _subtitle(source, source.model, source.task)
    return View(title, subtitle, summary, [*rest, provenance_grid(source)], details["warnings"])


def _subtitle(source: Provenance, *subject: str | None) -> str:
    split = source.split and f"{source.split} split"
    parts = [*subject, data_label(source.data), split, f"{source.protocol} protocol"]
    parts += [] if source.settings.get("filter", True) else ["unfiltered"]
    return " · ".join(filter(None, parts))


def _cell_blocks(result: CausalResult) -> Blocks:
    """Lay out one task and variable. No score on a pair that was trained on is shown."""
    details, runs = result.details, result.held_out_runs
    summary = [_score_grid(result), _set_grid(result)]
    if model := details["linear_model"]:
        row = ["Logit difference", *_coefficients(model, "not given")]
        summary.append(Grid("Linear model", ["Target", *_COEFFICIENTS.values()], [row]))
    drawn = [
        charts.heat_map(runs, details["variable"], details["metric"]),
        charts.profile(runs, details["metric"]),
        charts.losses(result),
    ]
    # Patches that were named one by one are few, and each one's score is wanted.
    if runs[1:] and result.provenance.settings.get("sites"):
        return [*summary, _site_grid(result)], list(filter(None, drawn))
    return summary, [*filter(None, drawn), _site_grid(result)]


def _published_blocks(result: PublishedCausalResult) -> Blocks:
    details, scores = result.details, result.scores
    rows = [[label, format_score(scores[key])] for key, label in _OVERALL.items() if key in scores]
    header = ["Score", _METRICS[details["metric"]]]
    chart = charts.heat_map(details["sites"], details["variable"], details["metric"])
    grid = Grid("Scores", header, rows, "MIB's files have no intervals.")
    return [grid], [chart] if chart else []


def _coefficients(model: Mapping[str, Any], absent: str) -> list[str]:
    return [absent if model[key] is None else f"{model[key]:z.3f}" for key in _COEFFICIENTS]


def _trained_on_mark(result: CausalResult) -> str:
    share = result.details.get("trained_on")
    return f" (trained on {share:.0%} of these pairs)" if share else ""


def _score_grid(result: CausalResult) -> Grid:
    details, scores = result.details, result.scores
    runs, selection = details["sites"], details["selection"]
    baselines = [name for name in _BASELINES if f"{name}/best" in scores]
    selected = [runs[index] for index in result.selected_indices]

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
        where = "; ".join(map(run_label, selected))
        rows.append(row(_CHOSEN[selection["on"]], where, "selected" if runs[1:] else compared))
        rows += gains(compared) if compared == "selected" or not runs[1:] else []
    caption = "In brackets: 95% intervals over the rows."
    if details.get("unseen"):
        caption += " Cross-validated: each row is scored by featurizers trained without it."
    elif runs[1:]:
        rows.append(row(_BEST, run_label(runs[details["best"]]), "best"))
        rows += gains(compared) if compared == "best" else []
        is_joint = any(run["sites"][1:] for run in runs)  # such a patch is at no one layer
        if len(layers := {run["layer"] for run in runs}) > 1 and not is_joint:
            some = "all" if details["covers_every_layer"] else "only"
            rows.append(row("Mean over layers", f"{some} {len(layers)} layers", "average"))
    if baselines:
        caption += (
            f" At {run_label(selected[0])}, the method swaps {selected[0]['features']:,} "
            f"features and has {selected[0]['parameters']:,} parameters."
        )
    header = [
        _METRICS[details["metric"]],
        "Site",
        details["method"] + _trained_on_mark(result),
        *(_BASELINES[name] for name in baselines),
    ]
    return Grid("Scores", header, rows, caption, marked=[0] if selection else [])


def _set_grid(result: CausalResult) -> Grid:
    details = result.details
    selected = [result.held_out_runs[index] for index in result.selected_indices]
    rows = [
        [
            name,
            *(f"{n:,}" for n in (counts["total"], counts["kept"], counts["used"])),
            *(f"{run['sets'][name]:.3f}" for run in selected),
        ]
        for name, counts in details["sets"].items()
    ]
    outside = details["rows_outside_the_task"]
    caption = f"{outside:,} rows are outside the task and were left out." if outside else ""
    header = ["Counterfactual set", "Pairs", "Kept by the filter", "Scored"]
    header += [f"At {run_label(run)}" for run in selected]
    return Grid("Pairs", header, rows, caption)


def _site_grid(result: CausalResult) -> Grid:
    details = result.details
    baselines = [name for name in _BASELINES if name in details["sites"][0]]
    rows = [
        [
            run_label(run),
            format_score(Score.model_validate(run)),
            *(f"{value:.3f}" for value in (*run["sets"].values(), *map(run.get, baselines))),
            f"{run['features']:,}",
            f"{run['parameters']:,}",
        ]
        for run in result.held_out_runs
    ]
    names = [*details["sets"], *(_BASELINES[name] for name in baselines)]
    header = ["Site", details["metric"].upper(), *names, "Features", "Parameters"]
    return Grid("Every site", header, rows)


def _comparison_view(result: CausalComparison) -> View:
    details, source = result.details, result.provenance
    compared, sites = details["compared"], details["site_differences"]
    runs = [
        [
            name,
            str(run["provenance"]["model"]),
            run["method"],
            f"{run['pairs']:,}",
            f"{run['patches']:,}",
            "; ".join(run["selected"]),
        ]
        for name, run in compared.items()
    ]
    caption = (
        "In brackets: paired 95% intervals over the rows. A run is ahead where the interval leaves "
        "out 0, and in the best score only if the selected one shows it too. The mean over layers "
        "is compared only between runs of the same sites."
    )
    if any(run["method"] != FULL_VECTOR for run in compared.values()):
        caption += (
            " The intervals do not cover training, so a verdict is about these featurizers and not "
            "their methods: another seed may give another."
        )
    header = ["Run", "Model", "Method", "Pairs", "Sites", "Selected"]
    leads = [gap for gap in sites if gap["ahead"] in ("first", "second")]
    tally = (
        f"A run is ahead at {len(leads):,} of {count(len(sites), 'shared site')}. That allows for "
        "their number, while each site's interval does not."
    )
    summary = [
        Grid("Runs", header, runs, numeric=False),
        _difference_grid("Differences", details["differences"], result, f"{caption} {tally}"),
        *([_difference_grid("Sites with a lead", leads, result)] if leads else []),
    ]
    blocks: list[Chart | Grid] = [charts.differences(result)]
    blocks += [_difference_grid("Every shared site", sites, result, tally)] if sites else []
    subtitle = _subtitle(source, source.task, count(details["pairs"], "shared pair"))
    title = f"Causal variable {details['variable']}: {len(compared)} runs"
    page = View(title, subtitle, summary, [*blocks, provenance_grid(source)], details["warnings"])
    return with_gate(page, details.get("gate"))


def _difference_grid(
    title: str, gaps: Sequence[Difference], result: CausalComparison, caption: str = ""
) -> Grid:
    rows = [
        [
            _OVERALL.get(gap["score"], gap["score"]),
            f"{gap['first']}: {gap['first_value']:.3f}",
            f"{gap['second']}: {gap['second_value']:.3f}",
            format_score(Score.model_validate(gap)),
            {"first": gap["first"], "second": gap["second"], "incomparable": "incomparable"}.get(
                gap["ahead"], "unclear"
            ),
        ]
        for gap in gaps
    ]
    header = [_METRICS[result.details["metric"]], "First", "Second", "Second less first", "Ahead"]
    return Grid(title, header, rows, caption)


def _submission_view(result: CausalSubmissionResult) -> View:
    details, source, scored = result.details, result.provenance, result.cells
    cells = [(c, scored[c["name"]]) for c in details["submission"]["cells"] if c["name"] in scored]
    summary, fits = _submission_grids(cells), []
    for cell, cell_result in cells:
        if submitted := cell["coefficients"]:
            fitted = cell_result.details["linear_model"] or submitted
            models = {"fitted, used": fitted, "submitted": submitted}
            models = {"submitted, used": submitted} if source.protocol == "upstream" else models
            fits += [[cell["name"], name, *_coefficients(m, "")] for name, m in models.items()]
    if fits:
        summary.append(
            Grid("Linear models", ["Cell", "IOI's target", *_COEFFICIENTS.values()], fits)
        )

    blocks: list[Chart | Grid] = []
    if failures := list(details["failures"].items()):
        blocks.append(
            Grid("Cells that failed", ["Cell", "Reason"], failures, numeric=False, urgent=True)
        )
    for name, cell_result in scored.items():
        for part in _cell_blocks(cell_result):
            blocks += [replace(block, title=f"{name}: {block.title}") for block in part]
    subtitle = _subtitle(source, details["submission"]["source"], source.model)
    blocks.append(provenance_grid(source))
    return View("Causal variable submission", subtitle, summary, blocks, details["warnings"])


def _submission_grids(cells: Sequence[tuple[ValidCellRecord, CausalResult]]) -> list[Grid]:
    def present(titles: dict[str, str]) -> dict[str, str]:
        return {key: titles[key] for key in titles if any(key in r.scores for _, r in cells)}

    def values(result: CausalResult, titles: dict[str, str]) -> list[str]:
        return [format_score(result.scores[key]) if key in result.scores else "" for key in titles]

    baselines = {f"{name}/selected": title for name, title in _BASELINES.items()}
    main = present({"selected": "Selected site"} | baselines)
    others = present({"best": "Best (biased upward)", "average": "Mean over layers"})
    scores, coverage = [], []
    for cell, result in cells:
        details, name = result.details, cell["name"] + _trained_on_mark(result)
        size = details["sites"][result.selected_indices[0]]["parameters"]
        scores.append([name, details["metric"].upper(), *values(result, main), f"{size:,}"])
        sets = details["sets"].values()
        kept = f"{sum(s['kept'] for s in sets):,} of {sum(s['total'] for s in sets):,}"
        coverage.append([cell["name"], _layers(cell), *values(result, others), kept])
    caption = (
        "IIA: higher is better. MSE: lower is better. In brackets: 95% intervals over the rows."
    )
    return [
        Grid("Scores", ["Cell", "Metric", *main.values(), "Parameters"], scores, caption),
        Grid("Coverage", ["Cell", "Layers", *others.values(), "Pairs kept"], coverage),
    ]


def _verdict_view(result: CausalVerdict) -> View:
    submission = result.details["submission"]
    rows = [
        [
            cell["name"],
            cell["model"],
            cell["method"],
            f"{len(cell['sites']):,}",
            _layers(cell),
            f"{cell['n_parameters']:,}",
            "yes" if cell["official"] else "no",
        ]
        for cell in submission["cells"]
    ]
    header = ["Valid cell", "Model", "Method", "Sites", "Layers", "Parameters", "On MIB's board"]
    caption = "Only a cell that covers every layer may be ranked on the mean over layers."
    grid = Grid("Valid cells", header, rows, caption, numeric=False)
    return verdict_view(result, grid, *submission["scripts"])


def _layers(cell: ValidCellRecord) -> str:
    if Site.parse(cell["sites"][0]).is_mibs_head:
        return count(len(cell["sites"]), "head")
    return f"{len(cell['layers'])} of {cell['n_layers']}"


def _aggregate_view(result: CausalAggregate) -> View:
    cells, rows = result.details["aggregated"], []
    for cell in cells:
        names = cell["method_name"], cell["model_name"], cell["task_name"], cell["target_variables"]
        # Each name stays on one line, so that it cannot pass for a row of its own.
        plain = (" ".join(printable(name).split()) for name in names)
        rows.append([*plain, str(cell["layers"]), *_figures(cell)])
    header = ["Method", "Model", "Task", "Variable", "Layers", "Selected", "Mean (best)"]
    caption = "IIA; for IOI the MSE, where lower is better. The best is biased upward."
    if not all(cell.get("selected") for cell in cells):
        caption += " A site cannot be selected from the scores of one split."
    subtitle = "private sets" if result.provenance.settings["private"] else "public sets"
    grid = Grid("Scores", header, rows, caption, numeric=False)
    return View("MIB's results", subtitle, [grid], [], result.details["warnings"])


def latex_table(result: Result) -> str:
    """Write an aggregate as a LaTeX table with a row for each method: "selected / mean (best)".

    If no file allows a site to be selected, each entry is MIB's "mean (best)". As in MIB's paper,
    IIA is in percent.
    """
    cells = result.details["aggregated"]
    keys = ("task_name", "model_name", "target_variables")
    columns = sorted({tuple(cell[key] for key in keys) for cell in cells})
    selects = any(cell.get("selected") for cell in cells)

    def entry(selected: str, overall: str) -> str:
        return f"{selected} / {overall}" if selects else overall

    entries = {
        (cell["method_name"], *(cell[key] for key in keys)): entry(*_figures(cell, percent=True))
        for cell in cells
    }
    corner = ["Selected / mean (best)" if selects else "Mean (best)", "", "Method"]
    head = [[label, *(column[i] for column in columns)] for i, label in enumerate(corner)]
    body = [
        [method, *(entries.get((method, *column), "--") for column in columns)]
        for method in sorted({cell["method_name"] for cell in cells})
    ]

    def lines(rows: list[list[str]]) -> list[str]:
        return [" & ".join(map(latex_text, row)) + r" \\" for row in rows]

    opening = rf"\begin{{tabular}}{{l{'r' * len(columns)}}}"
    rules = [r"\toprule", *lines(head), r"\midrule", *lines(body), r"\bottomrule"]
    return "\n".join([opening, *rules, r"\end{tabular}", ""])


def _figures(cell: AggregatedCell, *, percent: bool = False) -> tuple[str, str]:
    """Format the selected site's score, and "mean (best)". IOI has no layers to average."""

    def number(value: float) -> str:
        if not percent:
            return f"{value:.3f}"
        return f"{value:.2f}" if cell["metric"] == "mse" else f"{100 * value:.1f}"

    selected, best = cell.get("selected"), number(cell["highest_accuracy"])
    overall = best if cell["metric"] == "mse" else f"{number(cell['average_accuracy'])} ({best})"
    return number(selected["value"]) if selected else "--", overall
