"""Scoring replies that already exist, which needs no model.

They may be in a run's folder, in a table, or in the logs of Inspect or lm-eval.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from steelyard.core.errors import IncomparableError, SteelyardError, quote, warn
from steelyard.core.files import as_path, is_folder
from steelyard.core.options import accepts
from steelyard.core.result import Provenance, Result, __version__
from steelyard.core.runs import RESULT
from steelyard.core.table_formats import DataFrameLike
from steelyard.core.tables import TableSource, table_name
from steelyard.models.generation import Outcome, Response, ResponseStore
from steelyard.models.generation.store import latest_store
from steelyard.robustness import lm_eval
from steelyard.robustness.graders import grader_name, load_grader, with_grader
from steelyard.robustness.inspect_logs import inspect_log
from steelyard.robustness.logs import join_logs
from steelyard.robustness.marks import Responses
from steelyard.robustness.options import PLAN, RescoreOptions
from steelyard.robustness.plan import Outcomes, RunPlan, own_conditions
from steelyard.robustness.recorded import Source, one_model
from steelyard.robustness.reply_table import read_reply_table
from steelyard.robustness.results import MISSING, RIGHT, RobustnessScores
from steelyard.robustness.scoring import sampling_remarks, score_responses

# A log's scorer may be too lenient with a few replies. If it accepts more than this many that we
# do not, and more than this share, then it is more likely that we cannot read the task's answers.
_FEW_REPLIES, _FEW_SHARE = 4, 0.1
_HEAD_BYTES = 2**20


@accepts(RescoreOptions)
def rescore(
    folder: TableSource, *, options: RescoreOptions, progress: bool = True, imports: bool = True
) -> RobustnessScores:
    """Score replies that are already stored.

    Args:
        folder: a run's folder, or a Result that `run` saved; a table of replies, as a file or a
            DataFrame; a log of Inspect or lm-eval, or any folder above one model's logs.
        imports: if false, take only a run's folder or lm-eval's samples of SCORE's own tasks, as a
            leaderboard does.
    """
    source = located(folder)
    if isinstance(source, Path) and (source / PLAN).is_file():
        plan, stored = _stored(source, options)
        usage = plan.usage(stored)
        result = plan.score(_replay(plan, stored), source, progress)
        result.details["usage"] = usage
    else:
        result = _score(_read(source, options, progress, imports), options, progress)
    if not isinstance(folder, DataFrameLike):
        used = options.replace(seed=result.provenance.seed)
        result.provenance.command = used.command(["robustness", "rescore", os.fspath(folder)])
    return result


def read_responses(
    folder: TableSource, options: RescoreOptions, *, progress: bool = False
) -> tuple[Provenance, list[Responses]]:
    """Read the replies that `rescore` would grade, by dataset, and say where they came from."""
    source = located(folder)
    if not (isinstance(source, Path) and (source / PLAN).is_file()):
        read = _read(source, options, progress, imports=True)
        for remark in (*read.notes, *(f"{gap}." for gap in read.gaps)):
            warn(remark)
        return read.provenance, read.per_dataset
    plan, stored = _stored(source, options)
    found = [part.responses(o) for part, o in zip(plan.parts, _replay(plan, stored), strict=True)]
    if plan.description.is_endpoint:
        found = [responses.as_sampled(options.protocol) for responses in found]
    return plan.provenance, found


def is_saved_result(path: Path) -> bool:
    """Tell a Result that was saved from a table or a log, which may be JSON too."""
    return bool(re.match(r'"(format"\s*:\s*\d|benchmark"[^,]*,\s*"details")', _json_object(path)))


def _head(file: Path) -> str:
    """Give the ASCII at the start of a file in any encoding. A pipe is left unread."""
    try:
        if not file.is_file():
            return ""
        with file.open("rb") as opened:
            return opened.read(_HEAD_BYTES).replace(b"\0", b"").decode("ascii", "ignore").lstrip()
    except OSError:
        return ""  # the reader that gets the file will say why


def _json_object(file: Path) -> str:
    """Give the start of a file from its first key on, if it is one JSON object and not lines."""
    head = _head(file)
    return head[1:].lstrip() if head[:1] == "{" and not re.search(r"\}\s*\n\{", head) else ""


def located(source: TableSource) -> Path | DataFrameLike:
    """Check that the source exists. A run's JSON file, ours or lm-eval's, stands for its folder."""
    if isinstance(source, DataFrameLike):
        return source
    path = table_name(source)
    if not os.fspath(source) or not os.path.lexists(path):
        raise SteelyardError(f"There is no folder or file {os.fspath(source)!r}.")
    is_in_a_run = path.name in (PLAN, RESULT) and path.with_name(PLAN).is_file()
    if is_in_a_run or (path.name.startswith("results_") and '"results"' in _json_object(path)):
        return path.parent
    if not is_saved_result(path):
        return path
    named = Result.load(path).details.get("folder")
    if not isinstance(named, str) or not Path(named, PLAN).is_file():
        raise SteelyardError(f"{path} holds no responses. Name the folder of its run.")
    return as_path(named)


# A run of ours


def _stored(folder: Path, options: RescoreOptions) -> tuple[RunPlan, Mapping[str, Response]]:
    """Read a run's plan, with the user's options in it, and its responses."""
    grader, plan = load_grader(options.grader), RunPlan.read(folder)
    stored, source = ResponseStore(folder / plan.store).read(plan.identity), plan.provenance
    one_model([source.model], options.model, folder)
    if not stored and not Path(plan.store).is_absolute():
        # The endpoint was about to be asked afresh, but no response arrived.
        stored = ResponseStore(latest_store(folder)).read(plan.identity)
    if not stored:
        raise IncomparableError(f"{folder / plan.store} has no responses of {source.model}.")
    source.protocol, source.versions["steelyard"] = options.protocol, __version__
    if options.seed is not None:
        source.seed = options.seed
    if grader is not None:
        plan.parts = [replace(p, questions=with_grader(p.questions, grader)) for p in plan.parts]
        former = own_conditions(source.settings)
        source.settings["grader"] = grader_name(part.questions for part in plan.parts)
        kept = [departure for departure in plan.departures if departure not in former]
        plan.departures = [*kept, *own_conditions(source.settings)]
    return plan, stored


def _replay(plan: RunPlan, stored: Mapping[str, Response]) -> list[Outcomes]:
    """Look up the response to each of a plan's requests, or else why it failed."""
    known: dict[str, Outcome] = {**plan.failures, **stored}
    if plan.provenance.protocol == "upstream":
        plan.decoding = replace(plan.decoding, thinking_tokens=None)
    return [
        plan.outcomes(part, lambda requests: [known.get(request.key) for request in requests])
        for part in plan.parts
    ]


# Tables and logs


def _read(
    where: Path | DataFrameLike, options: RescoreOptions, progress: bool, imports: bool
) -> Source:
    """Read a table or logs, and set the user's options on what was read."""
    options = options.replace(grader=(grader := load_grader(options.grader)))
    source = _by_kind(where, options, progress, imports)
    provenance, found = source.provenance, source.per_dataset
    found = [replace(one, questions=with_grader(one.questions, grader)) for one in found]
    provenance.protocol = options.protocol
    provenance.seed = (provenance.seed or 0) if options.seed is None else options.seed
    if provenance.settings.get("imported"):
        provenance.settings["grader"] = grader_name(one.questions for one in found)
    if not source.is_of_score:
        if options.protocol == "upstream":
            raise SteelyardError(
                "The upstream protocol reads only the replies that SCORE's own prompts ask for, so "
                f"it cannot score {table_name(where)}."
            )
        source.notes += sampling_remarks(found)
        found = [one.as_sampled(options.protocol) for one in found]
    return replace(source, per_dataset=found)


def _by_kind(
    where: Path | DataFrameLike, options: RescoreOptions, progress: bool, imports: bool
) -> Source:
    if isinstance(where, DataFrameLike):
        return read_reply_table(where, options, progress)
    samples = lm_eval.samples_files(where)
    if any(map(lm_eval.is_score_task, samples)):
        return lm_eval.read_score_tasks(where, options, progress)
    has_results = is_folder(where) and any(where.rglob("results_*.json"))
    hint = " lm-eval writes its samples only with --log_samples." * (has_results and not samples)
    if not imports:
        raise SteelyardError(
            f"{where} holds neither a run of `steelyard robustness run` nor lm-eval's samples "
            f"files of a SCORE task.{hint}"
        )
    files = (
        sorted([*where.rglob("*.eval"), *where.rglob("*.json")]) if is_folder(where) else [where]
    )
    has_grader = options.grader is not None
    theirs = [inspect_log(file, has_grader=has_grader) for file in files if _is_inspect_log(file)]
    others = lm_eval.ordinary_logs(list(filter(_is_lm_eval_log, samples)), has_grader=has_grader)
    if theirs and others:
        raise SteelyardError(f"{where} holds logs of both Inspect and lm-eval. Name those of one.")
    if theirs or others:
        return join_logs(theirs or others, where, options, progress)
    if is_folder(where):
        raise SteelyardError(
            f"{where} holds neither a run of `steelyard robustness run` nor logs of Inspect or "
            f"lm-eval.{hint or ' For a table of replies, name its file.'}"
        )
    return read_reply_table(where, options, progress)


def _is_inspect_log(file: Path) -> bool:
    # Only at the top level: the list that `inspect eval-set` leaves holds the logs' headers too.
    is_json_log = re.match(r'[^{]*"eval"\s*:\s*\{', _json_object(file))
    return file.suffix.lower() == ".eval" or bool(is_json_log)


def _is_lm_eval_log(file: Path) -> bool:
    return bool(re.match(r'\{"doc_id": \d+, "doc": \{', _head(file)))


def _score(source: Source, options: RescoreOptions, progress: bool) -> RobustnessScores:
    origin = source.provenance.settings.get("imported")
    kind = "a table" if origin == "table" else f"the logs of {origin}"
    source.notes += [
        f"{responses.questions.design.title}: each question was asked in only one way, so there "
        "is accuracy and no consistency."
        for responses in source.per_dataset
        if origin and len(responses.variants) == len(responses.columns)
    ]
    result = score_responses(
        source.per_dataset,
        source.provenance,
        departures=[f"replies from {kind}"] if origin else [],
        notes=source.notes,
        progress=progress,
    )
    if source.gaps:
        result.details["gaps"] += source.gaps
        result.details["partial"] = True
    _check_verdicts(result, source, has_grader=options.grader is not None)
    return result


def _check_verdicts(result: RobustnessScores, source: Source, *, has_grader: bool) -> None:
    """Say where our verdicts differ from the log's own, and refuse if we seem unable to grade."""
    for name, dataset in result.details["datasets"].items():
        pairs = [
            (question, grade == RIGHT, theirs)
            for task, marks in dataset["items"]["corrected"].items()
            for question, grades in zip(dataset["items"]["id"], marks["grades"], strict=True)
            for variant, grade in zip(marks["variants"], grades, strict=True)
            if (theirs := source.verdicts.get((name, question, task, variant))) is not None
            and grade != MISSING
        ]
        lost = [question for question, ours, theirs in pairs if theirs and not ours]
        won = [question for question, ours, theirs in pairs if ours and not theirs]
        program = source.provenance.settings.get("imported")
        if not has_grader and len(lost) > max(_FEW_REPLIES, _FEW_SHARE * len(pairs)):
            raise SteelyardError(
                f"{program} takes {len(lost):,} of {len(pairs):,} replies for right in which "
                f"Steelyard does not find the right answer, first in question {quote(lost[0])}. So "
                "there is no score. `steelyard view` shows the replies. Then say how to read them "
                "with --grader: choice, math, text, a regular expression or file.py:name."
            )
        differences = [
            f"{len(found):,} {what} (first in question {quote(found[0])})"
            for found, what in ((won, "of the others right"), (lost, "of those not right"))
            if found
        ]
        if differences:
            n_right = sum(theirs for *_, theirs in pairs)
            remark = (
                f"{program} itself marks {n_right:,} of {len(pairs):,} replies right. Steelyard "
                f"reads answers in its own way, and marks {' and '.join(differences)}."
            )
            result.details["warnings"].append(warn(remark))
