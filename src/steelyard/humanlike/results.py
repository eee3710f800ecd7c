"""The kinds of Result that Humanlikeness gives, their frames, and upstream's results files."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from steelyard.core.errors import SteelyardError, quote, warn
from steelyard.core.files import (
    StrPath,
    as_path,
    check_name,
    read_bytes,
    read_json,
    write_atomically,
)
from steelyard.core.gate import Gate
from steelyard.core.intervals import Outcome
from steelyard.core.result import Provenance, Result, Score, ScoreRecord, Tables
from steelyard.core.runs import unanswered
from steelyard.core.tables import MAX_MB
from steelyard.humanlike.experiments import EXPERIMENTS
from steelyard.humanlike.options import Treatment
from steelyard.models.generation.spending import Usage

BENCHMARK = "humanlike"
OVERALL = "overall"
ANSWERED, WHEN_ANSWERED, COIN_FLIP = "Answered", "When answered", "Coin flip"
MEAN_RATING = "mean rating from 0 to 1"
"""What stands for the rate of a code on a rating scale."""

_SIDES: tuple[Literal["model", "human"], ...] = ("model", "human")

MeasureKind = Literal["sampled", "exact", "next-word"]
"""Counted replies, the probabilities of whole answers, or those of pronouns as the next word.
A next word that is no pronoun may still lead to one, so it is no evidence of an `Other` reply."""


class CellCounts(TypedDict):
    """One item in one condition. The counts or probabilities are in the order of the codes."""

    id: str
    item: str
    condition: str
    model: list[float]
    human: list[float] | None
    model_rate: float | None
    human_rate: NotRequired[float | None]
    similarity: NotRequired[float | None]
    scale: NotRequired[list[str]]
    """The codes in order, if the cell was scored as a rating scale."""


class ConditionRates(TypedDict):
    """One side's rate in each condition, and with two conditions the first less the second."""

    rates: list[ScoreRecord | None]
    difference: ScoreRecord | None


class PublishedRates(TypedDict):
    """People's rates in the two conditions, as an earlier study found them on other items."""

    rates: list[float]
    source: str | None


class ConditionEffect(TypedDict):
    """How the model and people respond to an experiment's conditions."""

    conditions: list[str]
    model: ConditionRates
    human: ConditionRates | None
    published: PublishedRates | None


class OtherRates(TypedDict):
    """Each side's share of replies that are coded `Other`."""

    model: float
    human: float | None


class ExperimentSummary(TypedDict):
    """What may be published about one experiment. The last three keys need people's replies."""

    title: str
    measure: MeasureKind
    rate: str
    other_rate: OtherRates
    effect: ConditionEffect | None
    similarity: NotRequired[dict[Treatment, ScoreRecord | None]]
    correlation: NotRequired[ScoreRecord | None]
    baselines: NotRequired[dict[str, float | None]]


class ExperimentRecord(ExperimentSummary):
    """One experiment with all of its cells."""

    codes: list[str]
    replies: int | None
    cells: list[CellCounts]


class RedactedExperiment(ExperimentSummary):
    """One experiment on private stimuli, of whose cells only the number is left."""

    n_cells: int


class OverallRecord(TypedDict):
    """The means over experiments. Release 0.1.0 did not store `answered`."""

    similarity: dict[Treatment, ScoreRecord | None]
    answered: NotRequired[float | None]
    baselines: dict[str, float | None]


class _ScoredDetails(TypedDict):
    kind: Literal["scores"]
    credit: str | None
    overall: NotRequired[OverallRecord]
    warnings: list[str]


class HumanlikeDetails(_ScoredDetails):
    """The details of `run` and `score`. Without people there is no `overall` and no `missing`."""

    experiments: dict[str, ExperimentRecord]
    missing: NotRequired[dict[Literal["model", "human", "all_other"], list[str]]]
    unfinished: NotRequired[dict[str, Annotated[float, Field(ge=0, le=1)]]]
    """By cell, the share of requests that failed or ran out of tokens before any answer."""
    unavailable: NotRequired[int]
    """How many requests failed in a way that another try might mend, if any did."""
    cut_off: NotRequired[dict[str, Annotated[float, Field(ge=0, le=1)]]]
    """By cell, the share of replies that had begun, but were cut off with the code `Other`."""
    prompts: NotRequired[dict[str, str]]
    """By cell, a hash of what the model was asked."""
    usage: NotRequired[Usage]


class RedactedHumanlikeDetails(_ScoredDetails):
    """The details that a leaderboard publishes of a run on private stimuli."""

    experiments: dict[str, RedactedExperiment]
    conditions: str
    digits: int


class ImportedHumanlikeDetails(TypedDict):
    """The details of one of upstream's results files, which has only scores."""

    kind: Literal["published"]
    warnings: list[str]


class ComparedHumanlikeModel(TypedDict):
    """One of two compared models. Release 0.1.0 did not store `beside`."""

    model: str | None
    scores: dict[str, ScoreRecord]
    beside: NotRequired[dict[str, dict[str, float]]]


class MovedCell(TypedDict):
    """A cell's similarity in two runs, with the shares of the codes that each side gave."""

    experiment: str
    id: str
    item: str
    condition: str
    first: float
    second: float
    people: str
    first_codes: str
    second_codes: str


class HumanlikeComparisonDetails(TypedDict):
    """The details of `compare`. Verdicts need the cells of both models."""

    kind: Literal["comparison"]
    models: list[ComparedHumanlikeModel]
    ahead: NotRequired[dict[str, Outcome | Literal["incomparable"]]]
    when_answered: NotRequired[dict[str, ScoreRecord]]
    moved: NotRequired[list[MovedCell]]
    """The cells that fell most, and then those that rose most."""
    folders: NotRequired[list[str]]
    """The two runs' folders, if they were given."""
    gate: NotRequired[Gate]
    warnings: list[str]


class HumanlikeScores(Result[HumanlikeDetails]):
    """A model's similarity to people or, where there are no people, its effects."""

    @property
    def failures(self) -> list[str]:
        return unanswered(self.details.get("unavailable", 0))

    def tables(self) -> Tables:
        records = self.details["experiments"]
        cells = [(name, cell) for name, record in records.items() for cell in record["cells"]]
        rows = [
            {"experiment": name}
            | {key: value for key, value in cell.items() if key not in _SIDES}
            | ({"scale": "|".join(cell["scale"])} if "scale" in cell else {})
            for name, cell in cells
        ]
        counts = [
            {"experiment": name, "id": cell["id"], "side": side, "code": code, "count": count}
            for (name, cell), side in product(cells, _SIDES)
            for code, count in zip(records[name]["codes"], cell[side] or (), strict=False)
        ]
        return super().tables() | _summary_tables(records) | {"cells": rows, "counts": counts}


class RedactedHumanlikeScores(Result[RedactedHumanlikeDetails]):
    """A leaderboard's public copy of a run on private stimuli."""

    def tables(self) -> Tables:
        return super().tables() | _summary_tables(self.details["experiments"])


class ImportedHumanlikeScores(Result[ImportedHumanlikeDetails]):
    """The scores in one of upstream's results files."""


class HumanlikeComparison(Result[HumanlikeComparisonDetails]):
    """The second model's scores less the first's, and which model is more humanlike."""

    def tables(self) -> Tables:
        models = [
            {"side": side, "model": model["model"], "score": name, **score}
            for side, model in zip(("first", "second"), self.details["models"], strict=True)
            for name, score in model["scores"].items()
        ]
        changes = self.details.get("when_answered", {})
        verdicts = [
            {"score": name, "ahead": ahead, **_flat("when_answered", changes.get(name))}
            for name, ahead in self.details.get("ahead", {}).items()
        ]
        moved = self.details.get("moved", [])
        return super().tables() | {"models": models, "verdicts": verdicts, "moved": moved}


def kind_of(result: Result) -> type[Result] | None:
    """Tell the class of a Humanlikeness Result from its details."""
    kind = result.details.get("kind")
    if kind == "scores":
        return RedactedHumanlikeScores if "digits" in result.details else HumanlikeScores
    if kind == "published":
        return ImportedHumanlikeScores
    return HumanlikeComparison if kind == "comparison" else None


def as_kind(result: Result) -> Result:
    """Give a Result its class without checking its details, so that any stored row still shows."""
    return (kind_of(result) or Result).model_construct(**dict(result))


def keeps_other(treatment: str, measure: MeasureKind) -> bool:
    """Tell whether `Other` counts in a similarity. The next-word measure has no such code."""
    return treatment == "keep" and measure != "next-word"


def has_ratings(record: ExperimentSummary) -> bool:
    """Tell whether any cell of an experiment was scored as a rating scale."""
    return record["rate"].startswith(MEAN_RATING)


def shares_text(counts: Sequence[float], codes: Sequence[str]) -> str:
    """Word a cell's distribution, as in "Short: 60%, Long: 40%", without the rarest codes."""
    shares = ((code, n / (sum(counts) or 1)) for code, n in zip(codes, counts, strict=False))
    return ", ".join(f"{code}: {share:.0%}" for code, share in shares if share > 0.005)


def answer_rate(records: Iterable[ExperimentSummary]) -> float | None:
    """Average over experiments the share of replies that are not `Other`."""
    rates = [one["other_rate"]["model"] for one in records if one["measure"] != "next-word"]
    return 1 - fmean(rates) if rates else None


def model_effects(records: Mapping[str, ExperimentSummary]) -> dict[str, ScoreRecord]:
    """Collect the model's difference between two conditions, under names such as `E1/effect`."""
    return {
        f"{name}/effect": difference
        for name, record in records.items()
        if record["effect"] and (difference := record["effect"]["model"]["difference"])
    }


def beside(result: Result, name: str) -> dict[str, float]:
    """Give by label the figures that are shown beside an experiment's or the overall similarity."""
    if not (records := result.details.get("experiments")):
        return {}
    record = result.details[OVERALL] if name == OVERALL else records[name]
    figures = {
        ANSWERED: answer_rate(records.values() if name == OVERALL else [record]),
        WHEN_ANSWERED: (record["similarity"]["drop"] or {}).get("value"),
        COIN_FLIP: record["baselines"].get("coin_flip"),
    }
    return {label: value for label, value in figures.items() if value is not None}


def _summary_tables(records: Mapping[str, ExperimentSummary]) -> Tables:
    experiments = [
        {"experiment": name, "measure": record["measure"]}
        | {f"{side}_other": rate for side, rate in record["other_rate"].items()}
        | _flat("when_answered", record.get("similarity", {}).get("drop"))
        | _flat("correlation", record.get("correlation"))
        | record.get("baselines", {})
        for name, record in records.items()
    ]
    rates: list[dict[str, Any]] = []
    effects: list[dict[str, Any]] = []
    for (name, record), side in product(records.items(), _SIDES):
        if (effect := record["effect"]) and (found := effect[side]):
            row = {"experiment": name, "side": side, "rate": record["rate"]}
            conditions = effect["conditions"]
            pairs = zip(conditions, found["rates"], strict=True)
            rates += [row | {"condition": condition, **rate} for condition, rate in pairs if rate]
            if difference := found["difference"]:
                effects.append(row | {"contrast": " - ".join(conditions), **difference})
    return {"experiments": experiments, "effects": effects, "rates": rates}


def _flat(name: str, score: ScoreRecord | None) -> dict[str, Any]:
    """Spread a score over the columns `name`, `name_low` and `name_high`."""
    return {f"{name}_{key}".removesuffix("_value"): n for key, n in (score or {}).items()}


OVERALL_KEY = "overall_js_divergence"
"""The key of the overall score, which is a similarity despite its name."""

_UPSTREAM_KEYS = {"overall": (OVERALL_KEY, "overall_confidence_interval")} | {
    key: (key, f"{key}_ci") for key in EXPERIMENTS
}
_DTYPES = {"bfloat16": "BF16", "float16": "FP16", "float32": "FP32"}


def is_results_file(path: Path) -> bool:
    """Tell whether a file is one of upstream's results files."""
    if not path.is_file():
        return False
    # Without the zeros of UTF-16, every encoding spells this alike.
    data = read_bytes(path, limit_mb=MAX_MB).replace(b"\0", b"")
    return re.search(rb'"overall_js_divergence"\s*:', data) is not None


def read_upstream(path: StrPath) -> ImportedHumanlikeScores:
    """Read the scores in one of upstream's `results_*.json` files."""
    file = as_path(path)
    return upstream_result(read_json(file, limit_mb=MAX_MB), file)


def upstream_result(record: Any, file: Path) -> ImportedHumanlikeScores:
    """Make a Result from the JSON of one of upstream's results files."""
    config, results = (
        part if isinstance(record, dict) and isinstance(part := record.get(key), dict) else {}
        for key in ("config", "results")
    )
    found = {name: _upstream_score(results, *keys, file) for name, keys in _UPSTREAM_KEYS.items()}
    scores = {name: score for name, score in found.items() if score}
    parts = [score.value for name, score in scores.items() if name != "overall"]
    if "overall" not in scores or not parts:
        raise SteelyardError(f"{file} needs 'results' with overall_js_divergence and E1 to E10.")
    is_current = math.isclose(scores["overall"].value, sum(parts) / len(parts), abs_tol=1e-9)
    notes = []
    if not is_current:
        notes.append(
            f"The overall score in {file} is not the mean of its experiments, so it seems to date "
            "from before 12 September 2024, when Other was dropped. It is not on the leaderboard's "
            "scale."
        )
    if absent := [name for name in _UPSTREAM_KEYS if name not in scores]:
        notes.append(f"{file} has no score for {', '.join(absent)}.")
    provenance = Provenance(
        model=str(config.get("model_name") or file),
        model_commit=str(config.get("model_sha") or "") or None,
        dtype=str(config.get("model_dtype") or "") or None,
        data="official",
        protocol="upstream",
        settings={"other": "keep", "overall": "experiments"}
        if is_current
        else {"other": "drop", "overall": "cells"},
        versions={},
    )
    return ImportedHumanlikeScores(
        benchmark=BENCHMARK,
        scores=scores,
        details={"kind": "published", "warnings": [warn(note) for note in notes]},
        provenance=provenance,
    )


def write_upstream(result: Result, path: StrPath) -> None:
    """Save the scores in upstream's layout. A score without an interval is both of its bounds."""
    check_exportable(path, result.provenance.data, result.scores)
    results: dict[str, Any] = {}
    for name, score in result.scores.items():
        bounds = [score.value if bound is None else bound for bound in (score.low, score.high)]
        results |= dict(zip(_UPSTREAM_KEYS[name], (score.value, bounds), strict=True))
    source = result.provenance
    config = {
        "model_dtype": _DTYPES.get(source.dtype or "", source.dtype or ""),
        "model_name": source.model,
        "model_sha": source.model_commit or "",
    }
    write_atomically(path, json.dumps({"config": config, "results": results}, indent=2) + "\n")


def check_exportable(path: StrPath, data: str | None, scores: Collection[str]) -> None:
    """Refuse data, or names of scores, that upstream's results file cannot hold."""
    check_name(path, "JSON")
    if data in ("open", "starter"):
        raise SteelyardError(
            f"Upstream's results file cannot say that its numbers are from the {data} data, so "
            "they would pass for official ones. Save them with --out."
        )
    if "overall" not in scores or not _UPSTREAM_KEYS.keys() >= set(scores):
        raise SteelyardError("Upstream's results file holds similarity scores of E1 to E10 alone.")


def _upstream_score(results: dict[str, Any], key: str, interval: str, file: Path) -> Score | None:
    value, bounds = results.get(key), results.get(interval)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if not _is_share(value):
        raise SteelyardError(f"{file}: {key} should be a number from 0 to 1, not {quote(value)}.")
    # SciPy gave upstream NaN for the bounds wherever all cells scored alike.
    if isinstance(bounds, list) and len(bounds) == 2 and all(map(_is_share, bounds)):
        return Score(value=value, low=bounds[0], high=bounds[1])
    return Score(value=value)


def _is_share(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1
