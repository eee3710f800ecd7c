"""`humanlike score` on tables as people and upstream save them."""

import json
from pathlib import Path

import pytest

from steelyard.core import SteelyardError
from steelyard.humanlike.data import load_stimuli, official_people
from steelyard.humanlike.replies import ReplyReader, read_replies
from steelyard.humanlike.trials import OfficialFiles
from tests.support.humanlike import counts, error_of, official_files, read_csv, result_of, table

CASES = Path(__file__).parents[1] / "cases"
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


def test_prob_and_total_are_weights(cli, tmp_path):
    def scored(model, people):
        data = CASES / "humanlike_stimuli.csv"
        return result_of(
            cli("humanlike", "score", model, "--data", data, "--human", people, "--json")
        )

    model = CASES / "humanlike_replies_prob.csv"
    overall = scored(model, CASES / "humanlike_people.csv")["scores"]["overall"]
    assert overall["value"] == pytest.approx(0.696, abs=5e-4)
    cells = scored(model, CASES / "humanlike_people_total.csv")["details"]["experiments"]["custom"]
    assert [cell["human"][:2] for cell in cells["cells"]] == [[5, 95], [1, 99], [10, 90], [3, 97]]


@pytest.fixture
def tallied(tmp_path):
    """The counts in the first cell of rows that are written with spaces between them."""

    def read(text, protocol="corrected"):
        (file := tmp_path / "rows.csv").write_text(
            "Question_ID," + text.replace(" ", "\n"), "utf-8"
        )
        found = ReplyReader((), protocol).read("rows", read_replies(file))
        assert {cell.number for cell in found.cells} <= {"1", "2"}
        return next(iter(found.cells.values())).counts

    return read


@pytest.mark.parametrize(
    ("text", "yes", "no"),
    [
        ("Coding,Votes 1,Yes,3 1,No,1", 3, 1),
        ("Coding,Percent 1,Yes,75 1,No,25 2,Yes,0.5 2,No,0.5", 0.75, 0.25),
        ("Coding,Probability 1,Yes,75 1,No,0.25", 0.75, 0.25),
        ("Coding,Probability 1,Yes,99.5 1,No,0.5", 0.995, 0.005),
        ("Coding,p 1,Yes,99% 1,No,1", 0.99, 0.01),
        ("Coding,N,Percent 1,Yes,40,75 1,No,40,25", 0.75, 0.25),
        ("Coding,count,Percent,Total 1,Yes,2,67,3 1,No,1,33,3", 2, 1),
        ("Coding,count 1,Yes,3 1,No,1 1,Total,4 2,Yes,1 2,Total,1 Total,,5", 3, 1),
        ("Coding,count 1,Yes,3 1,No,1 1,All,4 All,Yes,3 All,No,1 All,All,4", 3, 1),
        ("Coding,Prob 1,Yes,0.75 1,No,0.25 Mean,Yes,0.75 Mean,No,0.25", 0.75, 0.25),
        ("Coding,Age,RT,Alter 1,Yes,30,512,30 1,Yes,41,630,41 1,No,25,498,25", 2, 1),
        ("Coding,Participant,Frequency,Total 1,Yes,a,310,7 1,No,b,310,9", 1, 1),
        ("Coding,Subject,Age,token_count,Note 1,Yes,14,30,2,late 1,No,17,41,5,", 1, 1),
        ("Coding,Participant 1,Yes,a 1,No,b 1,Yes,a 1,No,b", 1, 1),
        ("Coding,Participant,Time 1,Yes,a,1 1,No,b,2 1,No,c,3 1,Yes,a,4", 1, 2),
        ("Coding,Participant 1,Yes,a 1,No,a 1,Yes,b 1,Yes,b", 3, 1),
    ],
)
def test_weights_totals_and_repeats_are_read_by_their_meaning(tallied, text, yes, no):
    assert tallied(text) == pytest.approx({"Yes": yes, "No": no})


def test_an_accent_is_one_letter_however_it_is_encoded(tallied):
    assert tallied("Coding 1,S\u00ed 1,Si\u0301 1,No") == {"S\u00ed": 2, "No": 1}


def test_all_may_be_an_answer_and_upstream_counts_every_row(tallied):
    assert tallied("Coding,count 1,Some,3 1,All,1") == {"Some": 3, "All": 1}
    assert tallied("Coding,count 1,Some,2 1,All,2") == {"Some": 2, "All": 2}
    assert tallied("Coding,Participant 1,Yes,a 1,Yes,a", "upstream") == {"Yes": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Coding,Anzahl 1,Yes,5 1,No,95", "'Anzahl' would not be read"),
        ("Coding,logprob 1,Yes,-0.1 1,No,-2.3", "'logprob' would not"),
        ("Coding,Anteil 1,Yes,0.3 2,Yes,0.8", "'Anteil' would not"),
        ("Coding,Total 1,Yes,n/a 1,No,95", "line 2: a count .* not 'n/a' as in 'Total'"),
        ("Coding,Prob 1,Yes, 1,No,", "line 2: 'Prob' is missing"),
        ("Coding,% 1,Yes,5 1,No,95", "'%' would not"),
        ("Coding,n,k 1,Yes,100,5 1,No,100,95", "'k' would not"),
        ("Coding,Land,Zahl 1,Yes,DE,5 1,No,DE,9 1,Yes,AT,2 1,No,AT,4", "'Zahl' would not"),
        ("Coding,Gender,Zahl 1,Yes,f,5 1,No,f,9 1,Yes,m,2 1,No,m,4", "'Zahl' would not"),
        ("Coding,n 1,Yes,1 1,No,2 1,Maybe,3", "'n' would not"),
        ("Coding,Participant,Weight 1,Yes,a,0.5 1,No,b,1.5", "'Weight' would not"),
        ("Response,Label 1,sure,Yes 1,nope,No", "'Label' would not"),
        ("Response,Response_2 1,Yes,No", "'Response_2' would not"),
        ("Coding,model_name 1,Yes,a 1,Yes,b", "'model_name' would not"),
        ("Coding,model_id 1,Yes,a 1,Yes,b", "'model_id' would not"),
        ("Coding,Excluded 1,Yes,0 1,Yes,1", "'Excluded' would not"),
        ("Coding,count,Prob 1,Yes,3,0.5 1,No,1,0.5", "'count' and 'Prob' give different"),
        ("Coding,count 1,Yes,3 1,No,1 1,Total,9", "not the sum"),
        ("Coding,Condition 1,Yes,Some 1,No,Most", "has the conditions 'Some' and 'Most'"),
        ("Coding,Participant 1,Yes,a 1,No,b 1,No,c 1,No,a", "line 5: this participant answers"),
    ],
)
def test_what_could_change_the_tallies_is_named(tallied, text, message):
    with pytest.raises(SteelyardError, match=message):
        tallied(text)


def test_a_stimulus_is_never_asked_without_a_part_of_it(tmp_path):
    def load(column, text, prompt="Ann ate some. All?"):
        rows = (1, prompt, "Yes|No", text), ("Total", 1, "", "")
        file = table(tmp_path / "stimuli.csv", f"Question_ID,Prompt,Options,{column}", *rows)
        (trial,) = load_stimuli(file, None, "corrected").trials
        return trial.messages(chat=True)

    assert load("System message", "Be brief.") == ("Ann ate some. All?", "Be brief.")
    for column, text in [("Sentence", "Ann ate some."), ("Context", "neutral"), ("Source", "Us.")]:
        assert load(column, text) == ("Ann ate some. All?", None)
    for column, *cells in [
        ("Context", "There were ten plums."),
        ("Instructions", "Say yes or no."),
        ("Option 3", "Maybe"),
        ("fruit", "plums", "Ann ate some {fruit}. All?"),
    ]:
        with pytest.raises(SteelyardError, match=f"line 2: {column!r} would not be read"):
            load(column, *cells)


@pytest.mark.parametrize(
    "header",
    [
        "ID,Question,Item,Condition,Factor 2,Answer,Exp,Category,Stimuli 1,Stimuli 2",
        "participant,cell_name,item,factor1,factor2,response,task,label,stimulus,extra",
    ],
)
def test_the_official_participants_are_read_under_any_header(tmp_path, header):
    folder = official_files(tmp_path / "official")
    known = official_people(OfficialFiles(folder), "corrected")
    rows = [list(row.values())[::-1] for row in read_csv(folder / "human_data.csv")]
    table(folder / "human_data.csv", ",".join(header.split(",")[::-1]), *rows)
    found = official_people(OfficialFiles(folder), "corrected")
    assert (found.cells, found.trials) == (known.cells, known.trials)
    assert len(found.cells) == 40
    table(folder / "human_data.csv", "Item,Coding", (1, "Round"))
    with pytest.raises(SteelyardError, match=r"No column .* holds ids such as 126_E6"):
        official_people(OfficialFiles(folder), "corrected")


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
