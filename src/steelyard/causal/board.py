"""The causal variable track as a leaderboard: its columns, redaction, imports and jobs.

This module loads no torch. The jobs reach it through the package's lazy names.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, Literal

import numpy as np
from pydantic import TypeAdapter

from steelyard import causal
from steelyard.causal.cells import MODEL_CLASSES, SHAPES, OfferedCell, read_cells
from steelyard.causal.options import CausalSubmissionOptions, CodePolicy
from steelyard.causal.results import BASELINES, MibAggregate, PublishedCausalResult, PublishedSite
from steelyard.causal.scoring import ScoredPairs, deciding, estimates
from steelyard.causal.sites import Site
from steelyard.causal.tasks.registry import TASKS, known_task
from steelyard.causal.upstream import UpstreamCell, layers_of, means_of, method_title, read_results
from steelyard.causal.views import view
from steelyard.core import hosting, redaction
from steelyard.core.board import (
    About,
    Board,
    Column,
    Entry,
    Measure,
    Metric,
    Offer,
    Row,
    Verdict,
    Workplace,
)
from steelyard.core.errors import choose
from steelyard.core.intervals import Estimate, items_hash
from steelyard.core.redaction import EXACT, ROUNDED, SCORE, WORDS, Shape
from steelyard.core.result import Provenance, Result, Score
from steelyard.models.names import hub_id, model_title, short_name
from steelyard.models.options import CHAT_MODEL
from steelyard.tasks.mib import CITATION, task_title
from steelyard.tasks.sources import secret_rows

ABOUT = About(
    question="Where does the model hold a variable?",
    method="""\
This is the causal variable track of MIB, the Mechanistic Interpretability Benchmark. A causal \
model says how a task could be solved, and names its variables. A method picks features of the \
language model's activations that are meant to hold one of them. The features are swapped in from \
a second prompt, and the model should then answer as the causal model does when that variable is \
swapped. The share of pairs where it does is the interchange intervention accuracy (IIA).

A site's score is the mean over the counterfactual sets, and a layer's is that of its best token \
position. The first view scores a site that was selected on other rows than those that it is \
scored on. The averaged view takes the mean over layers, and admits only cells that cover every \
layer. The best-layer view takes the highest, which is biased upward and favours many sites, so a \
lead there counts only if the selected sites show it too.

IOI is scored on attention heads, by the mean squared error (MSE) of the logit difference. Lower \
is better there, so a row's average leaves IOI out, unless a table has no other columns.

Intervals are 95% bootstrap intervals over the rows of the data.""",
    submitting="""\
Send a folder, an archive of one, or a folder in a public model repository on the Hugging Face \
hub. `steelyard causal train --out FOLDER` writes one, a cell at a time. MIB's layout is read too, \
with a folder such as ioi_task_GPT2LMHeadModel_output_token for each cell. A submission has one \
method for each cell.

Python featurizers and token positions are accepted only where the operator allows them, and then \
run in a sandbox.""",
    citation=CITATION,
)

_DIGITS = 3

METRICS = (
    Metric(
        "selected",
        "Selected site",
        "Each cell is scored at a site that was chosen on other rows.",
        digits=_DIGITS,
    ),
    Metric(
        "average",
        "Averaged over layers",
        "A cell is the mean over all the layers, unless it is scored at one set of heads.",
        digits=_DIGITS,
        chart="layers",
    ),
    Metric(
        "best",
        "Best layer",
        "Each cell is scored at its best site. That is chosen on the scored rows, which flatters "
        "a method with many sites.",
        digits=_DIGITS,
    ),
)

DEFAULT = Offer(
    cells=(
        "ioi/output_token/gpt2",
        "ioi/output_position/gpt2",
        "ravel/Country/gpt2",
        f"ravel/Country/{CHAT_MODEL}",
    ),
    limit=192,  # GPT-2 gets only about one pair in twenty of a RAVEL set through the filter
)


class _CausalOfferOptions(CausalSubmissionOptions):
    split: Literal["validation", "test"] = "test"
    baselines: bool = False


def _read_offer(offer: Offer) -> tuple[list[OfferedCell], CausalSubmissionOptions, CodePolicy]:
    names = offer.cells or DEFAULT.cells
    cells = read_cells(names)
    for cell in cells:
        hosting.require_data(offer, known_task(cell.task).source.built_in, f"The task {cell.task}")
    hosting.require_satisfiable([(cell.task, cell.label) for cell in cells], offer)
    shared = offer.model_dump(include={"limit", "protocol", "device", "dtype"})
    options = hosting.read_settings(_CausalOfferOptions, offer, cells=names, **shared)
    policy = replace(options.policy, allowed=offer.allow_code, private=hosting.is_private(offer))
    return cells, options, policy


def verify(entry: Entry, offer: Offer) -> Verdict:
    """Check a submission against an offer."""
    _, options, policy = _read_offer(offer)
    source = hosting.source_of(entry)
    result = causal.verify_submission(source, cells=options.cells, code=policy, progress=False)
    submission, problems = result.details["submission"], result.problems
    cells = [OfferedCell(c["task"], c["variable"], c["model"]) for c in submission["cells"]]
    if cells or not problems:
        covered = [(cell.task, cell.label) for cell in cells]
        problems += hosting.coverage(covered, "cells", offer.min_tasks, offer.min_models)
    warnings = result.details["warnings"] + [
        f"{cell['folder']} covers {len(cell['layers'])} of {cell['n_layers']} layers, so it stays "
        "out of the view that averages over layers."
        for cell in submission["cells"]
        if len(cell["layers"]) < cell["n_layers"] and not known_task(cell["task"]).heads
    ]
    return Verdict(list(map(str, cells)), problems, warnings, submission["runs_code"])


def run(entry: Entry, name: str, offer: Offer, workplace: Workplace) -> Result:
    """Score one cell of a submission."""
    offered, options, policy = _read_offer(offer)
    cells = {str(cell): cell for cell in offered}
    cell = cells[choose("cell", name, cells)]

    def generate(secret: int) -> dict[str, list[dict[str, Any]]]:
        task = known_task(cell.task)
        splits = [options.split, *(["train"] if task.rivals else [])]  # for IOI's linear model
        return {f"{task.name}/{s}.jsonl": secret_rows(task.source, s, secret) for s in splits}

    options = options.replace(
        data=hosting.locate_data(offer, workplace, generate), **cell._asdict()
    )
    source = hosting.source_of(entry)
    scored = causal.evaluate_submission(source, options=options, code=policy, progress=False)
    (result,) = scored.cells.values()
    result.provenance.command = scored.provenance.command
    return result


def _columns(offer: Offer) -> list[Column]:
    cells = _read_offer(offer)[0]
    return [_column(m.key, cell, known_task(cell.task).metric) for m in METRICS for cell in cells]


def _column(view: str, cell: OfferedCell, metric: str) -> Column:
    task, model, is_error = task_title(cell.task), model_title(cell.label), metric == "mse"
    return Column(
        metric=view,
        key=str(cell),
        label=f"{task} - {model} - {cell.variable.replace('_', ' ')}" + " (MSE)" * is_error,
        task=task,
        model=model,
        better="lower" if is_error else "higher",
        role="apart" if is_error else "averaged",
        unit="mean squared error (MSE)" if is_error else "interchange accuracy (IIA)",
    )


def _measures(result: Result) -> list[Measure]:
    details, source = result.details, result.provenance
    cell = OfferedCell(str(source.task), details["variable"], str(source.model))
    pairs = details.get("items", {})
    # Which pairs are scored depends on the model, through the filter.
    kept = pairs.get("row"), pairs.get("set")
    items = source.data_hash and items_hash(source.data_hash, cell.label, kept)
    # Where training saw the scored pairs, `selected` alone is cross-validated.
    held_out = not details.get("unseen")
    ranked = {
        "selected": True,
        "average": held_out and details["covers_every_layer"],
        "best": held_out,
    }
    by_row = _by_row(result) if items and pairs else {}
    return [
        Measure(
            column=_column(name, cell, details["metric"]),
            score=score,
            items=items,
            estimates=deciding(name, by_row) if name in by_row else [],
        )
        for name, is_ranked in ranked.items()
        if is_ranked and (score := result.scores.get(name))
    ]


def _conditions(result: Result) -> str:
    source, settings = result.provenance, result.provenance.settings
    sites = (name for run in result.details["sites"] for name in run.get("sites", ()))
    return hosting.conditions(
        source.protocol,
        source.data,
        source.split,
        settings.get("limit"),
        None if settings.get("filter", True) else "unfiltered",
        "not held out" if result.details.get("trained_on") else None,
        None if all(Site.parse(name).is_mibs for name in sites) else "other sites than MIB's",
    )


def _redact(result: Result) -> Result:
    task = result.provenance.task or ""
    # Any other task's sets are named by the columns of its rows, which may be private.
    sets = known_task(task).sets if task in TASKS else ()
    site: dict[str, Shape] = {
        **SCORE,
        **dict.fromkeys(BASELINES, ROUNDED),
        **dict.fromkeys(("layer", "features", "parameters"), EXACT),
        **dict.fromkeys(("sites", "position"), WORDS),
        "sets": dict.fromkeys(sets, ROUNDED),
    }
    details: dict[str, Shape] = {
        **dict.fromkeys(("method", "variable", "metric"), WORDS),
        **dict.fromkeys(("best", "covers_every_layer", "rows_outside_the_task"), EXACT),
        "published": EXACT,
        "sites": site,
        "trained_on": ROUNDED,
        "sets": {name: dict.fromkeys(("total", "kept", "used"), EXACT) for name in sets},
        "selection": {"on": WORDS, "sites": EXACT},
        "linear_model": dict.fromkeys(("bias", "token_coeff", "position_coeff", "score"), ROUNDED),
    }
    settings = {"variable": WORDS, "limit": EXACT, "filter": EXACT, "balance": EXACT}
    scores = dict.fromkeys(result.scores, _DIGITS)
    return redaction.redact(result, scores, details, settings, _DIGITS)


def _by_row(result: Result) -> dict[str, Estimate]:
    """Estimate each score with a row's pairs as one item, at the sites that were chosen."""
    details, task, scores = result.details, str(result.provenance.task), result.scores
    scored = ScoredPairs(*(np.array(details["items"][key]) for key in ("row", "set")))
    found = estimates(details, lambda v: scored.estimate(np.array(v), details["metric"], task))
    names = found.keys() & scores
    return {name: found[name].model_copy(update={"value": scores[name].value}) for name in names}


_UNNAMED = "submission"
"""MIB's name for the method of every submission."""
_MODELS = {name: short for short, name in MODEL_CLASSES.items()}


def _our_rows(result: Result, file: Path) -> Iterator[Row]:
    details = result.details
    if "compared" in details:
        return
    if "aggregated" in details:
        split = "private" if result.provenance.settings["private"] else "public"
        yield from _aggregates(details["aggregated"], file.stem, split)
        return
    cells = [Result(**record) for record in details["cells"].values()] if "cells" in details else []
    source = PurePath(details["submission"]["source"]).name if cells else ""
    for cell in cells or [result]:
        yield Row(_name(cell.details["method"], source or file.stem), [cell])


def _published_rows(record: Mapping[str, Any], file: Path) -> Iterator[Row]:
    if {"method_name", "dataset"} <= record.keys():
        yield from _by_site(file)
    elif any(isinstance(cell, dict) and "highest_accuracy" in cell for cell in record.values()):
        yield from _aggregates(record.values(), file.absolute().parent.name, None)


def _aggregates(records: Iterable[Any], source: str, split: str | None) -> Iterator[Row]:
    for record in map(TypeAdapter(MibAggregate).validate_python, records):
        cell = UpstreamCell(*(str(record.get(name)) for name in UpstreamCell._fields))
        result = _published_result(cell, split, record.get("layers"))
        if selected := record.get("selected"):
            result.scores["selected"] = Score(**selected)
        result.scores["best"] = Score(value=record["highest_accuracy"])
        result.scores["average"] = Score(value=record["average_accuracy"])
        yield Row(_name(cell.method_name, source), [result])


def _by_site(file: Path) -> Iterator[Row]:
    """Read one of MIB's result files: its private sets if it has any, as MIB's leaderboard does."""
    found = read_results([file])
    private = any(known.scored(True) for known in found.values())
    for cell, known in found.items():
        if not (runs := known.scored(private)):
            continue
        layers, values = layers_of(runs), means_of(runs).tolist()
        result = _published_result(cell, "private" if private else "public", len(set(layers)))
        result.scores = known.scores(private)
        result.details["sites"] = [
            PublishedSite(layer=layer, position=sites[0].position, value=value, low=None, high=None)
            for sites, layer, value in zip(runs, layers, values, strict=True)
        ]
        # The file lies in a cell's folder, or one level down, and those are named for the model.
        above = (
            folder.name for folder in file.absolute().parents if cell.model_name not in folder.name
        )
        yield Row(_name(cell.method_name, next(above)), [result])


def _published_result(
    cell: UpstreamCell, split: str | None, n_layers: int | None
) -> PublishedCausalResult:
    """Make a Result with no scores yet. An aggregate that counts no layers is taken to have all."""
    task = known_task(cell.task_name)
    short = _MODELS.get(cell.model_name) or short_name(cell.model_name, "causal")
    is_whole = n_layers is None or short is None or n_layers == SHAPES[short].n_layers
    return PublishedCausalResult(
        benchmark="causal",
        scores={},
        details={
            "published": True,
            "method": cell.method_name,
            "variable": choose("variable", cell.target_variables, task.variables),
            "metric": task.metric,
            "covers_every_layer": is_whole or bool(task.heads),
            "sites": [],
            "warnings": [],
        },
        provenance=Provenance(
            model=hub_id(short or cell.model_name, "causal"),
            task=task.name,
            data=hosting.PUBLISHED,
            split=split,
            protocol="upstream",
            versions={},
        ),
    )


def _name(method: str, source: str) -> str:
    return source or method if method == _UNNAMED else method_title(method)


BOARD: Board = hosting.AssembledBoard(
    name="causal",
    title="Causal variables",
    subject="method",
    about=ABOUT,
    metrics=METRICS,
    forms=("files", "repository"),
    default=DEFAULT,
    columns=_columns,
    measures=_measures,
    conditions=_conditions,
    redact=_redact,
    view=view,
    readers=hosting.Readers("causal", _our_rows, _published_rows),
    jobs=__name__,
    guides="steelyard.causal.guide",
)
