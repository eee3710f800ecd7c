"""No path of the operator's is shown, whenever its row was stored."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
import tomlkit

from steelyard import Result, SteelyardError, robustness
from steelyard.app.registry import boards
from steelyard.core.board import Problem, Row
from steelyard.core.executor import LocalExecutor
from steelyard.core.redaction import Pathless
from steelyard.core.result import Provenance
from steelyard.server import Draft, Server, State
from steelyard.server.uploads import open_source
from steelyard.web import export_site
from tests.formats.write_samples import SAMPLES
from tests.support import quiz
from tests.support.board import settled
from tests.support.boards import write_circuits
from tests.support.site import crawl, hosted

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")


def everything_public(server, folder):
    with hosted(server) as client:
        replies = crawl(client, "/api/boards", "/api/queue", "/api/health", "/openapi.json")
    pages = {address: reply.text for address, reply in replies.items()}
    files = export_site(server, folder).parent.iterdir()
    return pages | {file.name: file.name + file.read_text() for file in files}


def holding(pages, *words):
    return [name for name, text in pages.items() if any(word in text for word in words)]


def test_a_home_with_local_models_private_data_and_imports(models, tmp_path):
    top = tmp_path / "Ada Quixote"
    model = shutil.copytree(models[0], top / "my models" / "tiny")
    broken = shutil.copytree(model, top / "unfinished")
    (broken / "model.safetensors").unlink()
    questions = quiz.write(top / "held out" / "agieval.jsonl", quiz.rows(1))
    offers = {
        "circuits": {"cells": [f"ioi/one={model}", f"ioi/two={broken}"], "data": "starter"}
        | {"limit": 4, "min_models": 1, "min_tasks": 1},
        "causal": {"cells": [f"ioi/output_token/{model}"], "data": str(questions.parent)},
        "robustness": {"cells": ["agieval"], "models": [str(model)], "data": str(questions.parent)},
    }
    config = {"format": 1, "agreement": False, "jobs": {"attempts": 1}, "boards": offers}
    (top / "home").mkdir()
    (top / "home" / "config.toml").write_text(tomlkit.dumps(config))
    run = robustness.run(model, questions, out=top / "run", max_new_tokens=1, progress=False)
    assert "Quixote" in run.provenance.command

    with Server(top / "home", boards()) as server:
        token = server.accounts.add("ada")
        server.start(LocalExecutor)
        for label, state in (("one", State.FINISHED), ("two", State.FAILED)):
            folder = write_circuits(top / label, [f"ioi_{label}"]).folder
            with open_source(Draft(board="circuits"), str(folder)) as sent:
                last = settled(server, server.submit(token, *sent).submission.id, state)
        (row,) = server.board("robustness").read(top / "run")
        server.admin.import_rows("robustness", [row])
        server.admin.import_rows("robustness", [Row(str(model), row.results)], private=True)
        pages = everything_public(server, tmp_path / "site")

    assert holding(pages, "Quixote", "my models", "held out", tmp_path.name) == []
    assert "Cannot load the model in two" in last.reason + last.jobs[0].error
    assert holding(pages, "--model one=tiny")
    assert holding(pages, "--data agieval.jsonl")
    cells = [board["offer"]["cells"] for board in json.loads(pages["/api/boards"])]
    assert cells == [["ioi/one", "ioi/two"], ["ioi/output_token/tiny"], ["agieval"]]


def test_what_the_first_release_stored(tmp_path):
    home = shutil.copytree(SAMPLES / "0.1.0", tmp_path / "home")
    config = home / "config.toml"
    config.write_text(config.read_text().replace("agreement = true", "agreement = false"))
    place = "/lustre/quixote"
    with closing(sqlite3.connect(home / "steelyard.db")) as database, database:
        result = Result.model_validate_json(*next(database.execute("SELECT result FROM cells")))
        result.provenance.model, result.provenance.data = f"{place}/tiny", f"{place}/a b/rows.csv"
        result.provenance.command = f"steelyard circuits evaluate c.pt --out {place}/out.json"
        result.details["warnings"] = [f"{place}/a b/rows.csv, line 3: it is there twice."]
        database.execute("UPDATE cells SET result = ?", [result.model_dump_json()])
        database.execute("UPDATE board_rows SET name = ?", [f"{place}/a b/mine"])
        database.execute("UPDATE events SET reason = ?", [f"Cannot read {place}/upload/x.pt."])

    with Server(home, boards()) as server:
        (row,) = server.rows("circuits")
        shown = server.result(row.cells[0].id)
        pages = everything_public(server, tmp_path / "site")
    assert holding(pages, "lustre", "quixote", "a b/") == []
    assert (row.name, shown.scores) == ("mine", result.scores)
    assert holding(pages, "rows.csv, line 3")
    assert holding(pages, "Cannot read x.pt.")


def test_two_checkpoints_of_one_name_make_no_single_row(tmp_path):
    result = Result.load(SAMPLES / "0.1.0" / "robustness" / "result.json")
    (tmp_path / "results").mkdir()
    for run in ("a", "b"):
        result.provenance.model = f"/runs/{run}/final"
        result.save(tmp_path / "results" / f"{run}.json")
    with Server(tmp_path / "home", boards()) as server:
        rows = server.board("robustness").read(tmp_path / "results")
        with pytest.raises(SteelyardError, match="/runs/a/final and /runs/b/final would share"):
            server.admin.import_rows("robustness", rows)
        assert server.rows("robustness") == ()


@pytest.mark.parametrize(
    ("field", "stored", "shown"),
    [
        ("data", "contest/2026/q.csv", "q.csv"),
        ("data", "../held out/q.csv", "q.csv"),
        ("data", "/mine/starter", "./starter"),
        ("data", "/q.csv", "q.csv"),
        ("data", r"C:\Users\Ada B\q.csv", "q.csv"),
        ("data", r"\\nas\team\q.csv", "q.csv"),
        ("model", "~/runs/lr=0.1, wide (2)/final/", "final"),
        ("model", "openai-community/gpt2", "openai-community/gpt2"),
        ("model", "Ours w/ tools w/ search", "Ours w/ tools w/ search"),
        ("command", "s runs/a/c.pt --out 'my runs/x'", "s c.pt --out x"),
        (
            "command",
            "s --model 'a=/m n/a,b=o/b' --cells ioi/x//m/a",
            "s --model a=a,b=o/b --cells ioi/x/a",
        ),
        ("command", "s --endpoint http://host:80/api/v1", "s --endpoint http://host:80/api/v1"),
        ("settings", {"sae": "saes/layer 3/w.pt"}, {"sae": "w.pt"}),
        ("settings", {"system": "/no_think"}, {"system": "/no_think"}),
    ],
)
def test_a_path_becomes_its_last_name(field, stored, shown):
    assert getattr(Pathless({})(Provenance(**{field: stored})), field) == shown


@pytest.mark.parametrize(
    "text",
    [
        "km/h and/or m/s/s on 1/2/2026",
        r"\frac{a}{b}/c/d, (1+2)/x/y or 6 /2/3",
        "</think>a/b https://huggingface.co/a/b/tree/main",
        "ioi_gpt2/abs-True/scores.pt",
    ],
)
def test_other_text_is_left_alone(text):
    problem = Problem(text, text, text)
    assert Pathless({})(problem) == problem
