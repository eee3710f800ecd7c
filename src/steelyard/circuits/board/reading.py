"""Rows from our Results, and from the result files of MIB's leaderboard."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from steelyard.circuits.board.scores import conditions
from steelyard.circuits.cells import OBJECTIVES, Cell, last_name, slug
from steelyard.circuits.scoring import NOT_HELD_OUT, SIZES, curve_area
from steelyard.core.board import Row
from steelyard.core.hosting import PUBLISHED, RUN_RESULT, Readers
from steelyard.core.result import Provenance, Result, Score
from steelyard.models.names import hub_id, short_name
from steelyard.tasks.loading import choose_task

_Points = Annotated[list[FiniteFloat], Field(min_length=len(SIZES), max_length=len(SIZES))]


class _Curve(BaseModel):
    edge_counts: _Points
    faithfulness: _Points


class _Model(BaseModel):
    model_id: str
    scores: dict[str, dict[str, Any] | None]


class _File(BaseModel):
    method_name: str = Field(min_length=1)
    description: str | None = None
    results: list[_Model]


def cell_results(result: Result) -> dict[str | None, list[Result]]:
    """Each method's cells. A submission or a lone circuit is the one method None."""
    if "cells" not in result.details:
        return {None: [result]}
    rows: dict[str | None, list[Result]] = {}
    for record in result.details["cells"]:
        own = Result(**record["result"])
        own.details["cell"] = str(Cell(record["task"], record["model"]))
        rows.setdefault(record["method"], []).append(own)
    return rows


def with_seen(stated: str, cells: Iterable[Result]) -> str:
    """A row's conditions, which keep it from being ranked with held-out rows unless it is one."""
    is_seen = any(cell.details.get("seen_pairs") for cell in cells)
    return f"{stated}, {NOT_HELD_OUT}" if is_seen and NOT_HELD_OUT not in stated else stated


def _ours(result: Result, file: Path) -> Iterator[Row]:
    details = result.details
    if "differences" in details:  # a comparison, whose runs have files of their own
        return
    if "faithfulness" in result.scores:  # of one cut, for which the board has no column
        return
    for method, cells in cell_results(result).items():
        if method is not None:
            name = details["methods"][method]["label"]
            for cell in cells:
                _restore_examples(
                    cell, file.parent / "results" / details["methods"][method]["folder"]
                )
        elif "cells" in details:
            name = last_name(details["submission"]["source"])
        else:
            name = _method_folder(file) or details.get("label", file.stem)
        first = max(cells, key=lambda own: ("curves" in own.details, not own.details.get("whole")))
        shared = with_seen(conditions(first), cells)
        for cell in cells:
            cell.details["conditions"] = shared
        yield Row(name, cells)


def _method_folder(file: Path) -> str | None:
    """For a cell's file within a run."""
    folder = file.resolve().parent
    in_run = folder.parent.name == "results" and (folder.parents[1] / RUN_RESULT).is_file()
    return folder.name if in_run else None


def _restore_examples(cell: Result, folder: Path) -> None:
    """A run keeps each pair's values in a file for each cell."""
    file = folder / f"{Cell(*cell.details['cell'].split('/')).folder}.json"
    if file.is_file() and (whole := Result.load(file)).scores == cell.scores:
        cell.details = whole.details | cell.details


def _published(record: Mapping[str, Any], file: Path) -> Iterator[Row]:
    if not {"method_name", "results"} <= record.keys():
        return
    found = _File.model_validate(record)
    cells = [
        _published_cell(task, model.model_id, curves)
        for model in found.results
        for task, curves in model.scores.items()
        if curves
    ]
    yield Row(found.method_name, [cell for cell in cells if cell.scores], found.description or "")


def _published_cell(task: str, model: str, held: Mapping[str, Any]) -> Result:
    """The older files have one curve, from which both areas come."""
    named = {name.lower(): curve for name, curve in held.items()}
    if named.keys().isdisjoint(OBJECTIVES):
        named = dict.fromkeys(OBJECTIVES, held)
    curves = {name: _Curve.model_validate(named[name]) for name in OBJECTIVES if named.get(name)}
    cell = Cell(choose_task(task), short_name(model) or slug(model.rpartition("/")[2]))
    return Result(
        benchmark="circuits",
        scores={
            name: Score(value=curve_area(name, np.array(curve.faithfulness)))
            for name, curve in curves.items()
        },
        details={
            "cell": str(cell),
            "curves": {
                name: {"sizes": list(SIZES), "faithfulness": curve.faithfulness}
                | {"edges": [int(n) if n.is_integer() else n for n in curve.edge_counts]}
                | {end: [None] * len(SIZES) for end in ("low", "high")}
                for name, curve in curves.items()
            },
            "warnings": [],
        },
        provenance=Provenance(
            model=hub_id(model), task=cell.task, data=PUBLISHED, protocol="upstream", versions={}
        ),
    )


READERS = Readers("circuits", _ours, _published)
