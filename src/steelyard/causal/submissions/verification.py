"""Verifying a submission, which needs no model's weights, and then scoring it cell by cell."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from steelyard.causal import cell_format
from steelyard.causal.cells import SHAPES
from steelyard.causal.data import Data, Experiment, ExperimentData, load_pairs
from steelyard.causal.options import (
    CausalSubmissionOptions,
    CausalVerifyOptions,
    CellOptions,
    CodePolicy,
)
from steelyard.causal.own_featurizers import moved, own_code
from steelyard.causal.results import (
    CausalSubmissionRecord,
    CausalSubmissionResult,
    CausalVerdict,
    ValidCellRecord,
)
from steelyard.causal.running import evaluate, mark_trained_on
from steelyard.causal.sandbox.parent import ScriptFeaturizer
from steelyard.causal.scoring import LinearModel
from steelyard.causal.sites import ALL, check_mibs, check_sites
from steelyard.causal.submissions.layout import (
    CausalLayout,
    ProblemError,
    SiteFiles,
    SubmittedCell,
    expecting,
    narrow,
    read_coefficients,
    read_layout,
    score_names,
    task_name,
)
from steelyard.causal.submissions.reading import (
    SiteReader,
    SubmittedCode,
    find_code,
    refuse_code,
    tokenizer_of,
)
from steelyard.causal.tasks.registry import TASKS, choose_task, known_task, own_task, with_task
from steelyard.causal.tasks.task import CausalTask, Position
from steelyard.causal.upstream import write_cell_results
from steelyard.core.board import refuse
from steelyard.core.cluster import remote
from steelyard.core.errors import SteelyardError, quote, warn
from steelyard.core.executor import Executor
from steelyard.core.files import StrPath, as_path, check_name, existing, is_folder
from steelyard.core.hosting import quietly
from steelyard.core.options import accepts
from steelyard.core.progress import note, track
from steelyard.core.result import Provenance
from steelyard.core.tables import SUFFIXES
from steelyard.core.units import Output, Unit
from steelyard.models.identity import Pinned, pin
from steelyard.models.loading import ModelSpec, empty_model
from steelyard.tasks.mib import (
    check_outside,
    score_cells,
    shared_provenance,
    verdict_details,
)
from steelyard.tasks.options import BUILT_IN_DATA

MAX_TOTAL_GB = 256
_TRIAL_ROWS = 3
_EXTRA_RAVEL_SET = "prompt_template"


@dataclass(frozen=True)
class ValidCell:
    """Holds a cell that passed every check, with the local paths of its sites' files."""

    cell: SubmittedCell
    paths: Mapping[PurePosixPath, Path]
    coefficients: LinearModel | None
    n_parameters: int

    def describe(self, name: str) -> ValidCellRecord:
        """Describe the cell for a Result's details."""
        cell = self.cell
        return {
            "name": name,
            "folder": str(cell.folder),
            "task": cell.task,
            "variable": cell.variable,
            "method": cell.method,
            "model": str(cell.model.name),
            "architecture": cell.model.architecture,
            "layout": "steelyard" if cell.manifest else "mib",
            "official": cell.is_official,
            "sites": [str(entry.site) for entry in cell.entries],
            "layers": sorted({entry.site.layer for entry in cell.entries}),
            "n_layers": cell.shape.n_layers,
            "n_parameters": self.n_parameters,
            "coefficients": self.coefficients.record() if self.coefficients else None,
        }


@dataclass(frozen=True)
class ExaminedSubmission:
    """Holds what verification found. The problems and the warnings are in `layout`."""

    layout: CausalLayout
    code: SubmittedCode
    valid: list[ValidCell]
    own: Any = None
    """The featurizer of the user's own that they named."""

    def describe(self) -> CausalSubmissionRecord:
        """Describe the submission for a Result's details."""
        names = score_names([item.cell for item in self.valid])
        return {
            "source": self.layout.source.name,
            "commit": self.layout.source.commit,
            "scripts": self.code.scripts,
            "runs_code": bool(self.code.files),
            "cells": [item.describe(name) for item, name in zip(self.valid, names, strict=True)],
        }

    def verdict(self, command: str | None, *, for_mib: bool = True) -> CausalVerdict:
        """Make the Result, with warnings about MIB's leaderboard if the submission is for it."""
        notes = [*self.layout.warnings, *(self._notes_for_mib() if for_mib else ())]
        return CausalVerdict(
            benchmark="causal",
            scores={},
            details={"submission": self.describe(), **verdict_details(self.layout.problems, notes)},
            provenance=Provenance(command=command),
        )

    def _notes_for_mib(self) -> Iterator[str]:
        for cell in (item.cell for item in self.valid):
            if not cell.is_official:
                is_mibs = all(entry.site.is_mibs for entry in cell.entries)
                what = f"cell for {cell.task} on {cell.model.name}" if is_mibs else "such sites"
                yield f"{cell.folder} can be scored here, but MIB's leaderboard has no {what}."
            elif cell.task != "ioi" and cell.entries[0].site.head is not None:
                yield f"{cell.folder} can be scored here, but MIB scores heads only on IOI."
        if bool(self.code.featurizers) != bool(self.code.positions):
            yield (
                "MIB's own verifier wants both a featurizer and a token-position script, "
                "or neither."
            )


@accepts(CausalVerifyOptions)
def verify_submission(
    source: StrPath,
    *,
    options: CausalVerifyOptions,
    code: CodePolicy | None = None,
    progress: bool = True,
) -> CausalVerdict:
    """Check every site of a submission, and list all that is wrong with it.

    Nothing is raised for the problems, which are in `details["problems"]`, until `result.check()`.
    `source`, `code` and `task` are as in `evaluate_submission`.
    """
    options = options.replace(task=with_task(options.task))
    found = examine(source, options, code or options.policy, progress, data=options.data)
    data = options.data if options.is_changed("data") else None
    command = _command("verify", found, options.replace(data=data), code)
    return found.verdict(command, for_mib=not options.cells)


def examine(
    source: StrPath,
    choice: CellOptions,
    policy: CodePolicy,
    progress: bool,
    *,
    data: Data | None = None,
    revision: str | None = None,
    positions: Mapping[str, Position] = {},
) -> ExaminedSubmission:
    """Check the chosen cells of a submission. Its positions are tried only if there is `data`."""
    layout = read_layout(source)
    code = find_code(layout) if policy.allowed else refuse_code(layout, find_code(layout))
    choice = choice.part(CausalVerifyOptions)
    own = own_code(choice.featurizer)
    narrow(layout, choice, revision)
    total = sum(layout.source.entries.get(f) or 0 for c in layout.cells for f in c.files) / 2**30
    if total > MAX_TOTAL_GB:
        raise SteelyardError(f"{source} takes {total:,.0f} GB, past the limit of {MAX_TOTAL_GB}.")

    paths: dict[PurePosixPath, Path] = {}
    valid, n_sites = [], sum(len(cell.entries) for cell in layout.cells)
    # What scripts say may be shown unless they have seen data that could be private.
    private = policy.private and data is not None and not _is_starter(data)
    with (
        SiteReader(paths, code, replace(policy, private=private), own) as reader,
        track("Checking sites", n_sites, show=progress) as advance,
    ):
        for script in code.featurizers:
            with layout.collecting():
                reader.host(script, "featurizers")
        if code.positions:
            with layout.collecting():
                reader.host(code.positions, "positions")
        for cell in layout.cells:
            with layout.collecting():
                task, sizes = _task(cell, choice), []
                submitted = reader.positions(cell, task)
                task = replace(task, positions={**task.positions, **positions})
                trial = _trial(layout, cell, task, data) if submitted and data is not None else None
                for entry in cell.entries:
                    with layout.collecting():
                        paths |= {file: layout.local(file) for file in entry.files.values()}
                        sizes.append(_check_site(reader, cell, entry, task, submitted, trial))
                    advance(1)
                coefficients = read_coefficients(layout, cell) if task.rivals else None
                if sizes and len(sizes) == len(cell.entries):
                    task = replace(task, positions={**task.positions, **submitted})
                    sites = [entry.site for entry in cell.entries]
                    with expecting("sites that can be scored together", cell.folder):
                        check_sites(task, sites, cell.shape.n_layers, cell.shape.n_heads)
                    local = {file: paths[file] for file in cell.files}
                    valid.append(ValidCell(cell, local, coefficients, sum(sizes)))
    return ExaminedSubmission(layout, code, valid, own)


def _task(cell: SubmittedCell, choice: CellOptions) -> CausalTask:
    """Check what a cell says of its model, its task and its variable, and return the task."""
    file = cell.folder / cell_format.FILE_NAME if cell.manifest else cell.folder
    if cell.model.shape is None:
        found = f"{cell.model.architecture} (name the model with --model)"
        raise ProblemError(file, "the class of one of MIB's models", found)
    if (known := SHAPES.get(str(cell.model.short))) and cell.shape != known:
        raise ProblemError(file, f"the shape of {cell.model.name}, {known}", str(cell.shape))
    # Only the user's own choice may name a file: a cell's task is whatever its author wrote.
    if not own_task(choice.task) and cell.task not in TASKS:
        expected = "a built-in task, or your own named with --task file.py:NAME"
        raise ProblemError(file, expected, quote(cell.task))
    task = own_task(choice.task) or known_task(cell.task)
    if cell.variable not in task.variables:
        raise ProblemError(
            file, f"a variable among {', '.join(task.variables)}", quote(cell.variable)
        )
    return task


def _check_site(
    reader: SiteReader,
    cell: SubmittedCell,
    entry: SiteFiles,
    task: CausalTask,
    submitted: Mapping[str, Position],
    trial: Callable[[Position], object] | None,
) -> int:
    """Check one site, and return its number of parameters."""
    position, known = entry.site.position, [*task.positions, *submitted, ALL]
    if position not in known:
        raise ProblemError(entry.name, f"a position among {', '.join(known)}", quote(position))
    loaded = reader.load(cell, entry, _custom_positions(task, submitted))
    if isinstance(loaded.intervention.featurizer, ScriptFeaturizer):
        loaded.intervention.featurizer.forget()
    if trial and position in submitted:
        trial(reader.checked_position(cell, loaded, submitted[position]))
    return loaded.intervention.n_parameters


def _custom_positions(task: CausalTask, submitted: Mapping[str, Position]) -> list[str]:
    usual = known_task(task.name).positions if task.name in TASKS.built_in else {}
    return [*submitted, *(name for name in task.positions if name not in usual)]


def _trial(
    layout: CausalLayout, cell: SubmittedCell, task: CausalTask, data: Data
) -> Callable[[Position], object] | None:
    """Return a function that runs a submitted position on a few training prompts."""
    try:
        encode = tokenizer_of(cell).encode
        pairs = load_pairs(task, data, split="train", limit=_TRIAL_ROWS).pairs
    except SteelyardError as error:
        if not _is_starter(data):
            raise
        layout.warnings.append(f"The positions of {cell.folder} were not tried. {error}")
        return None
    prompts = [task.causal_model.run(side) for pair in pairs for side in (pair.base, pair.source)]
    return lambda position: [position(prompt, encode) for prompt in prompts]


def _is_starter(data: Data) -> bool:
    return isinstance(data, str) and data == "starter"


def _command(
    name: str, found: ExaminedSubmission, options: CausalVerifyOptions, code: CodePolicy | None
) -> str | None:
    policy = code or options.policy
    return options.replace(
        task=options.task if own_task(options.task) else task_name(options),
        trust_code=policy.trusted,
        private_data=policy.private,
        code_seconds=policy.seconds,
        code_memory_gb=policy.memory_gb,
    ).command(["causal", name, found.layout.source.name])


@accepts(CausalSubmissionOptions)
def evaluate_submission(
    source: StrPath,
    *,
    options: CausalSubmissionOptions,
    positions: Mapping[str, Position] = {},
    code: CodePolicy | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> CausalSubmissionResult:
    """Score each cell of a submission, as `<task>/<variable>/selected`, `/best` and so on.

    Problems in the files raise one error, before any weights are loaded. If only some cells fail
    later, they are listed in `details["failures"]`, and `result.check()` raises for them.

    Args:
        source: a folder, a hub repository's id, or the address of a folder in one.
        task: a name or, for cells of a task of your own, its `CausalTask` or `file.py:NAME`.
        data: as in an `Experiment`. A folder may hold a file or a folder for each task.
        positions: as in an `Experiment`.
        code: what the submission's scripts may do, in place of `trust_code` and the limits.
    """
    check_name(options.mib_results, "a folder")
    check_outside(source, [options.mib_results])
    cell_format.check_destination(options.mib_results)
    policy, options = code or options.policy, options.replace(task=with_task(options.task))
    found = examine(
        source, options, policy, progress, revision=options.revision, positions=positions
    )
    name, submission = found.layout.source.name, found.describe()
    refuse(name, found.layout.problems)
    if options.mib_results is not None:
        sites = (entry.site for item in found.valid for entry in item.cell.entries)
        check_mibs(sites, "Leave out --mib-results.")
    notes = list(map(warn, [*found.layout.warnings, *_mismatches(found.valid, options.protocol)]))

    scoring = options.model_dump(include={"baselines", "batch_size"}) | {"progress": progress}
    cells, units = zip(found.valid, submission["cells"], strict=True), []
    for item, record in sorted(cells, key=lambda pair: repr(pair[0].cell.model)):  # model by model
        model = _pinned_model(item.cell, options)
        try:
            experiment = _experiment(item, options, positions)
            units.append(_unit(record["name"], item, found, policy, model, experiment, scoring))
        except SteelyardError as error:
            if len({other.cell.task for other in found.valid}) == 1:
                raise
            raise type(error)(
                f"For {record['name']}: {error} The submission has several tasks: choose one with "
                "--task, or give --data a folder with a file or a folder named for each."
            ) from error
    # A cell's warnings are in its Result, and are given afterwards under the cell's name.
    with remote(executor, options.cluster) as executor, quietly():
        results, failures = score_cells(units, executor, progress)
    if not results:
        reasons = "".join(f"\n  {cell}: {reason}" for cell, reason in failures.items())
        raise SteelyardError(f"No cell of {name} could be scored:{reasons}")
    notes += [
        warn(f"{key}: {text}") for key, r in results.items() for text in r.details["warnings"]
    ]
    command = None if positions else _command("evaluate", found, options, code)
    result = CausalSubmissionResult(
        benchmark="causal",
        scores={f"{key}/{k}": score for key, r in results.items() for k, score in r.scores.items()},
        details={
            "submission": submission,
            "cells": {key: cell.model_dump() for key, cell in results.items()},
            "failures": failures,
            "warnings": notes,
        },
        provenance=shared_provenance(results.values(), command),
    )
    if options.mib_results is not None:
        write_cell_results(result, options.mib_results)
        if progress:
            note(f"Wrote MIB's result files to {options.mib_results}")
    return result


def _mismatches(valid: Sequence[ValidCell], protocol: str) -> Iterator[str]:
    for item in valid:
        trained = item.cell.manifest.protocol if item.cell.manifest else "upstream"
        if item.coefficients and trained not in (None, protocol):
            yield (
                f"{item.cell.folder} was made for the {trained} protocol, and this is the "
                f"{protocol} one, in which IOI has other logits and another target."
            )


def _pinned_model(cell: SubmittedCell, options: CausalSubmissionOptions) -> Pinned:
    name, wanted = str(cell.model.name), cell.shape
    spec = ModelSpec(name, cell.model.revision, options.device, options.dtype, "causal")
    if not wanted.suits(shape := cell_format.shape_of(empty_model(spec.check()))):
        raise SteelyardError(f"{cell.folder} is for a model with {wanted}; {name} has {shape}.")
    return pin(spec)


def _experiment(
    item: ValidCell, options: CausalSubmissionOptions, positions: Mapping[str, Position]
) -> Experiment:
    cell = item.cell
    experiment = options.part(
        Experiment,
        task=options.task if own_task(options.task) else choose_task(cell.task),
        variable=cell.variable,
        data=_data_for(cell.task, options.data),
        train_data=_data_for(cell.task, options.train_data),
        positions=positions,
    )
    if options.protocol != "upstream":
        return experiment
    if cell.task == "ravel" and not options.sets:
        # MIB's evaluator scores one more set than its baselines do, if the rows have it.
        usual = ExperimentData(experiment, str(cell.model.name)).test.totals
        extended = experiment.replace(sets=[*usual, _EXTRA_RAVEL_SET])
        with suppress(SteelyardError):
            _ = ExperimentData(extended, str(cell.model.name)).test
            return extended
    return experiment.replace(coefficients=item.coefficients)


def _data_for(task: str, data: Data | None) -> Data | None:
    """Pick the task's file or folder, under any of the task's names, if `data` holds one."""
    if not isinstance(data, str | os.PathLike) or data in BUILT_IN_DATA:
        return data
    found = []
    for path in sorted(as_path(data).glob("*")):
        if is_folder(path) or path.suffix.lower() in SUFFIXES:
            with suppress(SteelyardError):
                name = path.name if is_folder(path) else path.stem
                found += [path] if name == task or choose_task(name) == task else []
    if len(found) > 1:
        raise SteelyardError(
            f"{data} has rows for {task} in both {found[0].name} and {found[1].name}."
        )
    return os.fspath(found[0]) if found else data


def _unit(
    name: str,
    item: ValidCell,
    found: ExaminedSubmission,
    policy: CodePolicy,
    pinned: Pinned,
    experiment: Experiment,
    scoring: Mapping[str, Any],
) -> Unit:
    """Make a cell's unit. This reads the data, so a mistake in it shows before weights load."""
    cell, code, own = item.cell, found.code, found.own

    def score() -> Output:
        model = pinned.load()
        task, interventions = experiment.task_for(model.name), []
        with SiteReader(item.paths, code, policy, own) as reader:
            positions = reader.positions(cell, task)
            for entry in cell.entries:
                loaded = reader.load(cell, entry, _custom_positions(task, positions))
                if (at := entry.site.position) in positions:
                    positions[at] = reader.checked_position(cell, loaded, positions[at])
                featurizer = moved(loaded.intervention.featurizer, model.network.device)
                interventions.append(replace(loaded.intervention, featurizer=featurizer))
            placed = experiment.replace(positions={**experiment.positions, **positions})
            result = evaluate(model, placed, interventions, method=cell.method, **scoring)
        if cell.manifest:
            scored = ExperimentData(experiment, model.name).test
            mark_trained_on(result, scored.share_among({*cell.manifest.trained_on.split()}))
        return Output(result.model_dump())

    key = ExperimentData(experiment, pinned.spec.name).key() | {
        "cell": repr(cell),
        "model": pinned.key,
        "baselines": scoring["baselines"],
        "scripts": [*map(str, code.files), policy.trusted],
        "own": own is not None and secrets.token_hex(),  # its code may have been edited
    }
    named = existing(experiment.data, experiment.train_data)
    data = [path for path in named if path not in BUILT_IN_DATA]
    files = [*item.paths.values(), *code.files.values()]
    return Unit(name, key, score, files, [*pinned.spec.folders, *data], pinned.device)
