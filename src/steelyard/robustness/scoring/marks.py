"""Each question's marks under one protocol. Every score is computed from these alone."""

from math import comb
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, model_validator

from steelyard.core.progress import Advance
from steelyard.core.result import ProtocolName
from steelyard.robustness.scoring.judges import Verdict, judge_for
from steelyard.robustness.scoring.responses import Responses

RIGHT, WRONG, UNREADABLE, MISSING = "10?-"


class TaskMarks(BaseModel):
    variants: list[str]
    grades: list[str]
    """For each question, a character for each variant: 1, 0, ? if unreadable, - if missing."""
    agreeing: list[NonNegativeInt]
    pairs: list[NonNegativeInt]
    """For each question, how many pairs of answers were compared."""

    @model_validator(mode="after")
    def _is_rectangular(self) -> Self:
        is_even = len(self.grades) == len(self.agreeing) == len(self.pairs)
        if not is_even or any(len(row) != len(self.variants) for row in self.grades):
            raise ValueError("the marks do not match the questions and variants")
        return self

    def where(self, grade: str) -> NDArray[np.bool_]:
        """[questions, variants]"""
        codes = np.frombuffer("".join(self.grades).encode("ascii", "replace"), np.uint8)
        return codes.reshape(len(self.grades), len(self.variants)) == ord(grade)


Marks = dict[str, TaskMarks]
"""By task."""


def mark(responses: Responses, protocol: ProtocolName, advance: Advance = lambda n: None) -> Marks:
    judge = judge_for(protocol, has_options=responses.questions.design.has_options)
    variants, columns = responses.variants, responses.columns
    marks = {
        task: TaskMarks(
            variants=[variants[i].label for i in indices], grades=[], agreeing=[], pairs=[]
        )
        for task, indices in columns.items()
    }
    for question, replies in zip(responses.questions.questions, responses.replies, strict=True):
        verdicts = [
            None if reply is None else judge.verdict(reply.text, question, variant)
            for reply, variant in zip(replies, variants, strict=True)
        ]
        for task, indices in columns.items():
            answers = [
                verdict.answer
                for i in indices
                if (verdict := verdicts[i])
                and (judge.counts_padding or not variants[i].is_padding(question))
            ]
            marks[task].grades.append("".join(_grade(verdicts[i]) for i in indices))
            marks[task].agreeing.append(judge.agreeing(answers))
            marks[task].pairs.append(comb(len(answers), 2))
        advance(1)
    return marks


def _grade(verdict: Verdict | None) -> str:
    if verdict is None:
        return MISSING
    if verdict.is_right:
        return RIGHT
    return WRONG if verdict.is_readable else UNREADABLE
