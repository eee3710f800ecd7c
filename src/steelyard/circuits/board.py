"""The circuit track as a leaderboard: its columns, redaction, imports and jobs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from steelyard import circuits
from steelyard.circuits.cells import INTERPBENCH, OBJECTIVES, Cell, last_name, read_cells, slug
from steelyard.circuits.options import SubmissionOptions
from steelyard.circuits.records import Points
from steelyard.circuits.results import GridResult, PublishedCurves, cell_of_result
from steelyard.circuits.scoring import AREAS, NOT_HELD_OUT, SIZES, curve_area, estimates
from steelyard.circuits.views import view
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
from steelyard.core.intervals import Estimate, item_keys, items_hash
from steelyard.core.options import Mark
from steelyard.core.redaction import ANY, EXACT, ROUNDED, SCORE, WORDS, Shape
from steelyard.core.result import Provenance, Result, Score
from steelyard.core.runs import RESULT
from steelyard.models.names import hub_id, model_title, short_name
from steelyard.models.options import CHAT_MODEL
from steelyard.tasks.loading import TASKS, choose_task
from steelyard.tasks.mib import CITATION, task_title
from steelyard.tasks.sources import secret_rows

ABOUT = About(
    question="Which edges of the model do the task?",
    method="""\
This is the circuit track of MIB, the Mechanistic Interpretability Benchmark. A method scores \
every edge, node or neuron of a model for a task. The scores are cut at ten sizes, from 0.1% to \
100% of the model, and each cut is run with everything outside it patched from a counterfactual \
prompt. Faithfulness is the share of the model's logit difference that the cut recovers: 0 for the \
empty circuit and 1 for the full model.

CPR is the area under the faithfulness curve when edges are ranked by signed score. It is higher \
for a method that finds what helps the task, and passes 1 when the circuits outdo the model. CMD \
is the area between the curve and 1 when edges are ranked by magnitude. It is lower for a method \
that finds everything that matters, whether it helps or hurts.

InterpBench is a small model that was trained to hold a known circuit. Its AUROC says how well a \
method's ranking recovers the true edges.

Intervals are 95% bootstrap intervals over the prompts.""",
    submitting="""\
Send a folder, an archive of one, or a folder in a public model repository on the Hugging Face \
hub. It holds a folder for each cell, named for the task and the model, as in ioi_gpt2. Each of \
those holds one file of scores, or nine files of membership flags, as .json or .pt. Cells under a \
folder abs-False count for CPR alone, and those under abs-True for CMD alone. Where only one \
cell is offered, its file may be sent by itself.""",
    citation=CITATION,
)


DEFAULT = Offer(
    cells=("ioi/gpt2", f"ioi/{CHAT_MODEL}", f"mcqa/{CHAT_MODEL}"),
    limit=64,
    min_models=2,
    min_tasks=2,
)


METRICS = (
    Metric(
        "cpr",
        "CPR",
        "The area under the faithfulness curve, ranked by signed score.",
        squashed=True,
    ),
    Metric(
        "cmd",
        "CMD",
        "The area between the faithfulness curve and 1, ranked by magnitude.",
        digits=3,
        squashed=True,
    ),
    Metric("auroc", "AUROC", "How well InterpBench's known edges are found."),
)


# What may be published of a Result on private data.
_DIGITS = {metric.key: metric.digits for metric in METRICS} | {"rank_auroc": 2}
_DETAILS: dict[str, Shape] = {
    "cell": WORDS,
    "conditions": WORDS,
    "curves": {
        ANY: {"sizes": EXACT, "edges": EXACT, "faithfulness": ROUNDED}
        | {"low": ROUNDED, "high": ROUNDED}
    },
    "task": {"accuracy": SCORE, "chance": ROUNDED, "pairs": EXACT},
    "pairs": {"kept": EXACT, "total": EXACT},
    "whole": EXACT,
    "seen_pairs": EXACT,
    "n_edges": EXACT,
    "n_true_edges": EXACT,
    "rank_roc": {"tpr": ROUNDED, "fpr": ROUNDED},
    "roc": {"sizes": EXACT, "edges": EXACT} | dict.fromkeys(("tpr", "fpr", "precision"), ROUNDED),
}
_SETTINGS: dict[str, Shape] = dict.fromkeys(("level", "ablation", "metric", "selection"), WORDS)
_SETTINGS |= {"limit": EXACT}


class _OfferedOptions(SubmissionOptions):
    split: Annotated[Literal["train", "validation", "test"], Mark.BOARD] = "test"


def _read_offer(offer: Offer) -> tuple[list[Cell], dict[str, str], SubmissionOptions]:
    """Check an offer, and give its cells, its models by label and its options."""
    cells, models = read_cells(offer.cells or DEFAULT.cells)
    counted = [cell for cell in cells if cell.model != INTERPBENCH]
    for cell in counted:
        hosting.require_data(offer, TASKS[cell.task].built_in, f"The task {cell.task}")
    hosting.require_satisfiable(counted or cells, offer)
    shared = offer.model_dump(include={"limit", "protocol", "device", "dtype"})
    return cells, models, hosting.read_settings(_OfferedOptions, offer, **shared)


def columns(offer: Offer) -> list[Column]:
    """List the columns of a complete row, or raise if the offer cannot be served."""
    cells = _read_offer(offer)[0]
    return [_column(m.key, cell) for m in METRICS for cell in cells if m.key in _metrics_of(cell)]


def _metrics_of(cell: Cell) -> Sequence[str]:
    return ("auroc",) if cell.model == INTERPBENCH else OBJECTIVES


def _column(metric: str, cell: Cell) -> Column:
    task, model = task_title(cell.task), model_title(cell.model)
    return Column(
        metric=metric,
        key=str(cell),
        label=f"{task} - {model}",
        task=task,
        model=model,
        better="lower" if metric == "cmd" else "higher",
    )


def measures(result: Result) -> list[Measure]:
    """Give what one cell's Result puts in the board's columns."""
    cell, source = cell_of_result(result), result.provenance
    # Two models can share a tokenizer, and one can stand in for another.
    model = short_name(source.model or "") or redaction.public_name(source.model or "")
    items = source.data_hash and items_hash(source.data_hash, model.rpartition("/")[2])
    return [
        Measure(
            column=_column(name, cell),
            score=result.scores[name],
            items=items,
            estimates=_by_pair(result, name) if items else [],
        )
        for name in _metrics_of(cell)
        if name in result.scores
    ]


def _by_pair(result: Result, name: str) -> list[Estimate]:
    values = result.details.get("per_example", {})
    if name not in values:
        return []
    # A cell may have one ranking alone, which then stands in for both.
    table = np.column_stack([values["empty"], values["full"], *values[name], *values[name]])
    return [estimates(table, item_keys(result.details["pairs"]["keys"]))[AREAS.index(name)]]


def conditions(result: Result) -> str:
    """Describe how a cell was scored. Only rows with equal conditions are ranked together.

    A cell of a whole row has that row's conditions, since InterpBench's is scored on no prompts.
    """
    if stated := result.details.get("conditions"):
        return str(stated)
    source, settings = result.provenance, result.provenance.settings
    limit = None if result.details.get("whole") else settings.get("limit")
    ablation = settings.get("ablation", "patching")
    metric = settings.get("metric", "logit-difference")
    return hosting.conditions(
        source.protocol,
        source.data,
        source.split,
        limit,
        None if ablation == "patching" else f"{ablation} ablation",
        None if metric == "logit-difference" else f"metric {PurePath(metric).name}",
    )


def redact(result: Result) -> Result:
    """Keep only the rounded aggregates of a Result on private data."""
    named = result.details | {"cell": str(cell_of_result(result))}
    whole = result.model_copy(update={"details": named})
    return redaction.redact(whole, _DIGITS, _DETAILS, _SETTINGS, digits=2)


def verify(entry: Entry, offer: Offer) -> Verdict:
    """Check a submission as `steelyard circuits verify` does, against the offered cells."""
    found = circuits.verify_submission(
        hosting.source_of(entry),
        cells=offer.cells or DEFAULT.cells,
        min_tasks=offer.min_tasks,
        min_models=offer.min_models,
        progress=False,
    )
    cells = dict.fromkeys(str(Cell.of(item)) for item in found.details["submission"]["circuits"])
    return Verdict(list(cells), found.problems, found.details["warnings"])


def run(entry: Entry, name: str, offer: Offer, workplace: Workplace) -> Result:
    """Score one cell of a submission."""
    cells, models, options = _read_offer(offer)
    by_name = {str(cell): cell for cell in cells}
    cell = by_name[choose("cell", name, by_name)]
    split, data = options.split, hosting.data_kind(offer)

    def generate(secret: int) -> dict[str, list[dict[str, Any]]]:
        return {f"{cell.task}/{split}.jsonl": secret_rows(TASKS[cell.task], split, secret)}

    is_known = cell.model == INTERPBENCH  # scored against its true edges, on no prompts
    scored = circuits.evaluate_submission(
        hosting.source_of(entry),
        options=options,
        model=f"{cell.model}={models[cell.model]}",
        task=cell.task,
        data="starter" if is_known else hosting.locate_data(offer, workplace, generate),
        labels=models,
        only=None if cells[1:] else cell,
        progress=False,
    )
    scored.check()
    (result,) = _cell_results(scored)[None]
    result.details.pop("submission", None)
    if data not in hosting.PUBLIC:
        # The count would let a submitter test guesses at the private prompts.
        result.details.pop("seen_pairs", None)
    stated = hosting.conditions(offer.protocol, data, split, offer.limit)
    result.details |= {"cell": str(cell), "conditions": _with_seen(stated, [result])}
    return result


def _cell_results(result: Result) -> dict[str | None, list[Result]]:
    """Group a Result's cells by method. A submission or a lone circuit has the method None."""
    if not isinstance(result, GridResult):
        return {None: [result]}
    rows: dict[str | None, list[Result]] = {}
    for method, cell, scored in result.cells():
        scored.details["cell"] = str(cell)
        rows.setdefault(method, []).append(scored)
    return rows


def _with_seen(stated: str, cells: Iterable[Result]) -> str:
    """Add "not held out" to a row's conditions, so that it is not ranked with held-out rows."""
    is_seen = any(cell.details.get("seen_pairs") for cell in cells)
    return f"{stated}, {NOT_HELD_OUT}" if is_seen and NOT_HELD_OUT not in stated else stated


def _rows_of_result(result: Result, file: Path) -> Iterator[Row]:
    """Read the rows of one of Steelyard's Results."""
    details = result.details
    if "differences" in details:  # a comparison, whose runs have files of their cell
        return
    if "faithfulness" in result.scores:  # of one cut, for which the board has no column
        return
    for method, cells in _cell_results(result).items():
        if method is not None:
            name, folder = (details["methods"][method][key] for key in ("label", "folder"))
            for cell in cells:
                _restore_examples(cell, file.parent / "results" / folder)
        elif "cells" in details:
            name = last_name(details["submission"]["source"])
        else:
            name = _method_folder(file) or details.get("label", file.stem)
        first = max(
            cells, key=lambda cell: ("curves" in cell.details, not cell.details.get("whole"))
        )
        shared = _with_seen(conditions(first), cells)
        for cell in cells:
            cell.details["conditions"] = shared
        yield Row(name, cells)


def _method_folder(file: Path) -> str | None:
    """Name the method's folder, if this is a cell's file within a run."""
    folder = file.resolve().parent
    in_run = folder.parent.name == "results" and (folder.parents[1] / RESULT).is_file()
    return folder.name if in_run else None


def _restore_examples(cell: Result, folder: Path) -> None:
    """Put back each pair's values, which a run keeps in a separate file for each cell."""
    file = folder / f"{cell_of_result(cell).folder}.json"
    if file.is_file() and (whole := Result.load(file)).scores == cell.scores:
        cell.details = whole.details | cell.details


class _MibCurve(BaseModel):
    edge_counts: Points
    faithfulness: Points


class _MibModel(BaseModel):
    model_id: str
    scores: dict[str, dict[str, Any] | None]


class _MibFile(BaseModel):
    method_name: str = Field(min_length=1)
    description: str | None = None
    results: list[_MibModel]


def _rows_of_mib_file(record: Mapping[str, Any], file: Path) -> Iterator[Row]:
    """Read the row of a result file of MIB's leaderboard."""
    if not {"method_name", "results"} <= record.keys():
        return
    found = _MibFile.model_validate(record)
    cells = [
        _published_cell(task, model.model_id, curves)
        for model in found.results
        for task, curves in model.scores.items()
        if curves
    ]
    yield Row(found.method_name, [cell for cell in cells if cell.scores], found.description or "")


def _published_cell(task: str, model: str, held: Mapping[str, Any]) -> Result:
    """Convert one cell's curves. Older files have one curve, from which both areas come."""
    named = {name.lower(): curve for name, curve in held.items()}
    if named.keys().isdisjoint(OBJECTIVES):
        named = dict.fromkeys(OBJECTIVES, held)
    curves = {name: _MibCurve.model_validate(named[name]) for name in OBJECTIVES if named.get(name)}
    cell = Cell(choose_task(task), short_name(model) or slug(model.rpartition("/")[2]))
    return PublishedCurves(
        scores={
            name: Score(value=curve_area(name, np.array(curve.faithfulness)))
            for name, curve in curves.items()
        },
        details={
            "cell": str(cell),
            "curves": {
                name: {
                    "sizes": list(SIZES),
                    "faithfulness": curve.faithfulness,
                    "edges": [int(n) if n.is_integer() else n for n in curve.edge_counts],
                    "low": [None] * len(SIZES),
                    "high": [None] * len(SIZES),
                }
                for name, curve in curves.items()
            },
            "warnings": [],
        },
        provenance=Provenance(
            model=hub_id(model),
            task=cell.task,
            data=hosting.PUBLISHED,
            protocol="upstream",
            versions={},
        ),
    )


BOARD: Board = hosting.AssembledBoard(
    name="circuits",
    title="Circuits",
    subject="method",
    about=ABOUT,
    metrics=METRICS,
    forms=("files", "repository"),
    default=DEFAULT,
    columns=columns,
    measures=measures,
    conditions=conditions,
    redact=redact,
    view=view,
    readers=hosting.Readers("circuits", _rows_of_result, _rows_of_mib_file),
    jobs=__name__,
    guides="steelyard.circuits.guide",
)
