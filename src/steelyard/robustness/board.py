"""The text of the board's About page."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from steelyard.core import hosting, redaction
from steelyard.core.board import (
    About,
    Board,
    Column,
    Entry,
    Measure,
    Metric,
    Offer,
    Problem,
    Row,
    Verdict,
    Workplace,
)
from steelyard.core.defaults import CPU_PARAMETERS
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.hosting import (
    AssembledBoard,
    Readers,
    source_of,
    template_provenance,
    template_results,
)
from steelyard.core.intervals import Estimate, item_keys, items_hash
from steelyard.core.redaction import ANY, EXACT, ROUNDED, SCORE, WORDS, Shape, public_name
from steelyard.core.result import ProtocolName, Result, Score
from steelyard.core.tables import SUFFIXES
from steelyard.models.generation.thinking import THINKING_TOKENS
from steelyard.robustness import running
from steelyard.robustness.data import Data, load_data, secret_data
from steelyard.robustness.marks import MISSING
from steelyard.robustness.options import (
    DESIGNS,
    MAX_NEW_TOKENS,
    OFFICIAL,
    TASKS,
    TEMPERATURE,
    choose_datasets,
)
from steelyard.robustness.precheck import TITLES, check_model
from steelyard.robustness.run_folder import RunFolder
from steelyard.robustness.running import rescore
from steelyard.robustness.scoring import HEADLINES, Key, MarkedDataset, Rates, estimates, is_greedy
from steelyard.robustness.views import view

ABOUT = About(
    question="Does the answer survive rewording, reordering and resampling?",
    method="""\
SCORE asks every question of AGIEval, MMLU-Pro and MATH many times, in ways that should not change \
the answer: under ten prompts, with the right option in each place, and sampled with five random \
seeds.

Mean is the accuracy averaged over those three tasks, or over two for MATH, which has no options. \
Min and Max are the lowest and the highest accuracy of any one variant. The consistency rate (CR) \
is the share of pairs of answers to one question that agree, right or wrong.

Intervals are 95% bootstrap intervals over the questions. On starter or generated data the \
questions are model-written stand-ins for the three datasets, and the scores cannot be compared \
with published ones.""",
    submitting="""\
Name a model on the Hugging Face hub, and a revision. It must be public, load with the Auto \
classes and without remote code, and have safetensors weights, an open licence and a model card. \
`steelyard robustness check MODEL` makes the same checks.

For any other model, run `steelyard robustness run --out FOLDER` or lm-eval's SCORE tasks with \
--log_samples, and upload the folder. The responses are graded here and the row is marked \
self-reported. It is ranked only with rows that have the same questions and settings.""",
    citation="""\
@inproceedings{nalbandyan2025score,
  title = {{SCORE}: Systematic {CO}nsistency and Robustness Evaluation for Large Language Models},
  author = {Nalbandyan, Grigor and Shahbazyan, Rima and Bakhturina, Evelina},
  booktitle = {Proceedings of the 2025 Conference of the Nations of the Americas Chapter of the
    Association for Computational Linguistics: Human Language Technologies (Volume 3: Industry
    Track)},
  pages = {470--484},
  year = {2025},
  doi = {10.18653/v1/2025.naacl-industry.39}
}""",
)


METRICS = (
    Metric(
        "score",
        "SCORE",
        "Accuracy in percent, as the mean with the lowest and the highest variant, and the "
        "consistency rate (CR). Higher is better.",
        percent=True,
        digits=1,
    ),
)
FIGURES = {"accuracy": "Mean (Min, Max)", "consistency": "CR"}

_NOT_GREEDY = "not greedy"
_DIGITS = 3
_RATES: dict[str, Shape] = {**dict.fromkeys(HEADLINES, SCORE), "unreadable": ROUNDED}
_TASK: dict[str, Shape] = {**_RATES, "variants": {ANY: SCORE}}
_DATASET: dict[str, Shape] = {
    "questions": EXACT,
    "responses": EXACT,
    "cut_off": ROUNDED,
    **{name: {**_RATES, "tasks": dict.fromkeys(TASKS, _TASK)} for name in get_args(ProtocolName)},
}
_DETAILS: dict[str, Shape] = {
    "conditions": WORDS,
    "official": EXACT,
    "partial": EXACT,
    "published": EXACT,
    "datasets": dict.fromkeys(DESIGNS, _DATASET),
}
_SETTINGS: dict[str, Shape] = dict.fromkeys(
    ("limit", "max_new_tokens", "temperature", "top_p", "top_k", "chat_template"), EXACT
)


def column(dataset: str, figure: str) -> Column:
    title = DESIGNS[dataset].title
    label = f"{title} {FIGURES[figure]}"
    return Column(metric=METRICS[0].key, key=f"{dataset}/{figure}", label=label, task=title)


def measures(result: Result) -> list[Measure]:
    return [measure for name in DESIGNS for measure in _measures(result, name)]


def conditions(result: Result) -> str:
    """One dataset's share of a run keeps the whole run's."""
    stated = str(result.details.get("conditions") or _conditions(result))
    if is_greedy(result.provenance) or _NOT_GREEDY in stated:
        return stated
    return f"{stated}, {_NOT_GREEDY}"


def _conditions(result: Result) -> str:
    source, settings = result.provenance, result.provenance.settings
    tokens = settings.get("max_new_tokens", MAX_NEW_TOKENS)
    temperature = settings.get("temperature", TEMPERATURE)
    usual = "official" if source.data == "official" else "starter"
    templates = settings.get("templates") or usual
    return hosting.conditions(
        source.protocol,
        source.data,
        source.split,
        settings.get("limit"),
        None if tokens == MAX_NEW_TOKENS else f"{tokens} new tokens",
        None if temperature == TEMPERATURE else f"temperature {temperature}",
        None
        if templates == usual
        else f"{templates if templates in hosting.PUBLIC else 'own'} prompts",
        *(f"{name} {settings[name]}" for name in ("top_p", "top_k") if _is_set(settings, name)),
        *dict.fromkeys(_shortfalls(result)),
    )


def redact(result: Result) -> Result:
    named = result.details | {"conditions": conditions(result)}
    scores = {f"{name}/{figure}": _DIGITS for name in DESIGNS for figure in HEADLINES}
    whole = result.model_copy(update={"details": named})
    return redaction.redact(whole, scores, _DETAILS, _SETTINGS, _DIGITS)


def _is_set(settings: Mapping[str, Any], name: str) -> bool:
    return settings.get(name) is not None and (name, settings[name]) != ("top_p", 1)


def _shortfalls(result: Result) -> Iterator[str]:
    """A row without some of its responses is not scored on what the others are."""
    for name, dataset in result.details.get("datasets", {}).items():
        sheets = dataset.get("items", {}).get(result.provenance.protocol, {})
        if sheets:
            yield from (
                f"no {TASKS[t].lower()} task" for t in DESIGNS[name].tasks if t not in sheets
            )
        if any(MISSING in row for sheet in sheets.values() for row in sheet["grades"]):
            yield "some responses missing"


def _measures(result: Result, name: str) -> Iterator[Measure]:
    scores = {key: s for key in HEADLINES if (s := result.scores.get(f"{name}/{key}"))}
    dataset = result.details.get("datasets", {}).get(name, {})
    items, by_question = _by_question(name, dataset, result.provenance.protocol)
    spread = (scores["min"].value, scores["max"].value) if {"min", "max"} <= scores.keys() else None
    for figure in filter(scores.__contains__, FIGURES):
        yield Measure(
            column=column(name, figure),
            score=scores[figure],
            spread=spread if figure == "accuracy" else None,
            items=items,
            estimates=[by_question[(figure,)]] if by_question else [],
        )


def _by_question(
    name: str, details: Mapping[str, Any], protocol: ProtocolName
) -> tuple[str | None, dict[Key, Estimate]]:
    """A hash of the questions and variants that have a response, and the estimates on those."""
    if not details.get("items"):
        return None, {}
    dataset = MarkedDataset.model_validate(details)
    marks, digests = dataset.marks(protocol), dataset.items.digest
    variants = sorted((task, sheet.variants) for task, sheet in marks.items())
    missing = sorted(
        (digests[row], task, sheet.variants[place])
        for task, sheet in marks.items()
        for row, place in np.argwhere(sheet.where(MISSING)).tolist()
    )
    rates_of = partial(
        Rates.of,
        subjects=dataset.items.subject,
        available=dataset.available,
        macro=DESIGNS[name].macro,
        protocol=protocol,
    )
    items = items_hash(sorted(digests), variants, *missing)
    return items, estimates(rates_of, marks, marks, item_keys(digests))


DEFAULT = Offer(
    cells=OFFICIAL,
    limit=8,
    settings={
        "max_new_tokens": 48,
        "thinking_tokens": THINKING_TOKENS,
        "max_parameters": CPU_PARAMETERS,
    },
)


class Settings(BaseModel, frozen=True):
    max_new_tokens: PositiveInt | None = None
    thinking_tokens: NonNegativeInt | None = None
    temperature: PositiveFloat = TEMPERATURE
    templates: Literal["official", "starter"] | None = None
    """By default SCORE's for the official data, and ours for any other."""
    max_parameters: PositiveInt | None = None


@dataclass(frozen=True)
class Offered:
    datasets: list[str]
    settings: Settings

    @classmethod
    def of(cls, offer: Offer) -> Self:
        datasets = choose_datasets(offer.cells or DEFAULT.cells)
        for name in datasets:
            available = ("official", "starter", "generated") if name in OFFICIAL else ()
            hosting.require_data(offer, available, f"The dataset {name}")
        return cls(datasets, hosting.read_settings(Settings, offer))


def columns(offer: Offer) -> list[Column]:
    return [column(name, figure) for name in Offered.of(offer).datasets for figure in FIGURES]


_KEYS = {"acc": ("accuracy", "min", "max"), "cr": ("consistency",)}
"""What follows a dataset's name in a published file's key, and the figures under that key."""


def by_dataset(result: Result) -> dict[str, Result]:
    """Each dataset's share of a run, without the run's folder."""
    details = {name: part for name, part in result.details.items() if name != "folder"}
    details["conditions"] = conditions(result)

    def share(name: str) -> Result:
        others = tuple(f"{DESIGNS[own].title}:" for own in DESIGNS if own != name)
        own = {
            "datasets": {name: details["datasets"][name]},
            "warnings": [text for text in details["warnings"] if not text.startswith(others)],
            # The datasets that it lacks are the row's other cells.
            "gaps": [gap for gap in details["gaps"] if not gap.startswith((*others, "no "))],
        }
        return Result(
            benchmark=result.benchmark,
            scores={key: s for key, s in result.scores.items() if key.startswith(f"{name}/")},
            details=details | own | {"partial": bool(own["gaps"])},
            provenance=result.provenance.model_copy(),
        )

    return {name: share(name) for name in details["datasets"]}


def _ours(result: Result, file: Path) -> Iterator[Row]:
    if "compared" not in result.details:
        name = public_name(result.provenance.model or file.stem)
        yield Row(name, list(by_dataset(result).values()))


def _published(record: Mapping[str, Any], file: Path) -> Iterator[Row]:
    results = {key.lower(): value for key, value in template_results(record).items()}
    found = [scores for name in OFFICIAL if (scores := dict(_scores(results, name)))]
    if found:
        source, details = template_provenance(record), {"published": True, "warnings": []}
        cells = [
            Result(benchmark="robustness", scores=scores, details=details, provenance=source)
            for scores in found
        ]
        yield Row(str(source.model), cells)


def _scores(results: Mapping[str, Any], dataset: str) -> Iterator[tuple[str, Score]]:
    for ending, figures in _KEYS.items():
        key = f"{dataset}-{ending}"
        held = results.get(key)
        named = held if isinstance(held, dict) else {figures[0]: held}
        if named and figures[0] not in named:
            raise SteelyardError(f"{key} should hold {figures[0]!r}, not {quote(list(named))}.")
        for figure in figures:
            value = named.get(figure)
            if value is None or (isinstance(value, float) and math.isnan(value)):
                continue
            if type(value) not in (int, float) or not 0 <= value <= 1:
                raise SteelyardError(f"{key} should be a fraction from 0 to 1, not {quote(value)}.")
            yield f"{dataset}/{figure}", Score(value=value)


READERS = Readers("robustness", _ours, _published)


def verify(entry: Entry, offer: Offer) -> Verdict:
    from steelyard.models import admission

    offered = Offered.of(offer)
    if entry.form == "responses":
        return _verify_responses(entry, offer, offered)
    if problems := admission.naming_problems(entry, offer):
        return Verdict((), problems)
    name = str(entry.address)
    checks = check_model(name, entry.commit).details["checks"]
    problems = [
        Problem(name, f"a model that {TITLES[key][0].lower()}{TITLES[key][1:]}", found, True)
        for key, check in checks.items()
        if check["status"] == "failed"
        for found in [f"otherwise. {check['message'].rstrip('.')}"]
    ]
    notes = [check["message"] for check in checks.values() if check["status"] == "review"]
    problems = problems or admission.loading_problems(entry, offered.settings.max_parameters)
    return Verdict(offered.datasets, problems, notes)


def run(entry: Entry, cell: str, offer: Offer, workplace: Workplace) -> Result:
    from steelyard.models import admission

    offered = Offered.of(offer)
    dataset, settings = choose("dataset", cell, offered.datasets), offered.settings
    if entry.form == "responses":
        return by_dataset(_rescored(entry, offer))[dataset]
    result = running.run(
        admission.open_submitted(entry, offer),
        _questions(dataset, offer, workplace),
        out=workplace.scratch / dataset,
        responses=workplace.scratch / dataset / "responses",
        templates=settings.templates or ("official" if offer.data == "official" else "starter"),
        datasets=dataset,
        limit=offer.limit,
        max_new_tokens=settings.max_new_tokens,
        thinking_tokens=None if offer.protocol == "upstream" else settings.thinking_tokens,
        temperature=settings.temperature,
        protocol=offer.protocol,
        progress=False,
    )
    running.check_finished(result)
    return by_dataset(result)[dataset]


def _questions(dataset: str, offer: Offer, workplace: Workplace) -> Data | str:
    if not hosting.is_private(offer):
        return offer.data
    if offer.data == hosting.GENERATED:
        return secret_data(dataset, workplace.seed)
    folder = Path(hosting.private_folder(offer, workplace))
    named = (folder / f"{dataset}{suffix}" for suffix in ("", *SUFFIXES))
    if (path := next(filter(Path.exists, named), None)) is None:
        raise SteelyardError(f"{folder} has neither a folder nor a table named {dataset}.")
    data = load_data(path)
    if [own.design.has_options for own in data.sets] != [DESIGNS[dataset].has_options]:
        kind = "with" if DESIGNS[dataset].has_options else "without"
        raise SteelyardError(f"{path} should hold questions {kind} options, all in one layout.")
    return Data(hosting.PRIVATE, [replace(data.sets[0], dataset=dataset)], data.notes)


def _verify_responses(entry: Entry, offer: Offer, offered: Offered) -> Verdict:
    result = _rescored(entry, offer)
    held = list(result.details["datasets"])
    cells = [name for name in offered.datasets if name in held]
    if not cells:
        return Verdict(
            (), [Problem(".", f"responses to {', '.join(offered.datasets)}", ", ".join(held))]
        )
    notes = [
        f"This board does not offer {name}, so it is left out."
        for name in held
        if name not in cells
    ]
    return Verdict(cells, (), [*notes, *result.details["warnings"]])


def _rescored(entry: Entry, offer: Offer) -> Result:
    top = Path(source_of(entry))
    runs = [RunFolder(file.parent) for file in sorted(top.rglob(RunFolder(top).plan_file.name))]
    if len(runs) > 1:
        raise SteelyardError(f"{top} holds {len(runs)} runs. Send one.")
    for own in runs:  # a plan can name any folder for its responses
        if not own.store(own.read_plan()).folder.resolve().is_relative_to(top.resolve()):
            raise SteelyardError(
                f"{own.plan_file} keeps its responses outside the run's folder. Run it without "
                "--responses."
            )
    # The seed is of the intervals alone, and those of all rows should be drawn alike.
    return rescore(runs[0].path if runs else top, protocol=offer.protocol, seed=0, progress=False)


BOARD: Board = AssembledBoard(
    name="robustness",
    title="SCORE",
    subject="model",
    about=ABOUT,
    metrics=METRICS,
    forms=("model", "responses"),
    default=DEFAULT,
    columns=columns,
    measures=measures,
    conditions=conditions,
    redact=redact,
    view=view,
    readers=READERS,
    jobs=__name__,
)
