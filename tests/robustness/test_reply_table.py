"""Tables of replies: those that teams make, and our own export."""

import random
import zlib

import pandas as pd
import pytest

from steelyard import robustness
from steelyard.core import SteelyardError
from steelyard.models.generation import Failure, Response
from tests.support import quiz


def rescore(source, **options):
    return quiz.quietly(robustness.rescore, source, **options)


@pytest.fixture
def table(tmp_path):
    """Writes CSV, with a slash between its lines."""

    def write(text, name="replies.csv"):
        (tmp_path / name).write_text(text.replace(" / ", "\n") + "\n")
        return tmp_path / name

    return write


def figures(result):
    """The accuracy and the consistency of the only dataset."""
    found = {name.partition("/")[2]: value for name, value in quiz.values(result).items()}
    return pytest.approx((found["accuracy"], found.get("consistency")))


def said(result):
    return " ".join(result.details["warnings"])


PLAIN = "id,variant,reply,answer / 1,a,It is Oslo.,Oslo / 1,b,oslo,Oslo"
PLAIN += " / 2,a,Lima,Lima / 2,b,Quito,Lima"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (PLAIN, (0.75, 0.5)),
        (PLAIN + " / 2,b,Quito,Lima", (0.75, 0.5)),
        (PLAIN + " / Total,,,", (0.75, 0.5)),
        (PLAIN + " / 3,A.,Rome,Rome / 3,b,Rome,Rome / 3,rare,Bern,Rome", (5 / 6, 2 / 3)),
        ("id,variant,reply,answer / 1,a,4,4 / 1,A,5,4.0", (0.5, 0)),
        (PLAIN.replace(" / 1,b,oslo,Oslo", ""), (0.5, 0)),
        ("Question ID;Prompt ID;Model output;Gold;correct / q;1;2.5;2,5;1 / q;2;3;2,5;0", (0.5, 0)),
        ("question,epoch,response,target / 1+1?,1,2,2 / 1+1?,2,The answer is 2.,2", (1, 1)),
        ("id,reply,answer,aliases / 1,NYC,New York,NYC|Gotham / 2,Paris,Rome,", (0.5, None)),
        ("id,variant,reply,answer / 1,a,ANSWER: E,b / 1,b,(E),b / 1,c,B,b", (1 / 3, 1 / 3)),
        ("id,subject,reply,answer / 1,law,4,4 / 1,art,4,5", (0.5, None)),
        ("id,dataset,subject,reply,answer / 1,x,law,4,4 / 1,x,art,4,5", (0.5, None)),
        ("id,seed,reply,answer / 1,11,4,4 / 2,12,5,4", (0.5, None)),
        ("id,reply,answer,gold / 1,It is 2.,2,2 / 2,It is 3.,3,2", (0.5, None)),
        ("id,reply,answer,error / 1,4,4,nan / 2,,4,nan", (0.5, None)),
        ("id,task,reply,answer / 1,gsm,4,4 / 2,aime,4,5", (0.5, None)),
        ("id,variant,reply,answer,error / 1,a,4,4, / 1,b,,4,timeout / 1,c,,4,", (0.5, 0)),
        ("id,variant,reply,A,B,answer / 1,a,A,x,y,x / 1,b,B,Y.,x,x", (1, 1)),
        ("id,variant,reply,options,answer / 1,en,B,cat|dog,A / 1,de,B,Katze|Hund,A", (0, 1)),
    ],
)
def test_tables_as_people_write_them(table, text, expected):
    assert expected == figures(rescore(table(text)))


def test_every_format_gives_the_same_result(table, tmp_path):
    result, frame = rescore(file := table(PLAIN)), pd.read_csv(file)
    frame.to_parquet(tmp_path / "r.parquet")
    frame.to_json(tmp_path / "r.json", orient="records")
    frame.to_excel(tmp_path / "r.xlsx", index=False)
    for source in (frame, frame[::-1], *tmp_path.glob("r.*")):
        again = rescore(source)
        assert quiz.values(again) == quiz.values(result)
        assert again.provenance.data_hash == result.provenance.data_hash
    assert rescore(frame).provenance.command is None
    assert not result.details["official"]


def test_any_order_of_options_gives_the_same_scores():
    def scores(shuffle):
        rows = []
        for question in range(12):
            for variant in range(4):
                shuffle(options := ["oak", "elm", "ash", "fir"])
                chosen = ["oak", "elm", "ash"][question * variant % 3]
                reply, answer = ("ABCD"[options.index(text)] for text in (chosen, "oak"))
                rows.append((question, variant, options, reply, answer))
        columns = ["id", "variant", "options", "reply", "answer"]
        return rescore(pd.DataFrame(rows, columns=columns)).scores

    assert scores(random.Random(0).shuffle) == scores(lambda options: None)


def test_letters_of_options_in_an_unknown_order_are_not_compared(table):
    result = rescore(table("id,variant,reply,answer / 1,a,A,A / 1,b,A,B / 2,a,C,C / 2,b,C,C"))
    assert figures(result) == (0.75, None)
    assert "accuracy and no consistency" in said(result)


def test_tables_without_questions_are_paired_by_id_and_key(table):
    first = table("id,reply,answer / 1,A,A / 2,A,A / 3,A,B / 4,A,A", "first.csv")
    second = table("id,reply,answer / 4,A,C / 3,B,B / 2,A,A / 1,A,A", "second.csv")
    result = quiz.quietly(robustness.compare, first, second)
    assert result.details["datasets"]["custom"]["questions"] == 3
    assert result.scores["custom/accuracy_difference"].value == pytest.approx(1 / 3)


def test_a_model_is_chosen_and_its_cut_off_replies_are_known(table):
    file = table("model,id,reply,answer,finish_reason / x,1,4,4,stop / y,1,,4,max_tokens")
    with pytest.raises(SteelyardError, match=r"several models \(x, y\)"):
        rescore(file)
    result = rescore(file, model="y")
    assert result.details["datasets"]["custom_math"]["cut_off"] == 1
    assert "--model y" in result.provenance.command


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + " / 2,b,Lima,Lima", "line 6: question '2' has another reply .* line 5"),
        (PLAIN + " / 2,c,Lima,Cusco", "line 6: the answer is 'Cusco', but the same question"),
        (PLAIN + " / 2,,Lima,Lima", "line 6: 'variant' is empty"),
        (PLAIN + " / 3,a,Lima,", "line 6: 'answer' is missing"),
        ("id,reply,answer / 1,4,4 / 1,5,4", "column named variant or sample"),
        ("id,variant,reply,answer / 1,a,4,4 / 1,b,4,4 / 2,c,4,4 / 3,d,4,4", "under the same names"),
        ("id,variant,reply,answer / 1,a,4,4 / 2,b,4,4 / 3,a,5,5 / 4,b,5,5", "the same id"),
        ("id,run,reply,answer / 1,old,4,4 / 1,new,5,4", "column named variant or sample"),
        ("id,output,answer,Target / 1,4,4,4 / 2,5,5,4", "line 3: 'answer' and 'Target' differ"),
        ("id,task,reply,answer / 1,typos,4,4 / 1,plain,4,4", "Name that column dataset"),
        ("id,reply,answer / 1,B,1 / 2,ANSWER: C,2", "the replies give letters"),
        ("id,reply,answer,exclude / 1,4,4,no / 2,4,5,yes", "rows to leave out"),
        ("question,answer / Why?,4", "no column 'reply'"),
    ],
)
def test_what_could_mean_two_things_is_refused(table, text, message):
    with pytest.raises(SteelyardError, match=message):
        rescore(table(text))


def awkward(prompt):
    """Thinks, fails, is cut off, says nothing, and writes what a spreadsheet would change."""
    replies = [
        Failure("too_long", "Too long."),
        Response("", "length"),
        "=A1\0\r\nThe best answer is B",
        "<think>The best answer is A</think>It is C.",
        *(f"The best answer is {label}" for label in ("A", "B", "C", "2", "101")),
    ]
    return replies[zlib.crc32(prompt.encode()) % len(replies)]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_our_export_gives_the_runs_own_scores(workplace, suffix):
    rows = quiz.rows(9, subject=lambda i: "few" if i < 2 else "many")
    rows[0] |= {"options": ["100", "7", "7"], "paraphrase": "And 0 + 100?"}
    data = quiz.write(workplace / "sums.jsonl", rows)
    run = quiz.run(awkward, data, out="run", limit=6, seed=3)
    quiz.quietly(robustness.export, "run", file := f"replies.{suffix}")
    result = rescore(file)
    assert result.scores == run.scores
    assert (
        result.details["datasets"]["custom"]["items"] == run.details["datasets"]["custom"]["items"]
    )
    assert result.provenance.data_hash == run.provenance.data_hash


def test_a_function_that_an_export_names_is_never_run(workplace):
    code = "open('ran', 'w').close()\ndef judge(reply, answer):\n    return True\n"
    (workplace / "grade.py").write_text(code)
    data = quiz.write(workplace / "q.jsonl", [{"question": "Norway?", "answer": "Oslo"}])
    run = quiz.run(lambda prompt: "Bergen", data, out="run", grader="grade.py:judge")
    quiz.quietly(robustness.export, "run", "replies.csv")
    (workplace / "ran").unlink()
    with pytest.raises(SteelyardError, match="--grader"):
        rescore("replies.csv")
    assert not (workplace / "ran").exists()
    assert rescore("replies.csv", grader="grade.py:judge").scores == run.scores
    regraded = rescore("run", grader="text")
    assert (figures(regraded), regraded.provenance.settings["grader"]) == ((0, 1), "text")
