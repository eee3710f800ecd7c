"""Turning a request into the tokens that a local model reads, and its tokens back into text."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.core.errors import SteelyardError, first_line
from steelyard.models.generation import thinking
from steelyard.models.generation.backend import Request
from steelyard.models.options import ReasoningOptions

# Some templates give the model today's date. A fixed date lets a run be repeated tomorrow.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = date(2024, 7, 26)
_LONGEST_MARK = 32  # tokens, if each is one character


class Prompt(NamedTuple):
    """A request under the model's chat template, as text and as tokens."""

    text: str
    tokens: tuple[int, ...]
    ignored: tuple[str, ...]
    """`system`, if the template has no place for that message."""
    opens_thinking: bool


class Prompter:
    """Applies a model's tokenizer and chat template, and recognises its marks of thinking."""

    def __init__(
        self,
        tokenizer: Any,
        name: str,
        *,
        chat_template: bool,
        reasoning: ReasoningOptions | None = None,
    ) -> None:
        self.tokenizer, self._name = tokenizer, name
        self.template = _template_of(tokenizer) if chat_template else None
        self._variables = reasoning.variables if reasoning else {}
        if reasoning and self._variables:
            self._check(reasoning)
        # The samples of one prompt are asked for one after another.
        self._prompt = lru_cache(maxsize=4096)(self._build)
        self._may_end_mark = cache(self._has_mark_end)

    def prompt(self, request: Request) -> Prompt:
        """Apply the chat template to a request, and tokenise it with at most one BOS."""
        return self._prompt(request.system, request.prompt, tuple(map(tuple, request.turns)))

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of a reply, without special tokens."""
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    @cached_property
    def mark_tokens(self) -> dict[int, thinking.ThinkingMark]:
        """The tokens that were added to the vocabulary to mark thinking."""
        added = self.tokenizer.added_tokens_decoder.items()
        return {token: mark for token, text in added if (mark := thinking.last_mark(str(text)))}

    @cached_property
    def is_made_to_think(self) -> bool:
        """Whether this is a reasoning model, whose decoded text may not show its thinking."""
        return bool(self.mark_tokens) or self.prompt(Request("Hello.")).opens_thinking

    def new_mark(self, tokens: Sequence[int]) -> tuple[bool, str] | None:
        """If the last token completes a mark, return whether it closes and the text after it."""
        if not self._may_end_mark(tokens[-1]):
            return None
        tail = tokens[-_LONGEST_MARK:]
        text = self.tokenizer.decode(tail)
        mark = thinking.last_mark(text)
        if mark is None or mark.end <= len(self.tokenizer.decode(tail[:-1])):
            return None
        return mark.closes, text[mark.end :]

    @cached_property
    def openings(self) -> list[tuple[int, ...]]:
        """The first tokens of each way in which a reply could begin by thinking."""
        tokens = (token for token, mark in self.mark_tokens.items() if not mark.closes)
        found: set[tuple[int, ...]] = {(token,) for token in tokens}
        spelled = tuple(self._encode("<think>"))
        if self.template and thinking.opens_thinking(self.tokenizer.decode(spelled)):
            found.add(spelled)
        return sorted(found)

    def continuation(self, prompt: Prompt, text: str) -> tuple[int, ...]:
        """Tokenise `text` as it would be after the prompt, which may differ from it alone."""
        alone, joined = self._encode(prompt.text), self._encode(prompt.text + text)
        return tuple(joined[len(alone) :] if joined[: len(alone)] == alone else self._encode(text))

    @cached_property
    def ends_word(self) -> NDArray[np.bool_]:
        """For each token of the vocabulary, whether it shows that the word before is complete."""
        # After a letter, since a tokenizer may drop the space that a text begins with.
        letter = self._encode("a")
        start = len(self.tokenizer.decode(letter))
        pairs = [[*letter, token] for token in range(len(self.tokenizer))]
        firsts = [text[start : start + 1] for text in self.tokenizer.batch_decode(pairs)]
        return np.array([not first.isalnum() and first != "\ufffd" for first in firsts])

    @cached_property
    def _bos(self) -> list[int]:
        """The BOS, if the model's tokenizer puts one in front of a text."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.tokenizer.encode("a")[:1] == [bos] else []

    def _check(self, reasoning: ReasoningOptions) -> None:
        """Refuse options that the template cannot take, or would pass over."""
        if not self.template:
            flag = reasoning.flag_of(next(iter(reasoning.stated())))
            raise SteelyardError(
                f"{flag} needs a chat template, and {self._name} runs without one."
            )

        def render(variables: dict[str, Any]) -> list[str]:
            texts = []
            for request in (
                Request("Hello."),
                Request("Go on.", "Be kind.", turns=(("Hi", "Hi"),)),
            ):
                with suppress(SteelyardError):
                    texts.append(self._render(request, variables))
            return texts

        self._render(Request("Hello."))
        reasoning.check_effect(render, self._name)

    def _has_mark_end(self, token: int) -> bool:
        return not set(self.tokenizer.decode([token])).isdisjoint(thinking.MARK_ENDS)

    def _build(self, system: str | None, user: str, turns: tuple[tuple[str, str], ...]) -> Prompt:
        request = Request(user, system, turns=turns)
        if not self.template:
            text, ignored = _bare(request.without_system()), False
        elif system and (whole := self._with_system(request, system)):
            text, ignored = whole, False
        else:
            text, ignored = self._render(request.without_system()), bool(system)
        if turns and self.template and not self._shows_turns:
            raise SteelyardError(
                f"The chat template of {self._name} leaves out earlier turns, so it takes no shots."
            )
        tokens = self._encode(text)
        if tokens[:1] != self._bos:
            tokens = self._bos + tokens
        opens_thinking = bool(self.template) and thinking.opens_thinking(text)
        return Prompt(text, tuple(tokens), ("system",) if ignored else (), opens_thinking)

    @cached_property
    def _shows_turns(self) -> bool:
        return "Paris" in self._render(Request("And Peru?", turns=(("France?", "Paris"),)))

    def _with_system(self, request: Request, system: str) -> str | None:
        """Render with a system message; None if the template refuses it or drops it."""
        try:
            text = self._render(request)
        except SteelyardError:
            return None
        return text if system.strip() in text else None

    def _render(self, request: Request, variables: dict[str, Any] | None = None) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                request.messages,
                tokenize=False,
                add_generation_prompt=True,
                chat_template=self.template,
                **self._variables if variables is None else variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise SteelyardError(
                f"The chat template of {self._name} fails: {first_line(error)}"
            ) from error

    def _encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # a tokenizer cannot take a lone surrogate
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _bare(request: Request) -> str:
    """Write the earlier exchanges and the prompt as one document, for a model to continue."""
    examples = []
    for user, reply in request.turns:
        gap = "" if user[-1:].isspace() else " " if user.endswith(":") else "\n"
        examples.append(user + gap + reply)
    return "\n\n".join([*examples, request.prompt])


def _template_of(tokenizer: Any) -> str | None:
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    return template and _TODAY.sub(lambda call: json.dumps(_DATE.strftime(call[2])), template)
