"""The tables. A change here needs a migration in `migrations/versions`.

No key comes from a sequence, so rows can be copied between databases as they are.
"""

from datetime import UTC, datetime
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    Enum,
    ForeignKey,
    MetaData,
    Text,
    TypeDecorator,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from steelyard.core.board import Form
from steelyard.server.records import JobState, Origin, State


def now() -> datetime:
    return datetime.now(UTC)


def storable(text: str) -> str:
    """PostgreSQL takes no NUL, and neither a database nor a page half of a surrogate pair."""
    return text.encode(errors="replace").decode().replace("\0", "?")


class _Utc(TypeDecorator[datetime]):
    """SQLite keeps no time zone."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class _Text(TypeDecorator[str]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and storable(value)


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map: ClassVar = {str: _Text, datetime: _Utc, list[Any]: JSON}


class Pulse(Base):
    """One row, through which processes learn of each other."""

    __tablename__ = "pulse"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    revision: Mapped[int] = mapped_column(BigInteger)
    """Grows with every change to the published rows."""
    heartbeat: Mapped[datetime | None]


class Account(Base):
    __tablename__ = "accounts"
    name: Mapped[str] = mapped_column(primary_key=True)
    email: Mapped[str | None]
    created: Mapped[datetime] = mapped_column(default=now)


class Token(Base):
    __tablename__ = "tokens"
    digest: Mapped[str] = mapped_column(primary_key=True)
    account: Mapped[str] = mapped_column(ForeignKey("accounts.name"))
    created: Mapped[datetime] = mapped_column(default=now)


class Submission(Base):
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
    state: Mapped[State] = mapped_column(Enum(State, native_enum=False, length=16), index=True)
    problems: Mapped[list[Any]] = mapped_column(default=list)
    warnings: Mapped[list[Any]] = mapped_column(default=list)
    runs_code: Mapped[bool] = mapped_column(default=False)
    saw_private: Mapped[bool] = mapped_column(default=False)
    """Its code has run on private data, so it keeps its slot whatever becomes of it."""

    events: Mapped[list["Event"]] = relationship(order_by="Event.number")
    jobs: Mapped[list["Job"]] = relationship(order_by="Job.number", back_populates="submission")
    rows: Mapped[list["Row"]] = relationship(order_by="Row.id")


class Event(Base):
    __tablename__ = "events"
    submission_id: Mapped[str] = mapped_column(ForeignKey("submissions.id"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime] = mapped_column(default=now)
    state: Mapped[State] = mapped_column(Enum(State, native_enum=False, length=16))
    reason: Mapped[str]


class Job(Base):
    __tablename__ = "jobs"
    submission_id: Mapped[str] = mapped_column(ForeignKey("submissions.id"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    cell: Mapped[str | None]
    """Null for the check that every submission begins with."""
    state: Mapped[JobState] = mapped_column(Text, default="waiting", index=True)
    attempt: Mapped[int] = mapped_column(default=0)
    """Counts the claims. Only the holder of the last one may report."""
    failures: Mapped[int] = mapped_column(default=0)
    losses: Mapped[int] = mapped_column(default=0)
    """How often the server died while it ran."""
    not_before: Mapped[datetime] = mapped_column(default=now)
    error: Mapped[str | None]
    traceback: Mapped[str | None] = mapped_column(deferred=True)
    outcome: Mapped[str | None] = mapped_column(deferred=True)
    """`traceback` and `outcome` can hold private items, and are for the operator alone."""

    submission: Mapped[Submission] = relationship(back_populates="jobs")


class Row(Base):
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

    cells: Mapped[list["Cell"]] = relationship(cascade="all, delete-orphan")


class Cell(Base):
    """Changed only when a newer release first opens it, so what was read of it can be kept."""

    __tablename__ = "cells"
    id: Mapped[str] = mapped_column(primary_key=True)
    row_id: Mapped[str] = mapped_column(ForeignKey("board_rows.id"), index=True)
    private: Mapped[bool]
    measures: Mapped[list[Any]]
    """Each with the number of its draws in place of them."""
    draws: Mapped[bytes] = mapped_column(deferred=True)
    """Of all its measures in turn, as little-endian doubles."""
    result: Mapped[str] = mapped_column(deferred=True)
    """The public Result."""
    version: Mapped[int] = mapped_column(server_default="1")
    """That of `Scored` when it was measured."""
