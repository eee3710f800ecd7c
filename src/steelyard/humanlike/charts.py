"""The figures of a report."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import cycle
from typing import Any

from steelyard.core.result import Result
from steelyard.core.view import GREY, PALETTE, Chart

Record = Mapping[str, Any]


def scores(result: Result) -> Chart:
    records = {**result.details["experiments"], "overall": result.details["overall"]}
    shown = {name: result.scores[name].model_dump() for name in records if name in result.scores}
    marks = [
        {
            "x": list(map(escape, shown)),
            "y": [records[name]["baselines"][key] for name in shown],
            "name": label,
            "mode": "markers",
            "marker": {"symbol": "line-ew", "size": 26, "line": {"color": colour, "width": 2}},
        }
        for key, label, colour in (
            ("coin_flip", "Coin flip", PALETTE[1]),
            ("ceiling", "Ceiling", PALETTE[2]),
        )
    ]
    return Chart(
        "Scores between floor and ceiling",
        [_points("Model", shown, PALETTE[0]), *marks],
        _by_experiment("Similarity to people", range=[0, 1.02]),
        "Bars are 95% intervals. A model below the coin flip is further from people than guessing.",
    )


def effects(records: Mapping[str, Record]) -> Iterator[Chart]:
    found = {name: record["effect"] for name, record in records.items() if record["effect"]}
    sides: dict[str, dict[str, Any]] = {
        label: {name: (one[side] or {}).get("difference") for name, one in found.items()}
        for side, label in (("model", "Model"), ("human", "People"))
    }
    sides["Published, on other items"] = {
        name: {"value": rates[0] - rates[1]}
        for name, one in found.items()
        if (rates := (one["published"] or {}).get("rates"))
    }
    traces = [
        _points(label, {name: score for name, score in values.items() if score}, colour)
        for (label, values), colour in zip(sides.items(), (*PALETTE[:2], GREY), strict=True)
        if any(values.values())
    ]
    if traces:
        layout = _by_experiment("First condition less second", zerolinecolor=GREY)
        layout["xaxis"]["categoryarray"] = list(map(escape, found))
        layout |= {"scattermode": "group", "scattergap": 0.6}
        yield Chart("Effects, model beside people", traces, layout, "Bars are 95% intervals.")


def cells(records: Mapping[str, Record]) -> Iterator[Chart]:
    """For each experiment, the model's rate against people's in every cell."""
    for name, record in records.items():
        rated = [
            c for c in record.get("cells", ()) if None not in (c["human_rate"], c["model_rate"])
        ]
        if not rated:
            continue
        conditions = sorted({cell["condition"] for cell in rated})
        traces = [
            _cloud(condition, [cell for cell in rated if cell["condition"] == condition], colour)
            for condition, colour in zip(conditions, cycle(PALETTE), strict=False)
        ]
        diagonal: dict[str, Any] = {"x": [0, 1], "y": [0, 1], "mode": "lines", "hoverinfo": "skip"}
        diagonal |= {"line": {"color": GREY, "width": 1, "dash": "dot"}, "showlegend": False}
        axis = {"range": [-0.03, 1.03], "zeroline": False}
        yield Chart(
            ", ".join(filter(None, [name, record["title"]])),
            [diagonal, *traces],
            {
                "height": 380,
                "showlegend": len(conditions) > 1,
                "xaxis": axis | {"title": {"text": "People"}},
                "yaxis": axis | {"title": {"text": "Model"}},
            },
            f"A point is a cell. Rate: {record['rate']}, among the replies that are not Other.",
        )


def differences(result: Result) -> Chart:
    changes = {name: score.model_dump() for name, score in result.scores.items()}
    similarities = {name: one for name, one in changes.items() if not name.endswith("/effect")}
    first, second = (one["model"] for one in result.details["models"])
    return Chart(
        "Paired differences",
        [_points("Difference", similarities or changes, PALETTE[0])],
        _by_experiment("Similarity" if similarities else "Effect", zerolinecolor=GREY),
        f"{second} less {first}. Bars are 95% intervals.",
    )


def _points(label: str, values: Mapping[str, Record], colour: str) -> dict[str, Any]:
    def lengths(bound: str) -> list[float | None]:
        return [
            None if one.get(bound) is None else abs(one[bound] - one["value"])
            for one in values.values()
        ]

    return {
        "x": list(map(escape, values)),
        "y": [one["value"] for one in values.values()],
        "error_y": {"array": lengths("high"), "arrayminus": lengths("low"), "color": colour},
        "name": label,
        "mode": "markers",
        "marker": {"color": colour, "size": 9},
    }


def _cloud(condition: str, cells: Sequence[Record], colour: str) -> dict[str, Any]:
    return {
        "x": [cell["human_rate"] for cell in cells],
        "y": [cell["model_rate"] for cell in cells],
        "text": [escape(cell["id"]) for cell in cells],
        "name": escape(condition) or "No condition",
        "mode": "markers",
        "marker": {"color": colour, "size": 7, "opacity": 0.7},
        "hovertemplate": "%{text}: people %{x:.2f}, model %{y:.2f}<extra></extra>",
    }


def _by_experiment(title: str, **y_axis: Any) -> dict[str, Any]:
    return {
        "height": 400,
        "xaxis": {"type": "category", "showgrid": False},
        "yaxis": {"title": {"text": title}, "hoverformat": ".3f", **y_axis},
    }
