"""The back end for a model behind an OpenAI-compatible address."""

import itertools
import json
import math
import os
import queue
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence, Set
from concurrent.futures import CancelledError
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import httpx
from socksio import SOCKSError

from steelyard.core.errors import SteelyardError, first_line, network_cause, require_at_least
from steelyard.core.progress import note
from steelyard.models.generation import wire
from steelyard.models.generation.backend import (
    Description,
    Failure,
    Outcome,
    Request,
    Response,
    ThinkingWatch,
)
from steelyard.models.generation.connection import KEY_VARIABLE, Connection, base_address, redact
from steelyard.models.generation.dialects import Dialect, Fields, spellings
from steelyard.models.options import ReasoningOptions

MAX_CONCURRENCY = 1024
FIRST_WAIT_SECONDS = 0.5

_LONGEST_BACKOFF_SECONDS = 8.0
_GRACE_SECONDS = 2.0
_RATE_LIMIT_PATIENCE = 4  # so many answers of 429 count as one retry
_FAILURES_IN_A_ROW = 16


class Endpoint:
    """A back end for vLLM, llama.cpp, Ollama, a hosted API, or any compatible server.

    Args:
        address: what comes before `/chat/completions`.
        model: the server's name for the model.
        key_variable: the environment variable that holds the key. By default OPENAI_API_KEY.
        concurrency: how many requests are under way at once.
        requests_per_minute: the most requests to send in a minute, retries included.
        timeout: seconds to wait for one reply, from when it is sent.
        retries: how often a request is sent again after a transient error.
        reasoning: `reasoning_effort`, `thinking`, `chat_template_kwargs` and `extra_body`. If the
            server refuses one, or is seen to pass over it, the run stops.
    """

    def __init__(
        self,
        address: str,
        model: str,
        *,
        key_variable: str | None = None,
        concurrency: int = 8,
        requests_per_minute: float | None = None,
        timeout: float = 600.0,
        retries: int = 5,
        **reasoning: Any,
    ) -> None:
        self.reasoning = ReasoningOptions(**reasoning)
        stated, key = str(self.reasoning.stated()), os.environ.get(key_variable or KEY_VARIABLE, "")
        if redact(stated, key.strip()) != stated:
            raise SteelyardError(
                "The options are saved with the results, so none may hold the key."
            )
        if not 1 <= concurrency <= MAX_CONCURRENCY:
            raise SteelyardError(
                f"The concurrency must be 1 to {MAX_CONCURRENCY}, not {concurrency}."
            )
        require_at_least("number of retries", retries, 0)
        for name, value in (("requests per minute", requests_per_minute), ("timeout", timeout)):
            if value is not None and not 0.01 <= value <= 1e6:
                raise SteelyardError(f"The {name} must be 0.01 to 1,000,000, not {value}.")
        self.address, self.model, self.key_variable = base_address(address), model, key_variable
        self.concurrency, self.requests_per_minute = concurrency, requests_per_minute
        self.timeout, self.retries = timeout, retries
        self._known = _Known(
            Dialect(self.address), ThinkingWatch(self.describe()), not self.reasoning.stated()
        )

    def identity(self) -> Mapping[str, Any]:
        return {"endpoint": str(self.address), "model": self.model, **self.reasoning.stated()}

    def describe(self) -> Description:
        settings = {"endpoint": str(self.address), **self.reasoning.stated()}
        return Description(self.model, settings=settings, reloadable=True)

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        session, waiting = _Session(self, self._known), deque(enumerate(requests))
        arrived: queue.SimpleQueue[tuple[int, Outcome] | Exception] = queue.SimpleQueue()

        def work() -> None:
            while True:
                try:
                    index, request = waiting.popleft()
                except IndexError:
                    return
                try:
                    arrived.put((index, outcome := session.ask(request)))
                    session.watch(request, outcome)
                except Exception as error:
                    arrived.put(error)
                    session.ended.set()
                    return

        # Daemons, so that Ctrl-C does not wait for a slow server.
        n_workers = min(self.concurrency, len(requests))
        workers = [threading.Thread(target=work, daemon=True) for _ in range(n_workers)]
        try:
            for worker in workers:
                worker.start()
            for _ in requests:
                if isinstance(item := arrived.get(), Exception):
                    raise item
                yield item
        except (KeyboardInterrupt, SteelyardError):
            # Replies that are here, or nearly, have been paid for.
            session.ended.set()
            deadline = time.monotonic() + _GRACE_SECONDS
            while not arrived.empty() or (
                time.monotonic() < deadline and any(worker.is_alive() for worker in workers)
            ):
                if arrived.empty():
                    time.sleep(0.01)
                elif not isinstance(item := arrived.get(), Exception):
                    yield item
            raise
        finally:
            session.ended.set()
            session.connection.close()


@dataclass
class _Known:
    """What has been learned of a server. It outlives one `generate`, since a run may make many."""

    dialect: Dialect
    thinking: ThinkingWatch
    is_spelling_settled: bool
    spelled: Fields = field(default_factory=dict)
    """The fields that give the reasoning options to this server."""
    refused: frozenset[str] = frozenset()
    """The settings that it has been found not to take."""
    taken: frozenset[str] = frozenset()
    """The settings that it has taken, which are never blamed when it rejects a request."""
    longest_answered: Counter[int] = field(default_factory=Counter)  # characters, by token limit
    read_whole: Counter[str] = field(default_factory=Counter)
    """The most tokens, and the most characters, of a prompt that was shown not to be cut."""
    next_turn: float = -math.inf
    n_failed: int = 0
    has_answered: bool = False
    has_served: bool = False
    has_noted_wait: bool = False
    has_tried_in_vain: bool = False
    is_crowded: bool = False


class _Refusal(NamedTuple):
    error: wire.ServerError | None
    """None if the server never answered."""
    failure: Failure


def _may_blame_settings(answer: Response | _Refusal) -> bool:
    error = answer.error if isinstance(answer, _Refusal) else None
    return error is not None and error.may_blame_settings


class _Session:
    """The connection and the locks that the threads of one `generate` share."""

    def __init__(self, endpoint: Endpoint, known: _Known) -> None:
        self._endpoint, self._known = endpoint, known
        self.connection = Connection(endpoint.address, endpoint.key_variable, endpoint.timeout)
        self.ended, self._lock = threading.Event(), threading.Lock()
        # One thread at a time tries settings, tries spellings, or asks a crowded server.
        self._trying, self._spelling, self._alone = (threading.Lock() for _ in range(3))

    def ask(self, request: Request) -> Outcome:
        """Get one request's outcome. It raises on an error that every other request would meet."""
        with self._spelling:
            answer = None if self._known.is_spelling_settled else self._try_spellings(request)
        answer = answer or self._answer(request)
        if isinstance(answer, _Refusal):
            return answer.failure
        with self._lock:
            self._known.thinking.see(answer)
        return self._unless_cut(request, answer)

    def watch(self, request: Request, outcome: Outcome) -> None:
        """After many failures in a row, send a harmless prompt, and stop the run if that fails."""
        with self._lock:
            is_fine = isinstance(outcome, Response) or outcome.kind == "too_long"
            self._known.n_failed = 0 if is_fine else self._known.n_failed + 1
            if self._known.n_failed != _FAILURES_IN_A_ROW:
                return
        if isinstance(probe := self.ask(replace(request, prompt="Say OK.", turns=())), Failure):
            raise SteelyardError(
                f"{self._endpoint.address} has failed {_FAILURES_IN_A_ROW} requests in a row. "
                f"{probe.message} The responses so far are stored: run again to carry on."
            )
        self._known.n_failed = 0

    def _answer(self, request: Request) -> Response | _Refusal:
        answer = self._with_settings_taken(request)
        error = answer.error if isinstance(answer, _Refusal) else None
        if error and self._may_blame_limit(request, error):
            return self._with_limit_taken(request, error) or answer
        return answer

    def _try_spellings(self, request: Request) -> Response | _Refusal:
        """Find how the server takes the reasoning options. Unlike sampling, none is left out."""
        endpoint, refusals = self._endpoint, []
        for spelled in spellings(endpoint.reasoning):
            self._known.spelled, self._known.has_tried_in_vain = spelled, False
            answer = self._answer(request)
            if isinstance(answer, Response):
                fields = wire.body(request, endpoint.model, self._known.refused)[0]
                render = partial(self._known.dialect.render, self.connection.client, fields)
                endpoint.reasoning.check_effect(render, endpoint.model)
                if endpoint.reasoning.chat_template_kwargs and render({}) is None:
                    note(
                        f"{endpoint.address} does not show whether it uses --chat-template-kwargs."
                    )
                self._known.is_spelling_settled = True
            if isinstance(answer, Response) or not _may_blame_settings(answer):
                return answer
            refusals.append(answer)
        self._known.spelled = {}
        if isinstance(self._answer(replace(request, max_tokens=1)), Response):
            flags = " with ".join(map(endpoint.reasoning.flag_of, endpoint.reasoning.stated()))
            causes = " ".join(dict.fromkeys(refusal.failure.message for refusal in refusals))
            raise SteelyardError(f"{endpoint.model} does not take {flags}. {causes}")
        return refusals[0]

    def _unless_cut(self, request: Request, response: Response) -> Outcome:
        """Withhold the reply to a prompt that the server cut short without saying so."""
        known, dialect = self._known, self._known.dialect
        if not (response.prompt_tokens and dialect.is_suspect(request, response, known.read_whole)):
            return response
        for asked, fits_a_cut in dialect.trials(request, response):
            trial = self._answer(asked)
            if isinstance(trial, _Refusal):
                return trial.failure if trial.failure.kind == "unavailable" else response
            if not (trial.prompt_tokens and fits_a_cut(trial.prompt_tokens)):
                known.read_whole |= Counter(
                    tokens=response.prompt_tokens, characters=request.n_characters
                )
                return response
        return Failure("too_long", "The server cut the prompt to fit its context.")

    def _may_blame_limit(self, request: Request, error: wire.ServerError) -> bool:
        """Suspect the token limit, unless a prompt as long has been answered under it."""
        if error.names_limit:
            return True
        # If the server has taken nothing, then a low limit has been tried with the settings.
        is_open = error.may_blame_settings and bool(self._known.taken)
        is_longer = request.n_characters > self._known.longest_answered[request.max_tokens]
        return is_open and is_longer and not error.is_transient

    def _with_limit_taken(
        self, request: Request, error: wire.ServerError
    ) -> Response | _Refusal | None:
        """Get the reply under the highest token limit that the server takes; None if none.

        A refusal costs nothing, so the search comes from above. It begins with what the numbers in
        the error suggest, and ends as soon as a reply ends by itself.
        """
        numbers = error.numbers
        guesses = {n - m + more for n in numbers for m in (0, *numbers) for more in (0, 1)} | {1}
        taken, refused, best = 0, request.max_tokens, None
        while refused - taken > 1:
            limit = max((n for n in guesses if taken < n < refused), default=(taken + refused) // 2)
            answer = self._with_settings_taken(replace(request, max_tokens=limit))
            if isinstance(answer, _Refusal):
                if answer.failure.kind == "unavailable":
                    return answer
                refused = limit
            elif answer.is_cut_off:
                taken, best = limit, answer
                guesses |= {n - (answer.prompt_tokens or 0) + m for n in numbers for m in (0, 1)}
            else:
                return answer
        if best is None or error.is_too_long:
            return best
        return replace(best, ignored=(*best.ignored, wire.LIMIT_NAME))

    def _with_settings_taken(self, request: Request) -> Response | _Refusal:
        """Get the reply with all the settings that the server takes."""
        answer = self._send(request, refused := self._known.refused)
        error = answer.error if isinstance(answer, _Refusal) else None
        if error is None or not error.may_blame_settings:
            return answer
        with self._trying:
            if self._known.refused == refused:
                suspects = [
                    s for s in wire.settings(request) if s not in refused | self._known.taken
                ]
                if not suspects or (error.is_transient and self._known.has_tried_in_vain):
                    return answer
                answer = self._try_settings(request, suspects) or answer
                # With its retries, a try against a server that is simply failing takes long.
                self._known.has_tried_in_vain |= error.is_transient and isinstance(answer, _Refusal)
                return answer
        return self._with_settings_taken(request)

    def _try_settings(self, request: Request, suspects: list[str]) -> Response | _Refusal | None:
        """Leave out every suspect, then put them back one by one. None if nothing was tried."""
        endpoint, optional = self._endpoint, [s for s in suspects if s != wire.LIMIT_NAME]
        refused = self._known.refused | set(optional)
        best = self._send(request, refused) if optional else None
        if wire.LIMIT_NAME in suspects and (best is None or _may_blame_settings(best)):
            # A server that only finds the limit too high might ignore it under its other name.
            if isinstance(self._send(replace(request, max_tokens=1), refused), Response):
                return best
            best = self._send(request, refused := refused | {wire.LIMIT_NAME})
        if not isinstance(best, Response):
            return best
        for setting in optional:
            answer = self._send(request, refused - {setting})
            if isinstance(answer, Response):
                best, refused = answer, refused - {setting}
            elif not _may_blame_settings(answer):
                return answer
        before = wire.body(request, endpoint.model, self._known.refused)[1]
        for name in wire.body(request, endpoint.model, refused)[1]:
            if name not in before:
                note(f"{endpoint.model} refuses the {name} setting; going on without it.")
        self._known.refused = refused
        return best

    def _send(self, request: Request, refused: Set[str]) -> Response | _Refusal:
        """Send a request without the `refused` settings, and retry after a transient error."""
        endpoint, dialect, tries = self._endpoint, self._known.dialect, 0.0
        fields, ignored = wire.body(request, endpoint.model, refused)
        ignored += tuple(name for name in dialect.unheard if name in fields)
        body = dialect.body(fields, self._known.spelled)
        for attempt in itertools.count():
            self._take_turn()
            with self._alone if self._known.is_crowded else nullcontext():
                answer = self._post(dialect, body)
            asked, error = None, None
            if isinstance(answer, str):
                cause = answer
            elif response := wire.completion(answer, request.max_tokens, ignored):
                self._known.has_served = True
                # A server that has refused a field is a gateway, and would refuse a dialect's too.
                is_strict = bool(refused - {"system"})
                if found := dialect.recognised(
                    self.connection.client, answer, endpoint.model, is_strict=is_strict
                ):
                    self._known.dialect = found
                    return self._send(request, refused)
                with self._lock:
                    self._known.taken |= set(wire.settings(request)) - refused
                    self._known.longest_answered |= Counter(
                        {request.max_tokens: request.n_characters}
                    )
                return self.connection.without_key(response)
            else:
                error = wire.ServerError.of(answer)
                cause = f"HTTP {error.status}, {self.connection.shown(error.message)}"
                if error.is_too_long:
                    message = f"The prompt is too long for the server ({cause})."
                    return _Refusal(error, Failure("too_long", message))
                if not error.names_sampling(fields | self._known.spelled):
                    self._raise_if_hopeless(error, cause, wire.is_page(answer))
                if not error.is_transient:
                    message = f"The server rejected the request ({cause})."
                    return _Refusal(error, Failure("rejected", message))
                asked = wire.wait_asked(answer.headers)
                if error.is_crowded:
                    self._go_one_by_one()
            is_limited = error is not None and error.status == 429
            tries += 1 / _RATE_LIMIT_PATIENCE if is_limited else 1
            if tries > endpoint.retries:
                break
            self._back_off(attempt, asked, cause, everyone=is_limited)
        message = f"No reply came in {attempt + 1} attempts ({cause})."
        return _Refusal(error, Failure("unavailable", message))

    def _go_one_by_one(self) -> None:
        with self._lock:
            if not self._known.is_crowded:
                note(
                    "The server's context cannot hold these requests together. Sending one by one."
                )
                self._known.is_crowded = True

    def _post(self, dialect: Dialect, body: Fields) -> httpx.Response | str:
        """Return the HTTP answer, or the reason why there is none."""
        try:
            answer = self.connection.client.post(dialect.url, content=json.dumps(body))
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, SOCKSError) as error:
            cause = self.connection.shown(network_cause(error))
            if self._known.has_answered:
                return cause
            raise SteelyardError(
                f"Cannot reach {self._endpoint.address} ({cause}). Check the address, and that "
                "the server is running."
            ) from None
        except httpx.TimeoutException:
            return f"nothing within the timeout of {self._endpoint.timeout:g} s"
        except httpx.RequestError as error:
            return self.connection.shown(first_line(error))
        self._known.has_answered = True
        return dialect.translated(answer)

    def _raise_if_hopeless(self, error: wire.ServerError, cause: str, is_page: bool) -> None:
        endpoint, status = self._endpoint, error.status
        variable = endpoint.key_variable or KEY_VARIABLE
        if error.is_out_of_credit:
            advice = "The account has no credit left. Add some, and run again to carry on."
        elif status == 401 or (status == 403 and not self._known.has_served):
            has_key = bool(self.connection.key)
            advice = f"Check the key in {variable}." if has_key else f"Set {variable} to a key."
        elif error.denies_access:
            advice = f"Check the model's name, {endpoint.model!r}, and the key in {variable}."
        elif status in (404, 405, 501) or 300 <= status < 400:
            advice = (
                f"Check the model's name, {endpoint.model!r}, and the address; most end in /v1."
            )
        elif status == 200 and is_page and not self._known.has_served:
            advice = "Check the address; most end in /v1."
        else:
            return
        raise SteelyardError(f"{self._known.dialect.url} answered {cause}. {advice}")

    def _take_turn(self) -> None:
        """Wait until the pace and any rate limit allow another request."""
        pace = self._endpoint.requests_per_minute
        while not self.ended.is_set():
            with self._lock:
                now = time.monotonic()
                if (left := self._known.next_turn - now) <= 0:
                    self._known.next_turn = now + (60 / pace if pace else 0)
                    return
            self.ended.wait(left)
        raise CancelledError

    def _back_off(self, attempt: int, asked: float | None, cause: str, *, everyone: bool) -> None:
        """Wait before a retry. A rate limit is the account's, so it holds back every thread."""
        doubled = min(FIRST_WAIT_SECONDS * 2 ** min(attempt, 16), _LONGEST_BACKOFF_SECONDS)
        seconds = doubled * random.uniform(0.75, 1) if asked is None else asked
        with self._lock:
            if everyone:
                self._known.next_turn = max(self._known.next_turn, time.monotonic() + seconds)
            if not (self._known.has_noted_wait or self.ended.is_set()):
                note(f"No reply from {self._endpoint.address} ({cause}). Waiting to try again.")
            self._known.has_noted_wait = True
        self.ended.wait(seconds)
