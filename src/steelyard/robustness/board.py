"""SCORE as a leaderboard: its columns, what it publishes, what it imports, and its jobs."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from steelyard import models, robustness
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
    refuse,
)
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.hashing import digest
from steelyard.core.intervals import Estimate, item_keys, items_hash
from steelyard.core.redaction import ANY, EXACT, ROUNDED, SCORE, WORDS, Shape
from steelyard.core.result import Result, Score
from steelyard.core.tables import SUFFIXES
from steelyard.models.generation.thinking import THINKING_TOKENS
from steelyard.models.options import CPU_PARAMETERS, JSON_OPTIONS
from steelyard.robustness import uploads
from steelyard.robustness.conditions import SAMPLING
from steelyard.robustness.data import LoadedQuestions, load_data, secret_data
from steelyard.robustness.graders import dataset_for
from steelyard.robustness.marks import stored_marks
from steelyard.robustness.options import (
    DESIGNS,
    MAX_NEW_TOKENS,
    OFFICIAL,
    TASKS,
    TEMPERATURE,
    RobustnessOffer,
    RobustnessOptions,
    choose_datasets,
)
from steelyard.robustness.plan import own_conditions
from steelyard.robustness.results import (
    BENCHMARK,
    CHECKS,
    HEADLINES,
    MISSING,
    PROTOCOLS,
    DatasetDetails,
    PublishedRobustness,
)
from steelyard.robustness.scoring import Key, Weighting, is_greedy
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

For any other model, upload the folder of a run of `steelyard robustness run`, or of lm-eval's \
SCORE tasks with --log_samples. The responses are graded here and the row is marked self-reported. \
It is ranked only with rows that have the same questions and settings.""",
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
        "consistency rate (CR).",
        percent=True,
        digits=1,
    ),
)
DEFAULT = Offer(
    cells=OFFICIAL,
    limit=8,
    settings={
        "max_new_tokens": 48,
        "thinking_tokens": THINKING_TOKENS,
        "max_parameters": CPU_PARAMETERS,
    },
)
_FIGURES = {"accuracy": "Mean (Min, Max)", "consistency": "CR"}
_NOT_GREEDY = "not greedy"
_ASKED = ("limit", "tasks", "templates", "shots", "max_new_tokens", *SAMPLING, "system")
_LOCAL = ("folder", "files_hash")
_WITHHELD = ("system", *JSON_OPTIONS)
"""The settings that may be confidential. A board has only their hashes."""

# What may be published of a run on private questions
_DIGITS = 3
_RATES: dict[str, Shape] = {**dict.fromkeys(HEADLINES, SCORE), "unreadable": ROUNDED}
_TASK: dict[str, Shape] = {**_RATES, "variants": {ANY: SCORE}}
_DATASET: dict[str, Shape] = {
    "questions": EXACT,
    "responses": EXACT,
    "cut_off": ROUNDED,
    **{name: {**_RATES, "tasks": dict.fromkeys(TASKS, _TASK)} for name in PROTOCOLS},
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

# A published file's keys are a dataset's name and one of these endings, with these figures.
_KEYS = {"acc": ("accuracy", "min", "max"), "cr": ("consistency",)}


def columns(offer: Offer) -> list[Column]:
    """List the columns of a complete row. Raise if the offer cannot be served."""
    return [_column(name, figure) for name in _offered(offer)[0] for figure in _FIGURES]


def measures(result: Result) -> list[Measure]:
    """Give each dataset's accuracy and consistency, question by question where that is known."""
    return [measure for name in DESIGNS for measure in _measures(result, name)]


def conditions(result: Result) -> str:
    """Name the conditions of a run. One dataset's share of a run keeps those of the whole run."""
    stated = str(result.details.get("conditions") or _conditions(result))
    if _has_own_prompts(result):  # an earlier release did not say which
        stated = re.sub(r"own prompts(?=,|$)", _own_prompts(result), stated)
    if is_greedy(result.provenance) or _NOT_GREEDY in stated:
        return stated
    return f"{stated}, {_NOT_GREEDY}"


def redact(result: Result) -> Result:
    """Keep only rounded figures, which reveal no question."""
    named = result.model_copy(
        update={"details": result.details | {"conditions": conditions(result)}}
    )
    scores = {f"{name}/{figure}": _DIGITS for name in DESIGNS for figure in HEADLINES}
    return redaction.redact(named, scores, _DETAILS, _SETTINGS, _DIGITS)


def verify(entry: Entry, offer: Offer) -> Verdict:
    """Check a submitted model, or an upload of responses."""
    datasets, settings = _offered(offer)
    if entry.form == "responses":
        return _verify_responses(Path(hosting.source_of(entry)), offer)
    if problems := models.admission.naming_problems(entry, offer):
        return Verdict((), problems)
    name, notes = str(entry.address), []
    for key, check in robustness.check_model(name, entry.commit).details["checks"].items():
        if check["status"] == "review":
            notes.append(check["message"])
        elif check["status"] == "failed":
            rule = f"This board takes only a model that {CHECKS[key][0].lower()}{CHECKS[key][1:]}."
            problems.append(Problem(name, "", f"{rule} {check['message']}", True))
    # A model that does not load has been told so above.
    with suppress(SteelyardError) if problems else nullcontext():
        problems += models.admission.loading_problems(entry, offer, settings.max_parameters)
    return Verdict(datasets, problems, notes)


def run(entry: Entry, cell: str, offer: Offer, workplace: Workplace) -> Result:
    """Score a submission on one dataset."""
    datasets, settings = _offered(offer)
    dataset = choose("dataset", cell, datasets)
    if entry.form == "responses":
        top = Path(hosting.source_of(entry))
        refuse("The submission", uploads.run_problems(top, datasets))
        return _by_dataset(uploads.rescored(top, offer.protocol))[dataset]
    result = robustness.run(
        models.admission.open_submitted(entry, offer, settings.max_parameters),
        data := _questions(dataset, offer, workplace),
        out=workplace.scratch / dataset,
        responses=workplace.scratch / dataset / "responses",
        progress=False,
        **asking(offer) | {"datasets": dataset},
    )
    result.check()
    share = _by_dataset(result)[dataset]
    if dataset == "custom_math" and offer.protocol != "upstream" and not isinstance(data, str):
        keys = [question.gold for question in data.sets[0].questions]
        if dataset_for(keys) == "custom_text":  # a board's older rows graded them as mathematics
            share.details["conditions"] += ", words graded as text"
    return share


def asking(offer: Offer) -> dict[str, Any]:
    """Give the options of a run, less its model and its data, that asks as this board does."""
    datasets, settings = _offered(offer)
    return settings.model_dump(exclude={"max_parameters"}, exclude_defaults=True) | {
        "datasets": datasets,
        "limit": offer.limit,
        "templates": settings.templates or ("official" if offer.data == "official" else "starter"),
        "thinking_tokens": None if offer.protocol == "upstream" else settings.thinking_tokens,
        "protocol": offer.protocol,
        "stop_early": False,
    }


def _offered(offer: Offer) -> tuple[tuple[str, ...], RobustnessOffer]:
    datasets = choose_datasets(offer.cells or DEFAULT.cells)
    for name in datasets:
        available = ("official", "starter", "generated") if name in OFFICIAL else ()
        hosting.require_data(offer, available, f"The dataset {name}")
    settings = hosting.read_settings(RobustnessOffer, offer)
    # Both enter a cell's conditions in words that depend on its dataset.
    if (settings.tasks or settings.shots) and len(datasets) > 1:
        raise SteelyardError("The settings tasks and shots need a board with one dataset in cells.")
    for task in settings.tasks or ():
        choose(f"task of {datasets[0]}", task, DESIGNS[datasets[0]].tasks)
    return datasets, settings


def _column(dataset: str, figure: str) -> Column:
    title = DESIGNS[dataset].title
    label = f"{title} {_FIGURES[figure]}"
    key = f"{dataset}/{figure}"
    return Column(metric=METRICS[0].key, key=key, label=label, task=title, unit=figure)


def _marked_datasets(result: Result) -> dict[str, DatasetDetails]:
    """Give the datasets with their marks, which a redacted or published Result does not have."""
    datasets = result.details.get("datasets", {})
    return {name: dataset for name, dataset in datasets.items() if dataset.get("items")}


def _measures(result: Result, name: str) -> Iterator[Measure]:
    scores = {key: s for key in HEADLINES if (s := result.scores.get(f"{name}/{key}"))}
    if not scores:
        return
    items, by_question = _by_question(result, name)
    spread = (scores["min"].value, scores["max"].value) if {"min", "max"} <= scores.keys() else None
    for figure in (figure for figure in scores if figure in _FIGURES):
        yield Measure(
            column=_column(name, figure),
            score=scores[figure],
            spread=spread if figure == "accuracy" else None,
            items=items,
            estimates=[by_question[(figure,)]] if by_question else [],
        )


def _by_question(result: Result, name: str) -> tuple[str | None, dict[Key, Estimate]]:
    """Hash the questions and variants that have a response, and give the estimates on those."""
    if (dataset := _marked_datasets(result).get(name)) is None:
        return None, {}
    protocol, digests = result.provenance.protocol, dataset["items"]["digest"]
    marks = stored_marks(dataset, protocol)
    variants = sorted((task, marked.variants) for task, marked in marks.items())
    missing = sorted(
        (digests[row], task, marked.variants[place])
        for task, marked in marks.items()
        for row, place in np.argwhere(marked.where(MISSING)).tolist()
    )
    weighting = Weighting(name, dataset["items"]["subject"], dataset["available"], protocol)
    own = [_templates(dataset)] if _has_own_prompts(result) else []
    items = items_hash(sorted(digests), variants, *missing, *own)
    return items, weighting.estimates(marks, marks, item_keys(digests))


def _has_own_prompts(result: Result) -> bool:
    return (result.provenance.settings.get("templates") or "starter") not in hosting.PUBLIC


def _own_prompts(result: Result) -> str:
    """Name a run's prompts by what they say, or by their file if it did not record that."""
    held = {one for dataset in _marked_datasets(result).values() for one in _templates(dataset)}
    return f"own prompts {digest(sorted(held) or result.provenance.settings['templates'], 6)}"


def _templates(dataset: DatasetDetails) -> list[str]:
    """List the hashes of a dataset's templates, variant by variant."""
    tasks = sorted(dataset.get("wordings", {}).items())
    return [one.get("template", "") for _, task in tasks for _, one in sorted(task.items())]


def _conditions(result: Result) -> str:
    source, settings = result.provenance, result.provenance.settings
    others = []
    if (tokens := settings.get("max_new_tokens", MAX_NEW_TOKENS)) != MAX_NEW_TOKENS:
        others.append(f"{tokens} new tokens")
    if (temperature := settings.get("temperature", TEMPERATURE)) != TEMPERATURE:
        others.append(f"temperature {temperature}")
    usual = "official" if source.data == "official" else "starter"
    if _has_own_prompts(result):
        others.append(_own_prompts(result))
    elif (templates := settings.get("templates") or usual) != usual:
        others.append(f"{templates} prompts")
    for name, default in (("top_p", 1), ("top_k", None)):
        if settings.get(name) not in (None, default):
            others.append(f"{name} {settings[name]}")
    others += own_conditions(settings)
    # A row that lacks some responses is not scored on the same items as the others.
    for name, dataset in _marked_datasets(result).items():
        marks = dataset["items"][source.protocol]
        others += [f"no {TASKS[t].lower()} task" for t in DESIGNS[name].tasks if t not in marks]
        if any(MISSING in row for marked in marks.values() for row in marked["grades"]):
            others.append("some responses missing")
    limit = settings.get("limit")
    return hosting.conditions(
        source.protocol, source.data, source.split, limit, *dict.fromkeys(others)
    )


def _by_dataset(result: Result) -> dict[str, Result]:
    """Split a run into one Result for each dataset. The run's folder is left out."""
    details = {name: part for name, part in result.details.items() if name not in _LOCAL}
    details["conditions"], settings = conditions(result), result.provenance.settings
    hashes = {name: digest(settings[name], 6) for name in _WITHHELD if settings.get(name)}
    withheld = {"settings": settings | hashes, "command": None} if hashes else {}

    def share(name: str) -> Result:
        others = tuple(f"{design.title}:" for other, design in DESIGNS.items() if other != name)
        # A dataset that this share lacks is no gap, since it is another cell of the row.
        gaps = [gap for gap in details["gaps"] if not gap.startswith((*others, "no "))]
        changes = {
            "datasets": {name: details["datasets"][name]},
            "warnings": [text for text in details["warnings"] if not text.startswith(others)],
            "gaps": gaps,
            "partial": bool(gaps),
        }
        scores = {key: s for key, s in result.scores.items() if key.startswith(f"{name}/")}
        source = result.provenance.model_copy(update=withheld)
        return result.model_copy(
            update={"scores": scores, "details": details | changes, "provenance": source}
        )

    return {name: share(name) for name in details["datasets"]}


def _read_ours(result: Result, file: Path) -> Iterator[Row]:
    if "compared" not in result.details:
        name = redaction.public_name(result.provenance.model or file.stem)
        yield Row(name, list(_by_dataset(result).values()))


def _read_published(record: Mapping[str, Any], file: Path) -> Iterator[Row]:
    results = {key.lower(): value for key, value in hosting.template_results(record).items()}
    if found := [scores for name in OFFICIAL if (scores := dict(_published_scores(results, name)))]:
        source = hosting.template_provenance(record)
        cells = [
            PublishedRobustness(
                benchmark=BENCHMARK,
                scores=scores,
                details={"published": True, "warnings": []},
                provenance=source,
            )
            for scores in found
        ]
        yield Row(str(source.model), cells)


def _published_scores(results: Mapping[str, Any], dataset: str) -> Iterator[tuple[str, Score]]:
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


def _questions(dataset: str, offer: Offer, workplace: Workplace) -> LoadedQuestions | str:
    if not hosting.is_private(offer):
        return offer.data
    if offer.data == hosting.GENERATED:
        return secret_data(dataset, workplace.seed)
    folder = Path(hosting.private_folder(offer, workplace))
    named = (folder / f"{dataset}{suffix}" for suffix in ("", *SUFFIXES))
    if (path := next(filter(Path.exists, named), None)) is None:
        raise SteelyardError(f"{folder} has neither a folder nor a table named {dataset}.")
    data, has_options = load_data(path), DESIGNS[dataset].has_options
    if [questions.design.has_options for questions in data.sets] != [has_options]:
        kind = "with" if has_options else "without"
        raise SteelyardError(f"{path} should hold questions {kind} options, all in one layout.")
    return LoadedQuestions(hosting.PRIVATE, [replace(data.sets[0], dataset=dataset)], data.notes)


def _verify_responses(top: Path, offer: Offer) -> Verdict:
    offered = _offered(offer)[0]
    if problems := uploads.run_problems(top, offered):
        return Verdict((), problems)
    with hosting.collecting(problems):
        result = uploads.rescored(top, offer.protocol)
    if problems:  # reading stops at the first damaged file, so each is now read by itself
        return Verdict((), list(dict.fromkeys([*problems, *uploads.samples_problems(top)])))
    held = list(result.details["datasets"])
    extra = [name for name in held if name not in offered]
    notes = [f"This board does not offer {name}, so it is left out." for name in extra]
    notes += [*_unlike_the_form(result, offer), *result.details["warnings"]]
    return Verdict([n for n in offered if n in held], uploads.unoffered(held, offered), notes)


def _unlike_the_form(result: Result, offer: Offer) -> Iterator[str]:
    """Warn that a run will not be ranked with those that the form's command makes."""
    source, data = result.provenance, hosting.public_data(offer, ("starter", "official"))
    usual = RobustnessOptions(model="", **asking(offer))
    wanted = usual.replace(max_new_tokens=usual.max_new_tokens or MAX_NEW_TOKENS).settings()
    names = [name for name in _ASKED if source.settings.get(name, wanted[name]) != wanted[name]]
    if flags := list(map(usual.flag_of, ["data"] * (source.data != data) + names)):
        yield (
            f"This run differs in {', '.join(flags)} from the command on the board's form, so its "
            "row will not be ranked with the rows that were made by that command."
        )


BOARD: Board = hosting.AssembledBoard(
    name=BENCHMARK,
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
    readers=hosting.Readers(BENCHMARK, _read_ours, _read_published),
    jobs=__name__,
    guides="steelyard.robustness.guide",
)
