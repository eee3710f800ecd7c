"""What a model replied to every variant of a dataset's questions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from steelyard.robustness.data.questions import QuestionSet
from steelyard.robustness.variants import Variant


class Reply(NamedTuple):
    text: str
    cut_off: bool | None
    """Whether it ended at the token limit; None where that was not recorded."""


@dataclass(frozen=True)
class Responses:
    questions: QuestionSet
    variants: Sequence[Variant]
    replies: Sequence[Sequence[Reply | None]]
    """[question][variant]; None where there is no response."""
    failures: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For each kind of failed request, their `count` and the first one's `message`."""

    @property
    def columns(self) -> dict[str, list[int]]:
        """For each task, the indices of its variants."""
        found: dict[str, list[int]] = {}
        for index, variant in enumerate(self.variants):
            found.setdefault(variant.task, []).append(index)
        return found

    @property
    def unvarying_samples(self) -> list[str]:
        """If no question's samples differ, the text that each was given more than once."""
        columns = self.columns.get("non_greedy", [])
        rows = [[reply.text for i in columns if (reply := row[i])] for row in self.replies]
        varies = any(len(set(texts)) > 1 for texts in rows)
        return [] if varies else [texts[0] for texts in rows if len(texts) > 1]
