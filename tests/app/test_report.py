import json
import shlex
from pathlib import Path

import pytest

import steelyard
from tests.support import talkers
from tests.support.endpoint import completion, error, serve_chat

pytestmark = pytest.mark.usefixtures("offline")
SMALL = ("--limit", 1, "--samples", 1, "--max-new-tokens", 2, "--json")


def reasons(out):
    return {part["benchmark"]: part["reason"] for part in json.loads(out)["details"]["parts"]}


def test_an_endpoint_gets_the_benchmarks_that_need_no_weights(cli, open_report):
    with serve_chat(lambda body: "The best answer is A") as server:
        code, out, _ = cli("report", "<b>mine", "--endpoint", server.url, *SMALL)
        asked, result = len(server.bodies), json.loads(out)
        again = cli(*shlex.split(result["provenance"]["command"])[1:], "--json", "--reuse")
        assert len(server.bodies) == asked
    assert code == 0
    assert json.loads(again[1])["scores"] == result["scores"]
    assert "robustness/agieval/consistency" in result["scores"]
    why = reasons(out)
    assert [name for name in why if why[name] is None] == ["robustness", "humanlike"]
    page = open_report(Path("steelyard-report.html").absolute())
    assert page.inner_text("h1") == "Report on <b>mine"
    assert page.locator("article").count() == 2
    text = page.inner_text("body")
    assert all(words in text for words in ("needs the weights", why["agreement"], "Left out"))


def test_another_checkpoint_under_the_same_name_gets_its_own_scores(cli):
    def accuracy():
        out = cli("report", "mine", "--endpoint", server.url, *SMALL)[1]
        return json.loads(out)["scores"]["robustness/agieval/accuracy"]["value"]

    with serve_chat(lambda body: "The best answer is A") as server:
        first, asked = accuracy(), len(server.bodies)
        server.script = lambda body: "No."
        assert accuracy() == 0 < first
        assert len(server.bodies) == 2 * asked


def test_python_takes_the_commands_options_and_gives_a_typed_result():
    small = {"limit": 1, "max_new_tokens": 2, "benchmarks": "robustness", "folder": "runs"}
    with serve_chat(lambda body: "The best answer is A") as server:
        result = steelyard.app.report_model("mine", endpoint=server.url, **small)
    assert f"--endpoint {server.url}" in result.provenance.command
    assert result.provenance.settings["benchmark"] == ["robustness"]
    result.save("report.json")
    loaded = steelyard.app.Survey.load("report.json")
    assert (loaded, loaded.failures) == (result, [])
    parts = loaded.to_frame("parts").set_index("benchmark")
    assert parts.loc["robustness", "file"].startswith("runs/robustness/mine-")
    scores = loaded.to_frame().set_index(["benchmark", "model", "score"])["value"]
    assert {f"{benchmark}/{name}": value for (benchmark, _, name), value in scores.items()} == {
        name: score.value for name, score in result.scores.items()
    }
    assert "Robustness (SCORE)" in loaded._repr_html_()


def test_the_options_of_replies_reach_both_benchmarks(cli):
    with serve_chat(lambda body: "The best answer is A") as server:
        flags = ("--endpoint", server.url, "--responses", "kept", "--thinking-tokens", 7, *SMALL)
        parts = json.loads(cli("report", "mine", *flags)[1])["details"]["parts"]
    commands = [part["result"]["provenance"]["command"] for part in parts if part["result"]]
    assert ["--thinking-tokens 7" in command for command in commands] == [True, True]
    assert list(Path("kept").rglob("*.jsonl"))
    assert not list(Path("steelyard-runs").rglob("responses*"))


def test_a_failure_is_on_the_page_and_is_tried_again(cli):
    with serve_chat(lambda body: error(401)) as server:
        command = ("report", "mine", "--endpoint", server.url, "--benchmark", "robustness", *SMALL)
        code, out, err = cli(*command)
        assert code == 2
        assert reasons(out)["robustness"] in err.partition("Error:")[2]
        assert Path("steelyard-report.html").exists()
        server.script = lambda body: "The best answer is A"
        code, out, _ = cli(*command)
    assert (code, reasons(out)["robustness"]) == (0, None)


def test_a_model_that_cannot_do_a_task_is_told_so(cli, talker):
    code, out, _ = cli("report", talker, "--benchmark", "causal,robustness", *SMALL)
    why = reasons(out)
    assert (code, why["robustness"], why["circuits"]) == (0, None, "It was not asked for.")
    assert "--no-filter" in why["causal"]


def test_a_part_that_circuits_cannot_follow_is_named(cli, tmp_path):
    folder = talkers.save(talkers.HYBRID, tmp_path / "hybrid")
    code, out, _ = cli("report", folder, "--benchmark", "circuits", *SMALL)
    assert code == 2
    assert "Lfm2ShortConv" in reasons(out)["circuits"]


@pytest.mark.usefixtures("gpt2")
def test_gpt2_gets_both_tracks_of_mib(cli):
    code, out, _ = cli("report", "gpt2", "--benchmark", "circuits,causal", "--limit", 2, "--json")
    scores = {name: score["value"] for name, score in json.loads(out)["scores"].items()}
    assert code == 0
    assert scores["circuits/eap-ig-inputs/ioi/gpt2/cpr"] > scores["circuits/random/ioi/gpt2/cpr"]
    assert scores["causal/best"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--data", "rows.csv"], "Unknown data"), (["--benchmark", "robust"], "'robustness'?")],
)
def test_mistakes(cli, talker, flags, message):
    code, _, err = cli("report", talker, *flags)
    assert (code, list(Path().iterdir())) == (2, [])
    assert message in err


def test_a_budget_is_for_the_whole_report(cli):
    def report(budget):
        prices = ("--input-price", 1e6, "--output-price", 0, "--budget", budget)  # 7 a request
        with serve_chat(lambda body: "The best answer is A") as server:
            flags = ("--endpoint", server.url, "--runs", f"runs-{budget}", *prices, *SMALL)
            out = cli("report", "mine", *flags)[1]
        return 7 * len(server.bodies), reasons(out), json.loads(out)["details"]["parts"]

    whole, _, parts = report(10_000)
    costs = [part["result"]["details"]["usage"]["cost"] for part in parts if part["result"]]
    assert sum(costs) == whole
    spent, why, _ = report(budget := costs[0] + 7)
    assert (spent, why["robustness"]) == (budget, None)
    assert "budget" in why["humanlike"]
    spent, why, _ = report(14)
    assert spent == 14
    assert why["humanlike"] == "SCORE has not left any of the budget."


@pytest.mark.parametrize("beyond_score", [0, 7])
def test_a_larger_budget_resumes_the_whole_report(cli, beyond_score):
    def report(budget):
        server.bodies.clear()
        prices = ("--input-price", 1e6, "--output-price", 0, "--budget", budget)  # 7 a request
        code, out, _ = cli("report", "mine", "--endpoint", server.url, *prices, *SMALL)
        return code, len(server.bodies), json.loads(out)["details"]["parts"]

    with serve_chat(lambda body: "The best answer is A") as server:
        _, whole, parts = report(10_000)
        score = next(part["result"] for part in parts if part["result"])["details"]["usage"]["cost"]
        code, first, _ = report(score + beyond_score)
        assert (code, 7 * first) == (2, score + beyond_score)
        assert report(10_000)[:2] == (0, whole - first)
        assert report(10_000)[:2] == (0, whole)


def test_a_benchmark_that_fails_for_good_keeps_no_earlier_scores(cli):
    def accuracy(reply):
        endless = completion("<think>Hm", "length")  # to Humanlikeness, whose temperature is 1
        server.script = lambda body: endless if body["temperature"] == 1 else reply
        code, out, _ = cli("report", "mine", "--endpoint", server.url, *SMALL)
        assert (code, reasons(out)["robustness"]) == (2, None)
        return json.loads(out)["scores"]["robustness/agieval/accuracy"]["value"]

    with serve_chat() as server:
        assert accuracy("The best answer is A") > accuracy("No.") == 0
