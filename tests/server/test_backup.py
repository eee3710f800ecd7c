import zipfile

import pytest

from steelyard.core.board import Row
from steelyard.core.errors import SteelyardError
from steelyard.core.executor import LocalExecutor
from steelyard.server import Application, Server, State, back_up, restore
from steelyard.server.accounts import NotApproved
from tests.support.board import BOARDS, archive, result, settled, submit
from tests.support.postgresql import on_both


@on_both
@pytest.mark.parametrize("target", ["sqlite", "postgresql"])
def test_a_restored_server_carries_on(host, home, tmp_path, request, target):
    (home / "private").mkdir(parents=True)
    (home / "private" / "north.json").write_text('{"a": 0.25, "b": 0.75}')
    server = host(data="private", site={"signup": "approval"})
    token = server.accounts.add("ada", "ada@example.org")
    browser = server.accounts.sign_in(token)
    asked = server.sign_up(Application(name="bo", email="bo@example.org", note="Hello"), "::1")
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
        assert restored.authenticate(browser).name == "ada"
        assert restored.accounts.waiting() == server.accounts.waiting()
        with pytest.raises(NotApproved):
            restored.authenticate(asked)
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
