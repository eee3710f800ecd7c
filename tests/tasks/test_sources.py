import json
import unicodedata

import pytest

from steelyard import tasks
from steelyard.core.errors import SteelyardError, SteelyardWarning
from steelyard.tasks import ioi, sources
from tests.support.rows import write_csv, write_jsonl

_CHOICES = {"choices": {"label": ["A", "B"]}, "answerKey": 1}
ROWS = {
    "ioi": {
        "prompt": "Zoë and Bob met. Bob gave a pen to",
        "metadata": {"indirect_object": "Zoë", "subject": "Bob", "random_c": "Sue"},
        "s2_io_flip_counterfactual": {"prompt": "Zoë and Bob met. Zoë gave a pen to"},
    },
    "arc_easy": {
        "prompt": "Zoë has a cap. A. no B. yes ",
        **_CHOICES,
        "symbol_counterfactual": _CHOICES
        | {"prompt": "Zoë has a cap. 1. no 2. yes ", "choices": {"label": [1, 2]}},
    },
    "addition": {
        "prompt": "Zoë has 2 + 3 = ",
        "label": "5",
        "random_counterfactual": {"prompt": "Zoë has 1 + 1 = ", "label": 2},
    },
    "custom": {
        "clean": "She has met Zoë",
        "counterfactual": "He has met Zoë",
        "correct": " herself",
        "incorrect": " himself",
    },
}
DAMAGES = {
    "No-break": lambda text: text.replace(" has ", "\xa0has ").replace(" met", "\xa0met"),
    "Accents": lambda text: unicodedata.normalize("NFD", text),
    "Colour codes": lambda text: text.replace("Zoë", "\\u001b[1;32mZoë\\u001b[0m\\u0000\u200b"),
}


def damaged(task, damage):
    return json.loads(DAMAGES[damage](json.dumps(ROWS[task], ensure_ascii=False)))


@pytest.mark.parametrize("task", ROWS)
@pytest.mark.parametrize("damage", DAMAGES)
def test_what_cannot_be_seen_is_repaired_unless_verbatim(tmp_path, task, damage):
    plain = tasks.load(task, write_jsonl(tmp_path / "plain.jsonl", [ROWS[task]]))
    row = damaged(task, damage)
    path = write_jsonl(tmp_path / "damaged.jsonl", [row, row])
    with pytest.warns(SteelyardWarning, match=f"line 1: {damage}") as notes:
        assert tasks.load(task, path)[1] == plain[0]
    assert len(notes) == 1
    assert tasks.load(task, path, verbatim=True)[0].clean == row.get("prompt", row.get("clean"))


def test_an_answer_gets_its_space_after_a_loose_accent(tmp_path):
    row = damaged("custom", "Accents") | {"correct": "herself"}
    with pytest.warns(SteelyardWarning):
        assert tasks.load("custom", write_csv(tmp_path / "r.csv", [row]))[0].correct == " herself"


def test_official_text_is_left_alone(tmp_path, monkeypatch):
    row = damaged("ioi", "No-break")
    monkeypatch.setattr(sources, "fetch", lambda file: write_jsonl(tmp_path / "dev.json", [row]))
    monkeypatch.setitem(ioi.TASK.official_rows, "validation", 1)
    assert tasks.load("ioi")[0].clean == row["prompt"]


def test_a_name_that_is_not_in_its_prompt_is_no_answer(tmp_path):
    rows = [ROWS["ioi"], ROWS["ioi"] | {"prompt": "Zoë and bob met. bob gave a pen to"}]
    with pytest.raises(SteelyardError, match=r"line 2: .*not hold the name 'Bob'"):
        tasks.load("ioi", write_jsonl(tmp_path / "rows.jsonl", rows))


def test_a_trimmed_sum_gets_its_last_space_back(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [ROWS["addition"] | {"prompt": "2 + 3 is"}])
    with pytest.warns(SteelyardWarning, match="line 1: A space was put"):
        assert tasks.load("addition", path)[0].clean == "2 + 3 is "
    assert tasks.load("addition", path, verbatim=True)[0].clean == "2 + 3 is"


@pytest.mark.parametrize("task", ROWS)
def test_a_column_is_passed_over_only_if_it_cannot_change_a_score(tmp_path, task):
    def load(*rows):
        return list(tasks.load(task, write_jsonl(tmp_path / "rows.jsonl", rows)))

    row = ROWS[task]
    remarks = {"source": "Our lab, 2nd draft.", "context": "easy", "prompt_id": 7, "weight": 1}
    assert load(row | remarks) == load(row)
    with pytest.warns(SteelyardWarning, match="Left out 1 row with totals"):
        assert load(row, {next(iter(row)): "Total", "n": 1}) == load(row)
    for extra in ({"System prompt": "Be brief."}, {"prefix": "As we know, "}, {"weight": 2}):
        with pytest.raises(
            SteelyardError, match=f"line 2: {next(iter(extra))!r} would not be read"
        ):
            load(row, row | extra)


@pytest.mark.parametrize("task", ["arc_easy", "addition"])
def test_a_stray_row_is_not_taken_for_one_without_a_counterfactual(tmp_path, task):
    with pytest.raises(SteelyardError, match="line 2: 'prompt' is missing"):
        tasks.load(task, write_jsonl(tmp_path / "rows.jsonl", [ROWS[task], {"idx": "checked"}]))
