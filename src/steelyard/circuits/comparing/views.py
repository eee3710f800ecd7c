"""The Result of `compare` as tables and charts."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from steelyard.circuits.curves import curve_chart, line_style, percent, size_axis
from steelyard.circuits.scoring import NOT_HELD_OUT, SIZES, marked
from steelyard.core.result import Result, Score, format_score, provenance_grid
from steelyard.core.view import GREY, Chart, Grid, View, data_label

_RANKINGS = {"cpr": "sign", "cmd": "magnitude"}
_FEW_SIZES = (0.001, 0.01, 0.1, 0.5)


def comparison_view(result: Result) -> View:
    details, source = result.details, result.provenance
    runs = {name: Result(**record) for name, record in details["runs"].items()}
    first, differences = next(iter(runs)), details["differences"]
    counts = runs[first].details["pairs"]
    split = source.split and f"{source.split} split"
    parts = (source.model, source.task, data_label(source.data), split, f"{counts['kept']:,} pairs")
    scores = Grid(
        "Scores",
        ["Circuit", "CPR (higher is better)", "CMD (lower is better)"],
        [
            [marked(name, run.details), *(format_score(run.scores[r]) for r in _RANKINGS)]
            for name, run in runs.items()
        ],
        "In brackets: 95% intervals over the pairs.",
    )
    # With more circuits these tables would push the scores off a screen, and the charts off a page.
    in_terminal = 1 if len(runs) == 2 else 0
    overlaps = [difference for difference in differences if difference["overlap"]]
    return View(
        "Circuits compared",
        " · ".join(filter(None, parts)),
        [
            scores,
            _difference_grid(result),
            *map(_size_grid, differences[:in_terminal]),
            *([_overlap_grid(overlaps)] if overlaps and not in_terminal else []),
        ],
        [
            *(curve_chart(ranking, runs) for ranking in _RANKINGS),
            *([_overlap_chart(overlaps)] if overlaps else []),
            *map(_size_grid, differences[in_terminal:]),
            provenance_grid(source),
        ],
        details["warnings"],
    )


def _difference_grid(result: Result) -> Grid:
    runs = result.details["runs"]
    details = {name: run["details"] for name, run in runs.items()}

    def cells(first: str, second: str, ranking: str) -> list[str]:
        score = result.scores[f"{second} - {first}/{ranking}"]
        if score.low is None or score.high is None or score.low <= 0 <= score.high:
            return [format_score(score), "unclear"]
        if runs[first]["provenance"]["dtype"] != runs[second]["provenance"]["dtype"]:
            return [format_score(score), "unclear (dtypes differ)"]  # rounding could give the lead
        is_second = (score.value > 0) == (ranking == "cpr")
        ahead, behind = (second, first) if is_second else (first, second)
        # Its lead may come from having been found with more of these pairs.
        if (details[ahead].get("seen_pairs") or 0) > (details[behind].get("seen_pairs") or 0):
            return [format_score(score), f"unclear ({NOT_HELD_OUT})"]
        return [format_score(score), marked(ahead, details[ahead])]

    def label(first: str, second: str) -> str:
        return " - ".join(marked(name, details[name]) for name in (second, first))

    names = [(d["first"], d["second"]) for d in result.details["differences"]]
    return Grid(
        "Differences",
        ["Difference", "CPR", "Better", "CMD", "Better"],
        [[label(a, b), *cells(a, b, "cpr"), *cells(a, b, "cmd")] for a, b in names],
        "Paired 95% intervals, each taken alone. One that holds 0 leaves the order unclear.",
    )


def _size_grid(difference: Mapping[str, Any]) -> Grid:
    label = f"{difference['second']} - {difference['first']}"
    columns = {"Size": [percent(size) for size in SIZES]}
    for ranking, by in _RANKINGS.items():
        points = difference["faithfulness"][ranking]
        columns[f"By {by} ({ranking.upper()})"] = [
            format_score(Score(**point), 2) for point in points
        ]
    caption = f"The faithfulness of {label}."
    if overlap := difference["overlap"]:
        shares = {f"Shared\n({r.upper()})": overlap[r]["share"] for r in _RANKINGS}
        for name, values in (shares | {"Chance": overlap["cmd"]["chance"]}).items():
            columns[name] = list(map(_share, values))
        caption += " Shared: the smaller circuit's edges that are in both, before pruning."
    rows = list(zip(*columns.values(), strict=True))
    return Grid(f"At each size: {label}", list(columns), rows, caption)


def _overlap_grid(differences: Sequence[Mapping[str, Any]]) -> Grid:
    rows = [
        [
            f"{d['first']} and {d['second']}",
            *(_share(d["overlap"]["cmd"]["share"][SIZES.index(size)]) for size in _FEW_SIZES),
        ]
        for d in differences
    ]
    caption = "The share of edges that both have at these sizes, ranked by magnitude."
    return Grid("Edge overlap", ["Circuits", *map(percent, _FEW_SIZES)], rows, caption)


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def _overlap_chart(differences: Sequence[Mapping[str, Any]]) -> Chart:
    traces: list[dict[str, Any]] = [
        {
            "x": SIZES,
            "y": difference["overlap"]["cmd"]["share"],
            "name": escape(f"{difference['first']} and {difference['second']}", quote=False),
            "mode": "lines+markers",
            "line": line_style(index),
        }
        for index, difference in enumerate(differences)
    ]
    # Circuits of edges all have one line of chance; those of nodes each have their own.
    chances = dict.fromkeys(tuple(d["overlap"]["cmd"]["chance"]) for d in differences)
    line = {"name": "chance", "mode": "lines", "line": {"color": GREY, "dash": "dot"}}
    traces += [line | {"x": SIZES, "y": y, "showlegend": i == 0} for i, y in enumerate(chances)]
    layout = {
        "height": 380,
        "xaxis": size_axis("Size"),
        "yaxis": {"title": {"text": "Edges in both"}, "tickformat": ".0%", "range": [-0.03, 1.03]},
    }
    caption = "The share of the smaller circuit's edges that the other has too, before pruning."
    return Chart("Edge overlap, ranked by magnitude", traces, layout, caption)
