import json
from functools import partial
from pathlib import Path

import pytest

import steelyard
from steelyard.app import doctor
from steelyard.core.downloads import Dataset, WebFile
from steelyard.server import Server
from steelyard.server.standings import Boards


def rows():
    with Server("steelyard-demo", steelyard.app.boards()) as server:
        return {board: sorted(row.name for row in server.rows(board)) for board in server.boards}


@pytest.mark.usefixtures("gpt2", "offline")
def test_the_demo_fills_the_boards_and_later_adds_what_it_lacked(
    cli, talker, open_report, monkeypatch, request
):
    monkeypatch.setattr("steelyard.app.survey._DEMO_NEW_TOKENS", 2)
    monkeypatch.setattr("steelyard.causal.train", partial(steelyard.causal.train, epochs=2))
    demo = ["demo", "--limit", 2, "--chat-model", talker, "--out", "result.json"]
    code, out, err = cli(*demo)
    assert code == 0, err
    first = json.loads(Path("result.json").read_text())
    found, chance = (
        first["scores"][f"circuits/{m}/ioi/gpt2/cpr"] for m in ("eap-ig-inputs", "random")
    )
    assert found["value"] > 1 > 0.5 > chance["value"]
    # A name mover head helps and a negative name mover hurts (Wang et al., 2022).
    strongest = first["details"]["parts"][0]["result"]["details"]["cells"][0]["result"]["details"]
    edges = {(e["source"], e["receiver"]): e["score"] for e in strongest["strongest_edges"]}
    assert edges["a9.h9", "logits"] > 0 > edges["a10.h7", "logits"]

    models = ["gpt2", "talker", "talker (no chat template)"]
    filled = rows()
    assert (len(filled["circuits"]), len(filled["causal"])) == (3, 3)
    assert (filled["robustness"], filled["humanlike"]) == (models, [])
    assert "human data could not be had" in err
    assert "catalog could not be had" in err
    assert first["details"]["parts"][-1]["label"] == "the demo's scores"
    assert not any(name.endswith("overall") for name in first["scores"])
    assert Path(first["details"]["site"]).as_uri() in out
    assert "serve --home steelyard-demo" in out
    assert "EAP-IG-inputs" in Path("steelyard-demo/site/circuits.html").read_text()
    with Server("steelyard-demo", steelyard.app.boards()) as server:
        for board in (Boards(server)[name] for name in ("circuits", "causal", "robustness")):
            (table,) = board.tables(board.metric())
            assert all(line.rank for line in table.lines)
    page = open_report(Path("steelyard-demo.html").absolute())
    assert "Causal variables: DAS" in page.locator("article > h2").all_inner_texts()

    monkeypatch.setenv("STEELYARD_DATA", str(request.getfixturevalue("shared") / "data"))
    code, out, err = cli(*demo, "--json")
    second = json.loads(out)
    assert code == 0, err
    assert err.count("already done") == 7  # all but humanlikeness and agreement
    assert second["scores"]["circuits/random/ioi/gpt2/cpr"] == chance
    assert "agreement/LMSys Arena" in second["scores"]
    assert second["details"]["warnings"] == []
    assert rows() == filled | {"humanlike": models}


def test_a_mistake_leaves_no_home_behind(cli, talker):
    code, _, err = cli("demo", "--model", talker, "--chat-model", talker, "--dtype", "float8")
    assert (code, list(Path().iterdir())) == (2, [])
    assert "Unknown dtype" in err


def test_a_dataset_is_given_up_at_its_first_failed_download(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    files = [WebFile(name, f"{server.url}/{name}", "0" * 64) for name in ("a.csv", "b.csv")]
    monkeypatch.setitem(doctor.DATASETS, "absent", Dataset(files, "nobody"))
    assert "a.csv cannot be reached (the server answered 404)" in doctor.why_missing("absent")
    assert [path for _, path, _ in server.requests] == ["/a.csv"]
