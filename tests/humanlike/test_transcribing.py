"""A run's transcripts, its tokens, and runs that stop before their end."""

import shutil
from itertools import cycle
from pathlib import Path

import pandas as pd
import pytest

from steelyard import SteelyardError, humanlike
from steelyard.humanlike.board import BOARD, _offered
from steelyard.humanlike.transcribing import read_transcripts
from steelyard.models.generation import Failure, Response
from tests.support.humanlike import error_of, read_csv, table
from tests.support.quiz import Scripted, quietly

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")

STIMULI = pd.DataFrame(
    {"ID": [1, 2], "Item": "tea", "Condition": ["hot", "cold"], "Options": "-1|0|1"}
).assign(Prompt=["Rate hot tea.", "Rate cold tea."], System="Be brief.")
PEOPLE = pd.DataFrame({"ID": [1, 1, 2], "Coding": ["1", "0", "-1"], "count": [3, 1, 4]})
REPLIES = (
    Response("I would say -1.", prompt_tokens=9, new_tokens=8, thinking_tokens=3, reasoning="Hm."),
    Response("<think>0?</think>=1 \0\ud83d\r\nit is", prompt_tokens=9, new_tokens=4),
    Response("Let me see", "length", 9, 3),
    Failure("rejected", "Blocked."),
)


def run(script, data=STIMULI, **options):
    model = script if isinstance(script, Scripted) else Scripted(script)
    return quietly(humanlike.run, model, data, **{"human": PEOPLE, "out": "run"} | options)


@pytest.fixture
def ran():
    replies = cycle(REPLIES)
    return run(lambda _: next(replies), samples=4, max_tokens=20)


def test_a_row_has_all_about_its_reply(ran):
    frame = humanlike.transcripts("run", progress=False)
    first = frame.iloc[0].dropna().to_dict()
    assert first.items() >= {"item": "tea", "condition": "hot", "code": "-1"}.items()
    assert first.items() >= {"system": "Be brief.", "prompt": "Rate hot tea."}.items()
    assert first.items() >= {"thinking": "Hm.", "thinking_tokens": 3, "answer_tokens": 5}.items()
    assert first["people"] == "0: 25%, 1: 75%"
    assert frame["thinking"][1] == "0?"
    assert list(frame["finish"]) == ["stop", "stop", "length"] * 2 + ["rejected"] * 2
    (item,) = read_transcripts("run").items
    assert item.rows[0]["reply"][slice(*item.rows[0]["span"])] == "-1"
    assert item.score == pytest.approx(ran.scores["overall"].value)


@pytest.mark.parametrize("name", ["all.csv", "all.parquet", "all.jsonl"])
def test_an_export_scores_as_its_run_did(ran, cli, name):
    assert cli("humanlike", "export", "run", "--out", name)[0] == 0
    for again in (
        humanlike.score(name, PEOPLE),
        humanlike.score(name, PEOPLE, data=STIMULI, recode=True),
    ):
        assert (again.scores, again.provenance.model) == (ran.scores, "scripted")
        for detail in ("unfinished", "cut_off"):
            assert again.details[detail] == ran.details[detail] != {}


def test_the_viewer_asks_for_the_folder_of_a_table(ran, cli):
    humanlike.export("run", "all.csv", progress=False)
    for file in ("all.csv", "run/replies.csv"):
        status, _, error = cli("view", file)
        assert (status, "Name the folder of its run" in error) == (2, True)


def test_corrections_reach_the_export_and_are_never_overwritten(ran, cli):
    rows = read_csv(file := Path("run/replies.csv"))
    rows[0]["Coding"] = "0"
    table(file, ",".join(rows[0]), *(row.values() for row in reversed(rows[:-1])))
    frame = humanlike.transcripts("run", progress=False).dropna(subset="code")
    assert list(frame["code"]) == ["1", "-1", "Other", "1", "0"]
    assert list(frame["thinking"].fillna("")) == ["0?", "Hm.", "", "0?", "Hm."]
    assert "replies.csv" in error_of(cli("humanlike", "export", "run", "--out", file))


def test_a_folder_of_an_earlier_release_exports_what_it_has():
    shutil.copytree(Path(__file__).parents[1] / "formats/samples/0.1.0/humanlike", "old")
    humanlike.export("old", "old.csv", progress=False)
    assert [row["reply"] for row in read_csv(Path("old.csv"))] == [
        row["Response"] for row in read_csv(Path("old/replies.csv"))
    ]
    assert humanlike.score("old.csv").scores == humanlike.score("old").scores


def test_tokens_are_totalled_and_a_budget_stops_a_run_that_then_resumes():
    model = Scripted(lambda _: REPLIES[0])
    options = {"samples": 10, "input_price": 1e6, "output_price": 2e6}
    with pytest.raises(SteelyardError, match="Stopped at the budget"):
        run(model, budget=100, **options)
    assert len(model.asked) == 4
    assert humanlike.transcripts("run", progress=False)["reply"].count() == 4
    usage = run(model, budget=1000, **options).details["usage"]
    assert len(model.asked) == usage["replies"] == 20
    assert (usage["thinking_tokens"], usage["answer_tokens"], usage["cost"]) == (60, 100, 500)


def test_a_run_of_nothing_but_other_stops_early_and_shows_its_replies(ran):
    model = Scripted(lambda _: "I would rather not.")
    with pytest.raises(SteelyardError, match=r"Stopped early.*I would rather not"):
        run(model)
    assert len(model.asked) < 70
    assert set(humanlike.transcripts("run", progress=False)["code"].dropna()) == {"Other"}
    with pytest.raises(SteelyardError, match="has not finished"):
        humanlike.score("run", PEOPLE)
    assert humanlike.compare(ran, "run", fail_if_worse=True).details["gate"]["exit_status"] == 3
    assert Path("run/replies.1.csv").exists()
    assert run(model, stop_early=False).scores["overall"].value == pytest.approx(0)
    assert not _offered(BOARD.default).stop_early


def test_a_code_that_any_reply_gets_does_not_keep_a_run_going():
    with pytest.raises(SteelyardError, match="Stopped early"):
        run(lambda _: "I cannot say.", "starter", human=None, experiments="E1,E10", limit=1)
