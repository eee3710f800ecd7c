import sqlite3
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from steelyard.core.board import Row
from steelyard.core.errors import SteelyardError
from steelyard.core.executor import LocalExecutor
from steelyard.server import Server, State, back_up, restore
from steelyard.server.records import NotFound
from steelyard.server.schema import DbTable
from tests.support.board import BOARDS, archive, result, settled, submit
from tests.support.postgresql import on_both


@on_both
def test_the_migrations_make_the_models_tables(host):
    with host().database.read() as session:
        assert (
            compare_metadata(MigrationContext.configure(session.connection()), DbTable.metadata)
            == []
        )


@on_both
def test_a_newer_schema_is_refused(host):
    with host().database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(SteelyardError, match=r"schema 9999.*Upgrade"):
        host()


@on_both
def test_first_starts_at_the_same_moment_share_one_secret(home, database):
    def key(_):
        with Server(home, BOARDS, database=database) as server:
            return server.key("forms")

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(key, range(4)))) == 1
    for file in ("secret", "config.toml" if database else "steelyard.db"):
        assert (home / file).stat().st_mode & 0o077 == 0


@on_both
def test_an_id_that_no_database_can_hold_is_not_found(host):
    server = host()
    for id in ("a\0b", "\ud800", "' OR 1=1 --"):
        for ask in (server.submission, server.result):
            with pytest.raises(NotFound):
                ask(id)
    assert server.queue(owner="\0", offset=10**30, limit=-1).closed == []


def test_a_wrong_database_is_named_without_its_password_and_not_remembered(home, postgresql):
    address = postgresql.new_database().replace("tester@", "tester:hunter2@")
    with pytest.raises(SteelyardError, match="does not exist") as refusal:
        Server(home, BOARDS, database=address.replace("/postgres?", "/absent?"))
    assert "hunter2" not in str(refusal.value)
    with Server(home, BOARDS, database=address) as server:
        token = server.accounts.add("ada")
    with Server(home, BOARDS) as server:
        assert server.authenticate(token).name == "ada"
    assert not (home / "steelyard.db").exists()


@pytest.mark.parametrize("address", ["mysql://a@b/c", "sqlite://", "just words"])
def test_other_databases_are_refused(home, address):
    with pytest.raises(SteelyardError, match="postgresql://USER"):
        Server(home, BOARDS, database=address)


def test_a_damaged_database_gives_one_message(host, home):
    home.mkdir()
    (home / "steelyard.db").write_text("not a database " * 100)
    with pytest.raises(SteelyardError, match="Cannot open the database"):
        host()


def test_the_server_outlives_a_restart_of_postgresql(home, postgresql):
    with Server(home, BOARDS, database=postgresql.new_database()) as server:
        token = server.accounts.add("ada")
        server.start(LocalExecutor)
        settled(server, submit(server, token).submission.id)
        postgresql.stop()
        try:
            assert not server.health().ok
        finally:
            postgresql.start()
        settled(server, submit(server, token, 0.1).submission.id)
        assert server.health().ok


@on_both
@pytest.mark.parametrize("target", ["sqlite", "postgresql"])
def test_a_restored_server_carries_on(host, home, tmp_path, request, target):
    (home / "private").mkdir(parents=True)
    (home / "private" / "north.json").write_text('{"a": 0.25, "b": 0.75}')
    server = host(data="private")
    token = server.accounts.add("ada", "ada@example.org")
    server.admin.import_rows("guesses", [Row("Baseline", [result("north", 0.2)])])
    server.start(LocalExecutor)
    settled(server, submit(server, token).submission.id)
    server.stop()
    waiting = submit(server, token, 0.0).submission.id
    back_up(server, tmp_path / "all.zip")
    assert (tmp_path / "all.zip").stat().st_mode & 0o077 == 0

    address = request.getfixturevalue(target).new_database() if target != "sqlite" else None
    restore(tmp_path / "all.zip", tmp_path / "new", database=address)
    with Server(tmp_path / "new", BOARDS) as restored:
        assert restored.database.is_sqlite == (target == "sqlite")
        assert restored.key("forms") == server.key("forms")
        assert restored.rows("guesses") == server.rows("guesses")
        assert restored.queue() == server.queue()
        assert restored.authenticate(token) == server.authenticate(token)
        restored.start(LocalExecutor)
        settled(restored, waiting)
        assert restored.rows("guesses")[-1].measures[0].score.value == 0.5
    assert server.submission(waiting).state == State.PREVALIDATION


@on_both
def test_neither_backup_nor_restore_overwrites(host, home, tmp_path, database):
    server = host()
    server.accounts.add("ada")
    back_up(server, tmp_path / "all.zip")
    with pytest.raises(SteelyardError, match="already there"):
        back_up(server, tmp_path / "all.zip")
    with pytest.raises(SteelyardError, match="already there"):
        restore(tmp_path / "all.zip", home)
    with pytest.raises(SteelyardError, match="in use"):
        restore(
            tmp_path / "all.zip", tmp_path / "new", database=database or str(server.database.url)
        )
    assert not (tmp_path / "new").exists()


def test_a_cut_or_newer_backup_restores_nothing(host, tmp_path):
    back_up(host(), file := tmp_path / "all.zip")
    with zipfile.ZipFile(file) as packed:
        newer = {name: packed.read(name) for name in packed.namelist()}
    cases = {
        "not a whole backup": file.read_bytes()[:-100],
        "format 2.*Upgrade": archive(newer | {"backup.json": {"format": 2}}),
    }
    for message, content in cases.items():
        file.write_bytes(content)
        with pytest.raises(SteelyardError, match=message):
            restore(file, tmp_path / "new")
        assert not (tmp_path / "new").exists()


def test_tokens_and_receipts_are_stored_only_as_hashes(host, home):
    server = host()
    token = server.accounts.add("ada")
    admitted = submit(server, token)
    with closing(sqlite3.connect(home / "steelyard.db")) as connection:
        stored = "".join(connection.iterdump())
    assert admitted.submission.id in stored
    assert token[-20:] not in stored
    assert admitted.receipt[-20:] not in stored
