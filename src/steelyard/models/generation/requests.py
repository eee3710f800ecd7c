"""What is asked of a model, and what comes back."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from steelyard.core.errors import SteelyardError, require_at_least
from steelyard.models.generation import thinking


@dataclass(frozen=True)
class Stop:
    """Ends a reply as soon as the text so far settles what is wanted of it."""

    name: str
    """Stands for the rule in the store, so another rule needs another name."""
    is_decided: Callable[[str], bool] = field(compare=False, repr=False)
    """Called after every token that is not thinking, so the last word may be unfinished. An
    endpoint never calls it."""


@dataclass(frozen=True)
class Request:
    prompt: str
    """The user's message."""
    system: str | None = None
    max_tokens: int = 1024
    temperature: float = 0.0
    """Zero is greedy, and then `top_p`, `top_k` and `seed` play no part."""
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0
    """Equal requests get one reply between them, so each sample needs a seed of its own."""
    stop: Stop | None = None
    answer_tokens: int | None = None
    """The most of `max_tokens` that may follow the thinking. A back end is free to ignore it."""

    def __post_init__(self) -> None:
        require_at_least("number of new tokens", self.max_tokens, 1)
        require_at_least("number of tokens of the answer", self.answer_tokens, 1)
        require_at_least("top-k", self.top_k, 1)
        if not 0 <= self.temperature < math.inf:
            raise SteelyardError(f"The temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise SteelyardError(f"The top-p must be above 0 and at most 1, not {self.top_p}.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    @property
    def messages(self) -> list[dict[str, str]]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": self.prompt}]

    def without_system(self) -> Self:
        """For a model that takes no system message: that text goes in front of the user's."""
        joined = f"{self.system}\n\n{self.prompt}" if self.system else self.prompt
        return replace(self, prompt=joined, system=None)

    @property
    def key(self) -> str:
        """A hash of all that the reply depends on, apart from the model."""
        top_k = self.top_k and int(self.top_k)
        sampling = [float(self.temperature), float(self.top_p), top_k, int(self.seed)]
        stop = self.stop.name if self.stop else None
        parts = [self.messages, int(self.max_tokens), None if self.is_greedy else sampling, stop]
        return digest([*parts, int(self.answer_tokens)] if self.answer_tokens else parts)


@dataclass(frozen=True)
class Response:
    text: str
    """Empty where an endpoint gave no content. Reasoning that it sends apart is left out."""
    finish: str = "stop"
    """`stop` at the model's own end, `length` when cut off, `decided` by the request's `Stop`; from
    an endpoint also `refusal`, `content_filter` or whatever else it says."""
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    ignored: tuple[str, ...] = ()
    """The request's settings that were not applied, such as a `temperature` that was refused."""
    served_by: str | None = None
    """The model's name and the system fingerprint, as an endpoint reported them."""
    answer_start: int | None = None
    """Where in `text` the thinking is over, for a model whose marks the text may lack. It is 0
    where the thinking came apart from the text, and None where only marks can tell."""

    @property
    def marked(self) -> str:
        """The text without any thinking that no mark in it would show."""
        return self.text[self.answer_start or 0 :]

    @property
    def answer(self) -> str:
        """The text without its thinking. It is empty if the model never stopped thinking."""
        return thinking.after_thinking(self.marked)

    @property
    def is_cut_off(self) -> bool:
        """A back end that counts no tokens may not know, but an end in mid-thought shows it."""
        is_unsure = self.finish == "stop" and self.new_tokens is None
        return self.finish == "length" or (is_unsure and thinking.ends_in_thinking(self.text))

    @property
    def is_unanswered(self) -> bool:
        """Whether it ran out of tokens before any answer began."""
        return self.is_cut_off and not self.answer.strip()

    @property
    def shows_thinking(self) -> bool:
        """Tokens that ran out with no text to show for them went on thinking too."""
        is_marked = self.answer_start is not None or thinking.last_mark(self.text) is not None
        return is_marked or (self.is_cut_off and not self.text)


@dataclass(frozen=True)
class Failure:
    """A request that got no reply. It is not a wrong answer, and the next run asks it again."""

    kind: Literal["too_long", "rejected", "unavailable"]
    message: str


Outcome = Response | Failure


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
