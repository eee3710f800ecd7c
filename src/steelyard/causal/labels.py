"""The tokens that training teaches for a label: the model's way of saying it after that prompt.

A causal model's `raw_output` is only what the checker is given. It may be a class, a list of
alternatives, or a word with a space that no prompt ending in a quotation mark is followed by.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property

from steelyard.causal.causal_model import Setting
from steelyard.causal.engine.plan import Tokens
from steelyard.causal.examples import Example, Target
from steelyard.causal.objectives import text_of
from steelyard.causal.pairs import blamed_on
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.errors import SteelyardError, quote
from steelyard.models.decoder import Model

_LEAD = re.compile(r"""([\s"'`*(\[{“‘«„]*)(.*)""", re.DOTALL)  # noqa: RUF001
"""What comes before an answer's first word, and the rest."""
_OPEN_ENDING = re.compile(r"""(?:[\s(\[{<“‘«„「『（/-]|[\s:=,(\[{]["'`*]{1,3})\Z""")  # noqa: RUF001
"""A prompt that ends so is followed by a word with no space before it."""
_WORD_GOES_ON = re.compile(r"\w[\w-]")
_ANCHOR = "\n"
"""Text is read and written after it, since some tokenizers treat a first word's space apart."""


class Labeller:
    def __init__(self, model: Model, task: CausalTask, outputs: Mapping[Tokens, Tokens]) -> None:
        """`outputs` has what the unpatched model says to each prompt that has an answer."""
        self._model, self._task, self._outputs = model, task, outputs
        self._anchor = model.encode(_ANCHOR)
        self._wordings: dict[str, Counter[str]] = defaultdict(Counter)
        """By label, the words in which the model gives it where it is the right answer."""
        self._accepted, self._target = cache(self._shortest_accepted), cache(self._find_target)
        self._single_tokens = cache(self._search_vocabulary)

    def labelled(self, examples: Sequence[Example]) -> list[Example]:
        """Those that have a label, each with its target."""
        bases = []
        for example in examples:
            with blamed_on(example.pair):
                bases.append(self._listen(example.pair.base, example.tokens.base))
                self._listen(example.pair.source, example.tokens.source)
        found = []
        for example, (output, words) in zip(examples, bases, strict=True):
            if label := str(example.label["raw_output"]):
                lead = _lead(example.pair.base["raw_input"], output, bool(words), label)
                with blamed_on(example.pair):
                    found.append(replace(example, target=self._target(label, lead, words)))
        return found

    def _listen(self, setting: Setting, prompt: Tokens) -> tuple[str, str]:
        """The model's output, and the words of it that answer the prompt, if it is right."""
        answer = str(self._task.causal_model.run(setting)["raw_output"])
        if not answer:
            return "", ""
        output = self._outputs[prompt]
        lead, words = _split(self._text(self._accepted(output, answer)))
        bare = _split(answer)[1]
        if words.startswith(bare) and self._accepted(self._tokens(lead + bare), answer):
            words = bare  # in a script without spaces, nothing else shows where the answer ends
        if words:
            self._wordings[answer][words] += 1
        return self._text(output), words

    def _find_target(self, label: str, lead: str, base_words: str) -> Target:
        def accepted(texts: Sequence[str]) -> list[Tokens]:
            found = (self._accepted(self._tokens(text), label) for text in texts)
            return list(dict.fromkeys(filter(None, found)))

        bare, wordings = _split(label)[1], self._wordings[label]
        heard = sorted(wordings, key=lambda w: (w != base_words, w != bare, -wordings[w], w))
        forms = (
            accepted([lead + words for words in heard])
            or accepted([lead + bare, lead + label.strip(), label, f" {bare}", bare])[:1]
            or self._single_tokens(label)
        )
        if not forms:
            raise SteelyardError(
                f"there is nothing to train on for the label {quote(label)}: the task's checker "
                "accepts neither its text, nor what the model says where it is the answer, nor any "
                "single token. Make raw_output a continuation that the checker accepts"
            )
        first, *others = (form[: self._task.new_tokens] for form in forms)
        if len(first) > 1:
            return Target(first)
        return Target(first, tuple({form[0] for form in others if len(form) == 1} - {*first}))

    def _shortest_accepted(self, tokens: Tokens, label: str) -> Tokens:
        """The fewest whole words at the start of `tokens` that pass the checker; else none."""
        whole = text_of(self._model, tokens)
        for end in range(1, len(tokens) + 1):
            text = text_of(self._model, tokens[:end])
            is_cut = _WORD_GOES_ON.match(whole, len(text) - 1) or not whole.startswith(text)
            if text.strip() and not is_cut and self._passes(text, label):
                return tokens[:end]
        return ()

    def _search_vocabulary(self, label: str) -> list[Tokens]:
        texts = enumerate(self._vocabulary)
        return [(token,) for token, text in texts if text.strip() and self._passes(text, label)]

    @cached_property
    def _vocabulary(self) -> list[str]:
        size = min(len(self._model.tokenizer), len(self._model.decoder.unembedding.weight))
        tokens = [[token] for token in range(size)]
        return self._model.tokenizer.batch_decode(tokens, skip_special_tokens=True)

    def _passes(self, text: str, label: str) -> bool:
        """A checker may expect whole outputs of its own kind, and fail on anything else."""
        with suppress(LookupError, ValueError, AttributeError):
            return self._task.checker(text, label)
        return False

    def _tokens(self, text: str) -> Tokens:
        joined, skipped = self._model.encode(_ANCHOR + text), len(self._anchor)
        is_apart = joined[:skipped] == self._anchor
        return tuple(joined[skipped:] if is_apart else self._model.encode(text))

    def _text(self, tokens: Tokens) -> str:
        anchor = text_of(self._model, self._anchor)
        if self._anchor and not anchor:  # an unknown token, which may also end a text
            return text_of(self._model, tokens)
        return text_of(self._model, [*self._anchor, *tokens]).removeprefix(anchor)


def _lead(prompt: str, output: str, is_right: bool, label: str) -> str:
    """What comes between the prompt and its answer. A right output shows it."""
    if is_right:
        return _split(output)[0]
    if _OPEN_ENDING.search(prompt[-4:]):
        return ""
    return " " if " " in (output[:1], label[:1]) else ""


def _split(text: str) -> tuple[str, str]:
    lead, words = _LEAD.findall(text)[0]
    return lead, words
