"""Draw the charts of a ranking, of a matrix and of the paper's analyses."""

import html
from collections.abc import Sequence
from typing import Any

from steelyard.agreement.results import (
    BenchmarkRecord,
    Granularity,
    IntervalRecord,
    PairSquares,
    PaperAnalyses,
    PeerRecord,
    RankedBenchmark,
    RemedyAblation,
    TopModels,
)
from steelyard.core.result import Score, format_score
from steelyard.core.view import GREY, PALETTE, RED, Chart

OTHERS, YOURS = PALETTE[:2]
_DIVERGING = [[0, "#b35806"], [0.5, "#f7f7f7"], [1, "#0b5394"]]
_WIDTH = 40
_OVERLAP_CAP = 20
_ANNOTATED_UP_TO = 16
_CUT_CAPTION = " The dotted line is z = -1."
_REMEDIES = {
    "baseline": "No remedy",
    "aggregate_reference": "An aggregate as the reference",
    "one_metric": "One metric",
    "random_models": "Random models",
    "all_three": "All three",
}


def marked(row: BenchmarkRecord) -> str:
    """Name a benchmark, and say so if it is the user's."""
    return f"{row['name']} (yours)" if row["yours"] else row["name"]


def _label(text: str, width: int = 200) -> str:
    """Shorten and escape a name for Plotly, which reads tags and fills in `%{...}`."""
    cut = text if len(text) <= width else text[: width - 1] + "…"
    return html.escape(cut, quote=False).replace("%{", "%&#123;")


def interval(row: IntervalRecord) -> str:
    """Write a value with its interval, to two decimals."""
    return format_score(Score(value=row["value"], low=row["low"], high=row["high"]), 2)


def axis(title: str, **more: Any) -> dict[str, Any]:
    """Lay out an axis of numbers."""
    return {"title": {"text": title}, "automargin": True, **more}


def named_axis(names: Sequence[str], size: int = 12) -> dict[str, Any]:
    """Lay out an axis of named ticks. Plotly might read categories as numbers or dates."""
    return {
        "tickvals": list(range(len(names))),
        "ticktext": [_label(name, _WIDTH) for name in names],
        "tickfont": {"size": size},
        "zeroline": False,
    }


def _room(names: Sequence[str], size: int = 12) -> int:
    """Estimate the margin for names, which Plotly would find only by redrawing the chart."""
    return 20 + round(0.62 * size * min(_WIDTH, max(map(len, names))))


def _upright(x: float, colour: str, dash: str) -> dict[str, Any]:
    line = {"color": colour, "dash": dash, "width": 2}
    return {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": line}


def _menu(names: Sequence[str], updates: Sequence[list[Any]]) -> list[dict[str, Any]]:
    buttons = [
        {"label": _label(name, 50), "method": "update", "args": update}
        for name, update in zip(names, updates, strict=True)
    ]
    return [{"buttons": buttons}]


def forest(rows: Sequence[RankedBenchmark], peers: PeerRecord | None, correlation: str) -> Chart:
    """Plot each benchmark's correlation with its interval."""

    def trace(yours: bool) -> dict[str, Any]:
        places = [i for i, row in enumerate(rows) if row["yours"] == yours]
        shown = [rows[i] for i in places]
        above, below = (
            [0 if (at := row[end]) is None else abs(at - row["value"]) for row in shown]
            for end in ("high", "low")
        )
        return {
            "x": [row["value"] for row in shown],
            "y": places,
            "text": [f"{_label(row['name'])}: {interval(row)}" for row in shown],
            "hoverinfo": "text",
            "mode": "markers",
            "marker": {"color": YOURS if yours else OTHERS, "size": 10 if yours else 7},
            "error_x": {"array": above, "arrayminus": below, "thickness": 1.2, "width": 0},
        }

    names = [marked(row) for row in rows]
    layout = {
        "height": 110 + 17 * len(rows),
        "margin": {"l": _room(names, 11), "r": 20, "t": 20, "b": 50},
        "showlegend": False,
        "xaxis": axis(f"{correlation} with the aggregate"),
        "yaxis": named_axis(names, 11) | {"range": [len(rows), -1]},
        "shapes": [_upright(peers["cut"], RED, "dot")] if peers else [],
    }
    caption = "95% intervals." + _CUT_CAPTION * bool(peers)
    return Chart(
        "Agreement with the aggregate",
        [trace(False), trace(True)],
        layout,
        caption,
        name="agreement",
    )


def histogram(
    rows: Sequence[RankedBenchmark],
    choices: Sequence[RankedBenchmark],
    peers: PeerRecord | None,
    correlation: str,
) -> Chart:
    """Plot how the correlations are spread, with a menu that marks one of `choices`."""
    cut = [_upright(peers["cut"], RED, "dot")] if peers else []
    lines = [[_upright(row["value"], YOURS, "dash"), *cut] for row in choices]
    trace = {
        "type": "histogram",
        "x": [row["value"] for row in rows],
        "xbins": {"start": -1, "end": 1.001, "size": 0.10001},
        "marker": {"color": OTHERS, "opacity": 0.7},
        "hovertemplate": "%{y} benchmarks<extra></extra>",
    }
    layout = {
        "height": 360,
        "bargap": 0.05,
        "xaxis": axis(f"{correlation} with the aggregate"),
        "yaxis": axis("Benchmarks"),
        "shapes": lines[0],
        "updatemenus": _menu(
            [marked(row) for row in choices], [[{}, {"shapes": s}] for s in lines]
        ),
    }
    caption = "The dashed line is the chosen benchmark." + _CUT_CAPTION * bool(peers)
    return Chart("Among its peers", [trace], layout, caption, name="peers")


def scatter(rows: Sequence[RankedBenchmark]) -> Chart:
    """Plot each model's rank in a benchmark against its rank in the aggregate."""

    def data(row: RankedBenchmark) -> dict[str, Any]:
        ranks, named = row["ranks"], {far["model"] for far in row["disagreements"]}
        ends = [1, row["shared"]]
        # A name points to the middle, or the edge of a narrow chart would cut it.
        sides = ["top left" if 2 * at <= ends[1] else "top right" for at in ranks["aggregate"]]
        return {
            "x": [ends, ranks["aggregate"]],
            "y": [ends, ranks["own"]],
            "textposition": ["top center", sides],
            "hovertext": ["", [_label(model) for model in ranks["models"]]],
            "text": [
                "",
                [_label(model, 32) if model in named else "" for model in ranks["models"]],
            ],
        }

    updates = [data(row) for row in rows]
    diagonal: dict[str, Any] = {
        "mode": "lines",
        "line": {"color": GREY, "width": 1, "dash": "dot"},
        "hoverinfo": "skip",
    }
    points: dict[str, Any] = {
        "mode": "markers+text",
        "textfont": {"size": 11},
        "cliponaxis": False,
        "marker": {"color": OTHERS, "size": 8, "opacity": 0.8},
        "hovertemplate": "%{hovertext}: %{y} here, %{x} in the aggregate<extra></extra>",
    }
    traces = [
        style | {key: values[i] for key, values in updates[0].items()}
        for i, style in enumerate((diagonal, points))
    ]
    layout = {
        "height": 520,
        "showlegend": False,
        "xaxis": axis("Rank in the aggregate", autorange="reversed", zeroline=False),
        "yaxis": axis("Rank in the benchmark", autorange="reversed", zeroline=False),
        "updatemenus": _menu([marked(row) for row in rows], [[update] for update in updates]),
    }
    caption = "The benchmark rates the models above the line higher than the aggregate does."
    return Chart("Rank against rank", traces, layout, caption, name="ranks")


def heat_maps(matrix: PairSquares, order: Sequence[int], correlation: str) -> list[Chart]:
    """Draw the correlations and the shared models of these benchmarks of a matrix."""
    names = [marked(matrix["benchmarks"][i]) for i in order]
    value, shared = ([[matrix[k][i][j] for j in order] for i in order] for k in ("value", "shared"))
    caption = f"{correlation}. A grey pair could not be tested."
    return [agreement_map(names, names, value, caption), overlap_map(names, shared)]


def overlap_map(names: list[str], shared: list[list[Any]]) -> Chart:
    """Draw how many models every two benchmarks share."""
    scale = {"colorscale": [[0, "#ffffff"], [1, "#00735a"]], "zmin": 0, "zmax": _OVERLAP_CAP}
    caption = f"The number of models that both score. The colour stops at {_OVERLAP_CAP}."
    return _heat_map("Shared models", (names, names, shared), scale, ",d", caption)


def agreement_map(
    rows: list[str], columns: list[str], values: list[list[Any]], caption: str
) -> Chart:
    """Draw correlations as a heat map."""
    scale = {"colorscale": _DIVERGING, "zmin": -1, "zmax": 1}
    return _heat_map("Agreement of every pair", (rows, columns, values), scale, ".2f", caption)


def _heat_map(
    title: str,
    cells: tuple[list[str], list[str], list[list[Any]]],
    scale: dict[str, Any],
    digits: str,
    caption: str,
) -> Chart:
    rows, columns, values = cells
    most = max(len(rows), len(columns))
    short = [[_label(name, _WIDTH) for name in names] for names in (rows, columns)]
    trace = {
        "type": "heatmap",
        "z": values,
        "hovertext": [[f"{row} vs {column}" for column in short[1]] for row in short[0]],
        "hovertemplate": f"%{{hovertext}}: %{{z:{digits}}}<extra></extra>",
        "hoverongaps": False,
        "colorbar": {"thickness": 12},
        **scale,
    }
    if most <= _ANNOTATED_UP_TO:
        trace["text"] = [["" if v is None else format(v, digits) for v in row] for row in values]
        trace["texttemplate"] = "%{text}"
    size = 12 if most <= 40 else 9
    layout = {
        "height": min(760, 40 + 36 * len(rows)) + _room(columns, size),
        "plot_bgcolor": "#b0b0b0",
        "margin": {"l": _room(rows, size), "r": 20, "t": 20, "b": _room(columns, size)},
        "xaxis": named_axis(columns, size) | {"showgrid": False, "tickangle": -90},
        "yaxis": named_axis(rows, size) | {"showgrid": False, "autorange": "reversed"},
    }
    return Chart(title, [trace], layout, caption)


def analysis_charts(analyses: PaperAnalyses) -> list[Chart]:
    """Draw each of the paper's three analyses that had enough data."""
    pooled = analyses["pooled"]
    basis = f"From {len(pooled['benchmarks'])} benchmarks and {pooled['models']} models."
    charts = [_top(analyses["top"])] if analyses["top"] else []
    if analyses["granularity"]:
        charts.append(_granularity(analyses["granularity"], basis))
    if analyses["ablation"]:
        charts.append(_ablation(analyses["ablation"], basis))
    return charts


def _top(tops: dict[str, TopModels]) -> Chart:
    def traces(top: TopModels, visible: bool) -> list[dict[str, Any]]:
        above, below = (
            [abs(end - mean) for end, mean in zip(top[key], top["expected"], strict=True)]
            for key in ("expected_high", "expected_low")
        )
        bar = {"type": "bar", "x": [f"Top {k}" for k in top["sizes"]], "visible": visible}
        bar["hovertemplate"] = "%{y:.2f}"
        labelled = {"texttemplate": "%{y:.2f}", "textposition": "outside", "cliponaxis": False}
        return [
            bar | {"y": top["tau"], "name": "Measured", "marker": {"color": OTHERS}} | labelled,
            bar
            | {
                "y": top["expected"],
                "name": "Simulated",
                "marker": {"color": "#c7ccd4"},
                "error_y": {"array": above, "arrayminus": below, "color": GREY, "thickness": 1},
            },
        ]

    shown = [[{"visible": [other == name for other in tops for _ in range(2)]}] for name in tops]
    layout = {
        "height": 380,
        "yaxis": axis("Kendall's tau with the aggregate"),
        "updatemenus": _menu(list(tops), shown),
    }
    caption = (
        "Among the aggregate's best models. Picking the best lowers tau by itself: the grey bars "
        "are simulated benchmarks that agree as well overall, with the range of 95% of them."
    )
    drawn = [trace for i, top in enumerate(tops.values()) for trace in traces(top, i == 0)]
    return Chart("Agreement at the top", drawn, layout, caption, name="top")


def _granularity(found: Granularity, basis: str) -> Chart:
    line: dict[str, Any] = {
        "x": found["sizes"],
        "mode": "lines+markers",
        "hovertemplate": "%{y:.2f} on %{x} models",
    }
    spread = {"array": found["random_sd"], "thickness": 1}
    traces: list[dict[str, Any]] = [
        line
        | {
            "y": [found["random"]] * len(found["sizes"]),
            "name": "Random models",
            "line": {"color": OTHERS},
            "error_y": spread,
        },
        line | {"y": found["adjacent"], "name": "Adjacent models", "line": {"color": YOURS}},
    ]
    layout = {
        "height": 380,
        "xaxis": axis("Models in one correlation", tickvals=found["sizes"]),
        "yaxis": axis("Mean Kendall's tau", rangemode="tozero"),
    }
    caption = (
        f"The same {found['pairs']} pairs of benchmarks at every size. Models of like strength are "
        "harder to agree on. Fewer random models leave the mean alone and widen the bars, which "
        f"are one standard deviation over subsets. {basis}"
    )
    return Chart("Granularity", traces, layout, caption)


def _ablation(found: RemedyAblation, basis: str) -> Chart:
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": [dict(found)[key] for key in _REMEDIES],
        "marker": {"color": [GREY, OTHERS, OTHERS, OTHERS, YOURS]},
        "texttemplate": "%{x:.2f}",
        "hoverinfo": "skip",
    }
    layout = {
        "height": 300,
        "xaxis": axis("Standard deviation of one benchmark's correlations"),
        "yaxis": named_axis(list(_REMEDIES.values()), 13)
        | {"autorange": "reversed", "automargin": True},
    }
    caption = (
        "With no remedy, any reference, Kendall or Pearson, and 5 to 15 top, middle, bottom or "
        f"adjacent models may be chosen. The mean of {found['targets']} benchmarks. {basis}"
    )
    return Chart("What makes a correlation vary", [trace], layout, caption, name="remedies")
