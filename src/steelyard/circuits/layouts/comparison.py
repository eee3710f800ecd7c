"""Lays out the Result of `compare`."""

from collections.abc import Mapping
from html import escape
from typing import Any

from steelyard.circuits import results
from steelyard.circuits.cells import OBJECTIVES
from steelyard.circuits.layouts.pages import (
    INTERVALS,
    RANKINGS,
    REPEAT_INTERVALS,
    TITLES,
    curve_chart,
    data_facts,
    line_style,
    model_grid,
    page,
    size_axis,
)
from steelyard.circuits.records import CircuitDifference
from steelyard.circuits.scoring import NOT_HELD_OUT, SIZES, marked, percent
from steelyard.core.axes import same_axes
from steelyard.core.gate import with_gate
from steelyard.core.result import Result, Score, format_score
from steelyard.core.view import GREY, Chart, Grid, View

_FEW_SIZES = (0.001, 0.01, 0.1, 0.5)


def comparison_view(result: results.CircuitComparison) -> View:
    """Show the scores side by side, with their differences and their overlap."""
    runs, differences, source = result.runs(), result.details["differences"], result.provenance
    n_pairs = next(iter(runs.values())).details["pairs"]["kept"]
    facts = [source.model, source.task, *data_facts(result), f"{n_pairs:,} pairs"]
    models = result.details.get("models", {})
    summary = [_score_grid(result, runs), _difference_grid(result, runs)]
    if models:
        summary.insert(0, model_grid({label: runs[name] for name, label in models.items()}))
        facts[0] = ", ".join(dict.fromkeys(models.values()))
    rest: list[Chart | Grid] = [*same_axes([curve_chart(ranking, runs) for ranking in OBJECTIVES])]
    overlaps = {
        f"{pair['first']} and {pair['second']}": pair["overlap"]["cmd"]
        for pair in differences
        if pair["overlap"]
    }
    rest += [_overlap_chart(overlaps)] if overlaps else []
    has_repeats = any("repeats" in run.details for run in runs.values())
    by_size = [_by_size_grid(pair, has_repeats) for pair in differences]
    if len(runs) == 2:
        summary += by_size
    else:  # a table for every two circuits would push the scores off the screen
        summary += [_overlap_grid(overlaps)] if overlaps else []
        rest += by_size
    title = "Circuits compared" + " across models" * bool(models)
    return with_gate(page(result, title, facts, summary, rest), result.details.get("gate"))


def _score_grid(result: results.CircuitComparison, runs: Mapping[str, Result]) -> Grid:
    columns = {"Circuit": [marked(name, run.details) for name, run in runs.items()]}
    if models := result.details.get("models"):
        columns["Model"] = list(models.values())
        if _is_one_circuit(runs):
            columns = {"One circuit on": columns["Circuit"]}
    repeats = [run.details.get("repeats") for run in runs.values()]
    if any(repeats):
        columns["Samples"] = [
            f"{len(r['samples'])} x {r['pairs']:,} pairs" if r else "1" for r in repeats
        ]
    for ranking, title in TITLES.items():
        columns[title] = [format_score(result.scores[f"{name}/{ranking}"]) for name in runs]
    rows = list(zip(*columns.values(), strict=True))
    return Grid("Scores", list(columns), rows, REPEAT_INTERVALS if any(repeats) else INTERVALS)


def _is_one_circuit(runs: Mapping[str, Result]) -> bool:
    first, *others = (run.details.get("circuit_hash") for run in runs.values())
    return all(other == first for other in others)


def _difference_grid(result: results.CircuitComparison, runs: Mapping[str, Result]) -> Grid:
    labels = {name: marked(name, run.details) for name, run in runs.items()}
    models = result.details.get("models", {})
    seen = {name: run.details.get("seen_pairs") or 0 for name, run in runs.items()}

    def better(first: str, second: str, ranking: str, score: Score) -> str:
        if score.low is None or score.high is None or score.low <= 0 <= score.high:
            return "unclear"
        if runs[first].provenance.dtype != runs[second].provenance.dtype:
            return "unclear (dtypes differ)"  # rounding could give the lead
        is_second = (score.value > 0) == (ranking == "cpr")
        ahead, behind = (second, first) if is_second else (first, second)
        # A lead may come from having been found with more of these pairs.
        if seen[ahead] > seen[behind]:
            return f"unclear ({NOT_HELD_OUT})"
        if not models:
            return labels[ahead]
        # The lead is that of a circuit on its model, and of neither alone.
        is_same = _is_one_circuit(runs) or ahead == models[ahead]
        return f"on {models[ahead]}" if is_same else f"{labels[ahead]} on {models[ahead]}"

    rows = []
    for first, second in ((d["first"], d["second"]) for d in result.details["differences"]):
        rows.append([f"{labels[second]} - {labels[first]}"])
        for ranking in OBJECTIVES:
            score = result.scores[f"{second} - {first}/{ranking}"]
            rows[-1] += [format_score(score), better(first, second, ranking, score)]
    caption = "Paired 95% intervals, each taken alone. One that holds 0 leaves the order unclear."
    single = [name for name, run in runs.items() if "repeats" not in run.details]
    verdicts = ["Better circuit" if single else "Better method"] * 2
    if models:
        verdicts = ["Higher", "Lower"]
        caption += " A lead says that a circuit accounts more fully for its own model."
        if not _is_one_circuit(runs):
            caption += " Where both the circuit and the model differ, either may be the cause."
    if not single:
        caption += " They cover the choice of the samples that the circuits were found on."
    elif not _is_one_circuit(runs):
        which = "" if len(single) == len(runs) else f" on {' or '.join(single)}"
        caption += (
            f" A verdict{which} is about these circuits, and not about their methods, which may do "
            "otherwise on another sample. To compare methods, find each circuit with --repeats."
        )
    header = ["Difference", "CPR", verdicts[0], "CMD", verdicts[1]]
    return Grid("Differences", header, rows, caption)


def _by_size_grid(difference: CircuitDifference, has_repeats: bool) -> Grid:
    label = f"{difference['second']} - {difference['first']}"
    columns = {"Size": list(map(percent, SIZES))}
    for ranking, title in RANKINGS.items():
        columns[title] = [format_score(Score(**p), 2) for p in difference["faithfulness"][ranking]]
    caption = f"The faithfulness of {label}{', over the repeats' * has_repeats}."
    if overlap := difference["overlap"]:
        shares = {f"Shared\n({r.upper()})": overlap[r]["share"] for r in RANKINGS}
        for name, values in (shares | {"Chance": overlap["cmd"]["chance"]}).items():
            columns[name] = list(map(_share, values))
        caption += " Shared: the smaller circuit's edges that are in both, before pruning."
        caption += " With repeats, these are the mean circuits' edges." * has_repeats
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
            "line": line_style(index),
        }
        for index, (name, overlap) in enumerate(overlaps.items())
    ]
    # Circuits of edges all have one line of chance; circuits of nodes have one each.
    chances = dict.fromkeys(tuple(overlap["chance"]) for overlap in overlaps.values())
    line = {"name": "chance", "mode": "lines", "line": {"color": GREY, "dash": "dot"}}
    traces += [line | {"x": SIZES, "y": y, "showlegend": i == 0} for i, y in enumerate(chances)]
    layout = {
        "height": 380,
        "xaxis": size_axis("Size"),
        "yaxis": {"title": {"text": "Edges in both"}, "tickformat": ".0%", "range": [-0.03, 1.03]},
    }
    caption = "The share of the smaller circuit's edges that the other has too, before pruning."
    return Chart("Edge overlap, ranked by magnitude", traces, layout, caption, name="overlap")
