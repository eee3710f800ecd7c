"""Requests, responses, and what a back end must offer to turn one into the other."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from steelyard.core.errors import SteelyardError, quote, require_at_least
from steelyard.core.files import StrPath
from steelyard.models.generation import thinking

if TYPE_CHECKING:
    from steelyard.models.decoder import Model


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


Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Continuations:
    """Several beginnings of the reply to one prompt. Probabilities are natural logarithms."""

    tokens: list[Tokens]
    """Two texts may come to the same tokens. Count those once in a sum."""
    log_probability: NDArray[np.float64]  # [continuations]
    following: NDArray[np.float32]  # [continuations, vocabulary]
    """The distribution of the token after each."""
    as_word: NDArray[np.float64]  # [continuations]
    """That of the continuation and then the end of the reply or of a word: no letter or digit."""

    @classmethod
    def of(
        cls,
        tokens: Sequence[Tokens],
        after: dict[Tokens, NDArray[np.float32]],
        ends_word: NDArray[np.bool_],
    ) -> Self:
        """From the next token's distribution `after` each beginning of each continuation."""
        own = np.array(
            [sum(float(after[one[:i]][token]) for i, token in enumerate(one)) for one in tokens],
            dtype=np.float64,
        )
        following = np.stack([after[one] for one in tokens])
        ending = np.exp(following[:, : len(ends_word)]) @ ends_word.astype(np.float32)
        with np.errstate(divide="ignore"):
            return cls(list(tokens), own, following, own + np.log(ending.clip(max=1)))


@dataclass(frozen=True)
class Description:
    """A back end as a Result's provenance records it."""

    model: str
    commit: str | None = None
    dtype: str | None = None
    device: str | None = None
    chat_template: bool | None = None
    """False when the model got the bare prompt; None when only a server knows."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else shaped the replies, as JSON."""
    notes: tuple[str, ...] = ()
    """Sentences that a reader of the scores should see."""
    reloadable: bool = False
    """Whether a command could name the same back end again."""

    @property
    def is_endpoint(self) -> bool:
        """Whether it is a server, which may have other weights under this name by the next run."""
        return "endpoint" in self.settings


@runtime_checkable
class Backend(Protocol):
    def identity(self) -> Mapping[str, Any]:
        """As JSON, all that replies depend on besides the request. They are stored under it."""

    def describe(self) -> Description: ...

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        """Each request's index and outcome, in any order, as soon as it is there."""


Query = tuple[Request, Sequence[str | Sequence[int]]]
"""A request, and the texts or token lists that its reply might begin with."""


@runtime_checkable
class ProbabilityBackend(Backend, Protocol):
    """A back end that can also give the exact probabilities of a reply's beginnings."""

    tokenizer: Any

    def continuations(self, queries: Sequence[Query]) -> Iterator[Continuations | Failure]:
        """For each query in turn, give how likely the reply is to begin with each of its texts."""

    def thinking_openings(self, request: Request) -> list[Tokens]:
        """Return the first tokens of each way in which the reply could begin by thinking."""


ModelLike: TypeAlias = "Backend | Model | StrPath"


def as_backend(model: ModelLike) -> Backend:
    """A back end as it is; a hub id, a folder or a loaded `Model` as a `LocalModel`."""
    if isinstance(model, Backend):
        return model
    from steelyard.models.decoder import Model
    from steelyard.models.generation.local import LocalModel

    if isinstance(model, str | os.PathLike | Model):
        return LocalModel(model)
    raise SteelyardError(
        f"Cannot generate with {quote(model)}. Give a hub id, a folder, a LocalModel, an Endpoint, "
        "or an object with the methods identity, describe and generate."
    )


def model_served(served_by: str) -> str:
    """Without the fingerprint."""
    return served_by.partition(" ")[0]


def describe(backend: Backend, outcomes: Iterable[Outcome]) -> Description:
    """The back end's description, with what its responses show it to have done."""
    responses = [outcome for outcome in outcomes if isinstance(outcome, Response)]
    stated = backend.describe()
    settings, notes = dict(stated.settings), list(stated.notes)
    if stated.chat_template is False:
        notes.append(f"{stated.model} got the bare prompt, with no chat template.")
    if ignored := Counter(name for response in responses for name in response.ignored):
        settings["ignored"] = dict(sorted(ignored.items()))
    for name, count in sorted(ignored.items()):
        meaning = _IGNORED.get(name, "")
        notes.append(
            f"{stated.model} did not take the {name} setting of {count:,} requests{meaning}."
        )
    if servers := sorted({response.served_by for response in responses if response.served_by}):
        settings["served_by"] = servers
    if len(names := sorted(set(map(model_served, servers)))) > 1:
        raise SteelyardError(
            f"These replies came from both {quote(names[0])} and {quote(names[1])}, so they are "
            "not one model's. Ask afresh, into another folder."
        )
    return replace(stated, settings=settings, notes=tuple(notes))


_IGNORED = {
    "temperature": ": it sampled at its own, also where a greedy reply was asked for",
    "max_tokens": ": it cut them off at a lower limit of its own",
    "system": ": the system message was put in front of the user's",
}
