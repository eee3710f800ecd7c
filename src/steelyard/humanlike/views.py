"""A Result as tables and charts."""

from collections.abc import Callable, Mapping
from typing import Any

from steelyard.core.result import Result, Score, format_score, provenance_grid
from steelyard.core.view import Chart, Grid, View, data_label
from steelyard.humanlike import charts
from steelyard.humanlike.experiments import EXPERIMENTS
from steelyard.humanlike.scoring.estimates import (
    ANSWERED,
    COIN_FLIP,
    OVERALL,
    WHEN_ANSWERED,
    beside,
)

Record = Mapping[str, Any]

_OPEN = "open data (other studies' participants; not comparable with official scores)"
_NEXT_WORD = (
    " next-word: the probability of each pronoun as the next word, scored without Other on either "
    "side; in parentheses, the probability of all other words."
)


def view(result: Result) -> View:
    """Of `run`, `score`, `compare` or `read_upstream`."""
    kind, source = result.details["kind"], result.provenance
    blocks: list[Chart | Grid] = []
    if kind == "comparison":
        summary = [_comparison_grid(result), *_verdict_grids(result)]
        blocks = [charts.differences(result)]
    elif kind == "published":
        rows = [[_label(name), format_score(score)] for name, score in result.scores.items()]
        summary = [Grid("Scores", ["Experiment", "Similarity"], rows, "As the file gives them.")]
    else:
        records = result.details["experiments"]
        if "overall" in result.scores:
            summary = [_score_grid(result), _cell_grid(records), *_effect_grids(records)]
            blocks = [charts.scores(result), *charts.effects(records), *charts.cells(records)]
            blocks.append(_baseline_grid(result))
        else:
            summary = [*_effect_grids(records), _reply_grid(records)]
            blocks = [*charts.effects(records)]
        if credit := result.details["credit"]:
            blocks.append(Grid("Human data", (), [["Credit", credit]], numeric=False))
    parts = (
        source.model,
        _OPEN if source.data == "open" else data_label(source.data),
        f"{source.protocol} protocol",
        "overall" in result.scores and f"Other: {source.settings['other']}",
    )
    return View(
        "Humanlikeness of two models" if kind == "comparison" else "Humanlikeness",
        " · ".join(part for part in parts if isinstance(part, str)),
        summary,
        [*blocks, provenance_grid(source)],
        result.details["warnings"],
    )


def _score_grid(result: Result) -> Grid:
    records = result.details["experiments"]
    rows = [
        [
            "Overall" if name == OVERALL else name,
            format_score(result.scores[name]) if name in result.scores else "-",
            _percent(beside(result, name).get(ANSWERED)),
            _score(record["similarity"]["drop"]),
            *(_number(record["baselines"].get(key)) for key in ("coin_flip", "ceiling")),
        ]
        for name, record in {**records, OVERALL: result.details[OVERALL]}.items()
    ]
    caption = (
        "In brackets: 95% intervals. Answered is the share of replies that take the asked form, "
        "and When answered the similarity among those alone. The ceiling is what a model with "
        "people's own distribution would score."
    )
    header = ["", "Similarity", ANSWERED, WHEN_ANSWERED, COIN_FLIP, "Ceiling"]
    return Grid("Scores", header, rows, caption)


def _cell_grid(records: Mapping[str, Record]) -> Grid:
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


def _effect_grids(records: Mapping[str, Record]) -> list[Grid]:
    rows, sources = [], []
    for name, record in records.items():
        if not (effect := record["effect"]):
            continue
        sides = [["Model", *_effect(effect["model"])]]
        if effect["human"]:
            sides.append(["People", *_effect(effect["human"])])
        if published := effect["published"]:
            high, low = published["rates"]
            sides.append(["Published", f"{high:.2f} vs {low:.2f}", _number(high - low, 2)])
            sources.append(f" {name}: {published['source']}.")
        title = f"{name}, {record['rate']}: {' vs '.join(effect['conditions'])}"
        rows += [["" if index else title, *side] for index, side in enumerate(sides)]
    caption = (
        "Rates among the replies that are not Other. The difference has a 95% interval over items."
        + " Published rates are on other items." * bool(sources)
    )
    header = ["Effect", "Of", "Rates", "Difference"]
    return [Grid("Condition effects", header, rows, caption + "".join(sources))] if rows else []


def _effect(side: Record) -> list[str]:
    rates = " vs ".join(_number(rate and rate["value"], 2) for rate in side["rates"])
    return [rates, _score(side["difference"], 2)]


def _reply_grid(records: Mapping[str, Record]) -> Grid:
    rows = [
        [_label(name), f"{len(record['cells']):,}", _other(record), record["measure"]]
        for name, record in records.items()
    ]
    caption = "No person has answered these stimuli here, so there is no similarity score."
    header = ["Experiment", "Cells", "Other", "Measure"]
    return Grid("Replies", header, rows, caption + _measure_caption(records))


def _baseline_grid(result: Result) -> Grid:
    columns = {"constant": "Constant", "majority": "Majority", "split_half": "Split half"}
    columns |= {"if_sampled": "If sampled"}
    records = {**result.details["experiments"], "Overall": result.details["overall"]}
    rows = [
        [
            name,
            f"{n:,}" if (n := record.get("n_cells") or len(record.get("cells", ()))) else "",
            *(_score(record["similarity"][treatment]) for treatment in ("keep", "drop")),
            *(_number(record["baselines"].get(key)) for key in columns),
        ]
        for name, record in records.items()
    ]
    caption = (
        "Constant gives people's mean distribution in every cell, and Majority their commonest "
        "answer. Split half scores half of the people against the rest. If sampled is what exact "
        "probabilities would score with 100 replies a cell."
    )
    header = ["", "Cells", "Other kept", "Other dropped", *columns.values()]
    return Grid("Both treatments of Other, and more baselines", header, rows, caption)


def _comparison_grid(result: Result) -> Grid:
    models = result.details["models"]
    rows = [
        [
            _label(name),
            *(_number(one["scores"].get(name, {}).get("value")) for one in models),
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


def _verdict_grids(result: Result) -> list[Grid]:
    def of_both(name: str, label: str, form: Callable[[float | None], str]) -> str:
        return " vs ".join(form(one["beside"][name].get(label)) for one in details["models"])

    details = result.details
    rows = [
        [
            "Overall" if name == OVERALL else name,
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


def _label(name: str) -> str:
    if name in EXPERIMENTS:
        return f"{name} {EXPERIMENTS[name].name}"
    return "Overall" if name == "overall" else name.replace("/effect", " effect")


def _measure_caption(records: Mapping[str, Record]) -> str:
    return _NEXT_WORD if any(one["measure"] == "next-word" for one in records.values()) else ""


def _other(record: Record) -> str:
    text = _percent(record["other_rate"]["model"])
    return f"({text})" if record["measure"] == "next-word" else text


def _score(score: Record | None, digits: int = 3) -> str:
    return format_score(Score(**score), digits) if score else "-"


def _number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:z.{digits}f}"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"
