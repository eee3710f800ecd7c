"""Run a model through the experiments, or score replies that already exist."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError

from steelyard.core.cluster import remote
from steelyard.core.errors import SteelyardError, count, quote, warn
from steelyard.core.executor import Executor
from steelyard.core.files import check_name, check_outputs, is_folder, write_atomically
from steelyard.core.hashing import digest
from steelyard.core.options import DECLARED, accepts
from steelyard.core.progress import note
from steelyard.core.result import Provenance, Result
from steelyard.core.runs import RESULT, RunFolder, check_run_outputs
from steelyard.core.table_formats import DataFrameLike
from steelyard.core.tables import Table, TableSource, table_name
from steelyard.humanlike.coding.inputs import OTHER
from steelyard.humanlike.columns import FORMAT_COLUMN
from steelyard.humanlike.data import (
    StimulusSet,
    built_in,
    experiment_names,
    load_data,
    load_stimuli,
    source_name,
)
from steelyard.humanlike.measures import Measured, Respondent
from steelyard.humanlike.options import (
    ASKING,
    OUTDATED,
    REPLIES,
    TRANSCRIPTS,
    HumanlikeOptions,
    HumanlikeScoreOptions,
)
from steelyard.humanlike.replies import (
    ReplyReader,
    merge_priming,
    read_replies,
    set_aside,
    tally,
    write_replies,
)
from steelyard.humanlike.results import (
    BENCHMARK,
    OVERALL,
    HumanlikeScores,
    ImportedHumanlikeScores,
    check_exportable,
    is_results_file,
    read_upstream,
    write_upstream,
)
from steelyard.humanlike.scoring import score_tallies
from steelyard.humanlike.transcribing import (
    as_replies,
    is_export,
    is_run,
    unfinished,
    write_transcripts,
)
from steelyard.humanlike.trials import (
    SECOND_COMPLETION,
    NameSpellings,
    Trial,
    experiment_order,
    text_of,
)
from steelyard.models.generation import Failure, describe
from steelyard.models.generation.asking import Asker
from steelyard.models.generation.backend import ModelLike
from steelyard.models.generation.running import backend_from, thinking_notes
from steelyard.models.generation.spending import RunStoppedError
from steelyard.models.generation.store import RunStores
from steelyard.models.options import run_title


@accepts(HumanlikeOptions)
def run(
    model: ModelLike = DECLARED,
    data: TableSource = DECLARED,
    *,
    options: HumanlikeOptions,
    executor: Executor | None = None,
    progress: bool = True,
) -> HumanlikeScores:
    """Put a model through the experiments, and score it against people where there are any.

    Responses are stored as they arrive, so calling this again resumes a run that was stopped.

    Args:
        model: a hub id, a folder, a loaded model, or a back end of `steelyard.models.generation`.
        data: `official`, `open`, `starter`, or your own stimuli as a file or a DataFrame.
        executor: where a local model runs, in place of `cluster`.
    """
    kept = [REPLIES, TRANSCRIPTS]
    check_run_outputs(options.out, [options.upstream_json], [data, options.human], kept)
    stimuli = load_data(options)
    if options.upstream_json:
        names = [OVERALL, *(trial.cell.experiment for trial in stimuli.trials)]
        check_exportable(options.upstream_json, stimuli.name, names if stimuli.people else [])
    with remote(executor, options.cluster) as workers:
        backend = backend_from(options, workers)
        respondent = Respondent(backend, stimuli.trials, options, progress)
        description, label = backend.describe(), f"{BENCHMARK}-{options.measure}"
        title = run_title(description.model, description.settings)
        folder = RunFolder.choose(options.out, label, title, stimuli.name)
        earlier = folder.saved_run(BENCHMARK)
        folder.claim(title, run_title(earlier.model, earlier.settings) if earlier else None)
        check_outputs([folder.path / name for name in (*kept, RESULT)], _input_files(options))
        if progress:
            note(f"Keeping this run in {folder.path}. If it stops, the same command resumes it.")
        renews = description.is_endpoint
        stores = RunStores(folder.path, options.responses, renews=renews, reuse=options.reuse)
        results = [folder.result_file, folder.copy]
        asker = Asker(backend, options, respondent.thinking_tokens, results, progress=progress)

        def ask_model() -> Measured:
            return respondent.measure(stores.path, asker)  # `fill` may move `path` to a fresh store

        if earlier:  # a gate must not take one checkpoint's scores for the next one's
            write_atomically(folder.path / OUTDATED, "A later run here has not finished.\n")
        try:
            measured = stores.fill(ask_model, respondent.confirm, progress=progress)
        except RunStoppedError:
            # The replies so far can then be looked at, and no earlier ones pass for them.
            set_aside(folder.path / REPLIES)
            _transcribe(respondent.so_far(stores.path or ""), respondent, stimuli, folder.path)
            raise
    with stores.marking_finished(outcome for _, outcome in measured.outcomes):
        result = _score_run(measured, respondent, stimuli, folder.path)
        if respondent.sample_requests:
            result.details["usage"] = asker.usage(respondent.requests)
        folder.save(result, progress=progress)
        (folder.path / OUTDATED).unlink(missing_ok=True)
    if options.upstream_json:
        write_upstream(result, options.upstream_json)
    return result


@accepts(HumanlikeScoreOptions)
def score(
    file: TableSource, human: TableSource | None = DECLARED, *, options: HumanlikeScoreOptions
) -> HumanlikeScores | ImportedHumanlikeScores:
    """Score a model's replies, codes, counts or probabilities against people's. No model is run.

    `file` is a table, a run's folder, or one of upstream's results files, which is only read.
    Each table may be a DataFrame.
    """
    is_frame, path = isinstance(file, DataFrameLike), table_name(file)
    check_name(options.upstream_json, "JSON")
    check_outputs([options.upstream_json], [path, path / REPLIES, *_input_files(options)])
    result: HumanlikeScores | ImportedHumanlikeScores
    if not is_frame and is_results_file(path):
        if human is not None or options.data is not None:
            raise SteelyardError(f"{file} holds scores and no replies. Give it alone to read it.")
        result = read_upstream(path)
    elif not is_frame and is_run(path) and not (path / REPLIES).exists():
        raise SteelyardError(f"The run in {file} has not finished. The same command resumes it.")
    else:
        source = file if is_frame else path / REPLIES if is_folder(path) else path
        words = None if is_frame else [BENCHMARK, "score", source_name(file)]
        result = _score_table(source, words, options)
    if options.upstream_json:
        write_upstream(result, options.upstream_json)
    return result


def _transcribe(
    measured: Measured, respondent: Respondent, stimuli: StimulusSet, folder: Path
) -> None:
    of_run = {"model": respondent.backend.describe().model, "data": stimuli.name}
    scales = stimuli.scales(respondent.options.protocol)
    write_transcripts(folder / TRANSCRIPTS, measured, respondent.chat, of_run, scales)


def _score_run(
    measured: Measured, respondent: Respondent, stimuli: StimulusSet, folder: Path
) -> HumanlikeScores:
    """Write the tables of replies, and score them."""
    (replies, asked), options = measured, respondent.options
    outcomes = [outcome for _, outcome in asked]
    model = describe(respondent.backend, outcomes)
    notes = list(model.notes)
    if failures := [outcome for outcome in outcomes if isinstance(outcome, Failure)]:
        commonest = Counter(failure.message for failure in failures).most_common(1)[0][0]
        if not replies:
            raise SteelyardError(f"No request to {model.model} got a reply. {commonest}")
        notes.append(
            f"{len(failures):,} requests got no reply and are not counted; running again asks "
            f"them again. {commonest}"
        )
    replies.sort(key=lambda reply: experiment_order((reply.trial or reply).cell.experiment))
    scales = stimuli.scales(options.protocol)
    write_replies(folder / REPLIES, replies, model.model, stimuli.name, scales)
    _transcribe(measured, respondent, stimuli, folder)

    undecided = {
        id(one.response)
        for one in replies
        if one.code == OTHER and one.response and one.response.is_cut_off
    }
    ended = [
        (trial.cell.id, isinstance(one, Failure) or one.is_unanswered, id(one) in undecided)
        for trial, one in asked
    ]
    ran_out = thinking_notes(outcomes, respondent.thinking_tokens)
    if ran_out and all(is_lost for _, is_lost, _ in ended) and options.protocol != "upstream":
        raise SteelyardError(f"{model.model} gave no answer to score. {ran_out[0]}")
    tallies = tally(model.model, merge_priming(replies, model.model, options.protocol)[0])
    tallies.notes += [*notes, *ran_out]
    names = experiment_names(options.experiments)
    provenance = Provenance.of(
        [BENCHMARK, "run"] if model.reloadable and not _frames(options) else None,
        options,
        **model.facts() | _frames(options) | {"data": stimuli.name},
        experiments=names and ",".join(names),
        samples=options.samples if respondent.sample_requests else None,
        max_tokens=respondent.max_tokens,
        thinking_tokens=respondent.thinking_tokens,
        overall=options.averaged_over,
        settings={"chat_template": model.chat_template, **model.settings},
    )
    result = score_tallies(tallies, stimuli, options, provenance)
    result.details.update(cast(Any, unfinished(ended)))
    result.details["prompts"] = _prompt_hashes(stimuli.trials)
    if unavailable := sum(failure.kind == "unavailable" for failure in failures):
        result.details["unavailable"] = unavailable
    return result


def _prompt_hashes(trials: Sequence[Trial]) -> dict[str, str]:
    """Hash each cell's messages as a chat model gets them, so that any two models agree."""
    messages = defaultdict(list)
    for trial in trials:
        messages[trial.cell.id].append(trial.messages(chat=True))
    return {cell: digest(asked, 8) for cell, asked in messages.items()}


def _score_table(
    source: TableSource, words: Sequence[str] | None, options: HumanlikeScoreOptions
) -> HumanlikeScores:
    table, path = read_replies(source), table_name(source)
    table, of_run = as_replies(table, path) if is_export(table) else (table, None)
    is_from_run = bool(text_of(table.rows[0], FORMAT_COLUMN))
    stimuli, human = _stimuli_of(table, _only(table, "Data") if is_from_run else "", options)
    reader = ReplyReader(stimuli.trials, options.protocol)
    if human is not None:
        stimuli = stimuli.with_people(human, reader)
    if stimuli.people:
        reader.know(stimuli.people)
    tallies = reader.read(str(path), table, recode=options.recode)
    ran = _run_beside(path, _only(table, "Model")) if is_from_run and of_run is None else None
    if ran and isinstance(limit := ran.provenance.settings.get("limit"), int):
        # The items past a run's limit were never asked, so they are not missing.
        asked = stimuli.select(None, limit)
        if asked.people and tallies.cells.keys() <= {trial.cell for trial in asked.trials}:
            stimuli = asked
    provenance = Provenance.of(
        None if _frames(options) else words,
        options,
        model=_only(table, "Model") or str(path),
        **_frames(options),
        overall=options.averaged_over,
        settings={"recode": True} if options.recode else {},
    )
    result = score_tallies(tallies, stimuli, options, provenance)
    if of_run is not None:
        _add_details(result, of_run)
    elif ran:
        _add_from_run(result, ran, path.with_name(RESULT))
    return result


def _stimuli_of(
    table: Table, written: str, options: HumanlikeScoreOptions
) -> tuple[StimulusSet, TableSource | None]:
    """Load the stimuli that a table answers, and name the people to use in place of their own.

    `written` is the data that the table itself names, if a run wrote it.
    """
    data, human = options.data, options.human
    if written and built_in(data) not in (None, written):
        raise SteelyardError(f"These replies are to the stimuli of {written}, not of {data}.")
    if data is None:
        data = built_in(written) or ("open" if built_in(human) == "open" else None)
    if written and data is None and human is None:
        raise SteelyardError(
            f"These replies are to the stimuli of {quote(written, 200)}. Name that table with "
            "--data, and people's replies to it, if there are any, with --human."
        )
    if data is None:
        return StimulusSet(written or "your table"), "official" if human is None else human
    experiments = None
    if built_in(data) and written:  # so that a part of a run needs only that part's files
        cells = map(NameSpellings().cell_of, table.rows)
        experiments = sorted({cell.experiment for cell in cells} - {SECOND_COMPLETION})
    return load_stimuli(data, experiments, options.protocol), human


def _run_beside(table: Path, model: str) -> Result | None:
    """Load the Result of the run that wrote a model's table, if it is still there."""
    if table.name != REPLIES or not (file := table.with_name(RESULT)).is_file():
        return None
    return ran if (ran := Result.load(file)).provenance.model == model else None


def _add_from_run(result: HumanlikeScores, ran: Result, file: Path) -> None:
    """Copy from a run's Result what its table lacks: failed requests, tokens and settings."""
    _add_details(result, {"unfinished": {}} | ran.details)
    result.provenance.settings["run"] = {name: ran.provenance.settings.get(name) for name in ASKING}
    try:
        ignored = ran.provenance.settings.get("ignored", {})
        if ignored := TypeAdapter(dict[str, int]).validate_python(ignored):
            result.provenance.settings["ignored"] = ignored
    except ValidationError as error:
        raise SteelyardError(f"{file} is not as its run wrote it. Move it away.") from error


def _add_details(result: HumanlikeScores, of_run: dict[str, Any]) -> None:
    copied = [name for name in ("unfinished", "cut_off", "prompts", "usage") if name in of_run]
    result.details.update(cast(Any, {name: of_run[name] for name in copied}))
    if lost := of_run.get("unavailable"):
        partial = f"These scores are partial: {count(lost, 'request')} of the run got no response."
        result.details["warnings"].append(warn(partial))


def _only(table: Table, column: str) -> str:
    values = sorted({text_of(row, column) for row in table.rows} - {""})
    if len(values) > 1:
        raise SteelyardError(
            f"The column {column!r} holds both {quote(values[0])} and {quote(values[1])}. "
            "Score one at a time."
        )
    return values[0] if values else ""


def _frames(options: HumanlikeOptions | HumanlikeScoreOptions) -> dict[str, Any]:
    """Name the options that are DataFrames, which no command can give."""
    return {name: source_name(given) for name, given in options if isinstance(given, DataFrameLike)}


def _input_files(options: HumanlikeOptions | HumanlikeScoreOptions) -> list[Path]:
    return [table_name(given) for given in (options.data, options.human) if given is not None]
