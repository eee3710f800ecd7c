"""The questions on which a model contradicts itself most, with what it said."""

from collections.abc import Mapping
from heapq import nsmallest
from typing import Any

from steelyard.core.result import ProtocolName
from steelyard.robustness.scoring.judges import Judge, judge_for
from steelyard.robustness.scoring.marks import UNREADABLE, Marks
from steelyard.robustness.scoring.responses import Responses

SHOWN = 5
EXCERPT = 600
"""Characters from the end of a question or a response, where it comes to the point."""


def least_stable(
    responses: Responses, marks: Marks, protocol: ProtocolName
) -> list[dict[str, Any]]:
    """Of equally inconsistent questions, those with the fewest unreadable responses."""
    ranks = {}
    for index in range(len(responses.replies)):
        agreeing = sum(sheet.agreeing[index] for sheet in marks.values())
        pairs = sum(sheet.pairs[index] for sheet in marks.values())
        if agreeing < pairs:
            unreadable = sum(sheet.grades[index].count(UNREADABLE) for sheet in marks.values())
            ranks[index] = agreeing / pairs, unreadable
    judge = judge_for(protocol, has_options=responses.questions.design.has_options)
    found = []
    for index in nsmallest(SHOWN, ranks, key=ranks.__getitem__):
        question = responses.questions.questions[index]
        found.append(
            {
                "id": question.id,
                "question": _end_of(question.text),
                "options": list(question.options),
                "gold": question.gold,
                "consistency": ranks[index][0],
                "answers": _answers(responses, index, judge, protocol),
            }
        )
    return found


def _answers(
    responses: Responses, index: int, judge: Judge, protocol: ProtocolName
) -> list[Mapping[str, Any]]:
    """Each distinct answer, commonest first, with its variants and the first one's response."""
    question = responses.questions.questions[index]
    groups: dict[str | None, dict[str, Any]] = {}
    for variant, reply in zip(responses.variants, responses.replies[index], strict=True):
        if reply is None:
            continue
        verdict = judge.verdict(text := reply.under(protocol).text, question, variant)
        answer = verdict.answer if verdict.is_readable else None
        group = groups.setdefault(
            answer,
            {
                "answer": answer and _end_of(answer),
                "variants": {},
                "response": _end_of(text),
                "count": 0,
            },
        )
        group["variants"].setdefault(variant.task, []).append(variant.label)
        group["count"] += 1
    return sorted(groups.values(), key=lambda group: -group["count"])


def _end_of(text: str) -> str:
    return text if len(text) <= EXCERPT else "…" + text[-EXCERPT:]
