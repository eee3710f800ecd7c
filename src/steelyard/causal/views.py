"""A causal Result as tables and charts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from html import escape
from typing import Any

from steelyard.causal.sites import Site
from steelyard.core.errors import count, printable
from steelyard.core.result import Result, Score, format_score, provenance_grid
from steelyard.core.view import GREY, PALETTE, Chart, Grid, View, data_label

Details = Mapping[str, Any]


def run_label(run: Mapping[str, Any]) -> str:
    if run["layer"] is not None:
        return f"layer {run['layer']}, {run['position']}"
    heads = (f"{site.layer}.{site.head}" for site in map(Site.parse, run["sites"]))
    return f"head{'s' * (len(run['sites']) > 1)} {', '.join(heads)}"


def leading_sites(details: Details) -> list[int]:
    """The indices of the selected sites: one, or one for each half of the rows."""
    return details["selection"]["sites"] if details["selection"] else [details["best"]]


def heat_map(details: Details) -> Chart | None:
    runs = details["sites"]
    if runs[0]["layer"] is None:
        return None
    values = {(run["position"], run["layer"]): run["value"] for run in runs}
    positions = list(dict.fromkeys(run["position"] for run in runs))
    layers = sorted({run["layer"] for run in runs})
    trace = {
        "type": "heatmap",
        "x": list(map(str, layers)),
        "y": [escape(position, quote=False) for position in positions],
        "z": [[values.get((position, layer)) for layer in layers] for position in positions],
        "zmin": 0,
        "zmax": 1,
        "colorscale": [[0, "#f3f6fa"], [1, "#08467a"]],
        "colorbar": {"title": {"text": "IIA"}, "thickness": 12},
        "xgap": 2,
        "ygap": 2,
        "texttemplate": "%{z:.2f}" if len(layers) <= 16 else "",
        "hoverongaps": False,
        "hovertemplate": "layer %{x}, %{y}: %{z:.3f}<extra></extra>",
    }
    layout = {
        "height": 130 + 55 * len(positions),
        "xaxis": {"title": {"text": "Layer"}, "type": "category", "showgrid": False},
        "yaxis": {"type": "category", "automargin": True, "showgrid": False},
    }
    caption = "Each cell is an intervention on the output of that block, at that token."
    return Chart(f"Where the model holds {details['variable']}", [trace], layout, caption)


def profile(details: Details) -> Chart | None:
    """Each position's score by layer with its interval, and its random control."""
    runs = sorted(details["sites"], key=lambda run: run["layer"] or 0)
    if len({run["layer"] for run in runs}) < 2:
        return None
    traces: list[dict[str, Any]] = []
    for index, position in enumerate(dict.fromkeys(run["position"] for run in runs)):
        own = [run for run in runs if run["position"] == position]
        name, colour = escape(position, quote=False), PALETTE[index % len(PALETTE)]
        shared = {"x": [run["layer"] for run in own], "legendgroup": index}
        bars = {
            key: [None if run[end] is None else abs(run[end] - run["value"]) for run in own]
            for key, end in (("array", "high"), ("arrayminus", "low"))
        }
        traces.append(
            shared
            | {"y": [run["value"] for run in own], "name": name, "line": {"color": colour}}
            | {"mode": "lines+markers", "error_y": bars | {"thickness": 1, "width": 2}}
        )
        if "control" in own[0]:
            traces.append(
                shared
                | {"y": [run["control"] for run in own], "name": f"{name}, random subspace"}
                | {"mode": "lines", "line": {"color": colour, "dash": "dot", "width": 1.5}}
            )
    layout = {
        "height": 360,
        "xaxis": {"title": {"text": "Layer"}, "tickformat": "d", "zeroline": False},
        "yaxis": {"title": {"text": "IIA"}, "range": [-0.02, 1.02]},
    }
    return Chart("By layer", traces, layout, "Bars are 95% intervals.")


def losses(details: Details) -> Chart | None:
    if not (training := details.get("training")):
        return None
    leading = leading_sites(details)[0]
    curves = list(enumerate(zip(details["sites"], training["losses"], strict=True)))
    traces = [
        {
            "y": curve,
            "x0": 1,
            "name": escape(run_label(run), quote=False),
            "mode": "lines",
            "line": {"color": PALETTE[0], "width": 2.5} if leads else {"color": GREY, "width": 1},
            "opacity": 1 if leads else 0.35,
            "showlegend": leads,
        }
        for index, (run, curve) in curves
        for leads in [index == leading]
    ]
    caption = "On each step's batch."
    if (checks := training.get("held_out_losses")) and checks[leading]:
        steps, held_out = zip(*checks[leading], strict=True)
        traces.append(
            {"x": steps, "y": held_out, "name": "held out", "line": {"color": PALETTE[1]}}
        )
        caption += " The held-out loss is that of the trial run which set the number of steps."
    loss = "Squared error" if details["metric"] == "mse" else "Cross-entropy"
    layout = {
        "height": 320,
        "xaxis": {"title": {"text": "Step"}},
        "yaxis": {"title": {"text": loss}, "rangemode": "tozero"},
    }
    return Chart("Training loss", traces, layout, caption)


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
    pictures = filter(None, (heat_map(details), profile(details), losses(details)))
    return summary, [*pictures, _site_grid(details)]


def published_blocks(result: Result) -> tuple[list[Grid], list[Chart | Grid]]:
    """As `cell_blocks`, for what one of MIB's files says of a cell."""
    details, scores = result.details, result.scores
    labels = {"selected": "Selected site", "best": _BEST, "average": "Mean over layers"}
    rows = [[label, format_score(scores[key])] for key, label in labels.items() if key in scores]
    caption = "MIB's files have no intervals."
    grid = Grid("Scores", ["Score", METRICS[details["metric"]]], rows, caption)
    picture = heat_map(details) if details["sites"] else None
    return [grid], [picture] if picture else []


def trained_on_mark(details: Mapping[str, Any]) -> str:
    """What follows the name over a score that is not a held-out one."""
    share = details.get("trained_on")
    return f" (trained on {share:.0%} of these pairs)" if share else ""


def _score_grid(result: Result) -> Grid:
    details, scores = result.details, result.scores
    runs, selection = details["sites"], details["selection"]
    baselines = [name for name in _BASELINES if f"{name}/best" in scores]
    leading = [runs[index] for index in leading_sites(details)]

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
        where = "; ".join(map(run_label, leading))
        rows.append(row(_CHOSEN[selection["on"]], where, "selected" if runs[1:] else compared))
        rows += gains(compared) if compared == "selected" or not runs[1:] else []
    caption = "In brackets: 95% intervals over the rows."
    if details.get("unseen"):
        caption += " Cross-validated: each row is scored by featurizers trained without it."
    elif runs[1:]:
        rows.append(row(_BEST, run_label(runs[details["best"]]), "best"))
        rows += gains(compared) if compared == "best" else []
        if len(layers := {run["layer"] for run in runs}) > 1:
            some = "all" if details["covers_every_layer"] else "only"
            rows.append(row("Mean over layers", f"{some} {len(layers)} layers", "average"))
    if baselines:
        caption += (
            f" At {run_label(leading[0])}, the method swaps {leading[0]['features']:,} "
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
    leading = [details["sites"][index] for index in leading_sites(details)]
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
    header += [f"At {run_label(run)}" for run in leading]
    return Grid("Pairs", header, rows, caption)


def _linear_grid(model: Mapping[str, float | None]) -> Grid:
    values = (model[key] for key in ("bias", "token_coeff", "position_coeff", "score"))
    row = ["Logit difference", *("not given" if v is None else f"{v:z.3f}" for v in values)]
    return Grid("Linear model", ["Target", "Bias", "Token", "Position", "R²"], [row])


def _site_grid(details: Mapping[str, Any]) -> Grid:
    baselines = [name for name in _BASELINES if name in details["sites"][0]]
    rows = [
        [
            run_label(run),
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


_LEADING = {
    "selected": "Selected site",
    "control/selected": "Random subspace",
    "full_vector/selected": "Full vector",
}
_OTHERS = {"best": "Best (biased upward)", "average": "Mean over layers"}
_COEFFICIENTS = ("bias", "token_coeff", "position_coeff", "score")

Cells = Sequence[Mapping[str, Any]]


def submission_view(result: Result) -> View:
    return _verdict(result) if "problems" in result.details else _scores(result)


def _scores(result: Result) -> View:
    details, source = result.details, result.provenance
    scored = {name: Result.model_validate(record) for name, record in details["cells"].items()}
    cells = [cell for cell in details["submission"]["cells"] if cell["name"] in scored]
    summary = [_selected_sites(cells, scored), _coverage(cells, scored)]
    fits = [
        [cell["name"], origin, *(_coefficient(values[key]) for key in _COEFFICIENTS)]
        for cell in cells
        if cell["coefficients"]
        for origin, values in _linear_models(cell, scored[cell["name"]]).items()
    ]
    if fits:
        header = ["Cell", "IOI's target", "Bias", "Token", "Position", "R²"]
        summary.append(Grid("Linear models", header, fits))

    blocks: list[Chart | Grid] = []
    if failures := details["failures"]:
        rows = list(failures.items())
        blocks.append(Grid("Cells that failed", ["Cell", "Reason"], rows, numeric=False))
    for name, own in scored.items():
        top, rest = cell_blocks(own)
        shown: list[Chart | Grid] = [*top, *rest]
        blocks += [replace(block, title=f"{name}: {block.title}") for block in shown]
    parts = (
        details["submission"]["source"],
        source.model,
        data_label(source.data),
        source.split and f"{source.split} split",
        f"{source.protocol} protocol",
        None if source.settings["filter"] else "unfiltered",
    )
    subtitle = " · ".join(filter(None, parts))
    blocks.append(provenance_grid(source))
    return View("Causal variable submission", subtitle, summary, blocks, details["warnings"])


def _selected_sites(cells: Cells, scored: Mapping[str, Result]) -> Grid:
    titles, values = _columns(_LEADING, scored)
    rows = []
    for name in (cell["name"] for cell in cells):
        details = scored[name].details
        size = details["sites"][leading_sites(details)[0]]["parameters"]
        rows.append(
            [name + trained_on_mark(details), details["metric"].upper(), *values[name], f"{size:,}"]
        )
    caption = (
        "IIA: higher is better. MSE: lower is better. In brackets: 95% intervals over the rows."
    )
    return Grid("Scores", ["Cell", "Metric", *titles, "Parameters"], rows, caption)


def _coverage(cells: Cells, scored: Mapping[str, Result]) -> Grid:
    titles, values = _columns(_OTHERS, scored)
    rows = []
    for cell in cells:
        sets = scored[cell["name"]].details["sets"].values()
        kept, total = (sum(counts[key] for counts in sets) for key in ("kept", "total"))
        rows.append([cell["name"], _layers(cell), *values[cell["name"]], f"{kept:,} of {total:,}"])
    return Grid("Coverage", ["Cell", "Layers", *titles, "Pairs kept"], rows)


def _columns(
    titles: Mapping[str, str], scored: Mapping[str, Result]
) -> tuple[list[str], dict[str, list[str]]]:
    """The titles of the scores that some cell has, and each cell's values under them."""
    keys = [key for key in titles if any(key in own.scores for own in scored.values())]
    values = {
        name: [format_score(own.scores[key]) if key in own.scores else "" for key in keys]
        for name, own in scored.items()
    }
    return [titles[key] for key in keys], values


def _linear_models(cell: Mapping[str, Any], result: Result) -> dict[str, Mapping[str, Any]]:
    if result.provenance.protocol == "upstream":
        return {"submitted, used": cell["coefficients"]}
    return {"fitted, used": result.details["linear_model"], "submitted": cell["coefficients"]}


def _verdict(result: Result) -> View:
    submission, problems = result.details["submission"], result.details["problems"]
    cells = [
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
    # A terminal gets the problems as the command's error.
    rows = [[problem["file"], problem["expected"], problem["found"]] for problem in problems]
    wrong = [Grid("Problems", ["File", "Expected", "Found"], rows, numeric=False)] if rows else []
    return View(
        f"Not a valid submission: {count(len(rows), 'problem')}" if rows else "A valid submission",
        " · ".join([submission["source"], *submission["scripts"]]),
        [Grid("Valid cells", header, cells, caption, numeric=False)] if cells else [],
        [*wrong, provenance_grid(result.provenance)],
        result.details["warnings"],
    )


def _layers(cell: Mapping[str, Any]) -> str:
    if cell["sites"][0].startswith("AttentionHead"):
        return count(len(cell["sites"]), "head")
    return f"{len(cell['layers'])} of {cell['n_layers']}"


def _coefficient(value: float | None) -> str:
    return "" if value is None else f"{value:z.3f}"


_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # At the start of a row these would be read as options of the line break before it.
    | {character: "{" + character + "}" for character in "[*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
)


def view(result: Result) -> View:
    details, source = result.details, result.provenance
    if "submission" in details:
        return submission_view(result)
    if "aggregated" in details:
        subtitle = "private sets" if source.settings["private"] else "public sets"
        grid = _aggregate_grid(details["aggregated"])
        return View("MIB's results", subtitle, [grid], [], details["warnings"])
    parts = (
        source.model,
        source.task,
        data_label(source.data),
        source.split and f"{source.split} split",
        f"{source.protocol} protocol",
        None if source.settings.get("filter", True) else "unfiltered",
    )
    summary, rest = published_blocks(result) if "published" in details else cell_blocks(result)
    return View(
        f"Causal variable {details['variable']}, by {details['method']}",
        " · ".join(filter(None, parts)),
        summary,
        [*rest, provenance_grid(source)],
        details["warnings"],
    )


def latex_table(result: Result) -> str:
    """Aggregated results with a row for each method, as "selected / mean (best)".

    Where no file allows a site to be selected, it is MIB's "mean (best)".
    """
    cells = result.details["aggregated"]
    keys = ("task_name", "model_name", "target_variables")
    columns = sorted({tuple(cell[key] for key in keys) for cell in cells})
    selects = any(cell.get("selected") for cell in cells)

    def entry(cell: Mapping[str, Any]) -> str:
        return f"{_selected(cell)} / {_figures(cell)}" if selects else _figures(cell)

    values = {(cell["method_name"], *(cell[key] for key in keys)): entry(cell) for cell in cells}
    corner = ["Selected / mean (best)" if selects else "Mean (best)", "", "Method"]
    head = [[label, *(column[i] for column in columns)] for i, label in enumerate(corner)]
    body = [
        [method, *(values.get((method, *column), "--") for column in columns)]
        for method in sorted({cell["method_name"] for cell in cells})
    ]

    def lines(rows: list[list[str]]) -> list[str]:
        return [" & ".join(map(_latex, row)) + r" \\" for row in rows]

    opening = rf"\begin{{tabular}}{{l{'r' * len(columns)}}}"
    rules = [r"\toprule", *lines(head), r"\midrule", *lines(body), r"\bottomrule"]
    return "\n".join([opening, *rules, r"\end{tabular}", ""])


def _aggregate_grid(cells: list[dict[str, Any]]) -> Grid:
    keys = ("method_name", "model_name", "task_name", "target_variables")
    rows = [
        [*(_plain(cell[key]) for key in keys), str(cell["layers"]), _selected(cell), _figures(cell)]
        for cell in cells
    ]
    header = ["Method", "Model", "Task", "Variable", "Layers", "Selected", "Mean (best)"]
    caption = "IIA in percent; for IOI the MSE, where lower is better. The best is biased upward."
    if not all(cell.get("selected") for cell in cells):
        caption += " A site cannot be selected from the scores of one split."
    return Grid("Scores", header, rows, caption, numeric=False)


def _selected(cell: Mapping[str, Any]) -> str:
    return _number(cell, cell["selected"]["value"]) if cell.get("selected") else "--"


def _figures(cell: Mapping[str, Any]) -> str:
    mean, best = (_number(cell, cell[key]) for key in ("average_accuracy", "highest_accuracy"))
    return best if cell["metric"] == "mse" else f"{mean} ({best})"


def _number(cell: Mapping[str, Any], value: float) -> str:
    return f"{value:.2f}" if cell["metric"] == "mse" else f"{100 * value:.1f}"


def _plain(name: str) -> str:
    """On one line, so that a name cannot pass for a row of its own."""
    return " ".join(printable(name).split())


def _latex(text: str) -> str:
    return _plain(text).translate(_LATEX)
