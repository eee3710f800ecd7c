"""lm-eval's folders as they turn up: cut short, run twice, or holding two models."""

import json

import pytest

from steelyard import robustness
from steelyard.core import SteelyardError
from tests.support import quiz


def sample(question, response, **doc):
    fields = {"question_id": question, "question": f"{question}?", "options": ["x", "y"]}
    fields |= {"answer_index": 0, "category": "law", "prompt": "{question}{options}"}
    return {"doc": fields | {"options_format": "\n{letter}: {option}"} | doc, "resps": [[response]]}


def save(folder, samples, task="prompt", day=1, **run):
    stamp = f"2025-01-0{day}T08-12-19.950492"
    quiz.write(folder / f"results_{stamp}.json", [{"model_name": "a/model", **run}])
    file = folder / f"samples_score_{task}_robustness_mmlu_pro_{stamp}.jsonl"
    lines = (json.dumps(line, ensure_ascii=False) + "\n" for line in samples)
    file.write_text("".join(lines), encoding="utf-8")
    return file


def rescore(folder, **options):
    return quiz.quietly(robustness.rescore, folder, **options)


def test_a_limit_that_splits_a_question(tmp_path):
    lines = [sample(i // 3, text, prompt_id=i % 3) for i, text in enumerate("AAAAB")]
    save(tmp_path, lines)
    corrected, upstream = (
        quiz.values(rescore(tmp_path, protocol=p)) for p in ("corrected", "upstream")
    )
    assert corrected["mmlu_pro/accuracy"] == pytest.approx((1 + 0.5 + 1) / 3)
    assert (corrected["mmlu_pro/consistency"], upstream["mmlu_pro/consistency"]) == (0.5, 0.75)
    assert "MMLU-Pro: 1 of 6 responses missing" in rescore(tmp_path).details["gaps"]


def test_the_later_of_two_runs_counts(tmp_path):
    save(tmp_path, [sample(0, "B", prompt_id=0)])
    save(tmp_path, [sample(0, "Well\u2028then. The best answer is A", prompt_id=0)], day=2)
    result = rescore(tmp_path)
    assert result.scores["mmlu_pro/accuracy"].value == 1
    assert "run again later" in result.details["warnings"][0]


def test_non_greedy_runs_are_told_apart_by_their_seeds(tmp_path):
    save(tmp_path, [sample(0, "A")], "non_greedy", config={"random_seed": 1})
    alone = rescore(tmp_path)
    assert "mmlu_pro/consistency" not in alone.scores
    assert "no consistency rate" in alone.details["warnings"][0]
    save(tmp_path, [sample(0, "A")], "non_greedy", day=2, config={"random_seed": 2})
    result = rescore(tmp_path)
    assert result.scores["mmlu_pro/consistency"].value == 1
    assert "the very same responses" in result.details["warnings"][0]


def test_two_models_are_not_mixed(tmp_path):
    save(tmp_path / "one", [sample(0, "A", prompt_id=0)])
    save(tmp_path / "two", [sample(0, "A", prompt_id=0)], model_name="b/model")
    with pytest.raises(SteelyardError, match=r"several models \(a/model, b/model\)"):
        rescore(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"doc": {"question_', "not valid JSON"),
        (json.dumps(sample(1, "A")), "the field 'prompt_id' is missing"),
        (json.dumps(sample(1, "A", prompt_id=0, answer_index=5)), "'answer_index' is 5"),
        (json.dumps(sample(0, "A", prompt_id=1) | {"resps": []}), "'resps' should hold"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with save(tmp_path, [sample(0, "A", prompt_id=0)]).open("a") as file:
        file.write(line)
    with pytest.raises(SteelyardError, match=f"jsonl, line 2: {message}"):
        rescore(tmp_path)


def test_a_run_without_samples_says_what_it_lacked(tmp_path):
    save(tmp_path, []).unlink()
    with pytest.raises(SteelyardError, match="--log_samples"):
        rescore(tmp_path)
