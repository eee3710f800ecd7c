"""The right to hand out a database's jobs. One process has it, and loses it by dying."""

from contextlib import suppress

from filelock import FileLock, Timeout
from sqlalchemy import Connection, func, select
from sqlalchemy.exc import SQLAlchemyError

from steelyard.server.store.database import WRITE_LOCK, Database


class FileTurn:
    def __init__(self, database: Database) -> None:
        self._lock = FileLock(f"{database.url.database}.lock", thread_local=False)

    def hold(self) -> bool:
        """Take it if it is free; says whether this process has it now."""
        if not self._lock.is_locked:
            with suppress(Timeout):
                self._lock.acquire(timeout=0)
        return self._lock.is_locked

    def release(self) -> None:
        self._lock.release()


class AdvisoryTurn:
    """PostgreSQL keeps the lock for as long as the connection lasts."""

    def __init__(self, database: Database) -> None:
        self._engine = database.engine
        self._connection: Connection | None = None

    def hold(self) -> bool:
        try:
            if self._connection is not None:
                self._connection.execute(select(1))
                return True
            self._connection = self._engine.connect().execution_options(
                isolation_level="AUTOCOMMIT"
            )
            if self._connection.scalar(select(func.pg_try_advisory_lock(WRITE_LOCK + 1))):
                return True
            self._connection.close()
            self._connection = None
        except SQLAlchemyError:
            self.release()
        return False

    def release(self) -> None:
        if self._connection is not None:
            self._connection.invalidate()  # in the pool, it would keep the lock
            self._connection.close()
            self._connection = None


def turn_at(database: Database) -> FileTurn | AdvisoryTurn:
    return FileTurn(database) if database.is_sqlite else AdvisoryTurn(database)
