"""The real download code, against a server on loopback that holds files in the hub's layout."""

import json
from functools import partial

import pytest

from steelyard.tasks import arithmetic, multiple_choice
from steelyard.tasks.ioi import generate
from tests.support.server import publish_dataset, python_with_hub

FOLDER = "/datasets/mib-bench/ioi/resolve/e5f3468f3af4c0883be35cd3bced8c711c95d286"
SPLITS = {"train": "train.json", "validation": "dev.json", "test": "test.json"}
FIRST_PROMPTS = """
import steelyard
for split in ("train", "validation", "test"):
    print(steelyard.tasks.load("ioi", split=split)[0].clean)
"""
PROMPTS_OF = """
import json, sys, steelyard
split, *names = sys.argv[1:]
print(json.dumps([steelyard.tasks.load(name, split=split)[0].clean for name in names]))
"""
WANTED = [generate(split, 1)[0]["prompt"] for split in SPLITS]


@pytest.fixture
def hub(server):
    for split, name in SPLITS.items():
        server.files[f"{FOLDER}/{name}"] = json.dumps(generate(split, 4)).encode()
    return server


@pytest.fixture
def python(server, tmp_path):
    return partial(python_with_hub, server, tmp_path / "home")


def test_official_rows_are_downloaded_once_with_the_users_token(hub, python):
    assert python("-c", FIRST_PROMPTS, HF_TOKEN="hf_test").stdout.splitlines() == WANTED
    assert {token for _, path, token in hub.requests if FOLDER in path} == {"Bearer hf_test"}
    hub.requests.clear()
    assert python("-c", FIRST_PROMPTS).stdout.splitlines() == WANTED
    assert hub.requests == []


def test_a_fetched_folder_serves_a_machine_without_a_network(hub, python, tmp_path):
    def paths(*command):
        done = python(
            "-m", "steelyard", "data", *command, "--json", STEELYARD_DATA=tmp_path / "data"
        )
        return [
            f["path"] for f in json.loads(done.stdout)["details"]["files"] if f["dataset"] == "ioi"
        ]

    assert paths("list") == [None] * 3
    assert hub.requests == []
    stored = [str(tmp_path / "data/mib-bench/ioi" / name) for name in SPLITS.values()]
    assert paths("fetch", "ioi") == paths("list") == stored
    hub.files.clear()
    done = python("-c", FIRST_PROMPTS, HF_HOME=tmp_path / "bare", STEELYARD_DATA=tmp_path / "data")
    assert done.stdout.splitlines() == WANTED


def test_every_task_is_read_from_its_own_dataset(server, python):
    colors, easy, hard = multiple_choice.generate("test", 3)
    plus, minus = (arithmetic.generate(sign, "test", 1)[0] for sign in "+-")
    datasets = [
        ("copycolors_mcqa", "682676b0e80d3a80e847a21810157710c1f23e27", colors),
        ("arithmetic_addition", "d56d68b7b1d8f9c7e9a262ec1f89331ed52c7516", plus),
        ("arithmetic_subtraction", "9eeb7f0f69c2adc131d81200f501a7f83c06fa8b", minus),
        ("arc_easy", "be6999b975e8348387cc9a21f3c8b6be8021e7d6", easy),
        ("arc_challenge", "ab946b6cf3e2543e590adbeebd531c52b8eb4ff8", hard),
    ]
    for repo, commit, row in datasets:
        config = "4_answer_choices/" if row is colors else ""
        publish_dataset(server, repo, commit, {f"{config}test.jsonl": row})
    done = python("-c", PROMPTS_OF, "test", *(repo for repo, _, _ in datasets))
    assert json.loads(done.stdout) == [row["prompt"] for _, _, row in datasets]
    assert "has 1 rows, and the official test split has 1,188" in done.stderr


def test_a_split_under_another_name_is_found_in_the_listing(server, python, tmp_path):
    rows = multiple_choice.generate("test", 3)
    names = ("train.jsonl", "dev.json", "test.jsonl")
    commit = "ab946b6cf3e2543e590adbeebd531c52b8eb4ff8"
    publish_dataset(server, "arc_challenge", commit, dict(zip(names, rows, strict=True)))
    folder = {"STEELYARD_DATA": tmp_path / "data"}
    assert python("-m", "steelyard", "data", "fetch", "ARC-Challenge", **folder).returncode == 0
    server.requests.clear()
    for place in ({}, folder | {"HF_HOME": tmp_path / "bare"}):
        done = python("-c", PROMPTS_OF, "validation", "arc_challenge", **place)
        assert json.loads(done.stdout) == [rows[1]["prompt"]]
    assert server.requests == []


def test_a_split_that_the_dataset_lacks(server, python):
    publish_dataset(
        server, "arc_easy", "be6999b975e8348387cc9a21f3c8b6be8021e7d6", {"README.md": ""}
    )
    done = python("-m", "steelyard", "data", "fetch", "arc_easy")
    assert done.returncode == 2
    assert "Cannot download mib-bench/arc_easy/train.jsonl" in done.stderr


def test_a_dataset_that_cannot_be_had(server, python, llama, tmp_path):
    done = python(
        "-m", "steelyard", "circuits", "discover", "--model", llama.name, "--out", tmp_path / "c.pt"
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    for part in (f"{server.url}{FOLDER}/train.json", "404", "STEELYARD_DATA", "--data starter"):
        assert part in done.stderr


@pytest.mark.parametrize(
    ("model", "message"),
    [("some/typo", "Cannot load the model some/typo"), ("gated/model", "Ask for access")],
)
def test_a_model_that_cannot_be_had(python, tmp_path, model, message):
    done = python("-m", "steelyard", "demo", "--model", model, "--report", tmp_path / "r.html")
    assert done.returncode == 2
    assert message in done.stderr
    assert "HF_TOKEN" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_shared_folder_works_as_the_data_folder(shared, cli, monkeypatch):
    monkeypatch.setenv("STEELYARD_DATA", str(shared / "data"))
    code, out, _ = cli("data", "list")
    assert code == 0
    assert str(shared / "data/circuits/ioi-eap-ig.json") in out
