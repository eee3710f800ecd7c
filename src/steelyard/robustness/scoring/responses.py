"""What a model replied to every variant of a dataset's questions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from steelyard.core.result import ProtocolName
from steelyard.models.generation.thinking import after_thinking
from steelyard.robustness.data.questions import QuestionSet
from steelyard.robustness.variants import Variant

LONG_SAMPLE = 100  # characters; a model that is sure may well repeat a shorter reply
_ENOUGH_QUESTIONS = 20  # and it may repeat a few long ones


class Reply(NamedTuple):
    text: str
    """Any thinking that is left in it has its marks."""
    cut_off: bool | None
    """Whether it ended at the token limit; None where that was not recorded."""
    first: "Reply | None" = None
    """If it differs, the whole reply under the first limit, which is what upstream reads."""

    def under(self, protocol: ProtocolName) -> "Reply":
        return self.first if self.first and protocol == "upstream" else self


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
        rows = [[reply for i in columns if (reply := row[i])] for row in self.replies]
        varies = any(len(set(replies)) > 1 for replies in rows)
        return [] if varies else [after_thinking(row[0].text) for row in rows if len(row) > 1]

    @property
    def is_unsampled(self) -> bool:
        """Whether too many long samples never differ for them to have been drawn apart."""
        n_long = sum(len(text) >= LONG_SAMPLE for text in self.unvarying_samples)
        return n_long >= _ENOUGH_QUESTIONS

    def as_sampled(self, protocol: ProtocolName) -> Self:
        """Copies of one sample count as one, since their agreement says nothing of the model."""
        if protocol == "upstream" or not self.is_unsampled:
            return self
        copies = self.columns["non_greedy"][1:]
        kept = [index for index in range(len(self.variants)) if index not in copies]
        rows = [[row[index] for index in kept] for row in self.replies]
        return replace(self, variants=[self.variants[index] for index in kept], replies=rows)
