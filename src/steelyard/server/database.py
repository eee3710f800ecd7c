"""Transactions and a lock that behave alike on SQLite and on PostgreSQL."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import alembic.command
import alembic.config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock, Timeout
from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError
from sqlalchemy.orm import Session

from steelyard.core.errors import SteelyardError, first_line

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
