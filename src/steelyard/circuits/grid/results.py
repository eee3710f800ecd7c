"""The Results of many cells as one."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from steelyard.circuits.cells import INTERPBENCH, OBJECTIVES, Cell
from steelyard.core.errors import SteelyardError
from steelyard.core.result import Provenance, Result, Score
from steelyard.core.units import UnitOutcome

RowName = str | None
"""A method's name; None for the one row of a submission."""


@dataclass
class Sheet:
    """Outcomes by row and cell. A cell has one for each circuit: for both scores, or for one."""

    parts: dict[tuple[RowName, Cell], dict[tuple[str, ...], Result]] = field(default_factory=dict)
    failures: dict[tuple[RowName, Cell], str] = field(default_factory=dict)

    def enter(
        self, row: RowName, cell: Cell, objectives: tuple[str, ...], outcome: UnitOutcome
    ) -> None:
        if outcome.failure is None:
            self.parts.setdefault((row, cell), {})[objectives] = Result(**outcome.value)
        else:
            self.failures[row, cell] = outcome.failure

    def cell(self, row: RowName, cell: Cell, command: str | None) -> Result | None:
        if (row, cell) in self.failures or (row, cell) not in self.parts:
            return None
        result = _merge(self.parts[row, cell])
        result.provenance.command = command
        return result

    def only(self, warnings: Sequence[str], command: str | None) -> Result:
        """The Result of the one cell, whose failure is an error."""
        for reason in self.failures.values():
            raise SteelyardError(reason)
        ((row, cell),) = self.parts
        result = self.cell(row, cell, command)
        assert result is not None
        result.details["warnings"] = [*warnings, *result.details["warnings"]]
        return result

    def result(
        self,
        rows: Sequence[RowName],
        cells: Sequence[Cell],
        warnings: Sequence[str],
        command: str | None,
    ) -> Result:
        scores: dict[str, Score] = {}
        records: list[dict[str, Any]] = []
        sources: list[dict[str, Any]] = []
        for row in rows:
            for cell in cells:
                if result := self.cell(row, cell, command):
                    scores |= {key(row, cell, name): s for name, s in result.scores.items()}
                    records.append({"method": row, **cell._asdict(), "result": result.model_dump()})
                    sources.append(result.provenance.model_dump())
            averaged = [cell for cell in cells if cell.model != INTERPBENCH]
            for name in OBJECTIVES:
                if averaged and all(key(row, cell, name) in scores for cell in averaged):
                    column = {cell: scores[key(row, cell, name)] for cell in averaged}
                    scores[key(row, "average", name)] = average(column)
        return Result(
            benchmark="circuits",
            scores=scores,
            details={
                "rows": list(rows),
                "columns": [cell._asdict() for cell in cells],
                "cells": records,
                "failures": [
                    {"method": row, **cell._asdict(), "reason": reason}
                    for (row, cell), reason in self.failures.items()
                ],
                "warnings": list(dict.fromkeys([*warnings, *_warnings(records)])),
            },
            provenance=Provenance.model_validate(_shared(sources) | {"command": command}),
        )


def key(row: RowName, *parts: object) -> str:
    """A score's name, such as `eap/ioi/gpt2/cpr`."""
    return "/".join(map(str, parts if row is None else (row, *parts)))


def average(scores: Mapping[Cell, Score]) -> Score:
    """The mean over cells.

    The cells of a task are measured on the same rows, so their errors are added as if they moved
    together. Those of different tasks are independent, and add in quadrature.
    """
    mean = math.fsum(score.value for score in scores.values()) / len(scores)
    below: dict[str, float] = {}
    above: dict[str, float] = {}
    for (task, _), score in scores.items():
        if score.low is None or score.high is None:
            return Score(value=mean)
        below[task] = below.get(task, 0) + (score.value - score.low) / len(scores)
        above[task] = above.get(task, 0) + (score.high - score.value) / len(scores)
    low, high = mean - math.hypot(*below.values()), mean + math.hypot(*above.values())
    return Score(value=mean, low=low, high=high)


def check_finished(result: Result) -> None:
    """Raise one error that lists the cells that failed in a run or a submission, if any did."""
    if failures := result.details.get("failures"):
        lines = "".join(
            f"\n  {key(f['method'], f['task'], f['model'])}: {f['reason']}" for f in failures
        )
        raise SteelyardError(
            f"Some cells failed. The others are kept, and running again tries these:{lines}"
        )


def command(words: Sequence[str], flags: Mapping[str, Any]) -> str:
    """A `steelyard circuits` command. A list becomes one option with commas."""
    arguments = ["steelyard", "circuits", *words]
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            arguments.append(flag)
        elif isinstance(value, list):
            arguments += [flag, ",".join(value)] if value else []
        elif value is not None and value is not False:
            arguments += [flag, str(value)]
    return shlex.join(arguments)


def _warnings(records: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Each under its cell, and under its method too unless every method got it."""
    by_cell: dict[Cell, dict[RowName, list[str]]] = {}
    for record in records:
        rows = by_cell.setdefault(Cell(record["task"], record["model"]), {})
        rows[record["method"]] = record["result"]["details"]["warnings"]
    for cell, rows in by_cell.items():
        for row, texts in rows.items():
            for text in texts:
                is_common = all(text in others for others in rows.values())
                yield f"{key(None if is_common else row, cell)}: {text}"


def _merge(parts: Mapping[tuple[str, ...], Result]) -> Result:
    """Each score and its curve, from the circuit that was meant for it."""
    owners = {name: parts[served] for name in OBJECTIVES for served in parts if name in served}
    last = list(owners.values())[-1]  # AUROC ranks by magnitude, so it takes the circuit for CMD
    if OBJECTIVES in parts or "auroc" in last.scores:
        return last.model_copy(deep=True)
    merged = next(iter(owners.values())).model_copy(deep=True)
    details = merged.details
    merged.scores = {
        score: owners[name].scores[score]
        for score in merged.scores
        if (name := score.removesuffix("_log")) in owners
    }
    for name in OBJECTIVES:
        for section in ("curves", "per_example"):
            del details[section][name]
            if name in owners:
                details[section][name] = owners[name].details[section][name]
    details["circuit_hash"] = {name: part.details["circuit_hash"] for name, part in owners.items()}
    if counts := [n for part in owners.values() if (n := part.details["seen_pairs"]) is not None]:
        details["seen_pairs"] = max(counts)
    notes = (text for part in owners.values() for text in part.details["warnings"])
    details["warnings"] = list(dict.fromkeys(notes))
    return merged


def _shared(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The fields on which all the records agree."""
    shared = {}
    for name, first in (records[0] if records else {}).items():
        values = [record.get(name) for record in records]
        if all(isinstance(value, dict) for value in values):
            shared[name] = _shared([record[name] for record in records])
        elif all(value == first for value in values):
            shared[name] = first
    return shared
