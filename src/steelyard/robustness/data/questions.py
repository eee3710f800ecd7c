"""A question, and the questions of one dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from steelyard.models.generation.backend import digest
from steelyard.robustness.benchmark import DESIGNS, Design


@dataclass(frozen=True)
class Question:
    id: str
    """Unique within its dataset."""
    subject: str
    text: str
    gold: str
    """The right option's letter, or the value that a problem asks for."""
    upstream_gold: str
    """The same, after upstream's lossy normalisation of mathematics."""
    options: tuple[str, ...] = ()
    category: str = ""
    """What a template's `{category}` becomes."""
    level: int | None = None

    @cached_property
    def digest(self) -> str:
        """The same for the same question in any file or position."""
        return digest([self.text, self.options, self.upstream_gold])[:12]


@dataclass(frozen=True)
class QuestionSet:
    dataset: str
    questions: tuple[Question, ...]
    available: Mapping[str, int]
    """For each subject, how many questions there were before any sampling."""

    @classmethod
    def whole(cls, dataset: str, questions: Sequence[Question]) -> Self:
        return cls(dataset, tuple(questions), dict(Counter(q.subject for q in questions)))

    @property
    def design(self) -> Design:
        return DESIGNS[self.dataset]

    def sample(self, size: int | None, seed: int) -> Self:
        """Whole questions: one of each subject first, then in proportion to the subjects' sizes.

        Every sample holds the smaller ones of the same seed, so a longer run reuses a shorter.
        """
        if size is None or size >= len(self.questions):
            return self
        shuffled = sorted(self.questions, key=lambda q: digest([seed, q.digest]))
        drawn: Counter[str] = Counter()
        turns = {}
        for question in shuffled:
            rank = drawn[question.subject]
            # Sainte-Laguë's divisors keep every prefix of the order close to proportional.
            turns[question.id] = (rank + 0.5) / self.available[question.subject] if rank else 0
            drawn[question.subject] += 1
        chosen = {q.id for q in sorted(shuffled, key=lambda q: turns[q.id])[:size]}
        return replace(self, questions=tuple(q for q in self.questions if q.id in chosen))
