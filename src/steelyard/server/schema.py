"""The database's tables. A change here needs a migration in `migrations/versions`.

No key comes from a sequence, so rows can be copied between databases as they are.
"""

import logging
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar, Self

import sqlalchemy
from sqlalchemy import JSON, BigInteger, Dialect, ForeignKey, Text, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

from steelyard.core.board import Form
from steelyard.core.errors import quote
from steelyard.server.records import JobState, NotFound, Origin, State

log = logging.getLogger(__name__)

HEARTBEAT_TIMEOUT = timedelta(seconds=20)
"""A dispatcher whose last heartbeat is this old is taken for dead."""

_NEXT_STATES = {
    None: {State.PREVALIDATION},
    State.PREVALIDATION: {State.PENDING, State.REJECTED, State.WITHDRAWN},
    State.PENDING: {State.RUNNING, State.WITHDRAWN},
    State.RUNNING: {State.FINISHED, State.FAILED, State.WITHDRAWN},
    State.FAILED: {State.PENDING},
}


def now() -> datetime:
    """Give the current time in UTC."""
    return datetime.now(UTC)


def storable(text: str) -> str:
    """Replace NUL, which PostgreSQL refuses, and lone surrogates, which nothing can encode."""
    return text.encode(errors="replace").decode().replace("\0", "?")


class _UtcTime(TypeDecorator[datetime]):
    """Stores times in UTC, since SQLite keeps no time zone."""

    impl = sqlalchemy.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class _StorableText(TypeDecorator[str]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and storable(value)


class DbTable(DeclarativeBase):
    """The base class of every table."""

    metadata = sqlalchemy.MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        str: _StorableText,
        datetime: _UtcTime,
        list[Any]: JSON,
        State: sqlalchemy.Enum(State, native_enum=False, length=16),
    }


class DbStatus(DbTable):
    """A single row, through which the processes of one server learn of each other."""

    __tablename__ = "pulse"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    revision: Mapped[int] = mapped_column(BigInteger)
    """Grows with every change to the published rows."""
    heartbeat: Mapped[datetime | None]


class DbAccount(DbTable):
    """An account that may submit."""

    __tablename__ = "accounts"
    name: Mapped[str] = mapped_column(primary_key=True)
    email: Mapped[str | None]
    created: Mapped[datetime] = mapped_column(default=now)


class DbToken(DbTable):
    """The hash of one of an account's tokens."""

    __tablename__ = "tokens"
    digest: Mapped[str] = mapped_column(primary_key=True)
    account: Mapped[str] = mapped_column(ForeignKey("accounts.name"))
    created: Mapped[datetime] = mapped_column(default=now)


class DbSubmission(DbTable):
    """A stored submission. Its state changes only through `move`."""

    __tablename__ = "submissions"
    id: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(ForeignKey("accounts.name"), index=True)
    board: Mapped[str]
    name: Mapped[str]
    description: Mapped[str]
    form: Mapped[Form] = mapped_column(Text)
    address: Mapped[str | None]
    commit: Mapped[str | None]
    parameters: Mapped[int | None] = mapped_column(BigInteger)
    licence: Mapped[str | None]
    digest: Mapped[str] = mapped_column(index=True)
    offer_digest: Mapped[str]
    """Under another offer, the same content is a new submission."""
    receipt_digest: Mapped[str]
    duplicate_of: Mapped[str | None]
    submitted: Mapped[datetime] = mapped_column(default=now)
    state: Mapped[State] = mapped_column(index=True)
    problems: Mapped[list[Any]] = mapped_column(default=list)
    warnings: Mapped[list[Any]] = mapped_column(default=list)
    runs_code: Mapped[bool] = mapped_column(default=False)
    saw_private: Mapped[bool] = mapped_column(default=False)
    """Its code has run on private data, so it keeps its slot however it ends."""

    history: Mapped[list["DbEvent"]] = relationship(order_by="DbEvent.number")
    jobs: Mapped[list["DbJob"]] = relationship(order_by="DbJob.number", back_populates="submission")
    rows: Mapped[list["DbRow"]] = relationship(order_by="DbRow.id")

    @classmethod
    def find(cls, session: Session, id: str) -> Self:
        """Load a submission by its id, or refuse with `NotFound`."""
        if (found := session.get(cls, id.strip())) is None:
            raise NotFound(f"There is no submission {quote(id)}.")
        return found

    def move(self, state: State, reason: str) -> None:
        """Change the state, for a public reason."""
        assert state in _NEXT_STATES.get(self.state, ()), f"{self.state} to {state}"
        self.state = state
        if state in (State.FAILED, State.WITHDRAWN):
            for job in self.jobs:
                if job.state == "running":  # the dispatcher stops what is no longer claimed
                    job.state = "waiting"
        self.remark(reason)

    def remark(self, reason: str) -> None:
        """Add a public line to the history."""
        self.history.append(DbEvent(number=len(self.history), state=self.state, reason=reason))
        log.info("%s on %s is %s: %s", self.id, self.board, self.state, reason)


OLDEST_FIRST = (DbSubmission.submitted, DbSubmission.id)


class DbEvent(DbTable):
    """One line of a submission's history."""

    __tablename__ = "events"
    submission_id: Mapped[str] = mapped_column(ForeignKey("submissions.id"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime] = mapped_column(default=now)
    state: Mapped[State]
    reason: Mapped[str]


class DbJob(DbTable):
    """The check of a submission, or the scoring of one of its cells."""

    __tablename__ = "jobs"
    submission_id: Mapped[str] = mapped_column(ForeignKey("submissions.id"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    cell: Mapped[str | None]
    """Null for the check that every submission begins with."""
    state: Mapped[JobState] = mapped_column(Text, default="waiting", index=True)
    attempt: Mapped[int] = mapped_column(default=0)
    """How often the job has been claimed. Only the holder of the last claim may report."""
    failures: Mapped[int] = mapped_column(default=0)
    losses: Mapped[int] = mapped_column(default=0)
    """How often the server died while the job ran."""
    not_before: Mapped[datetime] = mapped_column(default=now)
    error: Mapped[str | None]
    traceback: Mapped[str | None] = mapped_column(deferred=True)
    outcome: Mapped[str | None] = mapped_column(deferred=True)
    """`traceback` and `outcome` can hold private items, so only the operator may see them."""

    submission: Mapped[DbSubmission] = relationship(back_populates="jobs")


class DbRow(DbTable):
    """A method or a model on a board, under one set of conditions."""

    __tablename__ = "board_rows"
    id: Mapped[str] = mapped_column(primary_key=True)
    board: Mapped[str] = mapped_column(index=True)
    name: Mapped[str]
    description: Mapped[str]
    owner: Mapped[str | None]
    submission_id: Mapped[str | None] = mapped_column(ForeignKey("submissions.id"), index=True)
    origin: Mapped[Origin] = mapped_column(Text)
    baseline: Mapped[bool] = mapped_column(default=False)
    flag: Mapped[str | None]
    hidden: Mapped[str | None]
    model: Mapped[str | None]
    parameters: Mapped[int | None] = mapped_column(BigInteger)
    licence: Mapped[str | None]
    dtype: Mapped[str | None]
    commit: Mapped[str | None]
    conditions: Mapped[str]
    published: Mapped[datetime] = mapped_column(default=now)

    cells: Mapped[list["DbCell"]] = relationship(cascade="all, delete-orphan")


class DbCell(DbTable):
    """One Result of a row. It changes only when a newer release opens it, so it can be cached."""

    __tablename__ = "cells"
    id: Mapped[str] = mapped_column(primary_key=True)
    row_id: Mapped[str] = mapped_column(ForeignKey("board_rows.id"), index=True)
    private: Mapped[bool]
    measures: Mapped[list[Any]]
    """Each measure holds the number of its draws in place of the draws."""
    draws: Mapped[bytes] = mapped_column(deferred=True)
    """The draws of all the measures in turn, as little-endian doubles."""
    result: Mapped[str] = mapped_column(deferred=True)
    """The public Result, as JSON."""
    version: Mapped[int] = mapped_column(server_default="1")
    """The `MEASURES_VERSION` under which it was measured."""
