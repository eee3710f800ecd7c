"""Checking a submission and scoring one of its cells, for a server."""

from typing import Any

from steelyard.causal.board.offered import DEFAULT, Offered
from steelyard.causal.cells import OfferedCell
from steelyard.causal.options import CodePolicy
from steelyard.causal.submissions.verification import evaluate_submission, verify_submission
from steelyard.causal.tasks.registry import load_task
from steelyard.core import hosting
from steelyard.core.board import Entry, Offer, Problem, Verdict, Workplace
from steelyard.core.errors import choose
from steelyard.core.hosting import source_of
from steelyard.core.result import Result
from steelyard.tasks.sources import secret_rows


def verify(entry: Entry, offer: Offer) -> Verdict:
    found = verify_submission(
        source_of(entry), cells=offer.cells or DEFAULT.cells, code=_policy(offer), progress=False
    ).details
    submission = found["submission"]
    cells = [OfferedCell(own["task"], own["variable"], own["model"]) for own in submission["cells"]]
    covered = [(cell.task, cell.label) for cell in cells]
    problems = [Problem(**record) for record in found["problems"]]
    if covered or not problems:
        problems += hosting.coverage(covered, "cells", offer.min_tasks, offer.min_models)
    partial = [
        f"{own['folder']} covers {len(own['layers'])} of {own['n_layers']} layers, so it stays "
        "out of the view that averages over layers."
        for own in submission["cells"]
        if len(own["layers"]) < own["n_layers"] and not load_task(own["task"]).heads
    ]
    warnings = [*found["warnings"], *partial]
    return Verdict(list(map(str, cells)), problems, warnings, submission["runs_code"])


def run(entry: Entry, name: str, offer: Offer, workplace: Workplace) -> Result:
    offered = Offered.of(offer)
    cells, settings = {str(cell): cell for cell in offered.cells}, offered.settings
    cell = cells[choose("cell", name, cells)]

    def generate(secret: int) -> dict[str, list[dict[str, Any]]]:
        task = load_task(cell.task)
        splits = [settings.split, *(["train"] if task.rivals else [])]  # for IOI's linear model
        return {f"{task.name}/{s}.jsonl": secret_rows(task.source, s, secret) for s in splits}

    scored = evaluate_submission(
        source_of(entry),
        task=cell.task,
        variable=cell.variable,
        model=cell.model,
        cells=offer.cells or DEFAULT.cells,
        data=hosting.locate_data(offer, workplace, generate),
        split=settings.split,
        limit=offer.limit,
        filter=settings.filter,
        protocol=offer.protocol,
        code=_policy(offer),
        baselines=settings.baselines,
        device=offer.device,
        dtype=offer.dtype,
        batch_size=settings.batch_size,
        progress=False,
    )
    (record,) = scored.details["cells"].values()
    result = Result(**record)
    result.provenance.command = scored.provenance.command
    return result


def _policy(offer: Offer) -> CodePolicy:
    settings = Offered.of(offer).settings
    return CodePolicy(
        allowed=offer.allow_code,
        private=hosting.is_private(offer),
        seconds=settings.code_seconds,
        memory_gb=settings.code_memory_gb,
    )
