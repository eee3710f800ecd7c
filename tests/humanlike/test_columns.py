"""Which columns of a table are read as counts or probabilities."""

from pathlib import Path

import pytest

from steelyard.core import SteelyardError
from steelyard.humanlike.replies import ReplyReader, read_replies
from tests.support.humanlike import result_of

CASES = Path(__file__).parents[1] / "cases"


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
