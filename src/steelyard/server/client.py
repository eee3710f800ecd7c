"""The JSON API, from the submitter's side."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import TypeAdapter, ValidationError
from socksio import SOCKSError

from steelyard.core.errors import SteelyardError, choose, network_cause
from steelyard.server import api
from steelyard.server.content.sending import opened
from steelyard.server.records import OPEN, Account, Admitted, BoardInfo, Draft, Queue, Submission

T = TypeVar("T")

POLL_SECONDS = 1.0
PATIENCE_SECONDS = 120
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Unreachable(SteelyardError):
    pass


class Client(AbstractContextManager["Client"]):
    def __init__(self, url: str, token: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise SteelyardError("That is not a token. Paste it again as the operator sent it.")
        try:
            address = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise SteelyardError(f"{url} is not a server's address: {error}.") from error
        try:
            self._http = httpx.Client(
                base_url=address,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                timeout=httpx.Timeout(600, connect=10),
                # A transport of our own leaves out the environment's proxies.
                transport=httpx.HTTPTransport() if address.host in _LOOPBACK else None,
            )
        except (ValueError, httpx.InvalidURL) as error:
            raise SteelyardError(f"Cannot reach {self.url} ({network_cause(error)}).") from error

    def __exit__(self, *error: object) -> None:
        self._http.close()

    def board(self, name: str) -> BoardInfo:
        boards = {board.name: board for board in self._ask(list[BoardInfo], "GET", api.BOARDS)}
        return boards[choose("board", name, boards)]

    def account(self) -> Account:
        return self._ask(Account, "GET", api.ACCOUNT)

    def queue(self, owner: str | None = None) -> Queue:
        return self._ask(Queue, "GET", api.QUEUE, params={"owner": owner} if owner else {})

    def submit(self, draft: Draft, source: str) -> Admitted:
        """`source` is a folder, an archive, a file of responses or an address on the hub."""
        self.account()  # a wrong token should not cost an upload
        with opened(draft, source) as (draft, uploads):
            files = [(api.FILES_FIELD, (upload.name, upload.file)) for upload in uploads]
            return self._ask(
                Admitted, "POST", api.SUBMISSIONS, data=draft.model_dump(), files=files or None
            )

    def submission(self, id: str) -> Submission:
        return self._ask(Submission, "GET", api.SUBMISSION.format(id=quote(id, safe="")))

    def follow(self, id: str) -> Iterator[Submission]:
        """Each change, until it is no longer open. It waits for a server that restarts."""
        last, heard = self.submission(id), time.monotonic()
        yield last
        while last.state in OPEN:
            time.sleep(POLL_SECONDS)
            try:
                found, heard = self.submission(id), time.monotonic()
            except Unreachable:
                if time.monotonic() - heard > PATIENCE_SECONDS:
                    raise
                continue
            if found != last:
                yield (last := found)

    def withdraw(self, id: str, receipt: str | None = None) -> Submission:
        path = api.WITHDRAW.format(id=quote(id, safe=""))
        return self._ask(
            Submission, "POST", path, json=api.Withdrawal(receipt=receipt).model_dump()
        )

    def _ask(self, kind: type[T], method: str, path: str, **options: Any) -> T:
        try:
            reply = self._http.request(method, path, **options)
        except (httpx.HTTPError, SOCKSError) as error:
            raise Unreachable(
                f"Cannot reach {self.url} ({network_cause(error)}). Check that the server runs, "
                "and name it with --server or STEELYARD_SERVER."
            ) from error
        try:
            if reply.is_success:
                return TypeAdapter(kind).validate_json(reply.content)
            refusal = api.ErrorBody.model_validate_json(reply.content)
        except ValidationError as error:
            raise Unreachable(
                f"{self.url} answered {reply.status_code} {reply.reason_phrase}, and not as a "
                "Steelyard server does. Check the address."
            ) from error
        raise SteelyardError(refusal.error)
