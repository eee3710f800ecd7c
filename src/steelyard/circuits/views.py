"""Lays each kind of circuit Result out as tables and charts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from html import escape
from typing import Any

from steelyard.circuits import results
from steelyard.circuits.cells import INTERPBENCH, OBJECTIVES, Cell
from steelyard.circuits.drawing import edge_picture, node_map
from steelyard.circuits.results import CircuitDifference, CircuitSketch, GridResult, score_name
from steelyard.circuits.scoring import NOT_HELD_OUT, SIZES, marked, percent, seen_sentence
from steelyard.core.result import Result, Score, format_score, provenance_grid
from steelyard.core.view import GREY, PALETTE, Chart, Grid, View, data_label
from steelyard.tasks.mib import verdict_view

_TITLES = {"cpr": "CPR (higher is better)", "cmd": "CMD (lower is better)"}
_LABELS = {
    "faithfulness": "Faithfulness",
    **_TITLES,
    "cpr_log": "CPR, log axis",
    "cmd_log": "CMD, log axis",
}
_AUROCS = {"auroc": "AUROC (MIB's ten circuits)", "rank_auroc": "Rank AUROC (every edge)"}
_RANKINGS = {"cpr": "By sign (CPR)", "cmd": "By magnitude (CMD)"}
_FORMS = {"scores": "one file of scores", "members": "nine files of flags"}
_INTERVALS = "In brackets: 95% intervals over the pairs."
_SEEN = "*"
_FEW_SIZES = (0.001, 0.01, 0.1, 0.5)
_DASHES = ("solid", "dash", "dashdot")
_CHARTS = {
    "cpr": (
        "Faithfulness, ranked by signed score",
        "CPR is the area under this curve on a linear axis. It passes 1 when a circuit leaves out "
        "edges that hurt the task, and so outdoes the full model.",
    ),
    "cmd": (
        "Faithfulness, ranked by magnitude",
        "CMD is the area between this curve and 1 on a linear axis: how far the circuits are from "
        "behaving like the full model.",
    ),
}
_NODE_ROWS = 40
_NODE_TITLES = {
    "edge": "Heads and MLPs, by their strongest outgoing edge",
    "node": "Heads and MLPs, by their scores",
    "neuron": "Heads and MLPs, by the sum of their neurons' scores",
}


def view(result: Result) -> View:
    """Lay out any circuit Result, a circuit's `discovery` or an ablation's `training`."""
    kind = results.kind_of(result)
    if kind is None:
        return result.view()
    return _VIEWS[kind](result if isinstance(result, kind) else kind(**dict(result)))


def _page(
    result: Result,
    title: str,
    facts: Sequence[str | None],
    summary: Sequence[Grid],
    rest: Sequence[Chart | Grid] = (),
) -> View:
    details = [*rest, provenance_grid(result.provenance)]
    subtitle = " · ".join(filter(None, facts))
    return View(title, subtitle, summary, details, result.details["warnings"])


def _data_facts(result: Result) -> list[str | None]:
    source = result.provenance
    return [data_label(source.data), source.split and f"{source.split} split"]


def _run_facts(result: Result) -> list[str | None]:
    source, pairs = result.provenance, result.details.get("pairs")
    used = pairs and "{kept:,} of {total:,} pairs used".format_map(pairs)
    return [source.model, source.task, *_data_facts(result), used]


def _discovery_view(result: results.Discovery) -> View:
    settings = result.provenance.settings
    title = f"{settings['level'].capitalize()} scores by {settings['method']}"
    summary = [*_task_grids(result.details.get("task")), *_strongest_grids(result.details)]
    return _page(result, title, _run_facts(result), summary, _pictures(result))


def _evaluation_view(result: results.Evaluation | results.PublishedCurves) -> View:
    details = result.details
    runs = {details.get("label", "Circuit"): result}
    charts = [_curve_chart(ranking, runs) for ranking in details.get("curves", ())]
    sizes = _curve_grid(result) if charts else _edge_count_grid(details)
    summary = [*_task_grids(details.get("task")), _score_grid(result), sizes]
    pictures = _pictures(result) if "strongest_edges" in details else []
    return _page(result, "Circuit faithfulness", _run_facts(result), summary, [*charts, *pictures])


def _ablation_view(result: results.AblationTraining) -> View:
    losses = result.details["losses"]
    rows = [[row["sublayer"], f"{row['mean']:.3f}", f"{row['optimal']:.3f}"] for row in losses]
    caption = "Next-token cross-entropy with that sublayer alone ablated."
    grid = Grid("Losses", ["Sublayer", "Mean ablation", "Optimal ablation"], rows, caption)
    return _page(result, "Optimal ablation", _run_facts(result), [grid])


def _drawing_view(result: results.Drawing) -> View:
    details, level = result.details, result.provenance.settings["level"]
    flagged = f"{details['n_flagged']:,} edges flagged" if details["n_flagged"] else None
    facts, title = [details["graph"], f"{level} level", flagged], details["file"] or "Circuit"
    return _page(result, title, facts, _strongest_grids(details), _pictures(result))


def _ensemble_view(result: results.EnsembleDiscovery) -> View:
    details, settings = result.details, result.provenance.settings
    rows = [
        [member["name"], f"{member['weight']:.3g}", f"{member['mean_magnitude']:.3g}"]
        for member in details["members"]
    ]
    members = Grid("Members", ["Circuit", "Weight", "Mean magnitude"], rows)
    facts = [details["graph"], f"{settings['level']} level", f"scale: {settings['scale']}"]
    summary = [members, *_strongest_grids(details)]
    return _page(result, f"Ensemble of {len(rows)} circuits", facts, summary, _pictures(result))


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


def _task_grids(task: results.TaskAccuracy | None) -> list[Grid]:
    if task is None:
        return []
    accuracy = format_score(Score(**task["accuracy"]), 2)
    row = ["Correct answer ranked first", accuracy, f"{task['chance']:.2f}", f"{task['pairs']:,}"]
    return [Grid("The model on the task", ["The whole model", "Share", "Guessing", "Pairs"], [row])]


def _score_grid(result: results.Evaluation | results.PublishedCurves) -> Grid:
    details, scores = result.details, result.scores
    digits = details.get("digits")  # those that a redacted Result keeps; CMD has one more
    rows = [
        [label, format_score(scores[name], 4 if digits is None else digits + (name == "cmd"))]
        for name, label in _LABELS.items()
        if name in scores
    ]
    notes = [_INTERVALS] if any(score.low is not None for score in scores.values()) else []
    if n_seen := details.get("seen_pairs"):
        notes.append(seen_sentence(n_seen, details["pairs"]["kept"]))
    label = marked(details.get("label", "Circuit"), details)
    return Grid("Scores", ["Score", label], rows, " ".join(notes))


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
    header = ["Size", *(name for ranking in curves for name in ("Edges", _RANKINGS[ranking]))]
    if "metric" not in result.details:
        return Grid("Faithfulness", header, rows, "1 is the full model and 0 the empty circuit.")
    full, empty = (result.details["metric"][end]["value"] for end in ("full", "empty"))
    settings = result.provenance.settings
    metric = settings["metric"].replace("-", " ").replace("kl", "KL")
    weighted = ", by the share of neurons that they carry" * (settings["level"] == "neuron")
    return Grid(
        "Faithfulness",
        header,
        rows,
        f"1 is the full model ({metric} {full:z.2f}) and 0 is the empty circuit ({empty:z.2f}, "
        f"under {settings['ablation']}). Edges are counted after pruning{weighted}.",
    )


def _curve_chart(ranking: str, runs: Mapping[str, Result]) -> Chart:
    traces: list[dict[str, Any]] = []
    for index, (name, run) in enumerate(runs.items()):
        curve, line = run.details["curves"][ranking], _line_style(index)
        sizes = curve["sizes"]
        if None not in curve["low"] + curve["high"]:
            traces.append(
                {
                    "x": sizes + sizes[::-1],
                    "y": curve["high"] + curve["low"][::-1],
                    "fill": "toself",
                    "fillcolor": line["color"],
                    "opacity": 0.18,
                    "mode": "none",
                    "hoverinfo": "skip",
                    "legendgroup": index,
                    "showlegend": False,
                }
            )
        traces.append(
            {
                "x": sizes,
                "y": curve["faithfulness"],
                "customdata": curve["edges"],
                "name": escape(marked(name, run.details), quote=False),
                "legendgroup": index,
                "mode": "lines+markers",
                "line": line,
                "hovertemplate": "%{y:.3f} with %{customdata:,} edges",
            }
        )
    full_model = {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": 1,
        "y1": 1,
        "line": {"color": GREY, "width": 1, "dash": "dot"},
        "label": {"text": "full model", "textposition": "start", "font": {"color": GREY}},
    }
    levels = dict.fromkeys(
        f"{run.provenance.settings.get('level', 'edge')}s" for run in runs.values()
    )
    layout = {
        "height": 380,
        "shapes": [full_model],
        "xaxis": _size_axis(f"Share of all {' or '.join(levels)}"),
        "yaxis": {"title": {"text": "Faithfulness"}, "rangemode": "tozero"},
    }
    title, caption = _CHARTS[ranking]
    has_bands = len(traces) > len(runs)
    if len(runs) == 1:  # which may have no legend
        title = marked(title, next(iter(runs.values())).details)
    return Chart(title, traces, layout, caption + " Bands are 95% intervals." * has_bands)


def _line_style(index: int) -> dict[str, str]:
    """Choose a colour, and another dash each time the colours run out."""
    lap, colour = divmod(index, len(PALETTE))
    return {"color": PALETTE[colour], "dash": _DASHES[lap % len(_DASHES)]}


def _size_axis(title: str) -> dict[str, Any]:
    labels = list(map(percent, SIZES))
    return {"type": "log", "title": {"text": title}, "tickvals": SIZES, "ticktext": labels}


def _pictures(result: Result) -> list[Chart | Grid]:
    """Draw the edges and the map of the nodes, and list the strongest scores."""
    details, edges = result.details, result.details["strongest_edges"]
    blocks: list[Chart | Grid] = [edge_picture(edges)] if edges else []
    if "nodes" in details:
        title = _NODE_TITLES[result.provenance.settings["level"]]
        unranked = "Heads and MLPs, by the share that is kept"
        blocks.append(
            node_map(details["nodes"], title if details.get("ranked", True) else unranked)
        )
    return [*blocks, *_strongest_grids(details, len(edges) or _NODE_ROWS)]


def _strongest_grids(details: CircuitSketch, n: int = 10) -> list[Grid]:
    """List the first `n` edges, or else nodes. Give no table if there are neither."""
    kind, is_ranked = "edge", details.get("ranked", True)
    scores = [(f"{e['source']}->{e['receiver']}", e["score"]) for e in details["strongest_edges"]]
    if not scores:
        kind = "node"
        scores = [(n["node"], n["score"]) for n in details.get("nodes", ()) if n["score"]]
        scores.sort(key=lambda item: -abs(item[1]))
    if is_ranked:
        header = [kind.capitalize(), "Score"]
        rows = [[name, f"{score:+.4g}"] for name, score in scores[:n]]
    else:
        header, rows = [kind.capitalize()], [[name] for name, _ in scores[:n]]
    title = f"{len(rows)} {'strongest' if is_ranked else 'of the kept'} {kind}s"
    return [Grid(title, header, rows)] if rows else []


def _recovery_view(result: results.Recovery) -> View:
    details, source, roc = result.details, result.provenance, result.details["roc"]
    facts = [
        "InterpBench" if source.data == "official" or "cell" in details else source.data,
        f"{details['n_true_edges']:,} true edges of {details['n_edges']:,}",
        f"ranked by the magnitude of {source.settings['level']} scores",
    ]
    digits = details.get("digits", 4)
    scores = [[label, format_score(result.scores[name], digits)] for name, label in _AUROCS.items()]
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
    return _page(result, "Recovery of a known circuit", facts, summary, [chart])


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
    return Chart("ROC curves", traces, layout, caption)


def _comparison_view(result: results.CircuitComparison) -> View:
    runs, differences, source = result.runs(), result.details["differences"], result.provenance
    n_pairs = next(iter(runs.values())).details["pairs"]["kept"]
    facts = [source.model, source.task, *_data_facts(result), f"{n_pairs:,} pairs"]
    rows = [
        [marked(name, run.details), *(format_score(run.scores[ranking]) for ranking in OBJECTIVES)]
        for name, run in runs.items()
    ]
    summary = [
        Grid("Scores", ["Circuit", *_TITLES.values()], rows, _INTERVALS),
        _difference_grid(result, runs),
    ]
    rest: list[Chart | Grid] = [_curve_chart(ranking, runs) for ranking in OBJECTIVES]
    overlaps = {
        f"{pair['first']} and {pair['second']}": pair["overlap"]["cmd"]
        for pair in differences
        if pair["overlap"]
    }
    rest += [_overlap_chart(overlaps)] if overlaps else []
    if len(runs) == 2:
        summary += map(_by_size_grid, differences)
    else:  # a table for every two circuits would push the scores off the screen
        summary += [_overlap_grid(overlaps)] if overlaps else []
        rest += map(_by_size_grid, differences)
    return _page(result, "Circuits compared", facts, summary, rest)


def _difference_grid(result: results.CircuitComparison, runs: Mapping[str, Result]) -> Grid:
    labels = {name: marked(name, run.details) for name, run in runs.items()}
    seen = {name: run.details.get("seen_pairs") or 0 for name, run in runs.items()}

    def better(first: str, second: str, ranking: str, score: Score) -> str:
        if score.low is None or score.high is None or score.low <= 0 <= score.high:
            return "unclear"
        if runs[first].provenance.dtype != runs[second].provenance.dtype:
            return "unclear (dtypes differ)"  # rounding could give the lead
        is_second = (score.value > 0) == (ranking == "cpr")
        ahead, behind = (second, first) if is_second else (first, second)
        # A lead may come from having been found with more of these pairs.
        return f"unclear ({NOT_HELD_OUT})" if seen[ahead] > seen[behind] else labels[ahead]

    rows = []
    for first, second in ((d["first"], d["second"]) for d in result.details["differences"]):
        rows.append([f"{labels[second]} - {labels[first]}"])
        for ranking in OBJECTIVES:
            score = result.scores[f"{second} - {first}/{ranking}"]
            rows[-1] += [format_score(score), better(first, second, ranking, score)]
    caption = "Paired 95% intervals, each taken alone. One that holds 0 leaves the order unclear."
    return Grid("Differences", ["Difference", "CPR", "Better", "CMD", "Better"], rows, caption)


def _by_size_grid(difference: CircuitDifference) -> Grid:
    label = f"{difference['second']} - {difference['first']}"
    columns = {"Size": list(map(percent, SIZES))}
    for ranking, title in _RANKINGS.items():
        columns[title] = [format_score(Score(**p), 2) for p in difference["faithfulness"][ranking]]
    caption = f"The faithfulness of {label}."
    if overlap := difference["overlap"]:
        shares = {f"Shared\n({r.upper()})": overlap[r]["share"] for r in _RANKINGS}
        for name, values in (shares | {"Chance": overlap["cmd"]["chance"]}).items():
            columns[name] = list(map(_share, values))
        caption += " Shared: the smaller circuit's edges that are in both, before pruning."
    rows = list(zip(*columns.values(), strict=True))
    return Grid(f"At each size: {label}", list(columns), rows, caption)


def _overlap_grid(overlaps: Mapping[str, Any]) -> Grid:
    rows = [
        [name, *(_share(overlap["share"][SIZES.index(size)]) for size in _FEW_SIZES)]
        for name, overlap in overlaps.items()
    ]
    caption = "The share of edges that both have at these sizes, ranked by magnitude."
    return Grid("Edge overlap", ["Circuits", *map(percent, _FEW_SIZES)], rows, caption)


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def _overlap_chart(overlaps: Mapping[str, Any]) -> Chart:
    traces: list[dict[str, Any]] = [
        {
            "x": SIZES,
            "y": overlap["share"],
            "name": escape(name, quote=False),
            "mode": "lines+markers",
            "line": _line_style(index),
        }
        for index, (name, overlap) in enumerate(overlaps.items())
    ]
    # Circuits of edges all have one line of chance; circuits of nodes have one each.
    chances = dict.fromkeys(tuple(overlap["chance"]) for overlap in overlaps.values())
    line = {"name": "chance", "mode": "lines", "line": {"color": GREY, "dash": "dot"}}
    traces += [line | {"x": SIZES, "y": y, "showlegend": i == 0} for i, y in enumerate(chances)]
    layout = {
        "height": 380,
        "xaxis": _size_axis("Size"),
        "yaxis": {"title": {"text": "Edges in both"}, "tickformat": ".0%", "range": [-0.03, 1.03]},
    }
    caption = "The share of the smaller circuit's edges that the other has too, before pruning."
    return Chart("Edge overlap, ranked by magnitude", traces, layout, caption)


def _grid_view(result: GridResult) -> View:
    details, ablation = result.details, result.provenance.settings.get("ablation")
    cells = list(map(Cell.of, details["columns"]))
    known = [cell for cell in cells if cell.model == INTERPBENCH]
    scored: list[Cell | str] = [cell for cell in cells if cell not in known]
    scored += ["average"] if len(scored) > 1 else []
    facts = [*_data_facts(result), ablation and f"scored under {ablation} ablation"]
    if "methods" in details:
        title, summary = "Circuit methods", _method_grids(result, scored, known)
    else:
        title, summary = "Circuit submission", _submission_grids(result, scored, known)
        facts.insert(0, details["submission"]["source"] if "submission" in details else None)
    rows = [[score_name(f["method"], Cell.of(f)), f["reason"]] for f in details["failures"]]
    failed = [Grid("Failed", ["Cell", "Reason"], rows, numeric=False)] if rows else []
    return _page(result, title, facts, summary, [*failed, *_cell_charts(result, cells)])


def _method_grids(result: GridResult, scored: list[Cell | str], known: list[Cell]) -> list[Grid]:
    """Make the paper's tables: a row for each method, and a column for each cell."""
    labels = {row: _label(result, row) for row in result.details["rows"]}
    gap = "\n[" if len(scored) > 1 else " ["  # so that a terminal has room for more cells
    names = ["Average" if cell == "average" else str(cell) for cell in scored]
    grids = []
    for name, title in _TITLES.items() if scored else ():
        rows = [
            [label, *(_entry(result, row, cell, name).replace(" [", gap) for cell in scored)]
            for row, label in labels.items()
        ]
        grids.append(Grid(name.upper(), [title, *names], rows, _grid_caption(result)))
    for cell in known:
        rows = [
            [text, *(_entry(result, r, cell, n) for n in _AUROCS)] for r, text in labels.items()
        ]
        grids.append(Grid("AUROC", [f"{cell} (higher is better)", "AUROC", "Rank AUROC"], rows))
    return grids


def _submission_grids(
    result: GridResult, scored: list[Cell | str], known: list[Cell]
) -> list[Grid]:
    areas = [[str(cell), *(_entry(result, None, cell, n) for n in _TITLES)] for cell in scored]
    aurocs = [[str(cell), *(_entry(result, None, cell, n) for n in _AUROCS)] for cell in known]
    grids = [
        Grid("Scores", ["Cell", *_TITLES.values()], areas, _grid_caption(result)),
        Grid("AUROC", ["Cell", "AUROC", "Rank AUROC"], aurocs),
    ]
    return [grid for grid in grids if grid.rows]


def _entry(result: GridResult, row: str | None, cell: Cell | str, name: str) -> str:
    if score := result.scores.get(score_name(row, cell, name)):
        return format_score(score) + _SEEN * _is_seen(result, row, cell)
    failed = [(failure["method"], Cell.of(failure)) for failure in result.details["failures"]]
    return "failed" if (row, cell) in failed else "-"


def _grid_caption(result: GridResult) -> str:
    is_seen = any(_is_seen(result, row, "average") for row in result.details["rows"])
    seen = f" {_SEEN} Not held out: the circuit was found with pairs that it is scored on."
    return _INTERVALS + seen * is_seen


def _is_seen(result: GridResult, row: str | None, cell: Cell | str) -> bool:
    return any(
        entry["result"]["details"].get("seen_pairs")
        for entry in result.details["cells"]
        if entry["method"] == row and cell in ("average", Cell.of(entry))
    )


def _label(result: GridResult, row: str | None) -> str:
    method = result.details.get("methods", {}).get(row or "")
    return method["label"] if method else row or "Circuit"


def _cell_charts(result: GridResult, cells: Sequence[Cell]) -> Iterator[Chart]:
    finished = result.cells()
    for cell in cells:
        for ranking in OBJECTIVES:
            runs = {
                _label(result, method): run
                for method, place, run in finished
                if place == cell and ranking in run.details.get("curves", ())
            }
            if runs:
                chart = _curve_chart(ranking, runs)
                yield replace(chart, title=f"{cell}: {chart.title}")


_VIEWS: dict[type[Result], Callable[[Any], View]] = {
    results.Discovery: _discovery_view,
    results.EnsembleDiscovery: _ensemble_view,
    results.Evaluation: _evaluation_view,
    results.PublishedCurves: _evaluation_view,
    results.AblationTraining: _ablation_view,
    results.Drawing: _drawing_view,
    results.Recovery: _recovery_view,
    results.CircuitComparison: _comparison_view,
    results.GridResult: _grid_view,
    results.CircuitVerdict: _verdict_view,
}
