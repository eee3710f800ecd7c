"""Transactions that behave alike on SQLite and PostgreSQL: one writer, any number of readers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session

from steelyard.core.errors import SteelyardError, first_line

WRITE_LOCK = 0x5354_4C59_01  # any number that no other application is likely to lock
_MIGRATIONS = Path(__file__).with_name("migrations")
_alembic = threading.Lock()  # it keeps its context in globals


class Database:
    """Brought up to this version's tables on opening."""

    def __init__(self, address: str | Path) -> None:
        self.url = _parse(address)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.engine = _sqlite(self.url) if self.is_sqlite else _postgresql(self.url)
        try:
            self._migrate()
        except DBAPIError as error:
            self.close()
            cause = first_line(error.orig or error).rstrip(".")
            raise SteelyardError(f"Cannot open the database {self}: {cause}.") from error

    def __str__(self) -> str:
        """Without the password."""
        return str(self.url.database if self.is_sqlite else self.url.set(query={}))

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Sees one moment throughout."""
        options = {} if self.is_sqlite else {"isolation_level": "REPEATABLE READ"}
        with (
            self.engine.connect() as connection,
            Session(connection.execution_options(**options)) as session,
        ):
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Waits for every other writer, in any process, so what it reads stays true to its end."""
        with self.engine.connect() as connection:
            connection.execution_options(writes=True)
            with Session(connection, expire_on_commit=False) as session, session.begin():
                if not self.is_sqlite:
                    session.execute(select(func.pg_advisory_xact_lock(WRITE_LOCK)))
                yield session

    def close(self) -> None:
        self.engine.dispose()

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        with _alembic, self.write() as session:
            known = [step.revision for step in ScriptDirectory.from_config(config).walk_revisions()]
            connection = config.attributes["connection"] = session.connection()
            found = MigrationContext.configure(connection).get_current_revision()
            if found is not None and found not in known:
                raise SteelyardError(
                    f"The database {self} is at schema {found}, and this version knows up to "
                    f"{known[0]}. Upgrade Steelyard."
                )
            if found != known[0]:
                command.upgrade(config, "head")


def _parse(address: str | Path) -> URL:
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
    with suppress(OSError):  # it will hold private items, and its journals take the same mode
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
        raise SteelyardError(
            "PostgreSQL needs its driver: pip install 'steelyard[postgresql]'."
        ) from error
