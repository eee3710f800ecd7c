"""Every problem of a submission, found without any model's weights."""

import os
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from steelyard.causal.data import Data, Experiment, Inputs, load_pairs
from steelyard.causal.featurizers import to_device
from steelyard.causal.options import CodePolicy
from steelyard.causal.running import evaluate, mark_trained_on
from steelyard.causal.sandbox.proxy import ScriptError, ScriptFeaturizer
from steelyard.causal.scoring import LinearModel
from steelyard.causal.sites import ALL, check_sites
from steelyard.causal.submissions import native
from steelyard.causal.submissions.layout import (
    SHAPES,
    Cell,
    Choice,
    Entry,
    Flaw,
    Layout,
    expecting,
    narrow,
    read_coefficients,
    read_layout,
    score_names,
)
from steelyard.causal.submissions.native import Shape
from steelyard.causal.submissions.reading import (
    Code,
    Reader,
    find_code,
    may_join,
    refuse_code,
    tokenizer_of,
)
from steelyard.causal.tasks.registry import TASKS, choose_task, load_task
from steelyard.causal.tasks.task import CausalTask, Position
from steelyard.causal.upstream import write_upstream_results
from steelyard.core.board import Problem, refuse
from steelyard.core.defaults import BUILT_IN_DATA
from steelyard.core.errors import SteelyardError, SteelyardWarning, quote, warn
from steelyard.core.executor import Executor, using
from steelyard.core.files import StrPath, as_path, existing, is_folder
from steelyard.core.options import command_line
from steelyard.core.progress import track
from steelyard.core.result import Provenance, Result, choose_protocol
from steelyard.core.tables import SUFFIXES
from steelyard.core.units import Output, Unit, cell_store, run_units
from steelyard.models.identity import Pinned, pin
from steelyard.models.loading import ModelSpec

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
    file = cell.folder / native.FILE_NAME if cell.manifest else cell.folder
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


_EXTRA_RAVEL_SET = "prompt_template"


def experiment_for(
    item: Verified, own_task: CausalTask | None, settings: Mapping[str, Any]
) -> Experiment:
    cell = item.cell
    data = {name: _data_for(cell.task, settings.get(name)) for name in ("data", "train_data")}
    made = Experiment(own_task or cell.task, cell.variable, **{**settings, **data})
    if made.protocol != "upstream":
        return made
    if cell.task == "ravel" and not made.sets:
        inputs = Inputs(made, str(cell.model.name))
        usual = list(inputs.test.totals)
        with suppress(SteelyardError):  # MIB's evaluator scores it, though its baselines do not
            load_pairs(
                inputs.task, made.data, split=made.split, limit=made.limit, sets=[_EXTRA_RAVEL_SET]
            )
            return replace(made, sets=[*usual, _EXTRA_RAVEL_SET])
    return replace(made, coefficients=item.coefficients)


def pinned_model(cell: Cell, device: str | None, dtype: str | None) -> Pinned:
    model = cell.model
    spec = ModelSpec(str(model.name), model.revision, device, dtype, "causal")
    if (shape := Shape.of(spec.check())) != model.shape:
        raise SteelyardError(
            f"{cell.folder} is for a model with {model.shape}; {spec.name} has {shape}."
        )
    return pin(spec)


def scoring_unit(
    name: str,
    item: Verified,
    code: Code,
    policy: CodePolicy,
    model: Pinned,
    experiment: Experiment,
    options: Mapping[str, Any],
) -> Unit:
    """Reads the data, so that a mistake in it stops the run before any weights are loaded."""
    inputs = Inputs(experiment, model.spec.name)
    is_fitted = inputs.task.rivals and experiment.coefficients is None
    splits = [inputs.test, inputs.validation, inputs.train if is_fitted else None]
    key = {
        "cell": repr(item.cell),
        "model": model.key,
        "experiment": repr(experiment),
        "pairs": [split and split.hash for split in splits],
        "baselines": options["baselines"],
        "scripts": [*map(str, code.files), policy.trusted],
        # Nothing tells whether the code of a user's task is what it was.
        "once": None if isinstance(experiment.task, str) else secrets.token_hex(),
    }
    function = partial(_score, item, code, policy, model, experiment, options)
    own = (data for data in (experiment.data, experiment.train_data) if data not in BUILT_IN_DATA)
    files, reads = [*item.paths.values(), *code.files.values()], existing(model.spec.name, *own)
    return Unit(name, key, function, files, reads, model.device)


def _score(
    item: Verified,
    code: Code,
    policy: CodePolicy,
    pinned: Pinned,
    experiment: Experiment,
    options: Mapping[str, Any],
) -> Output:
    cell, model = item.cell, pinned.load()
    task = experiment.task_for(model.name)
    with Reader(item.paths, code, policy) as reader:
        submitted = reader.positions(cell, task)
        claims = [
            reader.claim(cell, entry, may_join=may_join(entry, task, submitted))
            for entry in cell.entries
        ]
        positions, interventions = dict(submitted), []
        for claim in claims:
            own, name = claim.intervention, claim.intervention.site.position
            if name in submitted:
                positions[name] = reader.held_to(cell, claim, positions[name])
            interventions.append(
                replace(own, featurizer=to_device(own.featurizer, model.decoder.device))
            )
        experiment = replace(experiment, positions={**experiment.positions, **positions})
        result = evaluate(model, experiment, interventions, method=cell.method, **options)
    if cell.manifest:
        scored = Inputs(experiment, model.name).test
        mark_trained_on(result, scored.share_among({*cell.manifest.trained_on.split()}))
    return Output(result.model_dump())


def _data_for(task: str, data: Data | None) -> Data | None:
    """A folder may hold a file or a folder for each task, under any of the task's names."""
    if not isinstance(data, str | os.PathLike) or data in BUILT_IN_DATA:
        return data
    folder, own = as_path(data), []
    for path in sorted(folder.glob("*")):
        if is_folder(path) or path.suffix.lower() in SUFFIXES:
            with suppress(SteelyardError):
                name = path.name if is_folder(path) else path.stem
                own += [path] if name == task or choose_task(name) == task else []
    if len(own) > 1:
        raise SteelyardError(f"{data} has rows for {task} in both {own[0].name} and {own[1].name}.")
    return os.fspath(own[0]) if own else data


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
