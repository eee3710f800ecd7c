"""Scores as the JSON that MIB's back end writes for its leaderboard."""

import json
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from steelyard.circuits.cells import Cell, cell_of_result
from steelyard.circuits.scoring import NOT_HELD_OUT, SIZES
from steelyard.core.errors import SteelyardError, choose, warn
from steelyard.core.files import StrPath, check_name, check_outputs, write_atomically
from steelyard.core.result import Result
from steelyard.models.names import short_name

_NO_CURVES = "The result has no whole curves. Give that of `evaluate` or of `run`, as it was saved."
_POINTS = TypeAdapter[list[float]](
    Annotated[list[FiniteFloat], Field(min_length=len(SIZES), max_length=len(SIZES))]
)


def export_leaderboard(
    result: Result | StrPath,
    out: StrPath,
    *,
    method: str | None = None,
    name: str | None = None,
    description: str = "",
) -> dict[str, Any]:
    """Write one method's curves in the leaderboard's format, and give what was written.

    Args:
        result: that of a run, of a submission or of one circuit's evaluation, or its file.
        method: which of a run's methods, if it has several.
        name: the method's name on the board; by default the run's name for it.
    """
    check_name(out, "JSON")
    check_outputs([out], [] if isinstance(result, Result) else [result])
    loaded = result if isinstance(result, Result) else Result.load(result)
    try:
        method, cells = _cells(loaded, method)
        models = _by_model(cells)
    except (LookupError, TypeError, AttributeError, ValidationError) as error:
        raise SteelyardError(_NO_CURVES) from error  # `details` has no schema to check it by
    if not (name := name or method):
        raise SteelyardError("The leaderboard needs the method's name. Give it with --name.")
    # The format has no place for it, so it goes into the two texts that the leaderboard shows.
    if seen := [str(c) for c in cells if c.on_leaderboard and cells[c].details.get("seen_pairs")]:
        name = f"{name} ({NOT_HELD_OUT})"
        remark = f"The circuits of {', '.join(seen)} were found with pairs that they are scored on."
        description = f"{description} {warn(remark)}".strip()
    record = {
        "method_name": name,
        "description": description,
        "results": [{"model_id": model, "scores": scores} for model, scores in models.items()],
    }
    write_atomically(out, json.dumps(record, indent=2) + "\n")
    return record


def _by_model(cells: dict[Cell, Result]) -> dict[str, dict[str, Any]]:
    models: dict[str, dict[str, Any]] = {}
    for cell, scored in cells.items():
        if not cell.on_leaderboard:
            warn(f"{cell} is left out: the leaderboard has no such cell.")
            continue
        _check_comparable(cell, scored)
        models.setdefault(cell.model, {})[cell.task] = {
            score.upper(): {
                "edge_counts": _POINTS.validate_python(curve["edges"]),
                "faithfulness": _POINTS.validate_python(curve["faithfulness"]),
            }
            for score, curve in scored.details["curves"].items()
        }
    if not models:
        raise SteelyardError("The result has no cell of the leaderboard, such as ioi on gpt2.")
    return models


def _cells(result: Result, method: str | None) -> tuple[str | None, dict[Cell, Result]]:
    details = result.details
    if result.benchmark != "circuits" or not details.keys() & {"cells", "curves"}:
        raise SteelyardError(_NO_CURVES)
    if "curves" in details:
        return method, {cell_of_result(result): result}
    rows = [row for row in details["rows"] if row is not None]
    if len(rows) > 1 and method is None:
        raise SteelyardError(
            f"The run has several methods. Choose with --method: {', '.join(rows)}."
        )
    row = choose("method", method or rows[0], rows) if rows else None
    for failure in details["failures"]:
        if failure["method"] == row:
            warn(f"{Cell(failure['task'], failure['model'])} is left out: it failed.")
    return row or method, {
        Cell(record["task"], record["model"]): Result(**record["result"])
        for record in details["cells"]
        if record["method"] == row
    }


def _check_comparable(cell: Cell, result: Result) -> None:
    """The format has no place to say how a curve was measured."""
    source = result.provenance
    ablation, metric = (str(source.settings.get(name)) for name in ("ablation", "metric"))
    if (ablation, metric) != ("patching", "logit-difference"):
        raise SteelyardError(
            f"{cell} was scored with the {ablation} ablation and the metric {metric}. The "
            "leaderboard's curves are of the logit difference under patching."
        )
    if source.data != "official":
        warn(f"These curves are from the data {source.data}, not MIB's. The file cannot say so.")
    if short_name(source.model or "") != cell.model:
        warn(f"The curves of {cell.model} are from {source.model}. The file cannot say so.")
