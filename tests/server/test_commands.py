import json
import socket
from pathlib import Path

import pytest

from steelyard.app import registry
from steelyard.core.executor import LocalExecutor
from steelyard.server import Application, Server, State, client, dry_run
from steelyard.server.config import read_config
from tests.support.board import BOARDS, MARKER, result, settled, submit
from tests.support.site import hosted


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A served home whose jobs run only when a test starts them."""
    home = tmp_path_factory.mktemp("site")
    with Server(home, BOARDS) as server, hosted(server) as visitor:
        server.url = str(visitor.base_url).rstrip("/")
        yield server


@pytest.fixture
def small_boards(monkeypatch):
    monkeypatch.setattr(registry, "boards", lambda: BOARDS)
    monkeypatch.setattr(client, "POLL_SECONDS", 0.05)
    for name in ("HOME", "DATABASE", "SERVER", "TOKEN"):
        monkeypatch.delenv(f"STEELYARD_{name}", raising=False)


@pytest.fixture
def user(cli, site, small_boards, monkeypatch, request):
    """The command line of someone with an account."""
    status, token, _ = cli(
        "admin", "add-account", request.node.name[:60], "--home", site.home.folder
    )
    assert status == 0
    monkeypatch.setenv("STEELYARD_SERVER", site.url)
    monkeypatch.setenv("STEELYARD_TOKEN", token)
    yield cli
    site.stop()


@pytest.fixture
def admin(cli, home, small_boards):
    return lambda *arguments: cli("admin", *arguments, "--home", home)


def guesses(folder, **tasks):
    for task, order in tasks.items():
        (folder / task).mkdir(parents=True)
        (folder / task / f"{task}.json").write_text(json.dumps(order))
    return folder


def test_submit_status_withdraw(user, tmp_path, monkeypatch):
    one, two, three = (guesses(tmp_path / f"[b]{n}", north={"guess": n}) for n in range(3))
    status, out, err = user("submit", "guesses", one, "--json", "--out", tmp_path / "sent.json")
    admitted = json.loads(out)
    assert json.loads((tmp_path / "sent.json").read_text()) == admitted
    id = admitted["submission"]["id"]
    assert status == 0
    assert admitted["receipt"] in err
    assert f"before, as {id}" in user("submit", "guesses", one)[2]
    assert "number 1 in the queue for checks; no worker is running" in user("status", id)[1]

    assert user("submit", "guesses", two)[0] == 0
    status, _, err = user("submit", "guesses", three)
    assert (status, "next slot opens" in err) == (2, True)
    listing = user("status")[1]
    assert all(text in listing for text in (id, "[b]0", "2 of 2"))

    monkeypatch.delenv("STEELYARD_TOKEN")
    assert user("withdraw", id)[0] == 2
    assert "WITHDRAWN" in user("withdraw", id, "--receipt", admitted["receipt"])[1]


def test_waiting_ends_with_the_outcome(user, site, tmp_path):
    site.start(LocalExecutor)
    good, bad = guesses(tmp_path / "a", north={"guess": 7}), guesses(tmp_path / "b", east={})
    status, out, _ = user("submit", "guesses", good, "--wait", "--name", "Mine")
    assert (status, "FINISHED" in out) == (0, True)
    assert site.rows("guesses")[-1].name == "Mine"
    status, out, _ = user("submit", "guesses", bad, "--wait")
    assert (status, "east.json: expected a guess; found none." in out) == (1, True)


def test_a_dry_run_scores_public_data_and_sends_nothing(user, site, tmp_path):
    before = site.queue()
    status, out, _ = user(
        "submit", "guesses", guesses(tmp_path / "a", north={"guess": 0.5}), "--dry-run", "--json"
    )
    assert status == 0
    assert json.loads(out)["results"] == [result("north", 0.5).model_dump()]
    status, _, err = user("submit", "guesses", guesses(tmp_path / "b", east={}), "--dry-run")
    assert (status, "2 problems" in err) == (2, True)
    assert site.queue() == before


def test_a_dry_run_from_python(tmp_path):
    report = dry_run(BOARDS["guesses"], guesses(tmp_path, north={"guess": 0.5}), data="starter")
    assert report.results == [result("north", 0.5)]


def test_a_submitters_mistakes(user, tmp_path, server):
    folder = guesses(tmp_path / "a", north={"guess": 8})
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        cases = {
            "no file or folder": ("submit", "guesses", tmp_path / "absent"),
            "Did you mean 'guesses'": ("submit", "guess", folder),
            "unknown or revoked": ("submit", "guesses", folder, "--token", "wrong"),
            "not a token": ("status", "--token", "tökén"),
            "go with --dry-run": ("submit", "guesses", folder, "--limit", 3),
            "no submission": ("status", "absent"),
            "Cannot reach": ("status", "--server", f"127.0.0.1:{deaf.getsockname()[1]}"),
            "not as a Steelyard server": ("status", "--server", server.url),
        }
        for message, arguments in cases.items():
            status, out, err = user(*arguments)
            assert (status, out, message in err) == (2, "", True), err


def test_a_port_in_use_gives_one_message(cli, site, home, small_boards):
    status, _, err = cli("serve", "--home", home, "--port", site.url.rpartition(":")[2])
    assert (status, "already in use" in err) == (2, True)


def test_accounts(admin, home):
    assert "not a server's home" in admin("accounts")[2]
    assert not home.exists()
    assert admin("init")[1].strip() == str(home / "config.toml")
    admin("add-account", "ada", "--email", "ada@example.org")
    assert json.loads(admin("token", "ada", "--json")[1])["token"].startswith("token_")
    assert json.loads(admin("accounts", "--json")[1]) == [
        {"name": "ada", "email": "ada@example.org", "tokens": "2", "submissions": "0"}
    ]
    assert "Revoked 2 tokens" in admin("revoke", "ada")[2]
    assert admin("revoke", "bo")[0] == 2


def test_those_who_wait_are_listed_approved_and_declined(admin, home):
    def listed(command):
        return [row["name"] for row in json.loads(admin(command, "--json")[1])]

    with Server(home, BOARDS) as server:
        for name in ("Ada L", "bo", "cy"):
            server.sign_up(Application(name=name, email="a@example.org", note="[b]Hi"), "::1")
    assert "3 accounts to approve" in admin("accounts")[2]
    assert "[b]Hi" in admin("waiting")[1]
    assert (admin("approve", "Ada L", "cy")[0], listed("waiting")) == (0, ["bo"])
    assert (admin("decline", "cy")[0], admin("decline", "bo")[0]) == (2, 0)
    assert (listed("waiting"), listed("accounts")) == ([], ["Ada L", "cy"])
    admin("token", "cy", "--replace")
    assert "Revoked 1 token." in admin("revoke", "cy")[2]


def test_the_home_and_the_database_come_from_the_environment(cli, home, small_boards, monkeypatch):
    monkeypatch.setenv("STEELYARD_HOME", str(home))
    monkeypatch.setenv("STEELYARD_DATABASE", "")  # as a shell leaves a variable that is cleared
    assert cli("admin", "init")[1].strip() == str(home / "config.toml")
    monkeypatch.setenv("STEELYARD_DATABASE", "mysql://a@b/c")
    assert "postgresql://USER" in cli("admin", "rows")[2]


def test_import_hide_backup_restore_export(admin, cli, tmp_path):
    result("north", 0.5).save(file := tmp_path / "north.json")
    id = admin("import", "guesses", file, "--name", "Halfway", "--baseline")[1].strip()
    assert admin("hide", id)[0] == 2
    assert admin("hide", id, "--reason", "Wrong split")[0] == 0
    assert "Wrong split" in admin("rows")[1]
    assert json.loads(admin("hide", id, "--undo", "--json")[1]) == {"id": id, "hidden": None}
    admin("flag", id, "--reason", "-Unchecked")
    assert admin("backup", tmp_path / "all.zip")[0] == 0
    new = ("--home", tmp_path / "new")
    assert cli("admin", "restore", tmp_path / "all.zip", *new)[0] == 0
    assert cli("admin", "export", tmp_path / "site", *new)[0] == 0
    pages = "".join(path.read_text() for path in (tmp_path / "site").rglob("*.html"))
    assert "Halfway" in pages
    assert "Unchecked" in pages


def test_the_operator_sees_why_it_failed_and_retries(admin, host):
    server = host(jobs={"attempts": 1})
    server.start(LocalExecutor)
    id = submit(server, server.accounts.add("ada"), fail="message").submission.id
    settled(server, id, State.FAILED)
    server.stop()
    assert f"Cannot score {MARKER}" in admin("show", id)[1]
    assert MARKER in json.loads(admin("show", id, "--json")[1])[1]["traceback"]
    assert admin("retry", id)[0] == 0
    assert server.submission(id).state == State.PENDING


def test_the_official_example_is_a_config_of_the_real_boards():
    boards = registry.boards()
    config = read_config(Path(__file__).parents[2] / "examples" / "official.toml", boards)
    assert config.boards.keys() == boards.keys()
    columns = boards["circuits"].columns(config.boards["circuits"].offer)
    assert sum(column.metric == "cpr" for column in columns) == 12
