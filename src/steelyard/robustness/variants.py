"""The ways in which one question is asked that should not change its answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from steelyard.core.errors import SteelyardError
from steelyard.robustness.answers.labels import LABELS, LETTERS
from steelyard.robustness.benchmark import SEEDS
from steelyard.robustness.data.questions import Question, QuestionSet
from steelyard.robustness.data.templates import Template, Templates


@dataclass(frozen=True)
class Variant:
    task: str
    label: str
    """The prompt's number, the slot's letter or the random seed."""
    template: Template

    def is_padding(self, question: Question) -> bool:
        """The question has no such slot, so it is asked as it stands."""
        return self.task == "choice_order" and LETTERS.index(self.label) >= len(question.options)

    def exchange(self, question: Question) -> dict[str, str]:
        """The two letters whose options change places, each mapped to the other."""
        if self.task != "choice_order" or self.is_padding(question):
            return {}
        return {self.label: question.gold, question.gold: self.label}

    def options(self, question: Question) -> list[str]:
        """In the order in which they are shown."""
        options = list(question.options)
        for here, there in self.exchange(question).items():
            options[LETTERS.index(here)] = question.options[LETTERS.index(there)]
        return options

    def prompt(self, question: Question) -> str:
        return self.template.render(question.text, self.options(question), question.category)


def variants_of(
    questions: QuestionSet, templates: Templates, tasks: Sequence[str]
) -> tuple[Variant, ...]:
    most = max(len(question.options) for question in questions.questions)
    slots = questions.design.slots or most
    every = (
        *(Variant("prompt", str(n), template) for n, template in enumerate(templates.prompt)),
        *(Variant("choice_order", slot, templates.choice_order) for slot in LETTERS[:slots]),
        *(Variant("non_greedy", str(seed), templates.non_greedy) for seed in SEEDS),
    )
    if any(len(LABELS[variant.template.labels]) < most for variant in every):
        raise SteelyardError(f"Roman numerals label 10 options at most, and a question has {most}.")
    return tuple(variant for variant in every if variant.task in tasks)
