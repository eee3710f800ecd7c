import codecs

import pytest

from steelyard.core.errors import SteelyardError
from steelyard.server import Server
from steelyard.server.config import read_config
from tests.support.board import BOARDS


def read(tmp_path, content):
    path = tmp_path / "config.toml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_config(path, BOARDS)


def test_the_first_start_offers_every_boards_default(home):
    with Server(home, BOARDS) as server:
        for name, board in BOARDS.items():
            assert server.offers[name].model_dump(mode="json") == board.default.model_dump(
                mode="json"
            )
        assert server.board_info("guesses").quota == 2


def test_only_the_named_boards_are_offered(home):
    home.mkdir()
    (home / "config.toml").write_text("format = 1\n[boards.guessers]\n")
    with Server(home, BOARDS) as server:
        assert list(server.boards) == ["guessers"]


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (b"", "utf-16")])
def test_as_windows_saves_it(tmp_path, mark, encoding):
    assert (
        read(tmp_path, mark + 'format = 1\r\ntitle = "Café"\r\n'.encode(encoding)).title == "Café"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title = 'x'", "format = 1"),
        ("format = 2", "format 2.*Upgrade"),
        ("format = 1\ntitle = x", "not valid TOML.*line 2"),
        ("format = 1\n[jobs]\nworker = 2", r"jobs\.worker: there is no such field"),
        ("format = 1\n[jobs]\nrun_minutes = nan", r"jobs\.run_minutes"),
        ("format = 1\n[boards.guess]", "Did you mean 'guesses'"),
        ("format = 1\nsignup = true", "signup.*'closed', 'approval' or 'open'"),
        ("format = 1\n[notices]\nguess = 'Closes in May'", "Did you mean 'guesses'"),
        ("format = 1\nboards = 3", "boards"),
        ("format = 1\n[boards.guesses]\nquota = -1", r"boards\.guesses\.quota"),
        ("format = 1\n[boards.guesses]\ncells = ['east']", r"\[boards.guesses\].*no task east"),
        ("format = 1\n[boards.guesses]\ndata = 'startr'", "startr is not one"),
        ("format = 1\n[boards.guesses]\ndata = ''", "is not one"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(SteelyardError, match=message):
        read(tmp_path, text)


def test_the_public_offer_has_no_path_or_address(host, home):
    (home / "held-out").mkdir(parents=True)
    settings = {"endpoint": "http://127.0.0.1:1/key", "tasks": ["held-out/a.json"], "samples": 3}
    server = host(data="held-out", settings=settings)
    assert server.offers["guesses"].data == str(home / "held-out")
    public = server.board_info("guesses").offer
    assert (public.data, public.settings) == ("private", {"samples": 3})
