import json
from contextlib import ExitStack

import huggingface_hub
import pytest
import tomlkit

from steelyard.server import Server, queue
from tests.support.board import BOARDS
from tests.support.postgresql import running_cluster


@pytest.fixture(autouse=True)
def _quick_dispatcher(monkeypatch):
    monkeypatch.setattr(queue, "TICK_SECONDS", 0.04)


@pytest.fixture(scope="session")
def postgresql():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def database(request):
    """SQLite, unless the test is marked `on_both`."""
    if getattr(request, "param", "sqlite") == "postgresql":
        return request.getfixturevalue("postgresql").new_database()
    return None


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def host(home, database):
    """Opens a server on the test's home, after writing these settings of the `guesses` board."""

    def open_(jobs=None, limits=None, site=None, **board):
        config = {
            "format": 1,
            **(site or {}),
            **({"database": database} if database else {}),
            "jobs": {"retry_seconds": 0, **(jobs or {})},
            "limits": limits or {},
            "boards": {"guesses": board, "guessers": {}},
        }
        home.mkdir(exist_ok=True)
        (home / "config.toml").write_text(tomlkit.dumps(config))
        return stack.enter_context(Server(home, BOARDS))

    with ExitStack() as stack:
        yield open_


@pytest.fixture
def hub(server, monkeypatch):
    """Lists a repository on a hub on loopback."""
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)

    def publish(repo, commit, revision="main", files=("config.json",), size=1, **facts):
        siblings = [{"rfilename": name, "size": size} for name in files]
        listing = {"id": repo, "sha": commit, "siblings": siblings, **facts}
        server.files[f"/api/models/{repo}/revision/{revision}"] = json.dumps(listing).encode()

    return publish
