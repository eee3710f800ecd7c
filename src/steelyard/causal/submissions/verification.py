"""Every problem of a submission, found without any model's weights."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from steelyard.causal.experiment import Data
from steelyard.causal.linear_model import LinearModel
from steelyard.causal.pairs import load_pairs
from steelyard.causal.placing import check_sites
from steelyard.causal.sandbox.featurizer import ScriptFeaturizer
from steelyard.causal.sandbox.policy import CodePolicy
from steelyard.causal.sandbox.scripts import ScriptError
from steelyard.causal.sites import ALL
from steelyard.causal.submissions import manifest
from steelyard.causal.submissions.cells import SHAPES, Cell, Entry, Flaw, expecting
from steelyard.causal.submissions.choosing import Choice, narrow, score_names
from steelyard.causal.submissions.code import Code, find_code, refuse_code
from steelyard.causal.submissions.coefficients import read_coefficients
from steelyard.causal.submissions.layout import Layout, read_layout
from steelyard.causal.submissions.reading import Reader, may_join, tokenizer_of
from steelyard.causal.tasks.positions import Position
from steelyard.causal.tasks.registry import TASKS, load_task
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.board import Problem, refuse
from steelyard.core.errors import SteelyardError, quote, warn
from steelyard.core.files import StrPath
from steelyard.core.options import command_line
from steelyard.core.progress import track
from steelyard.core.result import Provenance, Result

MAX_TOTAL_GB = 256
_TRIAL_ROWS = 3

Trial = Callable[[Position], object]
"""Runs a submitted position on a few prompts."""


@dataclass(frozen=True)
class Verified:
    cell: Cell
    paths: Mapping[PurePosixPath, Path]
    """Its sites' files on this machine."""
    coefficients: LinearModel | None
    n_parameters: int


@dataclass(frozen=True)
class Findings:
    layout: Layout
    code: Code
    valid: list[Verified]

    def describe(self) -> dict[str, Any]:
        names = score_names([item.cell for item in self.valid])
        return {
            "source": self.layout.source.name,
            "commit": self.layout.source.commit,
            "scripts": [
                *dict.fromkeys(filter(None, [*self.code.featurizers, self.code.positions]))
            ],
            "runs_code": bool(self.code.files),
            "cells": [_describe(item, name) for item, name in zip(self.valid, names, strict=True)],
        }


def verify_submission(
    source: StrPath,
    *,
    task: str | CausalTask | None = None,
    variable: str | None = None,
    method: str | None = None,
    model: str | None = None,
    cells: Sequence[str] = (),
    code: CodePolicy | None = None,
    data: Data = "starter",
    progress: bool = True,
) -> Result:
    """Check every site of a submission, and list all that is wrong with it.

    `details["valid"]` is the verdict and `details["problems"]` the list; nothing is raised for
    them. `check_valid` turns them into an error. The options are `evaluate_submission`'s, but
    `data` only gives a few training prompts to try submitted positions on.
    """
    choice, policy = Choice(task, variable, method, model, cells=cells), code or CodePolicy()
    found = examine(source, choice, policy, progress, data)
    named = isinstance(data, str | os.PathLike) and data != "starter"
    flags = choice.flags | {"data": named and data} | policy.flags
    return verdict(found, ["verify", found.layout.source.name], flags, for_mib=not cells)


def verdict(
    found: Findings, words: Sequence[str], flags: Mapping[str, object], *, for_mib: bool = True
) -> Result:
    layout = found.layout
    notes = [*layout.warnings, *(_for_the_board(found) if for_mib else ())]
    return Result(
        benchmark="causal",
        scores={},
        details={
            "submission": found.describe(),
            "valid": not layout.problems,
            "problems": [asdict(problem) for problem in layout.problems],
            "warnings": [warn(text) for text in notes],
        },
        provenance=Provenance(command=command_line(["causal", *words], flags)),
    )


def check_valid(result: Result) -> None:
    """Raise one error that lists the problems in a Result of `verify_submission`, if it has any."""
    problems = [Problem(**record) for record in result.details["problems"]]
    refuse(result.details["submission"]["source"], problems)


def examine(
    source: StrPath, choice: Choice, policy: CodePolicy, progress: bool, data: Data | None = None
) -> Findings:
    """Submitted positions are tried only if there is `data`."""
    layout = read_layout(source)
    code = find_code(layout) if policy.allowed else refuse_code(layout, find_code(layout))
    narrow(layout, choice)
    files = [f for cell in layout.cells for entry in cell.entries for f in entry.files.values()]
    total = sum(layout.source.entries.get(file) or 0 for file in files) / 2**30
    if total > MAX_TOTAL_GB:
        raise SteelyardError(f"{source} takes {total:,.0f} GB, past the limit of {MAX_TOTAL_GB}.")

    paths: dict[PurePosixPath, Path] = {}
    valid = []
    n_sites = sum(len(cell.entries) for cell in layout.cells)
    # What scripts say may be shown unless they have seen data that could be private.
    private = policy.private and data not in (None, "starter")
    with (
        Reader(paths, code, replace(policy, private=private)) as reader,
        track("Checking sites", n_sites, show=progress) as advance,
    ):
        for script in code.featurizers:
            with _collecting(layout):
                reader.scripts(script, "featurizers")
        if code.positions:
            with _collecting(layout):
                reader.scripts(code.positions, "positions")
        for cell in layout.cells:
            with _collecting(layout):
                task, sizes = _task(cell, choice), []
                submitted = reader.positions(cell, task)
                trial = _trial(layout, cell, task, data) if submitted and data else None
                for entry in cell.entries:
                    with _collecting(layout):
                        paths |= {file: layout.local(file) for file in entry.files.values()}
                        sizes.append(_check_site(reader, cell, entry, task, submitted, trial))
                    advance(1)
                coefficients = read_coefficients(layout, cell) if task.rivals else None
                if sizes and len(sizes) == len(cell.entries):
                    _check_together(cell, replace(task, positions={**task.positions, **submitted}))
                    own = {f: paths[f] for entry in cell.entries for f in entry.files.values()}
                    valid.append(Verified(cell, own, coefficients, sum(sizes)))
    return Findings(layout, code, valid)


@contextmanager
def _collecting(layout: Layout) -> Iterator[None]:
    with layout.collecting():
        try:
            yield
        except ScriptError as error:
            raise Flaw(
                layout.home / error.script, "working code", f"that it {error.what}"
            ) from None


def _task(cell: Cell, choice: Choice) -> CausalTask:
    file = cell.folder / manifest.FILE_NAME if cell.manifest else cell.folder
    if cell.model.shape is None:
        found = f"{cell.model.architecture} (name the model with --model)"
        raise Flaw(file, "the class of one of MIB's models", found)
    if (known := SHAPES.get(str(cell.model.short))) and cell.model.shape != known:
        raise Flaw(file, f"the shape of {cell.model.name}, {known}", str(cell.model.shape))
    if not isinstance(choice.task, CausalTask) and cell.task not in TASKS:
        raise Flaw(file, "a built-in task, or your own passed from Python", quote(cell.task))
    task = choice.task if isinstance(choice.task, CausalTask) else load_task(cell.task)
    if cell.variable not in task.variables:
        raise Flaw(file, f"a variable among {', '.join(task.variables)}", quote(cell.variable))
    return task


def _check_site(
    reader: Reader,
    cell: Cell,
    entry: Entry,
    task: CausalTask,
    submitted: Mapping[str, Position],
    trial: Trial | None,
) -> int:
    """Gives its number of parameters."""
    position, known = entry.site.position, [*task.positions, *submitted, ALL]
    if position not in known:
        raise Flaw(entry.name, f"a position among {', '.join(known)}", quote(position))
    claim = reader.claim(cell, entry, may_join=may_join(entry, task, submitted))
    if isinstance(claim.intervention.featurizer, ScriptFeaturizer):
        claim.intervention.featurizer.forget()
    if trial and position in submitted:
        trial(reader.held_to(cell, claim, submitted[position]))
    return claim.intervention.n_parameters


def _check_together(cell: Cell, task: CausalTask) -> None:
    shape = cell.model.shape
    assert shape is not None
    with expecting("sites that can be scored together", cell.folder):
        check_sites(task, [entry.site for entry in cell.entries], shape.n_layers, shape.n_heads)


def _trial(layout: Layout, cell: Cell, task: CausalTask, data: Data) -> Trial | None:
    try:
        encode = tokenizer_of(cell).encode
        pairs = load_pairs(task, data, split="train", limit=_TRIAL_ROWS).pairs
    except SteelyardError as error:
        if data != "starter":
            raise
        layout.warnings.append(f"The positions of {cell.folder} were not tried. {error}")
        return None
    prompts = [task.causal_model.run(side) for pair in pairs for side in (pair.base, pair.source)]
    return lambda position: [position(prompt, encode) for prompt in prompts]


def _for_the_board(found: Findings) -> Iterator[str]:
    for item in found.valid:
        cell = item.cell
        if not cell.is_official:
            yield (
                f"{cell.folder} can be scored here, but MIB's leaderboard has no cell for "
                f"{cell.task} on {cell.model.name}."
            )
        elif cell.task != "ioi" and cell.entries[0].site.head is not None:
            yield f"{cell.folder} can be scored here, but MIB scores heads only on IOI."
    if bool(found.code.featurizers) != bool(found.code.positions):
        yield "MIB's own verifier wants both a featurizer and a token-position script, or neither."


def _describe(item: Verified, name: str) -> dict[str, Any]:
    cell = item.cell
    return {
        "name": name,
        "folder": str(cell.folder),
        "task": cell.task,
        "variable": cell.variable,
        "method": cell.method,
        "model": cell.model.name,
        "architecture": cell.model.architecture,
        "layout": "steelyard" if cell.manifest else "mib",
        "official": cell.is_official,
        "sites": [str(entry.site) for entry in cell.entries],
        "layers": sorted({entry.site.layer for entry in cell.entries}),
        "n_layers": cell.model.shape and cell.model.shape.n_layers,
        "n_parameters": item.n_parameters,
        "coefficients": item.coefficients and item.coefficients.model_dump(),
    }
