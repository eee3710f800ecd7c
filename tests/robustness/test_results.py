"""Each kind of Result keeps its type when saved, and gives tidy frames."""

import pytest

from steelyard import robustness
from steelyard.core import Result, SteelyardError
from steelyard.robustness.board import BOARD
from tests.support import quiz


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    data = quiz.write(folder / "sums.jsonl", quiz.rows(4, subject=lambda i: f"s{i % 2}"))

    def run(script, name, **options):
        kept = {"out": folder / name, "responses": folder / name / "responses"}
        return quiz.run(script, data, tasks="choice-order", **kept, **options)

    first, right = run(lambda prompt: "A", "first"), run(quiz.right, "right")
    return {
        "RobustnessScores": first,
        "RedactedRobustness": BOARD.redact(first),
        "RobustnessComparison": quiz.quietly(robustness.compare, first, right),
        "DryRun": run(quiz.right, "dry", dry_run=True),
        "Precheck": robustness.check_model(folder / "first"),
    }


def test_each_kind_loads_as_its_class_and_shows_itself(results, tmp_path):
    for kind, result in results.items():
        result.save(tmp_path / "result.json")
        loaded = Result.load(tmp_path / "result.json")
        assert (type(loaded).__name__, loaded.to_json()) == (kind, result.to_json())
        assert loaded.view() == robustness.view(result)
        assert "<table" in loaded._repr_html_()
        assert all(len(loaded.to_frame(name)) for name in loaded.tables() if name != "scores")


def test_the_frames_of_a_model_that_always_says_a(results):
    def frame(name):
        return results["RobustnessScores"].to_frame(name).query("protocol == 'corrected'")

    assert frame("variants")[["variant", "value"]].values.tolist() == [
        ["A", 1],
        ["B", 0],
        ["C", 0],
        ["D", 0],
    ]
    assert frame("tasks").set_index("score")["value"]["accuracy"] == 0.25
    assert frame("subjects").groupby("subject")["questions"].max().to_dict() == {"s0": 2, "s1": 2}
    counts = frame("questions")[["responses", "right", "pairs", "agreeing"]]
    assert counts.values.tolist() == [[4, 1, 6, 0]] + [[4, 1, 6, 3]] * 3


def test_a_comparison_has_both_sides_in_its_frame(results):
    frame = results["RobustnessComparison"].to_frame("differences").set_index(["task", "score"])
    row = frame.loc["all", "accuracy"]
    assert (row["first"], row["second"], row["value"]) == (0.25, 1, 0.75)


def test_a_comparison_from_before_verdicts_were_stored_still_opens(results, tmp_path):
    earlier = results["RobustnessComparison"].model_copy(deep=True)
    del earlier.details["datasets"]["custom"]["ahead"]
    earlier.save(tmp_path / "result.json")
    assert Result.load(tmp_path / "result.json").to_frame("differences")["ahead"].isna().all()


def test_a_redacted_result_has_no_table_of_questions_or_subjects(results):
    tables = results["RedactedRobustness"].typed().tables()
    assert set(tables) == {"scores", "datasets", "tasks", "variants"}


def test_damaged_marks_are_refused(results):
    damaged = results["RobustnessScores"].model_copy(deep=True)
    damaged.details["datasets"]["custom"]["items"]["corrected"]["choice_order"]["pairs"].pop()
    with pytest.raises(SteelyardError, match="marks are damaged"):
        robustness.compare(damaged, results["RobustnessScores"])
