"""The least stable questions, each as a table of the answers that it got."""

from collections.abc import Iterator, Mapping
from typing import Any

from steelyard.core.view import Grid
from steelyard.robustness.answers.labels import LETTERS

_VARIANTS = {"prompt": "prompt", "choice_order": "slot", "non_greedy": "sample"}


def unstable_grids(title: str, dataset: Mapping[str, Any]) -> Iterator[Grid]:
    for question in dataset.get("least_stable", ()):
        options = dict(zip(LETTERS, question["options"], strict=False))
        rows = [
            [
                f"{group['count']}",
                _answer(group["answer"], options),
                "; ".join(
                    f"{_VARIANTS[task]} {', '.join(labels)}"
                    for task, labels in group["variants"].items()
                ),
                group["response"],
            ]
            for group in question["answers"]
        ]
        yield Grid(
            f"Least stable in {title}: question {question['id']}, "
            f"{question['consistency']:.0%} consistent",
            ["Times", "Answer", "Under", "The first such response"],
            rows,
            f"{question['question']} (Right answer: {_answer(question['gold'], options)})",
            numeric=False,
        )


def _answer(answer: str | None, options: Mapping[str, str]) -> str:
    """An option has the letter of its own place, which under a slot may not be the response's."""
    if answer is None:
        return "(unreadable)"
    return f"{answer}: {options[answer]}" if answer in options else answer
