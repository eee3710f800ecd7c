"""Scoring replies that already exist, which needs no model."""

import os
from dataclasses import replace
from pathlib import Path

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, as_path
from steelyard.core.options import accepts
from steelyard.core.result import Provenance, Result, __version__
from steelyard.core.runs import RESULT
from steelyard.models.generation import (
    ResponseStore,
)
from steelyard.models.generation.store import latest_store
from steelyard.robustness.lm_eval import score_lm_eval
from steelyard.robustness.marks import Responses
from steelyard.robustness.options import (
    PLAN,
    RescoreOptions,
)
from steelyard.robustness.plan import Outcomes, RunPlan
from steelyard.robustness.results import (
    RobustnessScores,
)


@accepts(RescoreOptions)
def rescore(folder: StrPath, *, options: RescoreOptions, progress: bool = True) -> RobustnessScores:
    """Score the responses that `run` or lm-eval stored, under both protocols.

    Args:
        folder: a run's folder, a Result that `run` saved, or any folder above lm-eval's samples
            files of one model.
    """
    path = as_path(folder)
    if not os.fspath(folder) or not os.path.lexists(path):
        raise SteelyardError(f"There is no folder {os.fspath(folder)!r}.")
    if path.is_file() and path.suffix.lower() == ".json":
        path = _folder_behind(path)
    if (path / PLAN).is_file():
        result = _rescore_run(path, options, progress)
    else:
        result = score_lm_eval(path, options.protocol, options.seed or 0, progress)
    used = options.replace(seed=result.provenance.seed)
    result.provenance.command = used.command(["robustness", "rescore", os.fspath(folder)])
    return result


def read_responses(folder: StrPath, options: RescoreOptions) -> tuple[Provenance, list[Responses]]:
    """Read the replies that `rescore` would grade, by dataset, and say where they came from."""
    plan, outcomes = _replay(as_path(folder), options)
    return plan.provenance, [p.responses(o) for p, o in zip(plan.parts, outcomes, strict=True)]


def _folder_behind(file: Path) -> Path:
    """Find the folder of the run, ours or lm-eval's, that wrote a JSON file."""
    is_in_a_run = file.name in (PLAN, RESULT) and file.with_name(PLAN).is_file()
    if is_in_a_run or file.name.startswith("results_"):
        return file.parent
    named = Result.load(file).details.get("folder")
    if not isinstance(named, str) or not Path(named, PLAN).is_file():
        raise SteelyardError(f"{file} holds no responses. Name the folder of its run.")
    return Path(named)


def _rescore_run(folder: Path, options: RescoreOptions, progress: bool) -> RobustnessScores:
    plan, outcomes = _replay(folder, options)
    return plan.score(outcomes, folder, progress)


def _replay(folder: Path, options: RescoreOptions) -> tuple[RunPlan, list[Outcomes]]:
    """Read a run's plan, and look up the response to each of its requests."""
    plan = RunPlan.read(folder)
    stored, source = ResponseStore(folder / plan.store).read(plan.identity), plan.provenance
    if not stored and not Path(plan.store).is_absolute():
        # The endpoint was about to be asked afresh, but no response arrived.
        stored = ResponseStore(latest_store(folder)).read(plan.identity)
    if not stored:
        raise SteelyardError(f"{folder / plan.store} has no responses of {source.model}.")
    source.protocol, source.versions["steelyard"] = options.protocol, __version__
    if options.seed is not None:
        source.seed = options.seed
    if options.protocol == "upstream":
        plan.decoding = replace(plan.decoding, thinking_tokens=None)
    outcomes = [
        plan.outcomes(part, lambda requests: [stored.get(request.key) for request in requests])
        for part in plan.parts
    ]
    return plan, outcomes
