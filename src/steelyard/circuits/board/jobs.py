"""Checking a submission and scoring one of its cells, for a server."""

from typing import Any

from steelyard.circuits.board.offered import DEFAULT, Offered
from steelyard.circuits.board.reading import cell_results, with_seen
from steelyard.circuits.cells import INTERPBENCH, Cell
from steelyard.circuits.grid.results import check_finished
from steelyard.circuits.submissions.evaluation import evaluate_submission
from steelyard.circuits.submissions.verification import verify_submission
from steelyard.core import hosting
from steelyard.core.board import Entry, Offer, Problem, Verdict, Workplace
from steelyard.core.errors import choose
from steelyard.core.hosting import source_of
from steelyard.core.result import Result
from steelyard.tasks.loading import TASKS
from steelyard.tasks.sources import secret_rows


def verify(entry: Entry, offer: Offer) -> Verdict:
    found = verify_submission(
        source_of(entry),
        cells=offer.cells or DEFAULT.cells,
        min_tasks=offer.min_tasks,
        min_models=offer.min_models,
        progress=False,
    ).details
    cells = (Cell(own["task"], own["model"]) for own in found["submission"]["circuits"])
    problems = [Problem(**record) for record in found["problems"]]
    return Verdict(list(dict.fromkeys(map(str, cells))), problems, found["warnings"])


def run(entry: Entry, name: str, offer: Offer, workplace: Workplace) -> Result:
    offered = Offered.of(offer)
    cells = {str(cell): cell for cell in offered.cells}
    cell, split = cells[choose("cell", name, cells)], offered.settings.split

    def generate(secret: int) -> dict[str, list[dict[str, Any]]]:
        return {f"{cell.task}/{split}.jsonl": secret_rows(TASKS[cell.task], split, secret)}

    is_known = cell.model == INTERPBENCH  # scored against its true edges, on no prompts
    scored = evaluate_submission(
        source_of(entry),
        model=f"{cell.model}={offered.models[cell.model]}",
        task=cell.task,
        labels=offered.models,
        data="starter" if is_known else hosting.locate_data(offer, workplace, generate),
        split=split,
        limit=offer.limit,
        protocol=offer.protocol,
        device=offer.device,
        dtype=offer.dtype,
        batch_size=offered.settings.batch_size,
        progress=False,
    )
    check_finished(scored)
    (result,) = cell_results(scored)[None]
    result.details.pop("submission", None)
    conditions = hosting.conditions(offer.protocol, hosting.data_kind(offer), split, offer.limit)
    if hosting.data_kind(offer) not in hosting.PUBLIC:
        # The count would let a submitter test guesses at the private prompts.
        result.details.pop("seen_pairs", None)
    result.details |= {"cell": str(cell), "conditions": with_seen(conditions, [result])}
    return result
