"""Lay a Humanlikeness Result out as tables and charts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from itertools import cycle
from typing import Any, Literal, get_args

from steelyard.core.errors import SteelyardError
from steelyard.core.gate import with_gate
from steelyard.core.options import command_line
from steelyard.core.result import Result, Score, ScoreRecord, format_score, provenance_grid
from steelyard.core.view import GREY, PALETTE, Chart, Command, Grid, View, data_label
from steelyard.humanlike.experiments import EXPERIMENTS
from steelyard.humanlike.options import Treatment
from steelyard.humanlike.results import (
    ANSWERED,
    COIN_FLIP,
    OVERALL,
    WHEN_ANSWERED,
    CellCounts,
    ConditionRates,
    ExperimentRecord,
    ExperimentSummary,
    HumanlikeComparison,
    HumanlikeScores,
    ImportedHumanlikeScores,
    OverallRecord,
    RedactedHumanlikeScores,
    as_kind,
    beside,
    has_ratings,
)
from steelyard.models.generation.spending import usage_grid
from steelyard.models.options import run_title

_Scores = HumanlikeScores | RedactedHumanlikeScores
_Summaries = Mapping[str, ExperimentSummary]

_PUBLISHED = "Published, on other items"
_OPEN = "open data (other studies' participants; not comparable with official scores)"
_NEXT_WORD = (
    " next-word: the probability of each pronoun as the next word, scored without Other on either "
    "side; in parentheses, the probability of all other words."
)


def view(result: Result) -> View:
    """Lay out a Result of `run`, `score`, `compare` or `read_upstream`."""
    result, source = as_kind(result), result.provenance
    title, blocks = "Humanlikeness", list[Chart | Grid]()
    gate = command = None
    if isinstance(result, HumanlikeComparison):
        title += " of two models"
        summary = [_comparison_grid(result), *_verdict_grids(result), *_moved_grids(result)]
        blocks, gate = [_difference_chart(result)], result.details.get("gate")
        if folders := result.details.get("folders"):
            command = Command(
                "To read the replies side by side", command_line(["view", *folders], {})
            )
    elif isinstance(result, HumanlikeScores | RedactedHumanlikeScores):
        records = result.details["experiments"]
        if OVERALL in result.scores:
            summary = [_score_grid(result), _cell_grid(records), *_effect_grids(records)]
            blocks = [_score_chart(result), *_effect_charts(records)]
            if isinstance(result, HumanlikeScores):
                blocks += _cell_charts(result.details["experiments"])
            blocks.append(_baseline_grid(result))
        else:
            summary = [*_effect_grids(records), _reply_grid(result)]
            blocks += _effect_charts(records)
        if isinstance(result, HumanlikeScores) and (usage := result.details.get("usage")):
            summary.append(usage_grid(usage))
        if credit := result.details["credit"]:
            blocks.append(Grid("Human data", (), [["Credit", credit]], numeric=False))
    elif not isinstance(result, ImportedHumanlikeScores):
        raise SteelyardError("That is not a Result of `steelyard humanlike`.")
    else:
        rows = [[_label(name), format_score(score)] for name, score in result.scores.items()]
        summary = [Grid("Scores", ["Experiment", "Similarity"], rows, "As the file gives them.")]
    parts = (
        source.model and run_title(source.model, source.settings),
        _OPEN if source.data == "open" else data_label(source.data),
        f"{source.protocol} protocol",
        OVERALL in result.scores and f"Other: {source.settings['other']}",
    )
    subtitle = " · ".join(part for part in parts if isinstance(part, str))
    blocks.append(provenance_grid(source))
    shown = View(title, subtitle, summary, blocks, result.details["warnings"], command=command)
    return with_gate(shown, gate)


def _with_overall(result: _Scores) -> dict[str, ExperimentSummary | OverallRecord]:
    return {**result.details["experiments"], OVERALL: result.details["overall"]}


def _cell_counts(result: _Scores) -> dict[str, str]:
    if isinstance(result, RedactedHumanlikeScores):
        return {name: f"{one['n_cells']:,}" for name, one in result.details["experiments"].items()}
    return {name: f"{len(one['cells']):,}" for name, one in result.details["experiments"].items()}


def _score_grid(result: _Scores) -> Grid:
    rows = [
        [
            _short_label(name),
            format_score(result.scores[name]) if name in result.scores else "-",
            _percent(beside(result, name).get(ANSWERED)),
            _score(record["similarity"]["drop"]),
            *(_number(record["baselines"].get(key)) for key in ("coin_flip", "ceiling")),
        ]
        for name, record in _with_overall(result).items()
    ]
    caption = (
        "In brackets: 95% intervals. Answered is the share of replies that take the asked form, "
        "and When answered the similarity among those alone. The ceiling is what a model with "
        "people's own distribution would score."
    )
    header = ["", "Similarity", ANSWERED, WHEN_ANSWERED, COIN_FLIP, "Ceiling"]
    return Grid("Scores", header, rows, caption)


def _cell_grid(records: _Summaries) -> Grid:
    rows = [
        [
            name,
            _score(record["correlation"], 2),
            _other(record),
            _percent(record["other_rate"]["human"]),
            record["measure"],
        ]
        for name, record in records.items()
    ]
    caption = "The correlation is of the model's and people's rates over cells."
    header = ["", "Correlation", "Other: model", "Other: people", "Measure"]
    return Grid("Replies", header, rows, caption + _measure_caption(records))


def _effect_grids(records: _Summaries) -> list[Grid]:
    rows, sources = [], []
    for name, record in records.items():
        if not (effect := record["effect"]):
            continue
        sides = [["Model", *_effect(effect["model"])]]
        if effect["human"]:
            sides.append(["People", *_effect(effect["human"])])
        if published := effect["published"]:
            high, low = published["rates"]
            sides.append(["People, published", f"{high:.2f} vs {low:.2f}", _number(high - low, 2)])
            sources.append(f" {name}: {published['source']}.")
        title = f"{name}, {record['rate']}: {' vs '.join(effect['conditions'])}"
        rows += [["" if index else title, *side] for index, side in enumerate(sides)]
    caption = (
        "Rates among the replies that are not Other. The difference has a 95% interval over items."
        + " Published rates are on other items." * bool(sources)
    )
    header = ["Effect", "Of", "Rates", "Difference"]
    return [Grid("Condition effects", header, rows, caption + "".join(sources))] if rows else []


def _effect(side: ConditionRates) -> list[str]:
    rates = " vs ".join(_number(rate["value"] if rate else None, 2) for rate in side["rates"])
    return [rates, _score(side["difference"], 2)]


def _reply_grid(result: _Scores) -> Grid:
    records, cells = result.details["experiments"], _cell_counts(result)
    rows = [
        [_label(name), cells[name], _other(record), record["measure"]]
        for name, record in records.items()
    ]
    caption = "No person has answered these stimuli here, so there is no similarity score."
    header = ["Experiment", "Cells", "Other", "Measure"]
    return Grid("Replies", header, rows, caption + _measure_caption(records))


def _baseline_grid(result: _Scores) -> Grid:
    columns = {"constant": "Constant", "majority": "Majority", "split_half": "Split half"}
    columns |= {"if_sampled": "If sampled"}
    rows = [
        [
            _short_label(name),
            _cell_counts(result).get(name, ""),
            *(_score(record["similarity"][treatment]) for treatment in get_args(Treatment)),
            *(_number(record["baselines"].get(key)) for key in columns),
        ]
        for name, record in _with_overall(result).items()
    ]
    caption = (
        "Constant gives people's mean distribution in every cell, and Majority their commonest "
        "answer. Split half scores half of the people against the rest. If sampled is what exact "
        "probabilities would score with 100 replies a cell."
    )
    header = ["", "Cells", "Other kept", "Other dropped", *columns.values()]
    return Grid("Both treatments of Other, and more baselines", header, rows, caption)


def _comparison_grid(result: HumanlikeComparison) -> Grid:
    models = result.details["models"]
    rows = [
        [
            _label(name),
            *(
                _number(score["value"] if (score := one["scores"].get(name)) else None)
                for one in models
            ),
            format_score(change),
        ]
        for name, change in result.scores.items()
    ]
    caption = (
        f"The first is {models[0]['model']} and the second {models[1]['model']}. "
        "In brackets: paired 95% intervals, each taken alone. The differences are over the cells "
        "that both results have. An effect is the difference between an experiment's conditions."
    )
    header = ["", "First", "Second", "Second less first"]
    return Grid("Differences", header, rows, caption)


def _verdict_grids(result: HumanlikeComparison) -> list[Grid]:
    def of_both(name: str, label: str, form: Callable[[float | None], str]) -> str:
        return " vs ".join(form(one["beside"][name].get(label)) for one in details["models"])

    details = result.details
    rows = [
        [
            _short_label(name),
            of_both(name, ANSWERED, _percent),
            of_both(name, WHEN_ANSWERED, _number),
            _score(details["when_answered"].get(name)),
            _number(details["models"][0]["beside"][name].get(COIN_FLIP)),
            ahead if ahead in ("first", "second") else "unclear",
        ]
        for name, ahead in details.get("ahead", {}).items()
    ]
    caption = (
        "Answered is the share of replies that take the asked form, and When answered the "
        "similarity among those alone. A model is ahead only where both similarities show it."
    )
    header = ["", ANSWERED, WHEN_ANSWERED, "Second less first", COIN_FLIP, "Ahead"]
    return [Grid("Which is more humanlike", header, rows, caption)] if rows else []


def _moved_grids(result: HumanlikeComparison) -> list[Grid]:
    rows = [
        [
            ", ".join(filter(None, [cell["experiment"], cell["item"], cell["condition"]])),
            f"{cell['second'] - cell['first']:+.3f}",
            *(cell["people"], cell["first_codes"], cell["second_codes"]),
        ]
        for cell in result.details.get("moved", [])
    ]
    caption = (
        "The largest falls in similarity, and then the largest rises. They are not tested: "
        "sampling alone moves some cells."
    )
    header = ["Cell", "Change", "People", "First", "Second"]
    return [Grid("Items that moved most", header, rows, caption, numeric=False)] if rows else []


def _label(name: str) -> str:
    if name in EXPERIMENTS:
        return f"{name} {EXPERIMENTS[name].name}"
    return _short_label(name).replace("/effect", " effect")


def _short_label(name: str) -> str:
    return "Overall" if name == OVERALL else name


def _measure_caption(records: _Summaries) -> str:
    caption = _NEXT_WORD * any(one["measure"] == "next-word" for one in records.values())
    if rated := [name for name, record in records.items() if has_ratings(record)]:
        caption += f" Scored as rating scales, where a near miss counts: {', '.join(rated)}."
    return caption


def _other(record: ExperimentSummary) -> str:
    text = _percent(record["other_rate"]["model"])
    return f"({text})" if record["measure"] == "next-word" else text


def _score(score: ScoreRecord | None, digits: int = 3) -> str:
    return format_score(Score(**score), digits) if score else "-"


def _number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:z.{digits}f}"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def _score_chart(result: _Scores) -> Chart:
    records = _with_overall(result)
    shown = {name: result.scores[name].record() for name in records if name in result.scores}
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
        name="scores",
    )


def _effect_charts(records: _Summaries) -> Iterator[Chart]:
    found = {name: record["effect"] for name, record in records.items() if record["effect"]}
    sides: dict[str, dict[str, ScoreRecord]] = {"Model": {}, "People": {}, _PUBLISHED: {}}
    for name, effect in found.items():
        for label, side in (("Model", effect["model"]), ("People", effect["human"])):
            if side and side["difference"]:
                sides[label][name] = side["difference"]
        if effect["published"]:
            high, low = effect["published"]["rates"]
            sides[_PUBLISHED][name] = Score(value=high - low).record()
    colours = zip(sides.items(), (*PALETTE[:2], GREY), strict=True)
    traces = [_points(label, values, colour) for (label, values), colour in colours if values]
    if traces:
        layout = _by_experiment("First condition less second", zerolinecolor=GREY)
        layout["xaxis"]["categoryarray"] = list(map(escape, found))
        layout |= {"scattermode": "group", "scattergap": 0.6}
        caption = "Bars are 95% intervals."
        yield Chart("Effects, model beside people", traces, layout, caption, name="effects")


def _cell_charts(records: Mapping[str, ExperimentRecord]) -> Iterator[Chart]:
    """Plot the model's rate against people's in every cell, for each experiment."""
    for name, record in records.items():
        rated = [c for c in record["cells"] if None not in (c["human_rate"], c["model_rate"])]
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
            name=name,
        )


def _difference_chart(result: HumanlikeComparison) -> Chart:
    changes = {name: score.record() for name, score in result.scores.items()}
    similarities = {name: one for name, one in changes.items() if not name.endswith("/effect")}
    first, second = (one["model"] for one in result.details["models"])
    return Chart(
        "Paired differences",
        [_points("Difference", similarities or changes, PALETTE[0])],
        _by_experiment("Similarity" if similarities else "Effect", zerolinecolor=GREY),
        f"{second} less {first}. Bars are 95% intervals.",
        name="differences",
    )


def _points(label: str, values: Mapping[str, ScoreRecord], colour: str) -> dict[str, Any]:
    def lengths(bound: Literal["low", "high"]) -> list[float | None]:
        return [
            None if (end := one[bound]) is None else abs(end - one["value"])
            for one in values.values()
        ]

    return {
        "x": list(map(escape, values)),
        "y": [one["value"] for one in values.values()],
        "error_y": {"array": lengths("high"), "arrayminus": lengths("low"), "color": colour},
        "name": label,
        "mode": "markers",
        "marker": {"color": colour, "size": 9},
        "cliponaxis": False,
    }


def _cloud(condition: str, cells: Sequence[CellCounts], colour: str) -> dict[str, Any]:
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
