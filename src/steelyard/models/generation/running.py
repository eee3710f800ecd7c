"""Choosing a back end, getting a reply to every request, and giving thinking models more room."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice

from steelyard.core.errors import SteelyardError, quote, require_at_least
from steelyard.core.executor import Executor
from steelyard.core.files import StrPath
from steelyard.core.progress import Advance, note, track
from steelyard.models import generation  # lazy, so that scoring stored replies loads no torch
from steelyard.models.generation.backend import (
    UNDER_WAY,
    Backend,
    Description,
    Failure,
    ModelLike,
    Outcome,
    Request,
    Response,
    model_served,
    with_unmarked_thinking,
)
from steelyard.models.generation.spending import Meter, guess_tokens, with_room
from steelyard.models.generation.store import ELSEWHERE, ModelChangedError, ResponseStore
from steelyard.models.generation.thinking import THINKING_TOKENS
from steelyard.models.options import ANY_BACKEND, ENDPOINT_ONLY, LOCAL_ONLY, GenerationOptions

_POOL_TRIES = 12  # requests within which an earlier system fingerprint must come back
_THINKING_TRIES = 3  # replies to run to their end, to learn whether the model thinks
_WORD = re.compile(r"\S+")


def backend_from(options: GenerationOptions, executor: Executor | None = None) -> Backend:
    """Make the back end that the options describe. No weights are loaded, and nothing is sent."""
    if options.endpoint is not None:
        if executor is not None:
            raise SteelyardError("--cluster is for a local model, not for an --endpoint.")
        given = options.given([*ENDPOINT_ONLY, *ANY_BACKEND])
        return generation.Endpoint(options.endpoint, options.model, **given)
    given = options.given([*LOCAL_ONLY, *ANY_BACKEND])
    if isinstance(options.model, Backend):
        options.refuse_for_object(given)
        return options.model
    if executor is not None:
        return generation.SpreadModel(options.model, executor, **given)
    return generation.LocalModel(options.model, **given)


def as_backend(model: ModelLike) -> Backend:
    """Return a back end as it is, and wrap a hub id, folder or loaded model in a `LocalModel`."""
    return model if isinstance(model, Backend) else generation.LocalModel(model)


def generate(
    requests: Sequence[Request],
    model: ModelLike,
    store: ResponseStore | StrPath | None = None,
    *,
    label: str = "Generating",
    progress: bool = True,
    meter: Meter | None = None,
    watch: Callable[[Request, Outcome], None] = lambda request, outcome: None,
) -> list[Outcome]:
    """Return the outcome of each request, in order.

    Equal requests are asked once, and those in `store` not at all. Each response is stored as it
    arrives. To call this often, make a back end once: a name would be loaded every time. It raises
    if a server reports another model than it did for the replies so far.

    Args:
        meter: counts the new replies, and raises once its budget is spent.
        watch: sees each new outcome after it is stored, and may raise.
    """
    backend, store = as_backend(model), _as_store(store)
    keys = [request.key for request in requests]
    found: dict[str, Outcome] = {**store.read(backend.identity())} if store else {}
    servers = {o.served_by for o in found.values() if isinstance(o, Response) and o.served_by}
    distinct = dict(zip(keys, requests, strict=True))
    missing = {key: request for key, request in distinct.items() if key not in found}
    earlier = distinct.keys() - missing.keys() - (meter.keys if meter else set())
    if progress and earlier:
        note(f"{len(earlier):,} of {len(distinct):,} responses are already stored")
    if missing:
        with ExitStack() as stack:
            append = stack.enter_context(store.appending(backend.identity())) if store else None
            tally = _Tally(stack.enter_context(track(label, len(missing), show=progress)))
            stack.callback(UNDER_WAY.reset, UNDER_WAY.set(tally.show))

            def keep(key: str, request: Request, outcome: Outcome) -> None:
                if isinstance(outcome, Response) and outcome.served_by:
                    _check_server(backend, request, outcome.served_by, servers)
                    servers.add(outcome.served_by)
                if append and isinstance(outcome, Response):
                    append(key, outcome)
                if meter and isinstance(outcome, Response):
                    meter.add(key, request, outcome)
                found[key] = outcome
                if key in missing:  # and not a second asking that the meter brought forward
                    tally.add_finished()
                    watch(request, outcome)

            for batch in meter.batches(missing, found) if meter else [missing]:
                _ask(backend, batch, keep)
    return [found[key] for key in keys]


class _Tally:
    """Shows as progress the replies that are finished, and the written shares of the others."""

    def __init__(self, advance: Advance) -> None:
        self._advance = advance
        self._finished = self._under_way = self._shown = 0.0

    def add_finished(self) -> None:
        self._finished += 1
        self.show(self._under_way)

    def show(self, under_way: float) -> None:
        self._under_way = under_way
        # A reply leaves those under way just before it is counted as finished.
        if (gain := self._finished + under_way - self._shown) > 0:
            self._shown += gain
            self._advance(gain)


def _ask(
    backend: Backend, requests: Mapping[str, Request], keep: Callable[[str, Request, Outcome], None]
) -> None:
    """Pass each outcome to `keep`, checking it first, since the back end may be a user's."""
    waiting, name = dict(enumerate(requests.items())), type(backend).__name__

    def receive(index: int, outcome: Outcome) -> None:
        if index not in waiting:
            raise SteelyardError(f"{name} gave the index {quote(index)} twice or out of range.")
        if not isinstance(outcome, Failure) and not _is_response(outcome):
            raise SteelyardError(f"{name} gave {quote(outcome)}, not a Response with text.")
        keep(*waiting[index], outcome)
        del waiting[index]

    stream, item = backend.generate(list(requests.values())), None
    try:
        for item in stream:
            receive(*item)
    except KeyboardInterrupt as interrupt:
        if item and item[0] in waiting:
            receive(*item)
        if isinstance(stream, Generator):  # it may hand over what has already arrived
            with suppress(StopIteration):
                for item in chain([stream.throw(interrupt)], stream):
                    receive(*item)
        raise
    finally:
        if isinstance(stream, Generator):
            stream.close()
    if waiting:
        raise SteelyardError(f"{name} gave no outcome for {len(waiting):,} of its requests.")


def _is_response(outcome: object) -> bool:
    return isinstance(outcome, Response) and isinstance(outcome.text, str)


@dataclass(frozen=True)
class Estimate:
    """What `generate` would spend. The token counts cover only the requests still to be asked."""

    requests: int
    distinct: int
    stored: int
    to_ask: int
    prompt_tokens: int
    max_new_tokens: int
    exact: bool
    """Whether the model's tokenizer did the counting. If not, a token is four characters."""
    too_long: int | None
    """How many prompts leave no room for a reply; None where the context is not known."""


def estimate(
    requests: Sequence[Request], model: ModelLike, store: ResponseStore | StrPath | None = None
) -> Estimate:
    """Count what `generate` would ask, without loading weights, sending or writing anything."""
    backend, store = as_backend(model), _as_store(store)
    stored = store.read(backend.identity()) if store else {}
    distinct = {request.key: request for request in requests}
    missing = [request for key, request in distinct.items() if key not in stored]
    count: Callable[[Request], int] = getattr(backend, "count_tokens", guess_tokens)
    context: int | None = getattr(backend, "context_length", None)
    lengths = [count(request) for request in missing]
    return Estimate(
        requests=len(requests),
        distinct=len(distinct),
        stored=len(distinct) - len(missing),
        to_ask=len(missing),
        prompt_tokens=sum(lengths),
        max_new_tokens=sum(request.max_tokens for request in missing),
        exact=count is not guess_tokens,
        too_long=None if context is None else sum(length >= context for length in lengths),
    )


def _as_store(store: ResponseStore | StrPath | None) -> ResponseStore | None:
    return store if store is None or isinstance(store, ResponseStore) else ResponseStore(store)


def confirm_server(backend: Backend, request: Request, store: StrPath) -> None:
    """Raise if the server reports another model than it did for the stored replies."""
    stored = ResponseStore(store).read(backend.identity()).values()
    if servers := {response.served_by for response in stored if response.served_by}:
        ((_, outcome),) = backend.generate([request])
        if isinstance(outcome, Response) and outcome.served_by:
            _check_server(backend, request, outcome.served_by, servers)


def _check_server(backend: Backend, request: Request, server: str, earlier: set[str]) -> None:
    """Raise unless `server` is the deployment that gave the earlier replies.

    A hosted model answers from several machines, each with its own fingerprint. So a new
    fingerprint is accepted if one of the earlier ones still answers.
    """
    if not earlier or server in earlier:
        return
    if model_served(server) in map(model_served, earlier):
        for _ in range(_POOL_TRIES):
            ((_, again),) = backend.generate([request])
            if isinstance(again, Response) and again.served_by in earlier:
                return
    raise ModelChangedError(
        f"The server reports {quote(server)}, and the replies so far came from "
        f"{quote(min(earlier))}.{ELSEWHERE}"
    )


Ask = Callable[[Sequence[Request]], Sequence[Outcome | None]]
"""Gives the outcome of each request, or None where a store lacks it."""


def room_for_thinking(limit: int | None, thinking_tokens: int | None, protocol: str) -> int | None:
    """Return how many tokens a reply may spend on thinking, beside the limit of its answer.

    None means that the limit counts the whole reply, as upstream's limit and a user's do.
    """
    require_at_least("number of thinking tokens", thinking_tokens, 0)
    if protocol == "upstream" and thinking_tokens:
        raise SteelyardError(
            "Upstream's limit counts the whole reply. Leave out --thinking-tokens."
        )
    if thinking_tokens is None and limit is None and protocol != "upstream":
        return THINKING_TOKENS
    return thinking_tokens or None


def past_thinking(
    requests: Sequence[Request],
    outcomes: Sequence[Outcome | None],
    ask: Ask,
    description: Description,
    thinking_tokens: int | None,
) -> list[Outcome | None]:
    """Return the outcomes to grade, asking again with room where a thinking model was cut off.

    Each step depends only on the outcomes so far, so stored responses replay to the same result.
    """
    graded = list(outcomes)

    def ask_again(indices: Sequence[int]) -> dict[int, Outcome | None]:
        roomy = [with_room(requests[index], thinking_tokens or 0) for index in indices]
        return dict(zip(indices, ask(roomy), strict=True)) if indices else {}

    replies = {i: o for i, o in enumerate(outcomes) if isinstance(o, Response)}
    cut_off = [index for index, reply in replies.items() if reply.is_cut_off]
    if not (cut_off and thinking_tokens):
        return with_unmarked_thinking(graded)
    thinks = any(reply.shows_thinking for reply in replies.values())
    if not thinks and len(cut_off) == len(replies) and description.chat_template is None:
        # A server's template may have opened the thinking, and only a closing mark can show it.
        for index in cut_off[:: -(-len(cut_off) // _THINKING_TRIES)]:
            trial = ask_again([index])[index]
            if isinstance(trial, Failure) and trial.kind == "unavailable":
                graded[index] = trial
            elif isinstance(trial, Response) and (trial.shows_thinking or not trial.is_cut_off):
                thinks = trial.shows_thinking
                break
    if thinks:
        again = ask_again(cut_off)
        # If a server ignores seeds, then to keep only the short samples would favour them.
        if any(_is_another_draw(requests[index], outcome) for index, outcome in again.items()):
            again |= ask_again([i for i in replies if i not in again and not requests[i].is_greedy])
        for index, outcome in again.items():
            graded[index] = _within_limit(outcome, requests[index].max_tokens)
    return with_unmarked_thinking(graded)


def thinking_notes(outcomes: Sequence[Outcome], thinking_tokens: int | None) -> list[str]:
    """Word a note on the replies that ran out of tokens while thinking, if there are any."""
    count = sum(isinstance(o, Response) and o.is_unanswered and o.shows_thinking for o in outcomes)
    advice = (
        f"They had {thinking_tokens:,} tokens for that, or what the context left."
        if thinking_tokens
        else "The limit counted the whole reply; --thinking-tokens gives room beside it."
    )
    share = f"{count:,} of {len(outcomes):,}"
    return [f"{share} replies ran out of tokens while thinking. {advice}"] if count else []


def _is_another_draw(request: Request, again: Outcome | None) -> bool:
    """Whether a sample that was cut off came back shorter, which shows that seeds are ignored."""
    length = again.new_tokens if isinstance(again, Response) else None
    return not request.is_greedy and length is not None and length < request.max_tokens


def _within_limit(outcome: Outcome | None, limit: int) -> Outcome | None:
    """Cut an answer after `limit` words, since a server cannot count its tokens separately."""
    if not isinstance(outcome, Response):
        return outcome
    text = outcome.text
    beyond = next(islice(_WORD.finditer(text, len(text) - len(outcome.answer)), limit, None), None)
    return replace(outcome, text=text[: beyond.start()], finish="length") if beyond else outcome
