"""Shots: answered questions that go before a scored one, as earlier turns of the chat."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice, product
from typing import Self
from unicodedata import normalize

from steelyard.core.errors import SteelyardError, count, quote
from steelyard.models.generation.backend import Stop
from steelyard.robustness.answers.vocabulary import SMALL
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
        """Give each question `size` others, of its own system message and subject if it can.

        Their hashes decide which, so that two runs get the same ones whatever their seeds. They
        stand in the order of the file.
        """
        pool = _pool(scored, source)
        groups = defaultdict(list)
        for index in sorted(range(len(pool)), key=lambda index: pool[index].digest):
            for group in _groups(pool[index]):
                groups[group].append(index)
        answers = Counter(question.answer for question in scored.questions)

        def others(question: Question) -> Iterator[int]:
            seen, namesakes = set(), []
            for index in chain(*(groups[group] for group in _groups(question))):
                if index in seen or _may_be_the_same(question, example := pool[index]):
                    continue
                seen.add(index)
                if (example.id, example.answer) != (question.id, question.answer):
                    yield index
                elif answers[question.answer] > 1:
                    # With an answer such as "yes", two files may only each count their rows from 1.
                    namesakes.append(index)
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


def _groups(question: Question) -> list[tuple[str | None, ...]]:
    """Name the groups that a question is in, from the one whose members suit it best as shots."""
    subject, system = question.subject.casefold(), question.system
    return [("both", subject, system), ("system", system), ("subject", subject), ()]


def _may_be_the_same(one: Question, other: Question) -> bool:
    """Tell whether two questions have the same words, or one answer and only some words more."""
    # Options tell apart two questions that share only a stem, such as "Which of these is true?".
    is_answered_alike = any(
        _words(first.answer) == _words(key)
        for first, second in ((one, other), (other, one))
        for key in second.options or (second.gold, *second.aliases)
    )
    if is_answered_alike:
        pairs = product(map(_topic, one.wordings), map(_topic, other.wordings))
        return any(ours <= theirs or theirs <= ours for ours, theirs in pairs)
    return not (one.options or {*map(_words, one.wordings)}.isdisjoint(map(_words, other.wordings)))


@lru_cache(maxsize=1 << 14)
def _words(text: str) -> tuple[str, ...]:
    """List a text's words and signs, without case, accents or punctuation."""
    plain = re.sub(r"[\u0300-\u036f]|['\u2019]s\b", "", normalize("NFKD", text).casefold())
    return tuple(re.findall(r"[^\W_]+|[-+/^<>=]", plain))


def _topic(text: str) -> frozenset[str]:
    return frozenset(_words(text)) - SMALL or frozenset(_words(text))
