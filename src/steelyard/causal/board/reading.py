"""Rows from our Results, and from MIB's result files and their aggregates."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel, FiniteFloat

from steelyard.causal.cells import MODEL_CLASSES
from steelyard.causal.submissions.layout import SHAPES
from steelyard.causal.tasks.registry import choose_task, load_task
from steelyard.causal.upstream import UpstreamCell, layers_of, means_of, method_title, read_results
from steelyard.core.board import Row
from steelyard.core.errors import choose
from steelyard.core.hosting import PUBLISHED, Readers
from steelyard.core.result import Provenance, Result, Score
from steelyard.models.names import hub_id, short_name

_UNNAMED = "submission"
"""MIB's name for the method of every submission."""
_MODELS = {name: short for short, name in MODEL_CLASSES.items()}


class _Aggregate(BaseModel):
    method_name: str
    model_name: str
    task_name: str
    target_variables: str
    average_accuracy: FiniteFloat
    highest_accuracy: FiniteFloat
    layers: int | None = None
    selected: Score | None = None
    """Only our own aggregates give these two."""


def _ours(result: Result, file: Path) -> Iterator[Row]:
    details = result.details
    if "aggregated" in details:
        split = "private" if result.provenance.settings["private"] else "public"
        yield from _aggregates(details["aggregated"], file.stem, split)
        return
    cells = [Result(**record) for record in details["cells"].values()] if "cells" in details else []
    source = PurePath(details["submission"]["source"]).name if cells else ""
    for cell in cells or [result]:
        yield Row(_name(cell.details["method"], source or file.stem), [cell])


def _published(record: Mapping[str, Any], file: Path) -> Iterator[Row]:
    if {"method_name", "dataset"} <= record.keys():
        yield from _by_site(file)
    elif any(isinstance(own, dict) and "highest_accuracy" in own for own in record.values()):
        yield from _aggregates(record.values(), file.absolute().parent.name, None)


def _aggregates(records: Iterable[Any], source: str, split: str | None) -> Iterator[Row]:
    for own in map(_Aggregate.model_validate, records):
        cell = UpstreamCell(own.method_name, own.model_name, own.task_name, own.target_variables)
        result = _result(cell, split, own.layers)
        result.scores |= {"selected": own.selected} if own.selected else {}
        result.scores["best"] = Score(value=own.highest_accuracy)
        result.scores["average"] = Score(value=own.average_accuracy)
        yield Row(_name(own.method_name, source), [result])


def _by_site(file: Path) -> Iterator[Row]:
    """On the private sets, as MIB's leaderboard has it, if the file has any."""
    found = read_results([file])
    private = any(known.scored(True) for known in found.values())
    for cell, known in found.items():
        if not (runs := known.scored(private)):
            continue
        layers, values = layers_of(runs), means_of(runs).tolist()
        result = _result(cell, "private" if private else "public", len(set(layers)))
        result.scores = known.scores(private)
        result.details["sites"] = [
            {"layer": layer, "position": sites[0].position, **Score(value=value).model_dump()}
            for sites, layer, value in zip(runs, layers, values, strict=True)
        ]
        # The file lies in a cell's folder, or one level down, and those are named for the model.
        above = (own.name for own in file.absolute().parents if cell.model_name not in own.name)
        yield Row(_name(cell.method_name, next(above)), [result])


def _result(cell: UpstreamCell, split: str | None, n_layers: int | None) -> Result:
    """Without its scores. An aggregate that does not count its layers is taken to have all."""
    task = load_task(choose_task(cell.task_name))
    short = _MODELS.get(cell.model_name) or short_name(cell.model_name, "causal")
    is_whole = n_layers is None or short is None or n_layers == SHAPES[short].n_layers
    return Result(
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
            data=PUBLISHED,
            split=split,
            protocol="upstream",
            versions={},
        ),
    )


def _name(method: str, source: str) -> str:
    return source or method if method == _UNNAMED else method_title(method)


READERS = Readers("causal", _ours, _published)
