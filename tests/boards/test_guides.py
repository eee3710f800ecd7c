"""What each board's form tells an entrant to do, done word for word."""

import io
import shlex
import zipfile

import pytest

from steelyard.app.registry import boards
from steelyard.cli.main import parse
from steelyard.core.board import Entry, Offer, Row, Workplace
from steelyard.humanlike import open_data
from steelyard.humanlike.replies import read_replies
from steelyard.models.options import CHAT_MODEL
from steelyard.server import Server
from steelyard.server.config import read_config
from steelyard.server.handouts import guide_to
from tests.formats.interface import ROOT
from tests.support.boards import NAMES, SEED
from tests.support.endpoint import serve_chat
from tests.support.entering import offering, type_in, ways_in
from tests.support.site import hosted


@pytest.fixture
def offer(name, models, request, monkeypatch, tmp_path):
    """A small offer on a tiny model, of which the entrant has a copy in the working folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "first").symlink_to(model := str(models[0]))
    if name == "humanlike":
        monkeypatch.setenv("STEELYARD_DATA", str(request.getfixturevalue("shared") / "data"))
    of_methods = {"min_tasks": 1, "min_models": 1, "limit": 8}
    return {
        "circuits": of_methods | {"cells": [f"ioi/{model}", f"mcqa/{model}"]},
        "causal": of_methods
        | {"cells": [f"ioi/output_token/{model}", f"ravel/Country/{model}"]}
        | {"settings": {"filter": False}},
        "robustness": {"cells": ["math"], "data": "starter", "limit": 2, "models": [model]}
        | {"settings": {"max_new_tokens": 2, "temperature": 0.5, "thinking_tokens": 4}},
        "humanlike": {"cells": ["E2", "E9"], "data": "open", "limit": 2, "models": [model]}
        | {"settings": {"measure": "exact", "samples": 2, "max_tokens": 3, "other": "keep"}},
    }[name]


@pytest.mark.parametrize("name", NAMES)
def test_the_forms_commands_make_a_row_of_the_live_table(name, offer, cli, monkeypatch, tmp_path):
    with offering(tmp_path / "home", name, **offer) as (server, client):
        board, full = server.boards[name], server.offers[name]
        if board.subject == "model":
            model, place = Entry("model", address=full.models[0]), Workplace(SEED, None, tmp_path)
            ran = board.run(model, full.cells[0], full, place)
            server.admin.import_rows(name, [Row("Run here", [ran])], origin="run here")
        page = client.get(f"/{name}/submit").text
        way = ways_in(page)[-1]
        type_in(cli, way["make"])
        checked = type_in(cli, way["check"])
        assert "It is valid" in checked
        assert "will not be ranked" not in checked
        assert "Left out" not in checked
        assert server.queue().closed_total == 0
        monkeypatch.setenv("STEELYARD_TOKEN", server.accounts.add("ada"))
        assert "FINISHED" in type_in(cli, way["send"])
        (table,) = client.get(f"/{name}.json").json()["tables"]
    ranked = {row["name"] for row in table["rows"] if row["rank"]}
    assert ranked == ({"My model", "Run here"} if board.subject == "model" else {"My method"})
    assert str(tmp_path.parent) not in page


@pytest.mark.parametrize("name", NAMES)
def test_the_example_is_valid_and_names_no_folder(name, offer, monkeypatch, tmp_path):
    monkeypatch.setenv("STEELYARD_RESPONSES", str(tmp_path / "shared"))
    board, full, folder = boards()[name], Offer(**offer), tmp_path / "example"
    folder.mkdir()
    board.write_example(full, folder)
    entry = Entry("files" if board.subject == "method" else "responses", folder)
    verdict = board.verify(entry, full)
    assert not verdict.problems
    assert len(verdict.cells) == (2 if board.subject == "method" else 1)
    assert board.measures(board.run(entry, verdict.cells[-1], full, Workplace(1, None, tmp_path)))
    for file in (path for path in folder.rglob("*") if path.is_file()):
        assert str(tmp_path.parent) not in file.read_text(), file


def test_the_example_of_replies_needs_no_human_data(monkeypatch, tmp_path):
    monkeypatch.setattr(open_data, "fetch", lambda *_: pytest.fail("The example asked for data."))
    board = boards()["humanlike"]
    board.write_example(Offer(cells=[], data="open"), tmp_path)
    assert len(read_replies(tmp_path / "replies.csv").rows) == 4


@pytest.mark.parametrize(("tasks", "is_sampled"), [("choice-order", False), ("non-greedy", True)])
def test_the_rules_name_a_temperature_only_where_replies_are_sampled(tasks, is_sampled):
    offer = Offer(cells=["agieval"], data="starter", settings={"tasks": tasks})
    assert ("temperature" in boards()["robustness"].guide(offer).rules["Questions"]) == is_sampled


def test_on_private_questions_the_forms_runs_share_one_table(cli, monkeypatch, tmp_path):
    offer = {"cells": ["agieval"], "limit": 2, "settings": {"tasks": "choice-order", "shots": 1}}
    with (
        offering(tmp_path / "home", "robustness", **offer) as (server, client),
        serve_chat(lambda _: "The best answer is A") as api,
    ):
        monkeypatch.setenv("STEELYARD_TOKEN", server.accounts.add("ada"))
        way = ways_in(client.get("/robustness/submit").text)[-1]
        for model in ("one", "other"):
            (tmp_path / model).mkdir()
            monkeypatch.chdir(tmp_path / model)
            type_in(cli, way["make"].replace(CHAT_MODEL, f"{model} --endpoint {api.url}"))
            assert "will not be ranked" not in type_in(cli, way["send"])
        (table,) = client.get("/robustness.json").json()["tables"]
    assert [row["rank"] for row in table["rows"]] == [1, 1]


def test_the_default_forms_state_their_limits_and_serve_an_example(tmp_path, cli):
    with Server(tmp_path, boards()) as server, hosted(server) as client:
        page = client.get("/robustness/submit").text
        for rule in ("600,000,000", "48 a reply", "8 of each dataset", "in a table apart"):
            assert rule in page
        assert "2 models and 2 tasks" in client.get("/circuits/submit").text
        assert "600,000,000" in client.get("/humanlike/submit").text
        assert "It is valid" in type_in(cli, ways_in(page)[0]["check"])

        example = client.get("/robustness/example.zip").content
        assert "example/run.json" in zipfile.ZipFile(io.BytesIO(example)).namelist()
        (file := tmp_path / "example.zip").write_bytes(example)
        check = f"steelyard submit robustness {file} --server {client.base_url} --check"
        assert "differs in --limit from the command" in type_in(cli, check)


def test_the_commands_for_the_published_boards_cells_parse():
    config = read_config(ROOT / "examples" / "official.toml", boards())
    guides = [guide_to(boards()[name], table) for name, table in config.boards.items()]
    lines = [line for guide in guides for way in guide.ways for line in way.commands]
    assert len(lines) == 1 + 13 + 26 + 1 + 1
    for line in lines[1:]:
        parse(shlex.split(line)[1:])
