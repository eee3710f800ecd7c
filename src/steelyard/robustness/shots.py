"""Shots: answered questions that go before a scored one, as earlier turns of the chat."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Self

from steelyard.core.errors import SteelyardError, count, quote
from steelyard.models.generation.backend import Stop
from steelyard.robustness.data import LoadedQuestions
from steelyard.robustness.questions import Question, QuestionSet
from steelyard.robustness.variants import Template

Turns = tuple[tuple[str, str], ...]

END_OF_TURN = Stop("blank-line", lambda text: bool(re.search(r"\S[^\S\n]*\n\s*\n", text)))
"""Ends the reply of a model without a chat template, which would go on to invent more questions.
Blank lines part its shots, and no shot's reply has one."""


@dataclass(frozen=True)
class Shots:
    """The shots of one dataset. A question has the same ones in all of its variants."""

    examples: tuple[Question, ...]
    chosen: Mapping[str, tuple[int, ...]]
    """For the id of each scored question, the indices of its examples."""

    @classmethod
    def draw(cls, scored: QuestionSet, source: LoadedQuestions, size: int) -> Self:
        """Give each question `size` others, of its own subject where there are enough.

        Their hashes decide which, so that two runs get the same ones whatever their seeds. They
        stand in the order of the file.
        """
        pool = _pool(scored, source)
        shuffled = sorted(range(len(pool)), key=lambda index: pool[index].digest)
        by_subject = defaultdict(list)
        for index in shuffled:
            by_subject[pool[index].subject.casefold()].append(index)
        wordings = list(map(_wordings, pool))

        def others(question: Question) -> Iterator[int]:
            subject, asked = question.subject.casefold(), _wordings(question)
            rest = (index for index in shuffled if pool[index].subject.casefold() != subject)
            namesakes = []
            for index in chain(by_subject[subject], rest):
                example = pool[index]
                if asked & wordings[index] and _may_be_the_same(question, example):
                    continue
                # It may be a paraphrase, or else two files each count their rows from 1.
                if (example.id, example.answer) == (question.id, question.answer):
                    namesakes.append(index)
                else:
                    yield index
            yield from namesakes

        drawn = {q.id: sorted(islice(others(q), size)) for q in scored.questions}
        for question in scored.questions:
            if len(found := drawn[question.id]) < size:
                raise SteelyardError(
                    f"--shots is {size}, but {source.source} has only "
                    f"{count(len(found), 'question')} other than {quote(question.text)}."
                )
        used = {index: at for at, index in enumerate(sorted(set(chain(*drawn.values()))))}
        chosen = {name: tuple(used[index] for index in found) for name, found in drawn.items()}
        return cls(tuple(pool[index] for index in used), chosen)

    def turns(self, question: Question, template: Template) -> Turns:
        """Write a question's shots in the wording in which it is asked."""
        if template not in self._written:
            self._written[template] = [
                (template.render(q.text, q.options, q.category), template.render_reply(q))
                for q in self.examples
            ]
        return tuple(self._written[template][index] for index in self.chosen[question.id])

    @cached_property
    def _written(self) -> dict[Template, list[tuple[str, str]]]:
        return {}


def _pool(scored: QuestionSet, source: LoadedQuestions) -> Sequence[Question]:
    """Take the source's questions of the same dataset, or else any of the same kind."""
    has_options = scored.design.has_options
    fitting = [one for one in source.sets if one.dataset == scored.dataset] or [
        one for one in source.sets if one.design.has_options == has_options
    ]
    if not fitting:
        raise SteelyardError(
            f"{scored.design.title}: the shots must be questions "
            f"{'with' if has_options else 'without'} options, and {source.source} has none."
        )
    return list({q.digest: q for one in fitting for q in one.questions}.values())


def _wordings(question: Question) -> set[str]:
    # Signs such as + and - stay, since they tell one sum from another.
    return {
        re.sub(r"[\s'\"\u2018-\u201d]+|[?.!:\s]+$", "", t.casefold()) for t in question.wordings
    }


def _may_be_the_same(one: Question, other: Question) -> bool:
    """Tell apart two questions that share only a stem, such as "Which of these is true?"."""
    return one.answer in other.options or other.answer in one.options or not one.options
