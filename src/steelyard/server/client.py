"""The routes of the JSON API, which `web/api.py` serves, and a client that calls them."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError
from socksio import SOCKSError

from steelyard.core.board import Board
from steelyard.core.errors import SteelyardError, choose, network_cause
from steelyard.core.files import StrPath
from steelyard.server.records import OPEN, Account, Admitted, BoardInfo, Draft, Queue, Submission
from steelyard.server.uploads import open_source

HEALTH = "/api/health"
BOARDS = "/api/boards"
ACCOUNT = "/api/account"
QUEUE = "/api/queue"
SUBMISSIONS = "/api/submissions"
SUBMISSION = "/api/submissions/{id}"
WITHDRAW = "/api/submissions/{id}/withdraw"

POLL_SECONDS = 1.0
PATIENCE_SECONDS = 120
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

T = TypeVar("T")


class ErrorBody(BaseModel):
    """The body of every refusal."""

    error: str
    next_slot: datetime | None = None


class ServerUnreachable(SteelyardError):
    """Nothing answered at the address, or not as a Steelyard server does."""


class Client(AbstractContextManager["Client"]):
    """Calls a leaderboard server, as the account that `token` belongs to."""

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
                # An explicit transport ignores the environment's proxies.
                transport=httpx.HTTPTransport() if address.host in _LOOPBACK else None,
            )
        except (ValueError, httpx.InvalidURL) as error:
            raise SteelyardError(f"Cannot reach {self.url} ({network_cause(error)}).") from error

    def __exit__(self, *error: object) -> None:
        self._http.close()

    def board(self, name: str) -> BoardInfo:
        """Fetch a board's rules."""
        boards = {board.name: board for board in self._ask(list[BoardInfo], "GET", BOARDS)}
        return boards[choose("board", name, boards)]

    def account(self) -> Account:
        """Fetch the token's account and its quotas."""
        return self._ask(Account, "GET", ACCOUNT)

    def queue(self, owner: str | None = None) -> Queue:
        """Fetch the submissions of one account, or of all."""
        return self._ask(Queue, "GET", QUEUE, params={"owner": owner} if owner else {})

    def submit(self, draft: Draft, source: StrPath, boards: Mapping[str, Board] = {}) -> Admitted:
        """Send a folder, an archive, a file of responses or an address on the hub.

        If its board is among `boards`, what the source keeps elsewhere is sent with it.
        """
        self.account()  # a wrong token should not cost an upload
        board = boards.get(self.board(draft.board).name) if boards else None
        with open_source(draft, os.fspath(source), board) as (draft, uploads):
            files = [("files", (upload.name, upload.file)) for upload in uploads] or None
            return self._ask(Admitted, "POST", SUBMISSIONS, data=draft.model_dump(), files=files)

    def submission(self, id: str) -> Submission:
        """Fetch a submission's state, jobs and history."""
        return self._ask(Submission, "GET", SUBMISSION.format(id=quote(id, safe="")))

    def follow(self, id: str) -> Iterator[Submission]:
        """Yield a submission at each change until it closes, waiting out a server's restart."""
        last, heard = self.submission(id), time.monotonic()
        yield last
        while last.state in OPEN:
            time.sleep(POLL_SECONDS)
            try:
                found, heard = self.submission(id), time.monotonic()
            except ServerUnreachable:
                if time.monotonic() - heard > PATIENCE_SECONDS:
                    raise
                continue
            if found != last:
                yield (last := found)

    def withdraw(self, id: str, receipt: str | None = None) -> Submission:
        """Withdraw an open submission, by the client's token or by its receipt."""
        path = WITHDRAW.format(id=quote(id, safe=""))
        return self._ask(Submission, "POST", path, json={"receipt": receipt})

    def _ask(self, kind: type[T], method: str, path: str, **options: Any) -> T:
        try:
            reply = self._http.request(method, path, **options)
        except (httpx.HTTPError, SOCKSError) as error:
            raise ServerUnreachable(
                f"Cannot reach {self.url} ({network_cause(error)}). Check that the server runs, "
                "and name it with --server or STEELYARD_SERVER."
            ) from error
        try:
            if reply.is_success:
                return TypeAdapter(kind).validate_json(reply.content)
            refusal = ErrorBody.model_validate_json(reply.content)
        except ValidationError as error:
            raise ServerUnreachable(
                f"{self.url} answered {reply.status_code} {reply.reason_phrase}, and not as a "
                "Steelyard server does. Check the address."
            ) from error
        raise SteelyardError(refusal.error)
