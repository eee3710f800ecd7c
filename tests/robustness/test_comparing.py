"""Two models, paired question by question."""

import json

import pytest

from steelyard import robustness
from steelyard.core import SteelyardError
from steelyard.models.generation import Failure, Response
from tests.support import quiz


def knowing(tenths, name):
    """Right on so many of every ten questions, and steadily wrong on the rest."""
    return quiz.Scripted(lambda p: quiz.choosing(p, quiz.number(p) % 10 >= tenths), name)


def test_pairing_finds_a_lead_that_separate_intervals_hide(cli, sums):
    options = {"data": sums(80), "tasks": "choice-order"}
    weak, strong = (quiz.run(knowing(n, f"m{n}"), out=f"m{n}", **options) for n in (5, 6))
    assert weak.scores["custom/accuracy"].high > strong.scores["custom/accuracy"].value
    code, out, _ = cli("robustness", "compare", "m5", "m6/result.json", "--json")
    scores = json.loads(out)["scores"]
    assert code == 0
    assert scores["custom/accuracy_difference"]["value"] == pytest.approx(0.1)
    assert scores["custom/accuracy_difference"]["low"] > 0
    assert scores["custom/consistency_difference"]["value"] == 0
    grid = robustness.view(robustness.compare(strong, weak)).summary[0]
    assert [row[-1] for row in grid.rows] == ["first", "unclear"]


def test_a_comparison_never_replaces_a_runs_own_result(cli, sums, workplace):
    quiz.run(quiz.right, sums(1), out="run")
    saved = (workplace / "run/result.json").read_bytes()
    code, _, err = cli("robustness", "compare", "run", "run", "--out", "run/result.json")
    assert (code, (workplace / "run/result.json").read_bytes()) == (2, saved)
    assert "Cannot write" in err


def test_only_what_both_answered_counts(sums, workplace):
    def failing_where_wrong(prompt):
        return quiz.right(prompt) if quiz.number(prompt) < 5 else Failure("rejected", "No.")

    first = quiz.run(knowing(5, "first"), sums(10))
    others = quiz.write(workplace / "others.jsonl", quiz.rows(8)[::-1])
    second = quiz.run(failing_where_wrong, others, tasks="prompt", max_new_tokens=9)
    result = quiz.quietly(robustness.compare, first, second)
    dataset = result.details["datasets"]["custom"]
    assert (dataset["first"]["accuracy"]["value"], list(dataset["first"]["tasks"])) == (
        1,
        ["prompt"],
    )
    assert set(quiz.values(result).values()) == {0}
    assert "max new tokens (1024 and 9)" in result.details["warnings"][0]
    assert "only 8 questions are in both" in result.details["warnings"][1]


def test_runs_with_nothing_in_common_are_refused(sums):
    first, second = (quiz.run(quiz.right, sums(2), tasks=t) for t in ("prompt", "non-greedy"))
    with pytest.raises(SteelyardError, match="no question and task in common"):
        robustness.compare(first, second)
    with pytest.raises(SteelyardError, match="is not from"):
        robustness.compare(first, quiz.run(quiz.right, sums(2), dry_run=True))


def test_a_model_that_could_not_be_greedy_is_named(sums):
    warm = quiz.Scripted(lambda p: Response(quiz.right(p), ignored=("temperature",)), "warm")
    runs = [quiz.run(model, sums(2)) for model in (quiz.right, warm)]
    (warning,) = quiz.quietly(robustness.compare, *runs).details["warnings"]
    assert warning.startswith("warm did not take the temperature")


def test_runs_that_were_sampled_differently_get_no_verdict(sums):
    runs = [quiz.run(knowing(n, f"m{n}"), sums(30), temperature=n / 9) for n in (1, 9)]
    result = quiz.quietly(robustness.compare, *runs)
    assert set(result.details["datasets"]["custom"]["ahead"].values()) == {"incomparable"}
    assert result.scores["custom/accuracy_difference"].low is None
