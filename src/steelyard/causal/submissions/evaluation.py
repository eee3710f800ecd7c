"""Scoring a submission, cell by cell."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from steelyard.causal.experiment import Data
from steelyard.causal.sandbox.policy import CodePolicy
from steelyard.causal.submissions.choosing import Choice
from steelyard.causal.submissions.units import experiment_for, pinned_model, scoring_unit
from steelyard.causal.submissions.verification import Verified, examine
from steelyard.causal.tasks.task import CausalTask
from steelyard.causal.upstream_results import write_upstream_results
from steelyard.core.board import refuse
from steelyard.core.errors import SteelyardError, SteelyardWarning, warn
from steelyard.core.executor import Executor, using
from steelyard.core.files import StrPath, as_path
from steelyard.core.options import command_line
from steelyard.core.result import Provenance, Result, choose_protocol
from steelyard.core.units import Unit, cell_store, run_units


def evaluate_submission(
    source: StrPath,
    *,
    task: str | CausalTask | None = None,
    variable: str | None = None,
    method: str | None = None,
    model: str | None = None,
    revision: str | None = None,
    cells: Sequence[str] = (),
    device: str | None = None,
    dtype: str | None = None,
    data: Data = "official",
    code: CodePolicy | None = None,
    baselines: bool = True,
    batch_size: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Score each cell of a submission, as `<task>/<variable>/selected`, `/best` and so on.

    Problems in the files raise one error, before any weights are loaded. If only some cells fail
    later, they are listed in `details["failures"]`, and `check_finished` raises for them.

    Args:
        source: a folder, a hub repository's id, or the address of a folder in one.
        task, variable, method: only these cells. A task of your own is passed as the object.
        model: only this model's cells, or if there are none, those of its transformers class.
        cells: a server's, as `TASK/VARIABLE/MODEL`. Any other is a problem.
        data: as in an `Experiment`. A folder may hold a file or a folder for each task.
        code: what the submission's scripts are allowed; by default they run in the sandbox.
        settings: the other fields of an `Experiment`, such as `split`, `limit` and `protocol`.
    """
    if "coefficients" in settings:
        raise SteelyardError("IOI's coefficients are fitted, or else they are the submission's.")
    choice, policy = Choice(task, variable, method, model, revision, cells), code or CodePolicy()
    protocol = choose_protocol(settings.get("protocol", "corrected"))
    found = examine(source, choice, policy, progress)
    name, submission = found.layout.source.name, found.describe()
    refuse(name, found.layout.problems)
    notes = [warn(text) for text in (*found.layout.warnings, *_mismatches(found.valid, protocol))]

    own_task = task if isinstance(task, CausalTask) else None
    options = {"baselines": baselines, "batch_size": batch_size, "progress": progress}
    each = list(zip(found.valid, submission["cells"], strict=True))
    each.sort(key=lambda cell: repr(cell[0].cell.model))  # so that each model is loaded once
    work = []
    for item, record in each:
        pinned = pinned_model(item.cell, device, dtype)
        try:
            experiment = experiment_for(item, own_task, {"data": data, **settings})
            unit = scoring_unit(
                record["name"], item, found.code, policy, pinned, experiment, options
            )
        except SteelyardError as error:
            if len({other.cell.task for other in found.valid}) == 1:
                raise
            raise type(error)(
                f"For {record['name']}: {error} The submission has several tasks: choose one with "
                "--task, or give --data a folder with a file or a folder named for each."
            ) from error
        work.append(unit)

    results, failures = _run(work, executor, progress)
    if not results:
        raise SteelyardError(f"No cell of {name} could be scored:{_listed(failures)}")
    notes += [
        warn(f"{key}: {text}") for key, own in results.items() for text in own.details["warnings"]
    ]
    flags = choice.flags | _flags({"data": data, **settings}) | policy.flags
    flags |= {"no_baselines": not baselines, "dtype": dtype, "device": device}
    in_memory = own_task or "positions" in settings or _has_rows(data, settings.get("train_data"))
    command = None if in_memory else command_line(["causal", "evaluate", name], flags)
    return Result(
        benchmark="causal",
        scores={
            f"{key}/{kind}": score
            for key, own in results.items()
            for kind, score in own.scores.items()
        },
        details={
            "submission": submission,
            "cells": {key: own.model_dump() for key, own in results.items()},
            "failures": failures,
            "warnings": notes,
        },
        provenance=_in_common([own.provenance for own in results.values()], command),
    )


def check_finished(result: Result) -> None:
    """Raise one error that lists the cells of a submission that failed, if any did."""
    if failures := result.details["failures"]:
        raise SteelyardError(
            f"The other cells are kept. Running again tries those that failed:{_listed(failures)}"
        )


def write_cell_results(result: Result, folder: StrPath) -> None:
    """MIB's result file for each cell. Cells whose files would share a name get subfolders."""
    cells = result.details["submission"]["cells"]
    names = [(c["task"], c["architecture"], c["method"].casefold(), c["variable"]) for c in cells]
    for number, (cell, name) in enumerate(zip(cells, names, strict=True), 1):
        if record := result.details["cells"].get(cell["name"]):
            apart = f"cell-{number}" if names.count(name) > 1 else ""
            write_upstream_results(Result.model_validate(record), as_path(folder) / apart)


def _run(
    work: Sequence[Unit], executor: Executor | None, progress: bool
) -> tuple[dict[str, Result], dict[str, str]]:
    results, failures = {}, {}
    # A cell's warnings are in its Result, and are given afterwards under the cell's name.
    with (
        using(executor) as running,
        cell_store() as store,
        warnings.catch_warnings(action="ignore", category=SteelyardWarning),
    ):
        for outcome in run_units(work, store, running, progress=progress):
            if outcome.failure is None:
                results[work[outcome.index].name] = Result.model_validate(outcome.value)
            else:
                failures[work[outcome.index].name] = outcome.failure
        if not failures:
            store.forget(work)
    return dict(sorted(results.items())), failures


def _mismatches(valid: Sequence[Verified], protocol: str) -> Iterator[str]:
    for item in valid:
        trained = item.cell.manifest.protocol if item.cell.manifest else "upstream"
        if item.coefficients and trained not in (None, protocol):
            yield (
                f"{item.cell.folder} was made for the {trained} protocol, and this is the "
                f"{protocol} one, in which IOI has other logits and another target."
            )


def _flags(settings: Mapping[str, Any]) -> dict[str, object]:
    flags = dict(settings) | {"sets": ",".join(settings.get("sets", ())) or None}
    off = {f"no_{name}": settings.get(name) is False for name in ("filter", "balance")}
    return flags | off | {"filter": None}


def _has_rows(*data: Data | None) -> bool:
    return not all(isinstance(own, str | os.PathLike | None) for own in data)


def _in_common(each: Sequence[Provenance], command: str | None) -> Provenance:
    """What differs between cells is in their own Results."""

    def common(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {k: v for k, v in records[0].items() if all(own.get(k) == v for own in records)}

    settings = common([own.settings for own in each])
    shared = common([own.model_dump() for own in each])
    return Provenance.model_validate(shared | {"settings": settings, "command": command})


def _listed(failures: Mapping[str, str]) -> str:
    return "".join(f"\n  {name}: {reason}" for name, reason in failures.items())
