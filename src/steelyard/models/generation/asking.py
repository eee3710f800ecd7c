"""Asking all the requests of a benchmark's run: its cost before and after, and when it stops."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path

from steelyard.core.errors import quote
from steelyard.core.files import StrPath
from steelyard.core.progress import note
from steelyard.models.generation.backend import Backend, Failure, Outcome, Request, Response
from steelyard.models.generation.running import generate, past_thinking
from steelyard.models.generation.spending import (
    Meter,
    RunStoppedError,
    Usage,
    forecast_line,
    guess_tokens,
    paid_for,
    share_line,
    totals,
    usage_of,
    with_room,
)
from steelyard.models.generation.store import ELSEWHERE, ModelChangedError, ResponseStore
from steelyard.models.options import SpendingOptions

FIRST_REPLIES = 32
"""A run stops early if this many replies, drawn from all over it, are all useless."""
SMALL_RUN = 100
"""A run with no more distinct requests than this is simply finished."""

_SECOND_LOOK = 4  # requests that an endpoint gets again, if it has been stopped early before
_EXCERPT = 160  # characters


@dataclass(frozen=True)
class Readability:
    """How a benchmark tells whether its replies can be scored."""

    kinds: Sequence[Hashable]
    """The template or experiment of each request. Every kind is tried before a run is stopped."""
    is_readable: Callable[[int, Response], bool]
    """Whether an answer can be read in a reply to the request that has this index."""
    limit_flag: str
    """The flag that gives a reply more tokens."""
    cure: str
    """What to do about unreadable replies, as a sentence without its full stop."""


class Asker:
    """Asks a run's requests, within its budget and only if the first replies can be scored.

    Call `begin`, then `ask` as often as needed, then `usage`.

    Args:
        thinking_tokens: the room with which a reply that was cut off may be asked again.
        results: the files that the run writes when it ends. If it stops, any that an earlier run
            left are renamed, so that they cannot pass for this one's.
    """

    _store: ResponseStore

    def __init__(
        self,
        backend: Backend,
        options: SpendingOptions,
        thinking_tokens: int | None,
        results: Iterable[Path | None] = (),
        *,
        progress: bool = True,
    ) -> None:
        self.backend, self._options, self._room = backend, options, thinking_tokens
        self._results, self._progress = list(filter(None, results)), progress
        self._meter = Meter(options, thinking_tokens)
        self.prices = self._meter.prices
        self._start: _Start | None = None

    def begin(
        self,
        requests: Sequence[Request],
        store: StrPath,
        readability: Readability,
        at_most: Sequence[Request] | None = None,
    ) -> None:
        """Take note of the run's requests and of what is stored, and say what the rest may cost.

        Args:
            at_most: all the requests that the run could come to, if it may draw further ones.
        """
        self._store, self._start = ResponseStore(store), None
        may_stop = self._options.stop_early and len(requests) > SMALL_RUN
        stored = self._stored() if may_stop or self.prices else {}
        if self._options.budget:
            self._meter.start_from(paid_for(at_most or requests, stored, self._room))
        if self.prices and self._progress:
            note(forecast_line(self._forecast(at_most or requests, stored)))
        if may_stop:
            self._start = _Start.in_doubt(requests, stored, readability)

    def ask(self, requests: Sequence[Request], label: str = "Generating") -> list[Outcome]:
        """Return each request's outcome as `generate` does, or raise `RunStoppedError`."""
        ask = partial(self._generate, label=label, progress=self._progress)
        start, self._start = self._start, None
        try:
            if start and not start.stored and not self.backend.describe().is_endpoint:
                # To ask a sample first would cost a local model a batch, so that waits for a cause.
                with suppress(_BadStartError):
                    return ask(requests, watch=start.watch)
            if start:
                self._try_sample(start)
            return ask(requests)
        except RunStoppedError as stop:
            raise RunStoppedError(" ".join([str(stop), *self._set_results_aside()])) from None

    def usage(self, requests: Iterable[Request]) -> Usage:
        """Total the tokens of the requests that the run came to ask, stored ones included.

        This command's share is only printed, so that a resumed run has the same Result.
        """
        usage = usage_of(requests, self._stored(), self._room, self.prices)
        own = totals(self._meter.this_command, self.prices)
        if self._progress and own["replies"] != usage["replies"]:
            note(share_line(own))
        return usage

    def forecast(self, requests: Sequence[Request], store: StrPath) -> Usage:
        """Bound what the requests that are not stored would take. Nothing is sent or written."""
        return self._forecast(requests, ResponseStore(store).read(self.backend.identity()))

    def _forecast(self, requests: Sequence[Request], stored: Mapping[str, Response]) -> Usage:
        count: Callable[[Request], int] = getattr(self.backend, "count_tokens", guess_tokens)
        first, again, room = Counter[str](), Counter[str](), self._room
        for key, request in {request.key: request for request in requests}.items():
            if (reply := stored.get(key)) and not (
                room and reply.is_cut_off and with_room(request, room).key not in stored
            ):
                continue
            cap = Counter(replies=1, prompt_tokens=count(request), answer_tokens=request.max_tokens)
            if reply is None:
                first.update(cap)
            if room:
                again.update(cap, thinking_tokens=room)
        usage = totals(first, self.prices)
        usage["stored"] = usage_of(requests, stored, room, self.prices)
        if again:
            usage["with_thinking"] = totals(again, self.prices)
        return usage

    def _stored(self) -> dict[str, Response]:
        return self._store.read(self.backend.identity())

    @property
    def _generate(self) -> partial[list[Outcome]]:
        return partial(generate, model=self.backend, store=self._store, meter=self._meter)

    def _try_sample(self, start: "_Start") -> None:
        """Ask requests from all over the run, as the run would, and raise if no reply is of use."""
        sample, description = start.sample(), self.backend.describe()
        ask = partial(self._generate, label="First replies", progress=self._progress)
        first = ask(sample)
        if any(map(start.is_hopeful, sample, first)):
            return
        outcomes = past_thinking(sample, first, ask, description, self._room)
        if any(map(start.is_hopeful, sample, outcomes)):
            return
        if description.is_endpoint:
            # The server may have been mended since it gave the stored replies.
            old = [request for request in sample if request.key in start.stored]
            old, afresh = old[:_SECOND_LOOK], partial(ask, store=None, progress=False)
            again = past_thinking(old, afresh(old), afresh, description, self._room)
            if any(map(start.is_readable, old, again)):
                raise ModelChangedError(
                    f"The server's replies can now be read, unlike the stored ones.{ELSEWHERE}"
                )
        raise RunStoppedError(
            start.explain(list(filter(None, outcomes)), has_room=bool(self._room))
        )

    def _set_results_aside(self) -> Iterable[str]:
        for file in self._results:
            with suppress(OSError):  # as when there is no such file
                aside = file.replace(file.with_stem(f"{file.stem}.earlier"))
                yield f"An earlier run's {file.name} is now {aside}."


class _BadStartError(Exception):
    """The first replies that happened to arrive were all useless."""


class _Start:
    """The first replies of a run of which no readable reply is known yet."""

    def __init__(
        self, requests: Sequence[Request], stored: Mapping[str, Response], readability: Readability
    ) -> None:
        self._indices = {request: index for index, request in enumerate(requests)}
        self._readability, self.stored = readability, stored
        self._n_useless: int | None = 0

    @classmethod
    def in_doubt(
        cls, requests: Sequence[Request], stored: Mapping[str, Response], readability: Readability
    ) -> "_Start | None":
        """Return None if a stored reply is readable, or if most of the run is done anyway."""
        own: dict[str, Response] = {}
        for index, request in enumerate(requests if stored else ()):
            if reply := stored.get(key := request.key):
                if readability.is_readable(index, reply):
                    return None
                own[key] = reply
        start = cls(requests, own, readability)
        # An early stop stores up to twice the first replies, and the same command must stop again.
        is_far = len(own) > max((total := len(start._indices)) / 2, 2 * FIRST_REPLIES)
        return None if total <= SMALL_RUN or is_far else start

    def is_readable(self, request: Request, outcome: Outcome | None) -> bool:
        """Tell whether an answer can be read, even in a reply that was cut off."""
        index = self._indices[request]
        return isinstance(outcome, Response) and self._readability.is_readable(index, outcome)

    def is_hopeful(self, request: Request, outcome: Outcome | None) -> bool:
        """Tell whether a reply is readable, or may still come on another try."""
        may_come = isinstance(outcome, Failure) and outcome.kind == "unavailable"
        return may_come or self.is_readable(request, outcome)

    def watch(self, request: Request, outcome: Outcome) -> None:
        """Raise if the first outcomes to arrive are all useless."""
        if self._n_useless is not None:
            self._n_useless = None if self.is_hopeful(request, outcome) else self._n_useless + 1
        if self._n_useless == FIRST_REPLIES:
            raise _BadStartError

    def sample(self) -> list[Request]:
        """Draw requests at random from each kind in turn. The draw is the same every time."""
        requests = list(self._indices)
        random.Random(0).shuffle(requests)
        by_kind: dict[Hashable, list[Request]] = defaultdict(list)
        for request in requests:
            by_kind[self._readability.kinds[self._indices[request]]].append(request)
        in_turn = filter(None, chain.from_iterable(zip_longest(*by_kind.values())))
        return list(islice(in_turn, max(FIRST_REPLIES, len(by_kind))))

    def explain(self, outcomes: Sequence[Outcome], *, has_room: bool) -> str:
        """Say what was wrong with these outcomes, and give an example and a cure for the most."""
        by_fault: dict[str, list[Outcome]] = defaultdict(list)
        for outcome in outcomes:
            by_fault[_fault(outcome)].append(outcome)
        faults = sorted(by_fault, key=lambda fault: -len(by_fault[fault]))
        example = by_fault[faults[0]][0]
        if isinstance(example, Failure):
            shown, cure = example.message, "Put that right"
        else:
            text = example.answer.strip() or example.thinking.strip()
            ending = "..." * (len(text) > _EXCERPT) + text[-_EXCERPT:]
            shown = f"One reads {quote(ending, 6 * _EXCERPT)}."
            shown = shown if text else f"One is empty, and ended with {quote(example.finish)}."
            needs_room = has_room and _ran_out_thinking(example)
            flag = "--thinking-tokens" if needs_room else self._readability.limit_flag
            cure = f"Raise {flag}" if example.is_cut_off else self._readability.cure
        counts = ", ".join(f"{len(by_fault[fault])} {fault}" for fault in faults)
        return (
            f"Stopped early: none of the first {len(outcomes)} requests, drawn from all over the "
            f"run, got an answer that can be read ({counts}). {shown} {cure}. To score the model "
            "as it is, add --no-stop-early; the replies so far are stored."
        )


def _fault(outcome: Outcome) -> str:
    if isinstance(outcome, Failure):
        return "too long" if outcome.kind == "too_long" else "rejected"
    if _ran_out_thinking(outcome):
        return "cut off while thinking"
    return "cut off" if outcome.is_cut_off else "unreadable"


def _ran_out_thinking(response: Response) -> bool:
    return response.is_unanswered and response.shows_thinking
