"""Drawing the starter questions, the same on every machine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from steelyard.core.errors import choose
from steelyard.robustness.starter import aptitude, knowledge, problems
from steelyard.robustness.starter.items import Choice, Item
from steelyard.tasks.draws import Draws

DATASETS = ("mmlu_pro", "agieval", "math")

_PER_SUBJECT = 40
# As in the official data, most of MMLU-Pro's questions have ten options.
_MMLU_PRO_COUNTS = (3, 4, 5, 6, 7, 8, 9, *[10] * 13)


def questions(dataset: str, secret: int | None = None) -> list[dict[str, Any]]:
    """The starter rows of a dataset. Every answer is computed, or looked up, with its question.

    A secret gives other rows, none of which asks what a public one does.
    """
    dataset = choose("dataset", dataset, DATASETS)
    shown = [] if secret is None else questions(dataset)
    public = {row.get("question") or row["problem"] for row in shown}
    if dataset == "math":
        return [
            {"problem": item.text, "answer": item.answer, "subject": subject, "level": item.level}
            for subject, item, _ in _drawn(problems.SUBJECTS, secret)
            if item.text not in public
        ]
    subjects, counts = {
        "mmlu_pro": (knowledge.SUBJECTS, _MMLU_PRO_COUNTS),
        "agieval": (aptitude.SUBJECTS, (4, 5)),
    }[dataset]
    return [
        _with_options(item, draws.one(counts), draws) | {"subject": subject}
        for subject, item, draws in _drawn(subjects, secret)
        if item.text not in public
    ]


def _drawn(
    subjects: Mapping[str, Sequence[Callable[[Draws], Item]]], secret: int | None
) -> Iterator[tuple[str, Item, Draws]]:
    """Distinct questions of each subject, from its generators in turn."""
    for subject, generators in subjects.items():
        draws, seen, turn = Draws(subject, secret), set[str](), 0
        while len(seen) < _PER_SUBJECT:
            item = generators[turn % len(generators)](draws)
            turn += 1
            if item.text not in seen:
                seen.add(item.text)
                yield subject, item, draws


def _with_options(item: Choice, count: int, draws: Draws) -> dict[str, Any]:
    wrong = [option for option in dict.fromkeys(item.candidates) if option != item.answer]
    options = draws.several([item.answer, *draws.several(wrong, count - 1)], count)
    return {"question": item.text, "options": options, "answer_index": options.index(item.answer)}
