"""What the reports show."""

import pytest

from steelyard import robustness
from steelyard.core import Result, write_report
from steelyard.core.view import Chart
from tests.support import quiz

MARKUP = "<img src=x>"


@pytest.fixture
def result(sums):
    def model(prompt):
        # Question 1 gets whatever is first; the others are always right.
        return f"{MARKUP} The best answer is A" if quiz.number(prompt) == 1 else quiz.right(prompt)

    quiz.run(model, sums(4, subject=lambda i: f"{MARKUP}{i % 2}"), out="run")
    return Result.load("run/result.json")


def test_the_chart_has_accuracy_by_prompt_and_by_slot(result):
    (chart,) = (block for block in robustness.view(result).details if isinstance(block, Chart))
    prompts, slots, _ = (trace for trace in chart.traces if trace["name"] == "corrected")
    assert prompts["y"] == [75] * 10
    assert dict(zip(slots["x"], slots["y"], strict=True)) == {"A": 100, "B": 75, "C": 75, "D": 75}


def test_the_least_stable_question_comes_with_its_responses(result):
    (grid,) = (b for b in robustness.view(result).details if b.title.startswith("Least stable"))
    assert "What is 1 + 100?" in grid.caption
    assert grid.rows[1] == ["1", "B: 101", "slot A", f"{MARKUP} The best answer is A"]


def test_responses_and_subjects_stay_text(result, workplace):
    write_report(robustness.view(result), "report.html")
    page = (workplace / "report.html").read_text()
    assert MARKUP not in page
    assert "&lt;img src=x&gt; The best answer" in page
