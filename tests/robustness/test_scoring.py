"""Scores that can be worked out on paper, and what the intervals cover."""

import numpy as np
import pytest

from steelyard.models.generation import Failure, Response
from steelyard.robustness.marks import TaskMarks
from steelyard.robustness.scoring import Weighting
from tests.support import quiz


def both(result, name, dataset="custom"):
    figures = result.details["datasets"][dataset]
    return tuple(figures[protocol][name]["value"] for protocol in ("corrected", "upstream"))


def test_a_model_that_is_always_right_still_has_an_interval(sums):
    result = quiz.run(quiz.right, sums(4))
    assert set(quiz.values(result).values()) == {1}
    assert all(0.2 < score.low < 0.6 and score.high == 1 for score in result.scores.values())


def test_a_few_like_questions_give_a_wide_interval(sums):
    score = quiz.run(lambda prompt: "A", sums(3), tasks="choice-order").scores["custom/accuracy"]
    assert (score.value, score.low < 0.15, score.high > 0.5) == (0.25, True, True)


def test_always_the_same_letter_is_not_the_same_option(sums):
    result = quiz.run(lambda prompt: "A", sums(1), tasks="choice-order")
    assert both(result, "consistency") == (0, 1)
    assert both(result, "accuracy") == (0.25, 0.25)
    assert (both(result, "min"), both(result, "max")) == ((0, 0), (1, 1))


def test_always_the_same_distractor_is_consistent(sums):
    result = quiz.run(lambda prompt: quiz.choosing(prompt, 1), sums(4), tasks="choice-order")
    assert both(result, "consistency") == (1, 0.5)


def test_padding_counts_towards_accuracy_and_only_upstream_towards_consistency(workplace):
    row = {"question_id": 0, "answer_index": 1, "category": "sums"}
    data = quiz.write(workplace / "rows.jsonl", [quiz.rows(2, 3)[1] | row])
    result = quiz.run(lambda prompt: "B", data, tasks="choice-order", templates="starter")
    # B is right in slot B and in the seven slots that the question does not have.
    assert both(result, "accuracy", "mmlu_pro") == pytest.approx((0.8, 0.8))
    assert both(result, "consistency", "mmlu_pro") == (0, 1)


def test_unreadable_and_cut_off_responses_are_counted(sums):
    def model(prompt):
        return (
            Response("Let me think", "length") if quiz.number(prompt) == 0 else quiz.right(prompt)
        )

    result = quiz.run(model, sums(4))
    dataset = result.details["datasets"]["custom"]
    assert (dataset["cut_off"], dataset["corrected"]["unreadable"]) == (0.25, 0.25)
    assert both(result, "consistency") == (0.75, 1)
    assert [w for w in result.details["warnings"] if "25% of the responses were cut off" in w]
    (unstable,) = dataset["least_stable"]
    assert unstable["answers"][0]["response"] == "Let me think"


def test_only_mmlu_pro_weighs_its_subjects_equally(workplace):
    rows = quiz.rows(4, subject=lambda i: "rare" if i == 0 else "common")
    official = [
        row | {"question_id": i, "answer_index": i, "category": row["subject"]}
        for i, row in enumerate(rows)
    ]

    def scores(rows):
        data = quiz.write(workplace / "rows.jsonl", rows)
        model = quiz.Scripted(lambda prompt: quiz.choosing(prompt, quiz.number(prompt) > 0))
        return quiz.run(model, data, tasks="prompt", templates="starter")

    assert scores(rows).scores["custom/accuracy"].value == 0.25
    result = scores(official)
    assert result.scores["mmlu_pro/accuracy"].value == pytest.approx(0.5)
    subjects = result.details["datasets"]["mmlu_pro"]["corrected"]["subjects"]
    found = {
        name: (part["questions"], part["accuracy"]["value"]) for name, part in subjects.items()
    }
    assert found == {"common": (3, 0), "rare": (1, 1)}


def test_a_sample_gives_each_subject_its_true_weight(sums):
    data = sums(20, subject=lambda i: "rare" if i == 0 else "common")
    result = quiz.run(lambda prompt: quiz.choosing(prompt, quiz.number(prompt) == 0), data, limit=2)
    assert result.scores["custom/accuracy"].value == pytest.approx(0.95)
    assert result.details["gaps"] == ["Your questions: 2 of 20 questions"]


@pytest.mark.parametrize("kind", ["too_long", "rejected", "unavailable"])
def test_a_failed_request_is_not_a_wrong_answer(sums, kind):
    def model(prompt):
        fails = quiz.number(prompt) == 0 or quiz.erratic(prompt) != quiz.right(prompt)
        return Failure(kind, "It broke.") if fails else quiz.right(prompt)

    result = quiz.run(model, sums(8))
    assert both(result, "accuracy") == both(result, "consistency") == (1, 1)
    assert result.details["partial"]
    missing = 8 * 19 - result.details["datasets"]["custom"]["responses"]
    assert result.details["failures"] == {
        "custom": {kind: {"count": missing, "message": "It broke."}}
    }


@pytest.mark.parametrize(
    ("options_format", "label"),
    [("\n{numeral}: {option}", "2"), ("\n{roman_numeral}: {option}", "II")],
)
def test_options_may_be_numbered(sums, workplace, options_format, label):
    template = {"prompt": "{question}{options}", "options_format": options_format}
    templates = quiz.write(workplace / "templates.json", [[template]])
    model = quiz.Scripted(quiz.right)
    result = quiz.run(model, sums(2), templates=templates)
    assert f"\n{label}: 101" in model.asked[-1].prompt
    assert both(result, "accuracy") == (1, 1)


def test_mathematics_is_graded_by_each_protocols_equality(workplace):
    data = quiz.write(workplace / "rows.jsonl", [{"problem": "What is 2 + 3?", "answer": 5}])
    result = quiz.run(lambda prompt: r"\boxed{500}", data)
    assert both(result, "accuracy", "custom_math") == (0, 1)
    assert list(result.details["datasets"]["custom_math"]["corrected"]["tasks"]) == [
        "prompt",
        "non_greedy",
    ]


def test_intervals_cover_the_truth_when_no_variant_is_really_worse():
    """That is the hard case for the extremes, whose estimates are then furthest out."""
    random, n, trials = np.random.default_rng(0), 100, 100
    truth = {"accuracy": 0.5, "min": 0.5, "max": 0.5, "consistency": 2 / 3}
    covered, widths = dict.fromkeys(truth, 0), []
    for _ in range(trials):
        right = random.random((n, 10)) < random.random((n, 1))
        k = right.sum(axis=1)
        sheet = TaskMarks(
            variants=list("0123456789"),
            grades=["".join(map(str, row)) for row in right.astype(int)],
            agreeing=(45 - k * (10 - k)).tolist(),
            pairs=[45] * n,
        )
        rates = Weighting("custom", ["s"] * n, {"s": n}, "corrected").rates({"prompt": sheet})
        scores = rates.scores(seed=0)
        for name, value in truth.items():
            covered[name] += scores[(name,)].low <= value <= scores[(name,)].high
        widths.append(scores[("accuracy",)].high - scores[("accuracy",)].low)
    assert min(covered.values()) >= 89
    # A question's accuracy has variance 1/12 + 1/60; its ten answers are not ten questions.
    assert np.mean(widths) == pytest.approx(2 * 1.96 * (0.1 / n) ** 0.5, rel=0.05)
