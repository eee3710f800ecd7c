"""What the server tells anyone who asks. No record holds an e-mail address or a private item."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import BaseModel

from steelyard.core.board import Form, Measure, Offer, Problem

MAX_NAME = 120
MAX_DESCRIPTION = 2000

Origin = Literal["run here", "imported", "self-reported"]
JobState = Literal["waiting", "running", "done", "failed"]


class State(StrEnum):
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
    """What a submitter fills in. It comes with uploads or with an address, never both."""

    board: str
    name: str = ""
    """Of the row. A hub model's is its id unless one is given."""
    description: str = ""
    address: str = ""
    """A hub model's id, or the id or page of a hub repository or of a folder in it."""
    revision: str = ""


class Event(BaseModel, frozen=True):
    at: datetime
    state: State
    reason: str


class Job(BaseModel, frozen=True):
    cell: str
    state: JobState
    failures: int
    error: str | None
    """Of the last failed attempt. On private data it is only a category."""


class Submission(BaseModel, frozen=True):
    id: str
    """Names it in public, and grants nothing."""
    board: str
    name: str
    description: str
    owner: str
    form: Form
    address: str | None
    commit: str | None
    digest: str
    """SHA-256 of the content."""
    submitted: datetime
    state: State
    reason: str
    """For the state."""
    position: int | None
    """From 1, while it is PENDING."""
    worker_alive: bool
    """Whether any server would take its jobs now."""
    cells_done: int
    cells_total: int
    jobs: Sequence[Job]
    problems: Sequence[Problem]
    warnings: Sequence[str]
    history: Sequence[Event]
    duplicate_of: str | None
    """Another account's earlier submission of the same content."""
    rows: Sequence[str]
    """The ids of what it put on the board, unless hidden."""
    flag: str | None
    hidden: str | None
    """`flag` and `hidden` are public reasons."""


class Admitted(BaseModel, frozen=True):
    submission: Submission
    receipt: str | None
    """Withdraws it, and is never shown again. Null if this content had been sent before."""


class Queue(BaseModel, frozen=True):
    worker_alive: bool
    open: Sequence[Submission]
    """Oldest first."""
    closed: Sequence[Submission]
    """One page of them, newest first."""
    closed_total: int
    entries: Mapping[str, int]
    """How many submissions each account has made, apart from rejected ones."""


class Quota(BaseModel, frozen=True):
    limit: int
    used: int
    next_slot: datetime | None
    """Null while a slot is free, and on a board that is closed."""


class Account(BaseModel, frozen=True):
    name: str
    quotas: Mapping[str, Quota]
    """By board."""


class BoardInfo(BaseModel, frozen=True):
    name: str
    title: str
    forms: Sequence[Form]
    quota: int
    """Valid submissions an account may make in 168 hours. 0 closes the board."""
    offer: Offer
    """With no address or key among its settings, and `private` for the name of a folder."""


class Health(BaseModel, frozen=True):
    ok: bool
    """The database answers, and no disk is full."""
    version: str
    worker_alive: bool
    open_submissions: int | None
    problem: str | None = None
    """Why it is not `ok`."""


@dataclass(frozen=True)
class PublishedCell:
    """One Result of a row. `Server.result` gives its public form."""

    id: str
    private: bool
    """Its measures are unrounded for ranking, and must be rounded wherever they are shown."""
    measures: Sequence[Measure]
    """Their draws are `array.array`s, which NumPy takes without a copy."""


@dataclass(frozen=True)
class PublishedRow:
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
    """The hub id or the name, where a row is a model."""
    parameters: int | None
    licence: str | None
    dtype: str | None
    commit: str | None
    conditions: str
    published: datetime
    cells: Sequence[PublishedCell]

    @property
    def measures(self) -> list[Measure]:
        return [measure for cell in self.cells for measure in cell.measures]
