"""Getting a reply to every request, from the store where it has one."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath
from steelyard.core.progress import note, track
from steelyard.models.generation.backend import Backend, ModelLike, as_backend
from steelyard.models.generation.requests import Failure, Outcome, Request, Response
from steelyard.models.generation.store import ResponseStore

_CHARACTERS_PER_TOKEN = 4


def generate(
    requests: Sequence[Request],
    model: ModelLike,
    store: ResponseStore | StrPath | None = None,
    *,
    label: str = "Generating",
    progress: bool = True,
) -> list[Outcome]:
    """The outcome of each request, in order.

    Equal requests are asked once, and those in `store` not at all. Each response is stored as it
    arrives. To call this often, make a back end once: a name would be loaded every time.
    """
    backend, store = as_backend(model), _as_store(store)
    keys = [request.key for request in requests]
    found: dict[str, Outcome] = {**store.read(backend.identity())} if store else {}
    distinct = dict(zip(keys, requests, strict=True))
    missing = {key: request for key, request in distinct.items() if key not in found}
    if progress and len(missing) < len(distinct):
        note(f"{len(distinct) - len(missing):,} of {len(distinct):,} responses are already stored")
    if missing:
        with ExitStack() as stack:
            append = stack.enter_context(store.appending(backend.identity())) if store else None
            advance = stack.enter_context(track(label, len(missing), show=progress))

            def keep(key: str, outcome: Outcome) -> None:
                if append and isinstance(outcome, Response):
                    append(key, outcome)
                found[key] = outcome
                advance(1)

            _ask(backend, missing, keep)
    return [found[key] for key in keys]


def _ask(
    backend: Backend, requests: Mapping[str, Request], keep: Callable[[str, Outcome], None]
) -> None:
    """The back end may be a user's own, so it is held to the protocol."""
    waiting, name = dict(enumerate(requests)), type(backend).__name__

    def receive(index: int, outcome: Outcome) -> None:
        if index not in waiting:
            raise SteelyardError(f"{name} gave the index {quote(index)} twice or out of range.")
        if not isinstance(outcome, Failure) and not _is_response(outcome):
            raise SteelyardError(f"{name} gave {quote(outcome)}, not a Response with text.")
        keep(waiting[index], outcome)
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
    """What `generate` would spend. The tokens are those of the requests still to be asked."""

    requests: int
    distinct: int
    stored: int
    to_ask: int
    prompt_tokens: int
    max_new_tokens: int
    exact: bool
    """Whether the model's own tokenizer counted. Otherwise four characters are taken as a token."""
    too_long: int | None
    """How many prompts leave no room for a reply; None where the context is not known."""


def estimate(
    requests: Sequence[Request], model: ModelLike, store: ResponseStore | StrPath | None = None
) -> Estimate:
    """A dry run. It loads no weights, sends nothing and writes nothing."""
    backend, store = as_backend(model), _as_store(store)
    stored = store.read(backend.identity()) if store else {}
    distinct = {request.key: request for request in requests}
    missing = [request for key, request in distinct.items() if key not in stored]
    count: Callable[[Request], int] = getattr(backend, "count_tokens", _guess_tokens)
    context: int | None = getattr(backend, "context_length", None)
    lengths = [count(request) for request in missing]
    return Estimate(
        requests=len(requests),
        distinct=len(distinct),
        stored=len(distinct) - len(missing),
        to_ask=len(missing),
        prompt_tokens=sum(lengths),
        max_new_tokens=sum(request.max_tokens for request in missing),
        exact=count is not _guess_tokens,
        too_long=None if context is None else sum(length >= context for length in lengths),
    )


def _guess_tokens(request: Request) -> int:
    return -(-len((request.system or "") + request.prompt) // _CHARACTERS_PER_TOKEN)


def _as_store(store: ResponseStore | StrPath | None) -> ResponseStore | None:
    return store if store is None or isinstance(store, ResponseStore) else ResponseStore(store)
