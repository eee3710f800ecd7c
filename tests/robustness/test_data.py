"""The official layouts, folders of questions, and downloads from a server on loopback."""

import io
import json

import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

from steelyard.core import SteelyardError
from steelyard.robustness.data import QUESTIONS, load_data
from tests.support import quiz


def test_agievals_own_files_read_as_the_hubs_do(read):
    choices = ["(A)one ", "B two", "C? three", "Don"]
    query = "A tale.Q: Who? Answer Choices: (A)one\nA: Among A through D, the answer is"
    original = {
        "passage": "A tale.",
        "question": "Who?",
        "options": choices,
        "label": "C",
        "other": None,
    }
    wanted = [("A tale.Q: Who?", ("one ", "two", "three", "Don"), "C")]
    assert read([{"query": query, "choices": choices, "gold": [2]}]) == read([original]) == wanted


@pytest.fixture
def folder(tmp_path):
    for name, level in [("algebra", 1), ("number_theory", 5)]:
        for split in ("train", "test"):
            row = {
                "problem": split,
                "solution": "\\boxed{1}",
                "level": f"Level {level}",
                "type": name,
            }
            quiz.write(tmp_path / "hendrycks_math" / name / f"{split}-00000-of-00001.jsonl", [row])
    row = {"query": "Q: Who?", "choices": ["x", "y"], "gold": [0]}
    quiz.write(tmp_path / "agieval" / "agieval-sat-en" / "data" / "test.jsonl", [row])
    quiz.write(tmp_path / "responses" / "math.jsonl", [{"response": "not a question"}])
    return tmp_path


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, ["sat_en/0", "algebra/0", "number_theory/0"]),
        ({"datasets": "MATH"}, ["algebra/0", "number_theory/0"]),
        ({"subjects": "Number Theory,sat-en"}, ["sat_en/0", "number_theory/0"]),
        ({"levels": ["5"]}, ["sat_en/0", "number_theory/0"]),
    ],
)
def test_choosing_from_a_folder(folder, options, wanted):
    found = [q for questions in load_data(folder, **options).sets for q in questions.questions]
    assert [q.id for q in found] == wanted
    assert "train" not in [q.text for q in found]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": "mmlu_pro"}, "has no mmlu_pro questions"),
        ({"subjects": "algebr"}, "Did you mean 'algebra'"),
        ({"levels": "3"}, "Choose from: 1, 5"),
    ],
)
def test_choosing_what_is_not_there(folder, options, message):
    with pytest.raises(SteelyardError, match=message):
        load_data(folder, **options)


def test_names_may_be_numbers_or_a_column_of_a_frame(folder):
    subjects = pd.Series(["algebra", "number_theory"]).unique()
    (found,) = load_data(folder, subjects=subjects, levels=5).sets
    assert [q.id for q in found.questions] == ["number_theory/0"]


def test_the_hubs_files_are_asked_for_at_their_commits(hub):
    def publish(file, row):
        content = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), content)
        path = f"/datasets/{file.repo}/resolve/{file.commit}/{file.filename}"
        hub.files[path] = content.getvalue()

    # The letter is wrong, as in one official row.
    row = {"question_id": 7, "answer_index": 2, "answer": "A", "category": "law"}
    publish(QUESTIONS["mmlu_pro"]["test"], quiz.rows(1)[0] | row)
    for name, file in QUESTIONS["math"].items():
        publish(file, {"problem": "?", "solution": "\\boxed{4}", "level": "Level 2", "type": name})
    found = [one.questions for one in load_data(datasets="mmlu_pro,math").sets]
    assert [(len(q), q[0].id, q[0].gold) for q in found] == [(1, "7", "C"), (7, "algebra/0", "4")]


def test_agieval_comes_from_its_own_files(pin):
    files = QUESTIONS["agieval"]
    for name in list(files):
        row = {"passage": None, "question": name, "options": ["(A)x", "(B)y"], "label": "B"}
        pin(files, name, json.dumps(row | {"other": None}).encode(), served=True)
    (found,) = load_data(datasets="agieval").sets
    assert [(q.subject, q.text, q.options) for q in found.questions] == [
        (name, name, ("x", "y")) for name in files
    ]
