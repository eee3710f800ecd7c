"""Answers read with their options or their reference, in other languages and at any length."""

import json
import zipfile
from pathlib import Path

import pytest

from steelyard.robustness import grade_math, read_choice
from steelyard.robustness.answers import upstream
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.answers.maths import read_math
from steelyard.robustness.answers.text import reply_text
from tests.robustness.answers.answer_forms import CHOICES, GRADES, PLANETS, SECOND, UNDECIDED
from tests.support.answers import read_lines


def choose(response, options):
    return read_choice(response, len(options), options=options)


@pytest.mark.parametrize("case", read_lines(Path(__file__).parents[2] / "cases/answers.jsonl"))
def test_cases(case):
    if "options" in case:
        assert choose(case["response"], case["options"]) == case["expected"]
    else:
        assert grade_math(case["response"], case["reference"]) is case["expected"]


def test_choices():
    assert [case for case in CHOICES if choose(*case[:2]) != case[2]] == []


def test_other_languages():
    assert [response for response in SECOND if choose(response, PLANETS) != "B"] == []
    assert [response for response in UNDECIDED if choose(response, PLANETS)] == []


def test_grades():
    assert [case for case in GRADES if grade_math(*case[:2]) is not case[2]] == []


def test_a_wrong_answer_is_read_as_a_right_one_is():
    # Or else consistency would count only the right answers.
    assert read_math("London", "Paris") == "London"
    assert read_math(r"\boxed{3,5}", "2.5") == "3.5"
    assert read_math("I cannot tell.", "Paris") is None


def test_little_is_read_of_a_long_loop_and_nothing_is_lost():
    loop = "\\boxed{" * 750_000
    answer = "\nThe best answer is \\boxed{B}.\n"
    for response in (answer + loop, loop + answer + loop):
        assert len(reply_text(response)) < 110_000
        assert grade_math(response, "B")
    assert read_choice(loop + answer + loop, 4) == "B"
    assert upstream.read_math(loop) is None


def test_every_question_of_mmlu_pro(shared):
    with zipfile.ZipFile(shared / "data/users/mmlu_pro_jamba-1.5-large.zip") as archive:
        rows = json.loads(archive.read(archive.namelist()[0]))
    assert len(rows) == 12_032
    quoted = [f"The best answer is {row['options'][row['answer_index']]}" for row in rows]
    read = [choose(text, row["options"]) for text, row in zip(quoted, rows, strict=True)]
    # In three, the right option's text is a label, or a label and that label's own option.
    right = [LETTERS[row["answer_index"]] for row in rows]
    assert sum(letter != wanted for letter, wanted in zip(read, right, strict=True)) <= 3
    real = [choose(row["model_outputs"], row["options"]) == row["pred"] for row in rows]
    assert sum(real) >= 11_950
