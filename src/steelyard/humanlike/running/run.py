"""From a model and a source of stimuli to a Result."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from steelyard.core.errors import SteelyardError, choose, require_at_least
from steelyard.core.files import StrPath, as_path, check_outputs, make_folder
from steelyard.core.result import Provenance, Result
from steelyard.humanlike.cells import experiment_order
from steelyard.humanlike.comparing import RESULT
from steelyard.humanlike.replies import Reader
from steelyard.humanlike.rescoring import REPLIES, command
from steelyard.humanlike.running import exact, sampled
from steelyard.humanlike.running.asking import Answer, Asking, failure_notes, unfinished_shares
from steelyard.humanlike.running.table import tally_answers, write_replies
from steelyard.humanlike.scoring.result import Rules, build_result
from steelyard.humanlike.sources import loading
from steelyard.humanlike.sources.source import Source
from steelyard.humanlike.trials import Trial
from steelyard.models.generation import (
    Description,
    Outcome,
    Request,
    ResponseStore,
    as_backend,
    describe,
)
from steelyard.models.generation.backend import ModelLike
from steelyard.models.generation.running import confirm_server, room_for_thinking, thinking_notes
from steelyard.models.generation.store import RunStores

if TYPE_CHECKING:
    from steelyard.models.generation import LocalModel

MEASURES = ("sampled", "exact")
MAX_TOKENS = 100
MAX_REPLIES = 900_000
"""So that the table of replies can be read again."""


def run(
    model: ModelLike,
    data: StrPath = "official",
    *,
    human: StrPath | None = None,
    out: StrPath | None = None,
    experiments: str | Sequence[str] | None = None,
    limit: int | None = None,
    measure: str = "sampled",
    samples: int = 100,
    temperature: float = 1.0,
    top_p: float = 1.0,
    max_tokens: int | None = None,
    thinking_tokens: int | None = None,
    whole_replies: bool = False,
    responses: StrPath | None = None,
    reuse: bool = False,
    other: str = "keep",
    overall: str | None = None,
    protocol: str = "corrected",
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Put a model through the experiments, and score it against people where there are any.

    Args:
        model: a hub id, a folder, a loaded model, or any back end of `steelyard.models.generation`.
        data: `official`, `open`, `starter`, a table of stimuli, or a folder of the official files.
        human: a table of people's replies, in place of those that come with `data`.
        out: a folder for the replies and the Result. A run into the same folder resumes.
        limit: the number of items of each experiment, each in all of its conditions.
        measure: `sampled`, or `exact` wherever the answer is closed or a pronoun.
        max_tokens: of a whole reply. By default 100 of its answer, with room for thinking.
        thinking_tokens: that room, which may also be given beside `max_tokens`.
        whole_replies: go on sampling a reply after its code is decided.
        responses: where responses are stored, if not in `out`.
        reuse: keep an endpoint's responses from a finished run, which is otherwise asked afresh.
        other, overall: as for `score`.
    """
    rules, measure = Rules.of(other, overall, protocol, seed), choose("measure", measure, MEASURES)
    require_at_least("number of samples", samples, 1)
    require_at_least("limit", limit, 1)
    if not temperature > 0:
        raise SteelyardError(
            f"A distribution of replies needs a temperature above 0, not {temperature}."
        )
    room = room_for_thinking(max_tokens, thinking_tokens, rules.protocol)
    max_tokens = MAX_TOKENS if max_tokens is None else max_tokens
    names = loading.experiment_names(experiments)
    source = _source(data, human, names, limit, rules)
    backend = as_backend(model)
    if measure == "exact" and not hasattr(backend, "continuations"):
        raise SteelyardError("Exact probabilities need a local model. Use --measure sampled.")
    computed = [trial for trial in source.trials if measure == "exact" and trial.kind != "free"]
    drawn = [trial for trial in source.trials if measure != "exact" or trial.kind == "free"]
    if len({trial.cell for trial in drawn}) * samples > MAX_REPLIES:
        raise SteelyardError(f"That is more than the limit of {MAX_REPLIES:,} replies in one run.")

    folder = None if out is None else as_path(out)
    if folder is not None:
        make_folder(folder)
        check_outputs([folder / REPLIES, folder / RESULT], filter(None, [data, human]))
    about = backend.describe()
    stores = RunStores(folder, responses, renews=about.is_endpoint, reuse=reuse)
    chat = about.chat_template is not False
    asking = Asking(backend, None, chat, temperature, top_p, max_tokens, progress, room)
    # Upstream's coder reads a whole reply.
    whole = whole_replies or rules.protocol == "upstream"
    planned = sampled.plan(drawn, asking, samples=samples, seed=seed, whole=whole)
    answers, asked = stores.fill(
        lambda: _ask(computed, planned, asking, stores, rules),
        lambda store: confirm_server(backend, planned[0][1], store),
        progress=progress,
    )
    outcomes = [outcome for _, outcome in asked]
    description = describe(backend, outcomes)
    settings = {
        "human": human and os.fspath(human),
        "experiments": names and ",".join(names),
        "limit": limit,
        "measure": measure,
        "samples": samples if planned else None,
        "temperature": temperature,
        "top_p": top_p,
        "max_tokens": max_tokens,
        "thinking_tokens": room,
        "whole_replies": whole_replies,
    }
    with stores.scoring(outcomes):
        notes = failure_notes(outcomes, description.model, answered=bool(answers))
        if folder is not None:
            write_replies(folder / REPLIES, answers, description.model, source.name)
        unfinished, ran_out = unfinished_shares(asked), thinking_notes(outcomes, room)
        is_all_lost = all(unfinished.get(trial.cell.id) == 1 for trial, _ in asked)
        if ran_out and is_all_lost and rules.protocol != "upstream":
            raise SteelyardError(f"{description.model} gave no answer to score. {ran_out[0]}")
        tallies = tally_answers(answers, description.model, rules.protocol)
        tallies.notes += [*description.notes, *notes, *ran_out]
        provenance = _provenance(description, source, settings, rules)
        result = build_result(tallies, source, rules, provenance)
        result.details["unfinished"] = unfinished
        if folder is not None:
            result.save(folder / RESULT)
    return result


def _ask(
    computed: Sequence[Trial],
    planned: Sequence[tuple[Trial, Request]],
    asking: Asking,
    stores: RunStores,
    rules: Rules,
) -> tuple[list[Answer], list[tuple[Trial, Outcome]]]:
    """The rows of the table, and the outcome of each request with its trial."""
    asking = replace(asking, store=ResponseStore(stores.path) if stores.path else None)
    answers: list[Answer] = []
    outcomes: list[Outcome] = []
    if computed:
        answers, outcomes = exact.measure(computed, asking, cast("LocalModel", asking.backend))
    if planned:
        more, further = sampled.sample(planned, asking, rules.protocol)
        answers, outcomes = answers + more, outcomes + further
    answers.sort(key=lambda answer: experiment_order(answer.trial.cell.experiment))
    trials = [*computed, *(trial for trial, _ in planned)]
    return answers, list(zip(trials, outcomes, strict=True))


def _source(
    data: StrPath, human: StrPath | None, names: list[str] | None, limit: int | None, rules: Rules
) -> Source:
    source = loading.load_stimuli(data, names, rules.protocol)
    if human is not None:
        reader = Reader(source.trials, rules.protocol)
        source = loading.with_people(source, human, reader, rules.protocol)
    present = list(dict.fromkeys(trial.cell.experiment for trial in source.trials))
    source = source.select(names and [choose("experiment", n, present) for n in names], limit)
    if not source.trials:
        raise SteelyardError(f"{source.name} holds no stimulus.")
    if source.people and source.people.cells.keys().isdisjoint(t.cell for t in source.trials):
        raise SteelyardError(
            f"{source.people.name} has no reply to any stimulus of {source.name}, such as "
            f"{source.trials[0].cell.id}. Both need the same Experiment and Question_ID."
        )
    return source


def _provenance(
    model: Description, source: Source, settings: dict[str, Any], rules: Rules
) -> Provenance:
    flags = {
        "model": model.model,
        "endpoint": model.settings.get("endpoint"),
        "revision": model.commit,
        "dtype": model.dtype,
        "device": model.device,
        "no_chat_template": model.chat_template is False,
        "data": source.name,
    }
    return Provenance(
        model=model.model,
        model_commit=model.commit,
        dtype=model.dtype,
        device=model.device,
        settings={**settings, "chat_template": model.chat_template, **model.settings},
        command=command(["run"], flags | settings, rules) if model.reloadable else None,
    )
