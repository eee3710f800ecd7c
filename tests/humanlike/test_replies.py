"""`humanlike score` on tables as people and upstream save them."""

import json

import pytest

from tests.support.humanlike import counts, error_of, result_of, table

HEADER = "Experiment,Question_ID,Coding,count"
CLEAN = f"{HEADER}\nE1,1_E1,Round,3\nE1,1_E1,Spiky,1\nE7,1_E7,1,1\nE7,1_E7,Other,1\n"


@pytest.fixture
def score(cli, tmp_path):
    human = table(
        tmp_path / "human.csv",
        HEADER,
        *[("E1", "1_E1", "Round", 6), ("E1", "1_E1", "Spiky", 2)],
        *[("E7", "1_E7", "1", 5), ("E7", "1_E7", "Other", 5)],
    )

    def run(content, *options):
        file = tmp_path / "model.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("humanlike", "score", file, "--human", human, "--json", *options)

    return run


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        ("Our pilot\n\n" + CLEAN.replace(",", ";").upper()).encode("utf-16"),
        CLEAN.lower().replace(",", "\t"),
        "experiment,id,code,n\nSound-1,1.0,Round,3.0\nE1,1,Spiky,1\nE7,1,1.0,1\nE7,1,other,1",
        "Question_ID,Coding\n1_E1,Round\n1_E1,Round\n1_E1,Round\n1_E1,Spiky\n1_E7,1\n1_E7,Other",
        "Question_ID,Coding,Rate\n1_E1,Round,75%\n1_E1,Spiky,.25\n1_E7,1,0.5\n1_E7,Other,0.5",
        "Question_ID,Response,count\n1_E1,It's round.,3\n1_E1,Spicky,1\n1_E7,Yes!,1\n1_E7,,1",
        "Question_ID,Response,Coding,count\n1_E1,o,Round,3\n1_E1,spiky,,1\n1_E7,Yes,NA,1\n1_E7,?,,1",
    ],
    ids=["counts", "saved", "lower", "numbers", "codes", "rates", "replies", "partly coded"],
)
def test_every_form_of_the_same_replies_scores_alike(score, content):
    scores = result_of(score(content))["scores"]
    assert {name: one["value"] for name, one in scores.items()} == {"overall": 1, "E1": 1, "E7": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("Spiky", "Blue"), "line 3: 'Blue' is not a code of E1"),
        (CLEAN + "E1,1_E1,round,2", "line 6: duplicate count of 'Round' in '1_E1'"),
        (CLEAN.replace(",3", ",-3"), "line 2: a count is a whole number"),
        (CLEAN.replace(",3", ",nan"), "line 2: a count is a whole number"),
        (CLEAN.replace(",3", ',"3,000"'), "in bare digits"),
        (CLEAN.replace(",3", ",3.000"), "in bare digits"),
        (CLEAN.replace("E1,1_E1,Round", "E2,1_E1,Round"), "not a cell of the experiment 'E2'"),
        (CLEAN.replace("Spiky", ""), "no 'Response' to code"),
        (CLEAN.replace("1_", "9_"), "no cell in common"),
        (f"{HEADER}\nE1,1_E1,Round,0", "no reply that can be counted"),
        ("Question_ID,Coding,Rate\n1_E1,Round,0.75", "add up to 0.75, not 1"),
        ("Question_ID,Response\n1_E9,he left", "line 2: cannot code this reply"),
        ("Experiment,Question_ID,Response\nours,1,yes", "its options are not known"),
        ("Question_ID,Coding,Model\n1_E1,Round,a\n1_E1,Round,b", "Score one at a time"),
        ("Question_ID,Coding,Steelyard format\n1_E1,Round,2", "Upgrade Steelyard"),
        ("Question_ID,Answer\n1_E1,Round", "no column 'Coding'"),
    ],
)
def test_a_mistake_is_named(score, content, message):
    assert message in error_of(score(content))


def test_a_participant_who_answers_twice_is_reported_but_not_named(score):
    outcome = score("Subject ID,Question_ID,Coding\nsecret,1_E1,Round\nsecret,1_E1,Round")
    assert "model.csv, line 3" in " ".join(result_of(outcome)["details"]["warnings"])
    assert "secret" not in outcome[1] + outcome[2]


def test_recoding_sets_the_written_codes_aside(score):
    content = "Question_ID,Response,Coding,count\n1_E1,round,Spiky,3\n1_E1,Spicky,Other,1"
    assert result_of(score(content))["scores"]["E1"]["value"] < 0.5
    assert result_of(score(content, "--recode"))["scores"]["E1"]["value"] == 1
    strict = result_of(score(content, "--recode", "--protocol", "upstream"))
    assert strict["details"]["experiments"]["E1"]["cells"][0]["model"] == [3, 0, 1]


def test_replies_are_coded_against_the_stimulus_in_their_row(cli, tmp_path):
    human = counts(tmp_path / "h.csv", {"1_E9": (1, 0)}, ("Subject", "Object"))
    raw = table(
        tmp_path / "raw.csv",
        ",Experiment,Question_ID,Item,Condition,User_prompt,Response,Factor 2,Stimuli 1",
        (0, "E9", "1_E9", 1, "SE", "Go on:\nAnn bored Tom because", "she droned", "FM", 0),
    )
    stimulus = {"fragment": "Tom bored Ann because", "order": "MF"}
    record = {"question_id": "1_E9", "stimulus": stimulus, "response": "he droned"}
    (lines := tmp_path / "replies.jsonl").write_text(json.dumps(record))
    for file in (raw, lines):
        result = result_of(cli("humanlike", "score", file, "--human", human, "--json"))
        assert result["scores"]["E9"]["value"] == 1


@pytest.mark.parametrize(
    ("protocol", "merged"), [("corrected", [1, 1, 2]), ("upstream", [2, 2, 0])]
)
def test_the_two_rows_of_a_priming_trial_merge(cli, tmp_path, protocol, merged):
    primes, targets = ("PO", "PO", "Other", "DO"), ("PO", "DO", "Other", "Other")
    rows = [*(("E5", "7_E5", c) for c in primes), *(("E51", "7_E51", c) for c in targets)]
    model = table(tmp_path / "m.csv", "Experiment,Question_ID,Coding", *rows)
    human = table(
        tmp_path / "h.csv",
        "Subject ID,Question_ID,Coding",
        *[("a", "7_E5", "PO"), ("b", "7_E5", "DO"), ("c", "7_E5", "DO")],
        *[("b", "7_E51", "DO"), ("a", "7_E51", "PO")],
    )
    result = result_of(
        cli("humanlike", "score", model, "--human", human, "--protocol", protocol, "--json")
    )
    (cell,) = result["details"]["experiments"]["E5"]["cells"]
    assert (cell["model"], cell["human"]) == (merged, [2, 0, 0])
    assert any("lack the trial's other row" in one for one in result["details"]["warnings"])


def test_structures_are_not_scored_against_matches(cli, tmp_path):
    model = counts(tmp_path / "m.csv", {"1_E5": (1, 1)}, ("PO", "DO"))
    human = counts(tmp_path / "h.csv", {"1_E5": (1, 1)}, ("1", "0"))
    assert "coded in two ways" in error_of(cli("humanlike", "score", model, "--human", human))


def test_an_input_is_never_overwritten(score, tmp_path):
    before = (human := tmp_path / "human.csv").read_bytes()
    assert str(human) in error_of(score(CLEAN, "--out", human))
    assert human.read_bytes() == before


def test_upstreams_results_file_is_written_and_read(score, cli, tmp_path):
    file = tmp_path / "results.json"
    ours = result_of(score(CLEAN.replace(",3", ",9"), "--upstream-json", file))["scores"]
    written = json.loads(file.read_text())["results"]
    assert written["overall_js_divergence"] == ours["overall"]["value"] < 1
    assert written["E1_ci"] == [ours["E1"]["value"]] * 2
    read = result_of(cli("humanlike", "score", file, "--json"))
    assert read["scores"]["E1"]["value"] == ours["E1"]["value"]
    file.write_text(json.dumps({"results": written | {"E1": 61}}))
    assert "E1 should be a number from 0 to 1" in error_of(cli("humanlike", "score", file))


def test_a_tokens_probability_is_no_remark(score):
    found = score("Question_ID,Coding,token_prob\n1_E1,Round,0.75\n1_E1,Spiky,0.25")
    assert "'token_prob' would not be read" in error_of(found)
