"""Charts of the paper's three analyses."""

from typing import Any

from steelyard.agreement.views.charts import OTHERS, YOURS, axis, menu, named_axis
from steelyard.agreement.views.words import Row
from steelyard.core.view import GREY, Chart

_REMEDIES = {
    "baseline": "No remedy",
    "aggregate_reference": "An aggregate as the reference",
    "one_metric": "One metric",
    "random_models": "Random models",
    "all_three": "All three",
}


def analysis_charts(analyses: Row) -> list[Chart]:
    pooled = analyses["pooled"]
    basis = f"From {len(pooled['benchmarks'])} benchmarks and {pooled['models']} models."
    charts = [_top(analyses["top"])] if analyses["top"] else []
    if analyses["granularity"]:
        charts.append(_granularity(analyses["granularity"], basis))
    if analyses["ablation"]:
        charts.append(_ablation(analyses["ablation"], basis))
    return charts


def _top(tops: Row) -> Chart:
    def traces(top: Row, visible: bool) -> list[dict[str, Any]]:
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
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1.02, "yanchor": "bottom"},
        "updatemenus": menu(list(tops), shown),
    }
    caption = (
        "Among the aggregate's best models. Picking the best lowers tau by itself: the grey bars "
        "are simulated benchmarks that agree as well overall, with the range of 95% of them."
    )
    drawn = [trace for i, top in enumerate(tops.values()) for trace in traces(top, i == 0)]
    return Chart("Agreement at the top", drawn, layout, caption)


def _granularity(found: Row, basis: str) -> Chart:
    line = {
        "x": found["sizes"],
        "mode": "lines+markers",
        "hovertemplate": "%{y:.2f} on %{x} models",
    }
    spread = {"array": found["random_sd"], "thickness": 1}
    traces = [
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


def _ablation(found: Row, basis: str) -> Chart:
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": [found[key] for key in _REMEDIES],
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
    return Chart("What makes a correlation vary", [trace], layout, caption)
