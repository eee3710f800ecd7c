"""A run's transcripts: what a row says, and that the export scores as the run did."""

import json
import shutil

import pandas
import pytest

from steelyard import SteelyardError, robustness
from steelyard.models.generation import Failure, Response
from steelyard.robustness import transcribing
from steelyard.robustness.options import TranscriptOptions
from tests.support import quiz

AWKWARD = "=1+1\r\n- nul \0, half \ud83d, \\u0000\n"
NUMBERED = {"prompt": "{question}{options}", "options_format": "\n{roman_numeral}: {option}"}


def moody(prompt):
    """A model with every kind of reply."""
    return [
        Response(AWKWARD + quiz.erratic(prompt), "stop", 9, 8, reasoning="Hm.", thinking_tokens=3),
        Response(f"<think>The best answer is A</think>\n{quiz.erratic(prompt)}", "stop", 9, 8),
        Response("Let me see", "length", 9, 1024),
        Failure("rejected", "Blocked.") if "\nA: 103" in prompt else "",
        quiz.choosing(prompt, 0).replace("The best answer is", "I pick option"),
    ][quiz.number(prompt) % 5]


@pytest.fixture
def ran(workplace):
    rows = quiz.rows(10, subject=lambda i: "ab"[i > 2])
    rows[0] |= {"options": ["100", "1100", "2100"], "paraphrases": ["Say: What is 0 + 100?"]}
    templates = workplace / "templates.json"
    templates.write_text(json.dumps(["{question}{options}", NUMBERED]))
    data = quiz.write(workplace / "sums.jsonl", rows)
    return quiz.run(moody, data, out="run", templates=templates, limit=9, system="Be brief.")


def frame_of(source, **options):
    return robustness.transcripts(source, progress=False, **options)


def test_a_row_is_as_the_model_saw_it(sums):
    reply = Response("The best answer is A", "stop", 9, 8, reasoning="Hm.", thinking_tokens=3)
    quiz.run(lambda _: reply, sums(2), out="run", system="Be brief.", tasks="choice-order")
    row = frame_of("run").iloc[4].to_dict()  # the second question's key, B, is moved to A
    assert "\nA: 101\nB: 3101" in row["prompt"]
    expected = {"question": "What is 1 + 100?", "options": '["101", "3101", "1101", "2101"]'}
    expected |= {"task": "choice_order", "variant": "A", "system": "Be brief.", "thinking": "Hm."}
    expected |= {"answer_read": "A", "answer": "A", "original_answer_read": "B", "verdict": "right"}
    expected |= {"finish": "stop", "prompt_tokens": 9, "new_tokens": 8}
    expected |= {"thinking_tokens": 3, "answer_tokens": 5}
    assert {name: row[name] for name in expected} == expected


@pytest.mark.parametrize("protocol", ["corrected", "upstream"])
def test_the_verdicts_are_those_behind_the_scores(ran, protocol):
    frame = frame_of("run", protocol=protocol)
    grades = frame.verdict.map({"right": "1", "wrong": "0", "unreadable": "?", "missing": "-"})
    assert set(grades) == set("10?-")
    for task, marks in ran.details["datasets"]["custom"]["items"][protocol].items():
        assert "".join(grades[frame.task == task]) == "".join(marks["grades"])
    assert ((frame.answer_read == frame.answer) == (frame.verdict == "right")).all()
    missing = frame[frame.verdict == "missing"]
    assert set(zip(missing.finish, missing.error, strict=True)) == {("rejected", "Blocked.")}
    assert not frame.reply.str.contains("<think>").any()


def test_the_protocol_is_the_runs_own(sums):
    quiz.run(lambda _: "I pick option A", sums(1), out="run", protocol="upstream")
    assert set(frame_of("run").verdict) == {"unreadable"}
    assert "right" in set(frame_of("run", protocol="corrected").verdict)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_the_export_gives_the_runs_scores_and_replies(ran, cli, suffix):
    file = f"replies.{suffix}"
    assert cli("robustness", "export", "run", "--out", file)[:2] == (0, "")
    for source in ("run", file):
        again = quiz.quietly(robustness.rescore, source)
        assert (again.scores, again.details["failures"]) == (ran.scores, ran.details["failures"])
    kept = ["id", "options", "variant", "thinking", "reply", "answer_read", "verdict", "digest"]
    kept += ["new_tokens", "answer_tokens"]
    pandas.testing.assert_frame_equal(frame_of(file)[kept], frame_of("run")[kept])


def test_an_export_overwrites_no_input(ran, workplace):
    robustness.export("run", "replies.csv", progress=False)
    with pytest.raises(SteelyardError, match="also reads"):
        robustness.export("replies.csv", "replies.csv")
    frame_of("run")[["question"]].to_parquet("questions.parquet")
    for out in (*workplace.glob("run/responses/*/*.jsonl"), "questions.parquet"):
        with pytest.raises(SteelyardError, match="would be lost"):
            robustness.export("run", out)
    for out in ["again.csv", "again.jsonl", "again.parquet"] * 2:
        robustness.export("run", out, progress=False)


def viewed(source, **options):
    found = transcribing.read_transcripts(
        source, TranscriptOptions(**options), progress=False, to_view=True
    )
    rows = [
        {name: cell for name, cell in row.items() if cell is not None}
        for item in found.items
        for row in item.rows
    ]
    transcribing.mark_answers(rows)
    return rows


@pytest.mark.parametrize("protocol", ["corrected", "upstream"])
def test_the_viewer_reads_the_same_answers_later(ran, protocol):
    rows, frame = viewed("run", protocol=protocol), frame_of("run", protocol=protocol)
    assert [row["verdict"] for row in rows] == list(frame.verdict)
    read = [row for row in rows if row["verdict"] in ("right", "wrong")]
    answers = frame.answer_read[frame.verdict.isin(["right", "wrong"])]
    assert [row["answer_read"] for row in read] == list(answers)
    marked = [row["reply"][slice(*row["span"])] for row in read]
    assert marked == [row["reply"].split()[-1] for row in read]


def test_saved_marks_serve_only_for_the_replies_that_they_are_of(sums, workplace, monkeypatch):
    quiz.run(quiz.right, sums(2), out="run")
    with monkeypatch.context() as patch:
        patch.setattr(transcribing, "mark", None)
        assert {row["verdict"] for row in viewed("run")} == {"right"}
    quiz.run(lambda prompt: quiz.choosing(prompt, 1), sums(2), out="other")
    shutil.copy(workplace / "other/result.json", workplace / "run")
    assert {row["verdict"] for row in viewed("run")} == {"right"}


def test_a_function_is_not_needed_again(workplace):
    data = quiz.write(workplace / "cities.jsonl", [{"question": "Where?", "answer": "Oslo"}])
    quiz.run(lambda _: "In Bergen", data, out="run", grader=lambda reply: (reply[3:], True))
    assert {(row["answer_read"], row["verdict"]) for row in viewed("run")} == {("Bergen", "right")}
