import html
import json
from functools import partial
from pathlib import Path

import pooch
import pytest

import steelyard
from steelyard.app import doctor
from steelyard.core.board import Entry, Workplace
from steelyard.core.downloads import Dataset, WebFile
from steelyard.core.hosting import quietly
from steelyard.core.result import Result
from steelyard.server import Server
from steelyard.server.standings import Boards


def rows():
    with Server("steelyard-demo", steelyard.app.boards()) as server:
        return {board: sorted(row.name for row in server.rows(board)) for board in server.boards}


def site_page(board):
    return html.unescape(Path(f"steelyard-demo/site/{board}.html").read_text("utf-8"))


@pytest.mark.usefixtures("gpt2", "offline")
def test_the_demo_fills_the_boards_and_later_adds_what_it_lacked(
    cli, talker, open_report, monkeypatch, request
):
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

    models = ["gpt2", "talker"]
    filled = rows()
    assert (len(filled["circuits"]), len(filled["causal"])) == (3, 2)
    assert (filled["robustness"], filled["humanlike"]) == (models, [])
    (warning,) = [line for line in err.splitlines() if line.startswith("Warning")]
    assert all(words in warning for words in ("Left out", "people's replies", "real benchmarks"))
    findings = {finding["benchmark"]: finding for finding in first["details"]["findings"]}
    assert list(findings) == ["circuits", "causal", "robustness", "humanlike", "agreement"]
    assert all(finding["sentence"] in out for finding in findings.values())
    assert f"CPR is {found['value']:.2f} [" in findings["circuits"]["sentence"]
    assert "in a simulated table" in findings["agreement"]["sentence"]
    for name in ("causal", "robustness"):  # two rows, and a model that babbles
        assert not findings[name]["shown"]
        assert findings[name]["sentence"].startswith("These data do not show that ")
    assert not any(name.endswith("overall") for name in first["scores"])
    assert Path(first["details"]["site"]).as_uri() in out
    assert "serve --home steelyard-demo" in out
    assert all(finding["sentence"] in site_page(name) for name, finding in findings.items())
    with Server("steelyard-demo", steelyard.app.boards()) as server:
        for board in (Boards(server)[name] for name in ("circuits", "causal", "robustness")):
            (table,) = board.tables(board.metric())
            assert all(line.rank for line in table.lines)
        # A model that is submitted to the demo's board is asked as the demo's rows were.
        board, offer = server.boards["robustness"], server.offers["robustness"]
        entry = Entry("model", address=str(talker))
        offer = offer.model_copy(update={"models": [str(talker)]})
        with quietly():
            joined = board.run(entry, "agieval", offer, Workplace(0, None, Path("scratch")))
        assert {row.conditions for row in server.rows("robustness")} == {board.conditions(joined)}
    page = open_report(Path("steelyard-demo.html").absolute())
    assert "Causal variables: DAS" in page.locator("article h2").all_inner_texts()
    assert all(finding["sentence"] in page.inner_text("body") for finding in findings.values())

    monkeypatch.setenv("STEELYARD_DATA", str(request.getfixturevalue("shared") / "data"))
    config = Path("steelyard-demo/config.toml")
    config.write_text(config.read_text().replace('circuits = "From the demo', 'circuits = "Mine'))
    code, out, err = cli(*demo, "--json")
    second = json.loads(out)
    assert code == 0, err
    assert err.count("already done") == 3  # both tracks of MIB
    assert err.count("12 of 12 responses are already stored") == 2
    assert second["scores"]["circuits/random/ioi/gpt2/cpr"] == chance
    assert "agreement/LMSys Arena" in second["scores"]
    assert second["details"]["warnings"] == []
    *_, people, catalog = second["details"]["findings"]
    coin = second["details"]["parts"][-2]["result"]["details"]["overall"]["baselines"]["coin_flip"]
    assert "talker scores below a coin flip" in people["sentence"]
    assert f"against {coin:.3f}," in people["sentence"]
    assert catalog["shown"]
    assert catalog["sentence"].startswith("The benchmark Helm MMLU ranks models as the others")
    assert rows() == filled | {"humanlike": models}
    assert people["sentence"] in site_page("humanlike")
    assert findings["humanlike"]["sentence"] not in site_page("humanlike")
    assert "Mine: " in site_page("circuits")
    (table,) = [grid for grid in Result(**second).view().summary if grid.title == "Humanlikeness"]
    answered = float(table.rows[-1][table.header.index("Answered (%)")])
    assert f"answers {answered:.0f}% of" in people["sentence"]


def test_a_mistake_leaves_no_home_behind(cli, talker):
    code, _, err = cli("demo", "--model", talker, "--chat-model", talker, "--dtype", "float8")
    assert (code, list(Path().iterdir())) == (2, [])
    assert "Unknown dtype" in err


def test_a_dataset_is_given_up_at_its_first_failed_download(server, monkeypatch, capfd):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    files = [WebFile(name, f"{server.url}/{name}", "0" * 64) for name in ("a.csv", "b.csv")]
    monkeypatch.setitem(doctor.DATASETS, "absent", Dataset(files, "nobody"))
    logged = []
    monkeypatch.setattr(pooch.get_logger().handlers[0], "emit", logged.append)
    assert not doctor.can_fetch("absent")
    assert (logged, capfd.readouterr()) == ([], ("", ""))
    assert [path for _, path, _ in server.requests] == ["/a.csv"]
