"""A model behind an OpenAI-compatible address."""

import itertools
import json
import math
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any

import httpx

from steelyard.core.errors import SteelyardError, first_line, require_at_least
from steelyard.core.progress import note
from steelyard.models.generation import wire
from steelyard.models.generation.access import KEY_VARIABLE, ROUTE, base_address, read_key, redact
from steelyard.models.generation.backend import Description
from steelyard.models.generation.requests import Failure, Outcome, Request, Response

MAX_CONCURRENCY = 1024
FIRST_WAIT_SECONDS = 0.5

_LONGEST_BACKOFF_SECONDS = 8.0
_CONNECT_SECONDS = 10.0
_GRACE_SECONDS = 2.0
_RATE_LIMIT_PATIENCE = 4  # a 429 uses up this much less of a request's retries
_STREAK = 16


class Endpoint:
    """A back end for vLLM, llama.cpp, Ollama, a hosted API, or any server that speaks as they do.

    Args:
        address: what comes before `/chat/completions`.
        model: the server's name for the model.
        key_variable: the environment variable that holds the key. By default OPENAI_API_KEY.
        concurrency: how many requests are under way at once.
        requests_per_minute: a pace that is never passed, retries included.
        timeout: seconds to wait for one reply, from when it is sent.
        retries: how often a request is sent again after a fault that may pass.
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
    ) -> None:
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
        self.refused: frozenset[str] = frozenset()
        """The fields that the server has been found not to take."""

    def identity(self) -> Mapping[str, Any]:
        return {"endpoint": str(self.address), "model": self.model}

    def describe(self) -> Description:
        return Description(self.model, settings={"endpoint": str(self.address)}, reloadable=True)

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        session, waiting = _Session(self), deque(enumerate(requests))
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
            session.client.close()


class _Session:
    """What the threads of one `generate` share."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._key = endpoint, read_key(endpoint.key_variable)
        address = endpoint.address
        self._url = address.copy_with(path=address.path.rstrip("/") + ROUTE)
        self.client = httpx.Client(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=httpx.Timeout(endpoint.timeout, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=address.host not in ("localhost", "127.0.0.1", "::1"),  # no proxy for those
        )
        self.ended, self._lock = threading.Event(), threading.Lock()
        self._next_turn = -math.inf
        self._has_answered = self._has_served = self._has_noted_wait = False
        self._n_failed = 0

    def ask(self, request: Request) -> Outcome:
        """Raises where no other request could fare better."""
        endpoint, tries = self._endpoint, 0.0
        for attempt in itertools.count():
            self._take_turn()
            fields, ignored = wire.body(request, endpoint.model, endpoint.refused)
            answer = self._post(fields)
            asked, is_limited = None, False
            if isinstance(answer, str):
                cause = answer
            elif answer.status_code == 200 and (response := wire.completion(answer, ignored)):
                self._has_served = True
                served_by = response.served_by and redact(response.served_by, self._key)
                return replace(response, text=redact(response.text, self._key), served_by=served_by)
            else:
                complaint = wire.Complaint.of(answer)
                cause = f"HTTP {complaint.status}, {self._shown(complaint.message)}"
                if complaint.is_too_long:
                    return Failure("too_long", f"The prompt is too long for the server ({cause}).")
                if field := complaint.refused(fields):
                    self._do_without(field)
                    continue
                self._raise_if_hopeless(complaint, cause, wire.is_page(answer))
                if not complaint.is_transient:
                    return Failure("rejected", f"The server rejected the request ({cause}).")
                asked, is_limited = wire.wait_asked(answer.headers), complaint.status == 429
            tries += 1 / _RATE_LIMIT_PATIENCE if is_limited else 1
            if tries > endpoint.retries:
                break
            self._back_off(attempt, asked, cause, everyone=is_limited)
        return Failure("unavailable", f"No reply came in {attempt + 1} attempts ({cause}).")

    def watch(self, request: Request, outcome: Outcome) -> None:
        """After a streak of failures, a harmless prompt tells whether the prompts are to blame."""
        with self._lock:
            is_fine = isinstance(outcome, Response) or outcome.kind == "too_long"
            self._n_failed = 0 if is_fine else self._n_failed + 1
            if self._n_failed != _STREAK:
                return
        if isinstance(probe := self.ask(replace(request, prompt="Say OK.")), Failure):
            raise SteelyardError(
                f"{self._endpoint.address} has failed {_STREAK} requests in a row. {probe.message} "
                "The responses so far are stored: run again to carry on."
            )
        self._n_failed = 0

    def _post(self, fields: Mapping[str, Any]) -> httpx.Response | str:
        """The answer, or why there is none."""
        try:
            answer = self.client.post(self._url, content=json.dumps(fields))
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            cause = self._shown(first_line(error))
            if self._has_answered:
                return cause
            raise SteelyardError(
                f"Cannot reach {self._endpoint.address} ({cause}). Check the address, and that "
                "the server is running."
            ) from None
        except httpx.TimeoutException:
            return f"nothing within the timeout of {self._endpoint.timeout:g} s"
        except httpx.RequestError as error:
            return self._shown(first_line(error))
        self._has_answered = True
        return answer

    def _raise_if_hopeless(self, complaint: wire.Complaint, cause: str, is_page: bool) -> None:
        endpoint, status = self._endpoint, complaint.status
        variable = endpoint.key_variable or KEY_VARIABLE
        if complaint.is_out_of_credit:
            advice = "The account has no credit left. Add some, and run again to carry on."
        elif status == 401 or (status == 403 and not self._has_served):
            advice = f"Check the key in {variable}." if self._key else f"Set {variable} to a key."
        elif complaint.denies_access:
            advice = f"Check the model's name, {endpoint.model!r}, and the key in {variable}."
        elif status in (404, 405, 501) or 300 <= status < 400:
            advice = (
                f"Check the model's name, {endpoint.model!r}, and the address; most end in /v1."
            )
        elif status == 200 and is_page and not self._has_served:
            advice = "Check the address; most end in /v1."
        else:
            return
        raise SteelyardError(f"{self._url} answered {cause}. {advice}")

    def _do_without(self, field: str) -> None:
        with self._lock:
            if field not in self._endpoint.refused and field != "max_tokens":
                note(f"{self._endpoint.model} refuses the {field} setting; going on without it.")
            self._endpoint.refused |= {field}

    def _take_turn(self) -> None:
        pace = self._endpoint.requests_per_minute
        while not self.ended.is_set():
            with self._lock:
                now = time.monotonic()
                if (left := self._next_turn - now) <= 0:
                    self._next_turn = now + (60 / pace if pace else 0)
                    return
            self.ended.wait(left)
        raise CancelledError

    def _back_off(self, attempt: int, asked: float | None, cause: str, *, everyone: bool) -> None:
        """A rate limit is the account's, so it holds back the other threads too."""
        own = min(FIRST_WAIT_SECONDS * 2 ** min(attempt, 16), _LONGEST_BACKOFF_SECONDS)
        seconds = own * random.uniform(0.75, 1) if asked is None else asked
        with self._lock:
            if everyone:
                self._next_turn = max(self._next_turn, time.monotonic() + seconds)
            if not self._has_noted_wait:
                note(f"No reply from {self._endpoint.address} ({cause}). Waiting to try again.")
            self._has_noted_wait = True
        self.ended.wait(seconds)

    def _shown(self, message: str) -> str:
        printable = "".join(c if c.isprintable() else " " for c in redact(message, self._key)[:300])
        return " ".join(printable.split()).rstrip(".")
