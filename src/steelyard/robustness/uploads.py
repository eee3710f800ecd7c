"""Responses that are sent to a leaderboard: gathering a run's, and finding what is wrong."""

from collections.abc import Collection, Sequence
from pathlib import Path

from steelyard.core import hosting
from steelyard.core.board import Problem
from steelyard.core.errors import SteelyardError
from steelyard.core.files import is_folder
from steelyard.core.options import ProtocolName
from steelyard.core.runs import RESULT
from steelyard.models.generation import Request, Response, ResponseStore
from steelyard.models.generation.store import latest_store
from steelyard.robustness import lm_eval
from steelyard.robustness.options import PLAN, RescoreOptions
from steelyard.robustness.plan import RunPlan
from steelyard.robustness.rescoring import rescore
from steelyard.robustness.results import RobustnessScores


def gather(source: Path, scratch: Path) -> Path:
    """Give the folder to send for a run, copying in the responses that it keeps elsewhere.

    A shared store also has the model's replies to other questions, which are not copied.
    """
    if source.name in (PLAN, RESULT) and source.with_name(PLAN).is_file():
        source = source.parent
    if not is_folder(source) or len(runs := _runs(source)) != 1:
        return source
    try:
        plan = RunPlan.read(runs[0])
    except SteelyardError:
        return source  # the check will say what is wrong with it
    if not Path(plan.store).is_absolute() and _is_inside(runs[0] / plan.store, source):
        return source
    stored = ResponseStore(runs[0] / plan.store).read(plan.identity)
    if not stored:
        raise SteelyardError(
            f"{runs[0] / PLAN} keeps its responses in {plan.store}, which has none of "
            f"{plan.provenance.model}. Put them back, or run it again."
        )
    copy, plan.store = scratch / "run", "responses"
    with ResponseStore(copy / plan.store).appending(plan.identity) as append:

        def keep(requests: Sequence[Request]) -> list[Response | None]:
            for key in dict.fromkeys(r.key for r in requests if r.key in stored):
                append(key, stored[key])
            return [stored.get(request.key) for request in requests]

        for part in plan.parts:
            plan.outcomes(part, keep)
    for file in list(copy.rglob("*.jsonl")):  # or sending it twice would use two slots
        file.rename(file.with_stem("gathered"))
    plan.write(copy)
    return copy


def rescored(top: Path, protocol: ProtocolName) -> RobustnessScores:
    """Grade an upload in which `run_problems` found nothing."""
    # The seed affects only the intervals, and those of all rows should be drawn alike.
    folder = next(iter(_runs(top)), top)
    return rescore(folder, protocol=protocol, seed=0, progress=False, imports=False)


def run_problems(top: Path, offered: Collection[str]) -> list[Problem]:
    """List all that is wrong with the runs in an upload."""
    runs, problems = _runs(top), []
    if runs[1:]:
        names = ", ".join(str((run / PLAN).relative_to(top)) for run in runs)
        problems.append(Problem(".", "", f"The upload holds {len(runs)} runs: {names}. Send one."))
    for run in runs:
        with hosting.collecting(problems):
            plan, file = RunPlan.read(run), str(run / PLAN)
            problems += unoffered([part.questions.dataset for part in plan.parts], offered)
            if any(part.questions.grader for part in plan.parts):
                fault = "The run has a grader of its own, and this board grades all rows alike."
                problems.append(Problem(file, "", f"{fault} Run it without --grader."))
            # An uploaded plan can name any folder for its responses.
            if not _is_inside(run / plan.store, top):
                fault = "The responses lie outside the run's folder."
                cure = "Give the folder itself to `steelyard submit`, which gathers them."
                problems.append(Problem(file, "", f"{fault} {cure}"))
            elif not any(
                ResponseStore(store).read(plan.identity)
                for store in (run / plan.store, latest_store(run))
            ):
                cure = f"Send the run's whole folder, with {plan.store} in it."
                problems.append(Problem(file, "", f"No responses came with it. {cure}"))
    return problems


def samples_problems(top: Path) -> list[Problem]:
    """Name the first fault in each of lm-eval's samples files."""
    problems: list[Problem] = []
    for file in filter(lm_eval.is_score_task, lm_eval.samples_files(top)):
        with hosting.collecting(problems):
            lm_eval.read_score_tasks(file, RescoreOptions(), progress=False)
    return problems


def unoffered(held: Collection[str], offered: Collection[str]) -> list[Problem]:
    """Give a problem if an upload has none of the offered datasets."""
    fault = f"The responses are to {', '.join(held)}, and this board takes {', '.join(offered)}."
    return [Problem(".", "", fault)] if set(held).isdisjoint(offered) else []


def _runs(top: Path) -> list[Path]:
    return [file.parent for file in sorted(top.rglob(PLAN))]


def _is_inside(path: Path, top: Path) -> bool:
    return path.resolve().is_relative_to(top.resolve())
