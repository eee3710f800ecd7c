import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import alembic.command
import alembic.config
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, create_engine, text

import steelyard
from steelyard.core.errors import SteelyardError
from steelyard.core.executor import LocalExecutor
from steelyard.server import Application, Server
from steelyard.server.database import DbTable
from steelyard.server.records import NotFound
from tests.support.board import BOARDS, settled, submit
from tests.support.postgresql import on_both

RELEASED = Path(__file__).parents[1] / "formats" / "samples" / "0.1.0"


def copy_into_revision_0001(source, address):
    engine = create_engine(address.replace("postgresql:", "postgresql+psycopg:"))
    config, tables = alembic.config.Config(), MetaData()
    config.set_main_option("script_location", "steelyard.server:migrations")
    with engine.begin() as target:
        config.attributes["connection"] = target
        alembic.command.upgrade(config, "0001")
        tables.reflect(source)
        for table in tables.sorted_tables:
            target.execute(table.delete())
            target.execute(table.insert(), source.execute(table.select()).mappings().all())
    engine.dispose()


@on_both
def test_the_released_database_keeps_its_accounts_and_takes_new_ones(home, database):
    home.mkdir()
    for name in ("config.toml", "steelyard.db"):
        shutil.copy(RELEASED / name, home)
    old = create_engine(f"sqlite:///{home / 'steelyard.db'}")
    with old.begin() as source:
        assert source.scalar(text("SELECT version_num FROM alembic_version")) == "0001"
        known = {"digest": hashlib.sha256(b"token_old").hexdigest()}
        source.execute(text("UPDATE tokens SET digest = :digest"), known)
        if database:
            copy_into_revision_0001(source, database)
    old.dispose()

    with Server(home, steelyard.app.boards(), database=database) as server:
        assert server.config.signup == "closed"
        account = server.authenticate(server.accounts.sign_in("token_old"))
        assert [sent.owner for sent in server.queue().open] == [account.name] == ["sample"]
        assert len(server.rows("circuits")) == 1
    (home / "config.toml").write_text('format = 1\nsignup = "approval"\n')
    with Server(home, {}, database=database) as server:
        server.sign_up(Application(name="new", email="new@example.org"), "127.0.0.1")
        assert [row[0] for row in server.accounts.waiting().rows] == ["new"]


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
