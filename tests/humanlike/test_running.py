"""`humanlike run` against a server on loopback, on each source of stimuli."""

import json

import pandas as pd
import pytest

from steelyard import Result, SteelyardError, SteelyardWarning, humanlike
from steelyard.humanlike import EXPERIMENTS, starter
from steelyard.humanlike.trials import HUMAN_DATA, OFFICIAL_DATA
from steelyard.models.generation import Failure
from tests.support.endpoint import error, prompt_of, serve_chat
from tests.support.humanlike import error_of, official_files, read_csv, result_of, table
from tests.support.quiz import Scripted
from tests.support.server import python_with_hub

REPLIES = {
    "E1": "Spicky",
    "E2": "When Zuvo left, she waved.",
    "E3": "gym",
    "E4": "Tree",
    "E5": "The cook gave the pie to the boy.\nThe nun sent a card to the mayor.",
    "E6": "The thief.",
    "E7": "Yes",
    "E8": "Wrong question",
    "E9": "Ann bored Tom because she droned.",
    "E10": "Yes.",
}


@pytest.fixture
def chat():
    with serve_chat(lambda body: "Round") as server:
        yield server


@pytest.fixture
def run(cli, chat, tmp_path):
    def run_(*options):
        remote = "--model", "talker", "--endpoint", chat.url, "--out", tmp_path / "run"
        return cli("humanlike", "run", *remote, "--samples", 4, "--json", *options)

    return run_


@pytest.fixture
def official(tmp_path, monkeypatch, chat):
    monkeypatch.setenv("STEELYARD_DATA", str(tmp_path / "data"))
    chat.script = lambda body: REPLIES[prompt_of(body).split("\n")[0]]
    return official_files((tmp_path / "data" / HUMAN_DATA.name).parent)


@pytest.fixture
def lab(tmp_path):
    stimuli = table(
        tmp_path / "stimuli.csv",
        "Question_ID,Item,Condition,Prompt,Options,Codes",
        *((n, n // 2, "ab"[n % 2], f"Tea or coffee, {n}?", "tea|coffee", "T|C") for n in range(4)),
    )
    replies = [(n, reply) for n in range(4) for reply in ("Tea.", "tea", "TEA", "Coffee, please")]
    return "--data", stimuli, "--human", table(tmp_path / "people.csv", "ID,Response", *replies)


STARTER = "--data", "starter", "--experiments", "E1", "--limit", 3


def test_starter_gives_effects_and_no_similarity(run, chat):
    words = {cell.fields["word"]: cell.condition for cell in starter.stimuli("E1")}
    chat.script = lambda body: words[prompt_of(body).split()[-1]].replace("Sharp", "spiky")
    result = result_of(run(*STARTER))
    assert {name: one["value"] for name, one in result["scores"].items()} == {"E1/effect": 1}
    assert result["details"]["experiments"]["E1"]["effect"]["published"]["rates"] == [0.83, 0.37]
    assert len(chat.bodies) == 3 * 2 * 4
    assert sum('"Spiky" or "Round"' in prompt_of(body) for body in chat.bodies) == 3 * 2 * 2


def test_every_starter_experiment_runs(run, chat):
    chat.script = lambda body: "Yes"
    result = result_of(run("--data", "starter", "--limit", 1, "--samples", 1))
    assert list(result["details"]["experiments"]) == list(EXPERIMENTS)
    assert result["scores"]["E7/effect"]["value"] == 0


def test_a_corrected_table_scores_again_and_survives_the_next_run(run, cli, tmp_path):
    first = result_of(run(*STARTER))
    file = tmp_path / "run" / "replies.csv"
    again = result_of(cli("humanlike", "score", tmp_path / "run", "--json"))
    assert (again["scores"], again["details"]) == (first["scores"], first["details"])

    rows = read_csv(file)
    for row in rows:
        row["Coding"] = "spiky" if row["Condition"] == "Sharp" else ""
    corrected = table(file, ",".join(rows[0]), *(row.values() for row in rows)).read_bytes()
    assert result_of(cli("humanlike", "score", file, "--json"))["scores"]["E1/effect"]["value"] == 1
    assert "did not see" in error_of(cli("humanlike", "score", file, "--human", "official"))
    result_of(run(*STARTER))
    assert file.with_name("replies.1.csv").read_bytes() == corrected


def test_a_reply_stays_text_in_a_spreadsheet(run, chat, tmp_path):
    chat.script = lambda body: "=Round"
    result_of(run(*STARTER))
    assert {row["Response"] for row in read_csv(tmp_path / "run" / "replies.csv")} == {"'=Round"}


def test_a_run_that_was_cut_off_asks_only_for_the_rest(run, chat):
    chat.script = lambda body: "Round" if len(chat.bodies) <= 10 else error(401)
    error_of(run(*STARTER, "--concurrency", 1))
    chat.script, chat.bodies[:] = lambda body: "Round", []
    result_of(run(*STARTER))
    assert len(chat.bodies) == 24 - 10
    more = result_of(run(*STARTER, "--samples", 6, "--reuse"))
    assert more["details"]["experiments"]["E1"]["replies"] == 36
    assert len(chat.bodies) == 36 - 10


def test_a_request_that_fails_is_no_reply(run, chat):
    chat.script = lambda body: error(400, "Blocked.") if len(chat.bodies) == 3 else "Round"
    result = result_of(run(*STARTER, "--concurrency", 1))
    record = result["details"]["experiments"]["E1"]
    assert (record["replies"], record["other_rate"]["model"]) == (23, 0)
    assert "got no reply" in result["details"]["warnings"][0]


def test_a_run_with_requests_left_to_ask_fails_its_check():
    replies = iter([Failure("unavailable", "Overloaded.")])
    flaky = Scripted(lambda _: next(replies, "Round"))
    options = {"experiments": "E1", "limit": 1, "samples": 2, "out": "run", "progress": False}
    with pytest.warns(SteelyardWarning, match="1 requests got no reply"):
        partial = humanlike.run(flaky, "starter", **options)
    with pytest.raises(SteelyardError, match="these scores are partial"):
        Result.load("run/result.json").check()
    assert partial.details["experiments"]["E1"]["replies"] == 3
    assert humanlike.run(flaky, "starter", **options).failures == []
    assert len(flaky.asked) == 4 + 1


def test_partial_scores_are_printed_and_the_command_exits_with_2(run, chat, cli):
    down = error(503, headers={"Retry-After": 0})
    chat.script = lambda body: down if body == chat.bodies[0] else "Round"
    code, out, err = run(*STARTER)
    assert (code, json.loads(out)["details"]["unavailable"]) == (2, 1)
    assert "these scores are partial" in err
    again = result_of(cli("humanlike", "score", "run", "--json"))
    assert "1 request of the run got no response" in again["details"]["warnings"][-1]


def test_the_default_model_is_gpt2(cli, chat):
    result_of(cli("humanlike", "run", "--endpoint", chat.url, *STARTER, "--samples", 1, "--json"))
    assert {body["model"] for body in chat.bodies} == {"openai-community/gpt2"}


def test_a_misnamed_upstream_file_is_refused_before_the_table_is_read(cli):
    outcome = cli("humanlike", "score", "absent.csv", "--upstream-json", "scores.csv")
    assert "End the name in .json" in error_of(outcome)


def test_the_default_folder_is_the_models_own_and_no_other_model_overwrites_it(cli, chat, tmp_path):
    remote = "humanlike", "run", "--endpoint", chat.url, *STARTER, "--samples", 1, "--json"
    first = result_of(cli(*remote, "--model", "talker"))
    (folder,) = tmp_path.glob("steelyard-runs/humanlike-sampled-talker-starter-*")
    assert "holds a run of talker" in error_of(cli(*remote, "--model", "b", "--out", folder))
    assert json.loads((folder / "result.json").read_text()) == first


def test_responses_are_kept_where_the_variable_says(run, chat, tmp_path, monkeypatch):
    monkeypatch.setenv("STEELYARD_RESPONSES", str(tmp_path / "kept"))
    assert result_of(run(*STARTER)) == result_of(run(*STARTER))
    assert len(chat.bodies) == 24
    assert {file.parents[1].name for file in tmp_path.rglob("*.jsonl")} == {"kept"}


def test_python_takes_the_commands_options_and_dataframes(run, chat, lab):
    chat.script = lambda body: "I'd take coffee" if body["seed"] % 2 else "Tea"
    typed = result_of(run(*lab))
    stimuli, people = map(pd.read_csv, lab[1::2])
    options = {"endpoint": chat.url, "samples": 4, "out": "frames", "progress": False}
    result = humanlike.run("talker", stimuli, human=people, **options)
    assert json.loads(result.to_json())["details"] == typed["details"]
    assert (result.provenance.data, result.provenance.command) == ("DataFrame", None)
    again = humanlike.score(pd.read_csv("frames/replies.csv"), people, data=stimuli, recode=True)
    assert json.loads(again.to_json())["scores"] == typed["scores"]
    assert again.provenance.command is None


def test_refusals_are_kept_and_explained(run, chat, tmp_path):
    chat.script = lambda body: "I cannot help with that."
    assert "Every reply of talker is coded Other" in error_of(run(*STARTER))
    assert len(read_csv(tmp_path / "run" / "replies.csv")) == 24


def test_the_items_past_a_runs_limit_are_not_missing_from_its_table(run, chat, lab, cli, tmp_path):
    chat.script, folder = lambda body: "Tea", tmp_path / "run"

    def scored():
        return result_of(cli("humanlike", "score", folder, *lab, "--json"))

    ran, again = result_of(run(*lab, "--limit", 1)), scored()
    assert (again["scores"], again["details"]["missing"]["model"]) == (ran["scores"], [])
    (folder / "result.json").unlink()
    assert scored()["details"]["missing"]["model"] == ["2_custom", "3_custom"]


def test_replies_to_a_stimulus_that_is_not_listed_are_left_out(run, chat, lab, cli, tmp_path):
    chat.script = lambda body: "Tea"
    with lab[-1].open("a") as people:
        people.write("9,tea\n")
    assert result_of(run(*lab))["details"]["missing"]["model"] == ["9_custom"]
    coded = table(tmp_path / "coded.csv", "ID,Coding", (0, "T"), (9, "T"))
    assert "options are not known" in error_of(cli("humanlike", "score", coded, *lab))


def test_a_labs_experiment_needs_only_two_tables(run, chat, lab, cli, tmp_path):
    chat.script = lambda body: "I'd take coffee" if body["seed"] % 4 == 0 else "Tea"
    result = result_of(run(*lab))
    assert {name: one["value"] for name, one in result["scores"].items()} == {
        "overall": 1,
        "custom": 1,
    }
    assert result["details"]["experiments"]["custom"]["effect"]["conditions"] == ["a", "b"]
    again = result_of(cli("humanlike", "score", tmp_path / "run", *lab, "--recode", "--json"))
    assert again["scores"] == result["scores"]


def test_an_item_is_one_item_in_any_letter_case(run, tmp_path):
    rows = (1, "plums", "a", "Why?", "Round|Flat"), (2, "Plums", "b", "How?", "Round|Flat")
    file = table(tmp_path / "stimuli.csv", "ID,Item,Condition,Prompt,Options", *rows)
    record = result_of(run("--data", file, "--limit", 1))["details"]["experiments"]["custom"]
    assert [cell["item"] for cell in record["cells"]] == ["plums", "plums"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("x", 1, "Why?", "a|b"), ("X", 1, "How?", "a|b")], "line 3: duplicate id '1_x'"),
        ([("x", 1, "Why?", "a")], "line 2: A closed question needs 2 to"),
        ([("x", 1, "Why?", "a|A")], "are the same"),
        ([("x", 1, "", "a|b")], "needs a Prompt"),
        ([("E9", 1, "", "")], "line 2: An E9 stimulus needs"),
    ],
)
def test_a_bad_stimulus_is_refused_before_any_request(run, chat, tmp_path, rows, message):
    file = table(tmp_path / "stimuli.csv", "Experiment,ID,Prompt,Options", *rows)
    assert message in error_of(run("--data", file))
    assert chat.bodies == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--measure", "exact"), "need a local model"),
        (("--temperature", 0), "above 0"),
        (("--experiments", "E12"), "Unknown experiment 'E12'"),
        (("--samples", 10**9), "more than the limit"),
        (("--upstream-json", "results.json"), "would pass for official"),
        (("--data", "startr"), "There is no file 'startr'"),
    ],
)
def test_a_bad_option_is_refused_before_any_request(run, chat, options, message):
    assert message in error_of(run(*STARTER, *options))
    assert chat.bodies == []


def test_the_official_layout_runs_with_its_own_wording(run, chat, official, cli, tmp_path):
    result = result_of(run("--report", tmp_path / "run" / "report.html"))
    assert list(result["scores"]) == ["overall", *EXPERIMENTS]
    assert chat.bodies[0]["messages"][0]["content"] == "Take part.\nBe brief."
    for key, record in result["details"]["experiments"].items():
        assert record["other_rate"] == {"model": 0, "human": 0}, key
        if key != "E7":  # the files do not say which answer is the literal one
            assert record["effect"]["human"]["difference"]["value"] == 0.5, key
    assert result["details"]["experiments"]["E5"]["cells"][0]["model"] == [4, 0, 0]
    humanlike.export("run", "run/export.csv")
    written = [file.read_text("latin-1") for file in (tmp_path / "run").rglob("*.*")]
    assert not any("secret0" in text for text in [*written, json.dumps(result)])
    for options in ((), ("--recode",), ("--data", official, "--recode")):
        again = result_of(cli("humanlike", "score", tmp_path / "run", *options, "--json"))
        assert again["scores"] == result["scores"]
    assert len(read_csv(tmp_path / "run" / "export.csv")) == len(chat.bodies)
    again = result_of(cli("humanlike", "score", "run/export.csv", "--recode", "--json"))
    assert again["scores"] == result["scores"]


def test_upstreams_raw_replies_are_coded_with_its_keys(run, chat, official, cli, tmp_path):
    raw = table(
        tmp_path / "raw.csv",
        ",Experiment,Question_ID,Item,Condition,User_prompt,Response,Factor 2,Stimuli 1",
        (0, "E3", "1_E3", 1, "Predictive", "E3", "2", "LS", 0),
        (1, "E4", "1_E4", 1, "word meaning", "E4", "dogs", "bark", 0),
        (2, "E4", "1_E4", 1, "word meaning", "E4", "tree", "bark", 0),
    )
    records = result_of(cli("humanlike", "score", raw, "--json"))["details"]["experiments"]
    assert [one["cells"][0]["model"] for one in records.values()] == [[1, 0, 0], [1, 1, 0]]
    assert list(result_of(run("--data", raw, "--human", "official"))["scores"])[1:] == ["E3", "E4"]


def test_an_official_file_in_another_layout_is_named(run, official):
    table(official / "associataion_dataset.csv", "a,b", (1, 2))
    assert "associataion_dataset.csv has no column" in error_of(run())
    assert list(result_of(run("--experiments", "1,Word-1"))["scores"]) == ["overall", "E1", "E3"]


def test_the_official_files_are_downloaded_at_the_pinned_commit(server, chat, tmp_path):
    folder = official_files(tmp_path / "files")
    for file in OFFICIAL_DATA.files:
        address = f"/spaces/{file.repo}/resolve/{file.commit}/{file.filename}"
        server.files[address] = (folder / file.filename.rpartition("/")[2]).read_bytes()
    chat.script = lambda body: REPLIES[prompt_of(body).split("\n")[0]]
    command = "-m", "steelyard", "humanlike", "run", "--model", "talker", "--endpoint", chat.url
    options = "--samples", 1, "--limit", 1, "--out", tmp_path / "run", "--json"
    done = python_with_hub(server, tmp_path / "home", *command, *options)
    result = result_of((done.returncode, done.stdout, done.stderr))
    assert list(result["scores"]) == ["overall", *EXPERIMENTS]
    assert result["details"]["experiments"]["E1"]["cells"][0]["human"] == [3, 1, 0]
