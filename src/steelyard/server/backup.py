"""Saving a whole server in one zip, and restoring it.

The zip holds the database as a SQLite file, whichever kind the server uses.
"""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import tomlkit
from sqlalchemy import insert, select

from steelyard.core.errors import SteelyardError, first_line
from steelyard.core.files import StrPath, as_path, check_vacant, check_writable, drafting, too_new
from steelyard.server.config import Home, read_text, write_privately
from steelyard.server.database import Database
from steelyard.server.rows import bump_revision
from steelyard.server.schema import DbStatus, DbTable
from steelyard.server.service import Server
from steelyard.server.uploads import write_zip

FORMAT = 1
_MANIFEST = "backup.json"
_ROWS_PER_BATCH = 50


def back_up(server: Server, path: StrPath) -> None:
    """Write a backup, even while the server runs. It holds the secret, so only you can read it."""
    target, home = as_path(path), server.home
    check_writable(target)
    if target.exists():
        raise SteelyardError(f"{path} is already there. Move it away, or name a new file.")
    try:
        with TemporaryDirectory(prefix=".steelyard-", dir=target.parent) as scratch:
            copy, draft = Path(scratch, home.sqlite.name), Path(scratch, "backup.zip")
            with closing(Database(copy)) as database:
                _copy_tables(server.database, database)
            with draft.open("wb") as file:
                with write_zip(file) as packed:
                    packed.writestr(_MANIFEST, json.dumps({"format": FORMAT}))
                    packed.write(copy, copy.name)
                    # Listed after the database is copied, so that no submission lacks its upload.
                    for member in _files(server):
                        packed.write(member, member.relative_to(home.folder))
                file.flush()
                os.fsync(file.fileno())
            draft.chmod(0o600)
            draft.replace(target)
    except OSError as error:
        raise SteelyardError(f"Cannot write the backup {path}: {error}.") from error


def restore(path: StrPath, home: StrPath, *, database: str | None = None) -> None:
    """Make a new home from a backup, on SQLite or on an empty `database`. Overwrite nothing."""
    check_vacant(home)
    with drafting(home) as folder:
        folder.mkdir(mode=0o700)
        draft = Home(folder)
        _extract(as_path(path), draft)
        config = tomlkit.parse(read_text(draft.config))
        config.pop("database", None)
        with closing(Database(draft.sqlite)) as source:
            if database:
                with closing(Database(database)) as target:
                    _copy_tables(source, target)
                config["database"] = database
        if database:
            draft.sqlite.unlink()
        write_privately(draft.config, tomlkit.dumps(config))
        draft.secret.chmod(0o600)


def _files(server: Server) -> Iterator[Path]:
    home = server.home
    named = (table.private_folder for table in server.config.boards.values())
    inside = [f for f in named if f and Path(os.path.normpath(f)).is_relative_to(home.folder)]
    yield from (home.config, home.secret)
    yield from sorted({f for top in (home.uploads, *inside) for f in top.rglob("*") if f.is_file()})


def _extract(path: Path, draft: Home) -> None:
    try:
        with zipfile.ZipFile(path) as packed:
            written = int(json.loads(packed.read(_MANIFEST))["format"])
            if written <= FORMAT:
                for needed in (draft.config, draft.secret, draft.sqlite):
                    packed.getinfo(needed.name)
                packed.extractall(draft.folder, set(packed.namelist()) - {_MANIFEST})
    except OSError as error:
        raise SteelyardError(f"Cannot restore {path}: {error.strerror}.") from error
    except Exception as error:  # zipfile and zlib share no base class
        raise SteelyardError(f"{path} is not a whole backup: {first_line(error)}.") from error
    if written > FORMAT:
        raise too_new(path, "backup", written, FORMAT)


def _copy_tables(source: Database, target: Database) -> None:
    tables = [table for table in DbTable.metadata.sorted_tables if table is not DbStatus.__table__]
    with source.read() as reader, target.write() as writer:
        if any(writer.execute(select(table).limit(1)).first() for table in tables):
            raise SteelyardError(f"The database {target} is in use. Name an empty one.")
        for table in tables:
            rows = reader.execute(select(table).execution_options(yield_per=_ROWS_PER_BATCH))
            for batch in rows.mappings().partitions():
                writer.execute(insert(table), [dict(row) for row in batch])
        bump_revision(writer)
