"""The records and refusals that the server gives to anyone, and how a terminal shows them.

None of them holds an e-mail address or a private item.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Literal

from pydantic import BaseModel

from steelyard.core.board import Form, Measure, Offer, Problem
from steelyard.core.errors import SteelyardError, count
from steelyard.core.view import Grid, View

Origin = Literal["run here", "imported", "self-reported"]
JobState = Literal["waiting", "running", "done", "failed"]


class State(StrEnum):
    """The stage that a submission has reached."""

    PREVALIDATION = "PREVALIDATION"
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    FINISHED = "FINISHED"
    REJECTED = "REJECTED"
    FAILED = "FAILED"
    WITHDRAWN = "WITHDRAWN"


OPEN = (State.PREVALIDATION, State.PENDING, State.RUNNING)
"""The states in which there is work to do, and in which the owner may withdraw."""


class Draft(BaseModel, frozen=True):
    """The form that a submitter fills in. It comes with uploads or with an address, never both."""

    board: str
    name: str = ""
    """The name of the row. A hub model goes by its id unless it is given one."""
    description: str = ""
    address: str = ""
    """A hub model's id, or the id or page of a hub repository or of a folder in one."""
    revision: str = ""
    nonce: str = ""
    """Any random text. A request that repeats it with the same content gets the receipt again."""


class Event(BaseModel, frozen=True):
    """One line of a submission's history."""

    at: datetime
    state: State
    reason: str


class Job(BaseModel, frozen=True):
    """The scoring of one cell of a submission."""

    cell: str
    state: JobState
    failures: int
    error: str | None
    """Why the last attempt failed. On private data it is one of a few fixed phrases."""


class Submission(BaseModel, frozen=True):
    """All that is public about a submission."""

    id: str
    board: str
    name: str
    description: str
    owner: str
    form: Form
    address: str | None
    commit: str | None
    digest: str
    """The SHA-256 of the content."""
    submitted: datetime
    state: State
    reason: str
    position: int | None
    """Its place, counted from 1, among those that are PENDING, or in PREVALIDATION, as it is."""
    worker_alive: bool
    """Whether any server would take its jobs now."""
    cells_done: int
    cells_total: int
    jobs: Sequence[Job]
    """A withdrawn submission has only those that were done."""
    problems: Sequence[Problem]
    warnings: Sequence[str]
    history: Sequence[Event]
    duplicate_of: str | None
    """The id of another account's earlier submission of the same content."""
    rows: Sequence[str]
    """The ids of the rows that it put on the board, apart from hidden ones."""
    flag: str | None
    hidden: str | None
    """`flag` and `hidden` hold the operator's public reasons."""

    def progress(self) -> str:
        """Say in a few words how far the submission has got."""
        text = str(self.state)
        if self.position is not None:
            text += f", number {self.position} in the queue"
            text += " for checks" if self.state == State.PREVALIDATION else ""
        if self.state == State.RUNNING:
            text += f", {self.cells_done} of {self.cells_total} cells done"
        if self.state in OPEN and not self.worker_alive:
            text += "; no worker is running"
        return text

    def state_of(self, job: Job) -> str:
        """Word a job's state. Once another job has failed, no worker will take a waiting one."""
        return "stopped" if job.state == "waiting" and self.state not in OPEN else job.state

    def view(self) -> View:
        """Lay out the history, the jobs and the problems as tables."""
        history = [(_time(event.at), event.state, event.reason) for event in self.history]
        jobs = [(job.cell, self.state_of(job), job.error or "") for job in self.jobs]
        remarks = [("Problem", str(problem)) for problem in self.problems]
        remarks += [("Warning", warning) for warning in self.warnings]
        remarks += [("Flag", self.flag)] if self.flag else []
        grids = _grids(
            (("Time (UTC)", "State", "Reason"), history),
            (("Cell", "State", "Last error"), jobs),
            (("Check", ""), remarks),
        )
        subtitle = f"{self.name}, by {self.owner}, on {self.board}"
        return View(f"{self.id}: {self.progress()}", subtitle, grids)


class Admitted(BaseModel, frozen=True):
    """The reply to a submission that was accepted."""

    submission: Submission
    receipt: str | None
    """A secret that withdraws it, shown only once. It is null for content that was sent before,
    unless with the same nonce."""


class Quota(BaseModel, frozen=True):
    """How many of its slots on one board an account has used."""

    limit: int
    used: int
    next_slot: datetime | None
    """The latest time at which a slot opens. Null while one is free, and on a closed board."""
    unchecked: int = 0
    """How many of the used slots are held by submissions that their check may yet reject."""
    withdrawable: int = 0
    """How many of the used slots a withdrawal would free."""

    @property
    def may_open_soon(self) -> bool:
        """Whether a slot would open if the unchecked submissions were rejected."""
        return self.used - self.unchecked < self.limit

    def advice(self) -> str:
        """Say when the next slot opens, or nothing if one is free."""
        if self.next_slot is None:
            return ""
        opens = f"next slot opens at {_time(self.next_slot + timedelta(seconds=1))} UTC."
        if self.may_open_soon:
            return (
                f"Your quota is held by {count(self.unchecked, 'unchecked submission')}. One that "
                "is rejected or withdrawn frees its slot at once, so try again after the check. "
                f"Otherwise your {opens}"
            )
        if self.used - self.withdrawable < self.limit:
            return f"Withdrawing an open submission frees its slot at once. Otherwise your {opens}"
        return f"Your {opens}"


class Account(BaseModel, frozen=True):
    """An account's public name, and its quota on each board."""

    name: str
    quotas: Mapping[str, Quota]


class Queue(BaseModel, frozen=True):
    """Every open submission, oldest first, and one page of the closed ones, newest first."""

    worker_alive: bool
    open: Sequence[Submission]
    closed: Sequence[Submission]
    closed_total: int
    entries: Mapping[str, int]
    """How many submissions each account has made, apart from rejected ones."""

    def view(self, account: Account | None = None) -> View:
        """Lay out the submissions as a table, and the quotas of `account` as another."""
        entries = [
            (sent.id, _time(sent.submitted), sent.board, sent.name, sent.owner, sent.progress())
            for sent in (*self.open, *self.closed)
        ]
        quotas = [
            (board, f"{quota.used} of {quota.limit}", quota.advice())
            for board, quota in (account.quotas.items() if account else ())
        ]
        grids = _grids(
            (("Id", "Submitted (UTC)", "Board", "Name", "Owner", "State"), entries),
            (("Board", "Used in 7 days", "Next slot"), quotas),
        )
        title = f"Submissions of {account.name}" if account else "Submissions"
        return View(title, f"{len(self.open)} open, {self.closed_total} closed", grids)


class BoardInfo(BaseModel, frozen=True):
    """What a board takes, and under which rules."""

    name: str
    title: str
    forms: Sequence[Form]
    quota: int
    """How many valid submissions an account may make in 168 hours. 0 closes the board."""
    offer: Offer
    """The operator's offer, without paths, addresses or keys."""
    limits: Mapping[str, int] = {}
    """The limits of one submission: `upload_mb`, `unpacked_mb` and `files`."""


class Health(BaseModel, frozen=True):
    """The server is `ok` if its database answers and no disk is full. `problem` says why not."""

    ok: bool
    version: str
    worker_alive: bool
    open_submissions: int | None
    problem: str | None = None


@dataclass(frozen=True)
class PublishedCell:
    """The measures of one Result of a row. `Server.result` gives that Result's public form."""

    id: str
    private: bool
    """Private measures are unrounded for ranking, and must be rounded wherever they are shown."""
    measures: Sequence[Measure]
    """Their draws are `array.array`s, which NumPy reads without a copy."""


@dataclass(frozen=True)
class PublishedRow:
    """A method or a model on a board."""

    id: str
    board: str
    name: str
    description: str
    owner: str | None
    submission: str | None
    origin: Origin
    baseline: bool
    flag: str | None
    model: str | None
    """The model's hub id or name, on a board whose rows are models."""
    parameters: int | None
    licence: str | None
    dtype: str | None
    commit: str | None
    conditions: str
    published: datetime
    cells: Sequence[PublishedCell]

    @property
    def measures(self) -> list[Measure]:
        """The measures of all its cells."""
        return [measure for cell in self.cells for measure in cell.measures]


class Refusal(SteelyardError):
    """The server turned a request down. Anyone may see the message; `status` is the HTTP code."""

    status = 400


class Unauthorised(Refusal):
    """The token is missing, unknown or revoked."""

    status = 401


class Forbidden(Refusal):
    """The caller may not do this."""

    status = 403


class NotFound(Refusal):
    """There is no board, row, account or submission of that name."""

    status = 404


class Conflict(Refusal):
    """The request does not fit the current state of what it names."""

    status = 409


class TooLarge(Refusal):
    """The submission is past one of the server's limits."""

    status = 413


class BadInput(Refusal):
    """The request has a mistake that its sender can put right."""

    status = 422


class Unavailable(Refusal):
    """The server lacks disk space or the hub, and may do it later."""

    status = 503


class QuotaExceeded(Refusal):
    """The account has no free slot on the board until `next_slot`, or a check that ends sooner."""

    status = 429

    def __init__(self, message: str, next_slot: datetime, *, soon: bool = False) -> None:
        super().__init__(message)
        self.next_slot, self._soon = next_slot, soon

    @property
    def retry_after(self) -> int:
        """The seconds after which it is worth trying again, for the header of that name."""
        seconds = max(1, math.ceil((self.next_slot - datetime.now(UTC)).total_seconds()))
        return min(seconds, 60) if self._soon else seconds


def _grids(*tables: tuple[Sequence[str], Sequence[Sequence[str]]]) -> list[Grid]:
    return [Grid("", header, rows, numeric=False) for header, rows in tables if rows]


def _time(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}" if moment else ""
