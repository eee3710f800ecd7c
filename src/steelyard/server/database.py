"""The database: its tables, and transactions and a lock that behave alike on SQLite and PostgreSQL.

A change to a table needs a migration in `migrations/versions`. No key comes from a sequence, so
rows can be copied between databases as they are.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, ClassVar, Self

import alembic.command
import alembic.config
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock, Timeout
from sqlalchemy import (
    JSON,
    URL,
    BigInteger,
    Connection,
    Dialect,
    Engine,
    ForeignKey,
    Text,
    TypeDecorator,
    create_engine,
    event,
    func,
    make_url,
    select,
)
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

from steelyard.core.board import Form
from steelyard.core.errors import SteelyardError, first_line, quote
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
    """An account, which may submit unless it is waiting for approval."""

    __tablename__ = "accounts"
    name: Mapped[str] = mapped_column(primary_key=True)
    email: Mapped[str | None]
    created: Mapped[datetime] = mapped_column(default=now)
    waiting: Mapped[bool] = mapped_column(server_default=sqlalchemy.false())
    note: Mapped[str | None]
    """What its owner told the operator on signing up."""


class DbToken(DbTable):
    """The hash of one of an account's tokens."""

    __tablename__ = "tokens"
    digest: Mapped[str] = mapped_column(primary_key=True)
    account: Mapped[str] = mapped_column(ForeignKey("accounts.name"))
    created: Mapped[datetime] = mapped_column(default=now)


class DbSignIn(DbTable):
    """The hash of a signed-in browser's secret. It is deleted with the token that made it."""

    __tablename__ = "sign_ins"
    digest: Mapped[str] = mapped_column(primary_key=True)
    token: Mapped[str] = mapped_column(ForeignKey("tokens.digest", ondelete="CASCADE"))
    created: Mapped[datetime] = mapped_column(default=now)


class DbSignup(DbTable):
    """A recent sign-up, which counts towards the limits whatever becomes of its account."""

    __tablename__ = "signups"
    id: Mapped[str] = mapped_column(primary_key=True)
    network: Mapped[str]
    """A keyed hash of the address that it came from."""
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


# PostgreSQL's advisory locks go by number. No other application is likely to use these.
_WRITE_LOCK, _DISPATCH_LOCK = 0x5354_4C59_01, 0x5354_4C59_02
_MIGRATIONS = Path(__file__).with_name("migrations")
_alembic_lock = threading.Lock()  # Alembic keeps its context in globals


class Database:
    """A database with one writer at a time and any number of readers. Opening it migrates it."""

    def __init__(self, address: str | Path) -> None:
        self.url = _parse_address(address)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.engine = _sqlite(self.url) if self.is_sqlite else _postgresql(self.url)
        try:
            self._migrate()
        except DBAPIError as error:
            self.close()
            cause = first_line(error.orig or error).rstrip(".")
            raise SteelyardError(f"Cannot open the database {self}: {cause}.") from error

    def __str__(self) -> str:
        """Name the database without its password."""
        return str(self.url.database if self.is_sqlite else self.url.set(query={}))

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Open a session that sees one snapshot throughout."""
        options = {} if self.is_sqlite else {"isolation_level": "REPEATABLE READ"}
        with self.engine.connect() as link, Session(link.execution_options(**options)) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Open a transaction that excludes other writers, so that what it reads stays true."""
        with self.engine.connect() as connection:
            connection.execution_options(writes=True)
            with Session(connection, expire_on_commit=False) as session, session.begin():
                if not self.is_sqlite:
                    session.execute(select(func.pg_advisory_xact_lock(_WRITE_LOCK)))
                yield session

    def dispatch_lock(self) -> "SqliteLock | PostgresqlLock":
        """Make the lock whose holder alone hands out jobs. A process that dies loses it."""
        return SqliteLock(self.url) if self.is_sqlite else PostgresqlLock(self.engine)

    def close(self) -> None:
        """Close every pooled connection."""
        self.engine.dispose()

    def _migrate(self) -> None:
        config = alembic.config.Config()
        config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        with _alembic_lock, self.write() as session:
            known = [step.revision for step in ScriptDirectory.from_config(config).walk_revisions()]
            connection = config.attributes["connection"] = session.connection()
            found = MigrationContext.configure(connection).get_current_revision()
            if found is not None and found not in known:
                raise SteelyardError(
                    f"The database {self} is at schema {found}, and this version knows up to "
                    f"{known[0]}. Upgrade Steelyard."
                )
            if found != known[0]:
                alembic.command.upgrade(config, "head")


class SqliteLock:
    """A lock file beside the database."""

    def __init__(self, url: URL) -> None:
        self._lock = FileLock(f"{url.database}.lock", timeout=0, thread_local=False)
        self.release = self._lock.release

    def hold(self) -> bool:
        """Take the lock if it is free, and tell whether this process has it now."""
        with suppress(Timeout):
            return self._lock.is_locked or bool(self._lock.acquire())
        return False


class PostgresqlLock:
    """An advisory lock, which PostgreSQL keeps for as long as its connection lasts."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine.execution_options(isolation_level="AUTOCOMMIT")
        self._connection: Connection | None = None

    def hold(self) -> bool:
        """Take the lock if it is free, and tell whether this process has it now."""
        try:
            if self._connection is not None:
                self._connection.execute(select(1))
                return True
            self._connection = self._engine.connect()
            if self._connection.scalar(select(func.pg_try_advisory_lock(_DISPATCH_LOCK))):
                return True
            self._connection.close()
            self._connection = None
        except SQLAlchemyError:
            self.release()
        return False

    def release(self) -> None:
        """Give the lock up."""
        if self._connection is not None:
            self._connection.invalidate()  # back in the pool, it would keep the lock
            self._connection.close()
            self._connection = None


def _parse_address(address: str | Path) -> URL:
    if isinstance(address, Path):
        return URL.create("sqlite", database=str(address))
    advice = "The database should be postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE."
    try:
        url = make_url(address)
    except (ArgumentError, ValueError):
        raise SteelyardError(advice) from None  # the cause would quote the password
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername != "sqlite" or url.database in (None, "", ":memory:"):
        raise SteelyardError(advice)
    return url


def _sqlite(url: URL) -> Engine:
    with suppress(OSError):  # the file will hold private items, and its journals copy its mode
        Path(str(url.database)).touch(0o600, exist_ok=False)
    engine = create_engine(url, connect_args={"timeout": 60}, max_overflow=-1, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def prepare(connection: Any, _: object) -> None:
        connection.isolation_level = None  # the driver would begin only at the first write
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        writes = connection.get_execution_options().get("writes")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine


def _postgresql(url: URL) -> Engine:
    try:
        return create_engine(
            url, connect_args={"connect_timeout": 10}, pool_pre_ping=True, hide_parameters=True
        )
    except ImportError as error:
        advice = "PostgreSQL needs its driver: pip install 'steelyard[postgresql]'."
        raise SteelyardError(advice) from error
