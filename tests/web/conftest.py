import pytest

from steelyard.core import downloads
from steelyard.core.board import Row
from steelyard.server import Server
from tests.support.board import BOARDS, TASKS, result
from tests.support.site import hosted


@pytest.fixture(autouse=True)
def _no_cached_catalog(monkeypatch, tmp_path):
    monkeypatch.setattr(downloads, "_web_cache", lambda: tmp_path / "cache")


@pytest.fixture
def host(tmp_path):
    """A server with two small boards, whose jobs do not run until it is started."""
    with Server(tmp_path / "home", BOARDS) as server:
        yield server


@pytest.fixture
def client(host):
    with hosted(host) as client:
        yield client


@pytest.fixture
def token(host):
    return host.accounts.add("ada", "ada@example.org")


@pytest.fixture
def add(host):
    """Imports a row with a guess for each task, and gives its id."""

    def add(name, *guesses, board="guesses", data="starter", **options):
        results = [
            result(task, guess, data=data, board=board)
            for task, guess in zip(TASKS, guesses, strict=False)
            if guess is not None
        ]
        return host.admin.import_rows(board, [Row(name, results)], **options)[0]

    return add


@pytest.fixture
def rows(add):
    return {
        "steady": add("steady", 0.55, 0.55),
        "northern": add("northern", 0.5, 3, baseline=True),
        "southern": add("southern", 2, 0.5, origin="self-reported"),
        "half": add("half", 0.6),
    }
