"""One cell as a unit of work: its experiment, what its scores depend on, and the scoring."""

import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from steelyard.causal.evaluation import evaluate, mark_trained_on
from steelyard.causal.experiment import Data, Experiment
from steelyard.causal.featurizers.featurizer import moved
from steelyard.causal.inputs import Inputs
from steelyard.causal.pairs import load_pairs
from steelyard.causal.sandbox.policy import CodePolicy
from steelyard.causal.submissions.cells import Cell
from steelyard.causal.submissions.code import Code
from steelyard.causal.submissions.manifest import Shape
from steelyard.causal.submissions.reading import Reader, may_join
from steelyard.causal.submissions.verification import Verified
from steelyard.causal.tasks.registry import choose_task
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.defaults import BUILT_IN_DATA
from steelyard.core.errors import SteelyardError
from steelyard.core.files import as_path, existing, is_folder
from steelyard.core.tables import SUFFIXES
from steelyard.core.units import Output, Unit
from steelyard.models.identity import Pinned, pin
from steelyard.models.loading import ModelSpec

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
                replace(own, featurizer=moved(own.featurizer, model.decoder.device))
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
