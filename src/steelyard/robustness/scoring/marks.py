"""Each question's marks under one protocol. Every score is computed from these alone."""

from collections.abc import Sequence
from math import comb, isqrt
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
    cut_off: list[list[NonNegativeInt]] | None = None
    """For each question, the variants whose reply ran out of tokens. None if not recorded."""

    @model_validator(mode="after")
    def _is_rectangular(self) -> Self:
        is_even = len(self.grades) == len(self.agreeing) == len(self.pairs)
        if not is_even or any(len(row) != len(self.variants) for row in self.grades):
            raise ValueError("the marks do not match the questions and variants")
        if self.cut_off is not None and (
            len(self.cut_off) != len(self.grades)
            or any(column >= len(self.variants) for row in self.cut_off for column in row)
        ):
            raise ValueError("the cut-off replies do not match the questions and variants")
        return self

    def where(self, grade: str) -> NDArray[np.bool_]:
        """[questions, variants]"""
        codes = np.frombuffer("".join(self.grades).encode("ascii", "replace"), np.uint8)
        return codes.reshape(len(self.grades), len(self.variants)) == ord(grade)

    def part(self, rows: Sequence[int], labels: Sequence[str]) -> "TaskMarks":
        """The marks of some questions and variants."""
        columns = [self.variants.index(label) for label in labels]
        cut_off = self.cut_off and [
            [new for new, old in enumerate(columns) if old in self.cut_off[row]] for row in rows
        ]
        return TaskMarks(
            variants=list(labels),
            grades=["".join(self.grades[row][column] for column in columns) for row in rows],
            agreeing=[self.agreeing[row] for row in rows],
            pairs=[self.pairs[row] for row in rows],
            cut_off=cut_off,
        )

    def extremes(self) -> tuple["TaskMarks", "TaskMarks"]:
        """The worst and the best marks that the replies could have had, had all been finished.

        A reply that was right before it was cut off stays right.
        """
        worst, best = (
            TaskMarks(variants=self.variants, grades=[], agreeing=[], pairs=[]) for _ in range(2)
        )
        for row, grades in enumerate(self.grades):
            cut_off = [i for i in (self.cut_off[row] if self.cut_off else ()) if grades[i] != RIGHT]
            worst.grades.append(grades.replace(MISSING, WRONG))
            best.grades.append(
                "".join(RIGHT if i in cut_off or g == MISSING else g for i, g in enumerate(grades))
            )
            compared = (1 + isqrt(1 + 8 * self.pairs[row])) // 2  # the answers behind the pairs
            pairs = comb(min(compared + grades.count(MISSING), len(grades)), 2)
            open_pairs = pairs - comb(max(compared - len(cut_off), 0), 2)
            # Only a cut-off reply in which an answer was read can have agreed with another.
            read = sum(grades[i] == WRONG for i in cut_off)
            doubtful = self.pairs[row] - comb(max(compared - read, 0), 2)
            worst.agreeing.append(max(self.agreeing[row] - doubtful, 0))
            best.agreeing.append(min(self.agreeing[row] + open_pairs, pairs))
            worst.pairs.append(pairs)
            best.pairs.append(pairs)
        return worst, best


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
            None if reply is None else judge.verdict(reply.under(protocol).text, question, variant)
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
    if all(reply.cut_off is not None for row in responses.replies for reply in row if reply):
        for task, indices in columns.items():
            marks[task].cut_off = [
                [
                    place
                    for place, i in enumerate(indices)
                    if (reply := row[i]) and reply.under(protocol).cut_off
                ]
                for row in responses.replies
            ]
    return marks


def _grade(verdict: Verdict | None) -> str:
    if verdict is None:
        return MISSING
    if verdict.is_right:
        return RIGHT
    return WRONG if verdict.is_readable else UNREADABLE
