"""Requests, responses, and the protocol of a back end that turns one into the other."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from steelyard.core.errors import SteelyardError, quote, require_at_least
from steelyard.core.files import StrPath
from steelyard.core.hashing import digest
from steelyard.models.generation import thinking
from steelyard.models.options import reasoning_texts

if TYPE_CHECKING:
    from steelyard.models.decoder import Model

UNDER_WAY: ContextVar[Callable[[float], None]] = ContextVar("under_way", default=lambda _: None)
"""A back end that writes many replies at once calls this with the sum of the shares that it has
written of the unfinished ones. They end together, so their count alone gives no pace."""

# What a setting that the back end did not take means for the replies.
_IGNORED = {
    "temperature": ": it sampled at its own, also where a greedy reply was asked for",
    "max_tokens": ": it cut them off at a lower limit of its own",
    "thinking": ": it thought although thinking was off",
    "top_k": ": it may have sampled under a top-k of its own",
    "repeat_penalty": ": it may have penalised repetition",
    "system": ": the system message was put in front of the user's",
}
_THOUGHTS_AT_FIRST = 4  # replies that show that thinking cannot be turned off
_EMPTY_THOUGHT = 8  # tokens that the marks alone may take


@dataclass(frozen=True)
class Stop:
    """A rule that ends a reply early, as soon as its text settles the answer."""

    name: str
    """Identifies the rule in stored responses, so a changed rule needs a new name."""
    is_decided: Callable[[str], bool] = field(compare=False, repr=False)
    """Called with the text after each token outside thinking, so the last word may be unfinished.
    An endpoint never calls it."""


@dataclass(frozen=True)
class Request:
    """One prompt, and the settings under which to reply to it."""

    prompt: str
    """The user's message."""
    system: str | None = None
    max_tokens: int = 1024
    temperature: float = 0.0
    """At zero the reply is greedy, and `top_p`, `top_k` and `seed` are ignored."""
    top_p: float = 1.0
    top_k: int | None = None
    seed: int = 0
    """Equal requests share one reply, so each sample needs a different seed."""
    stop: Stop | None = None
    answer_tokens: int | None = None
    """How many of `max_tokens` may follow the thinking. A back end may ignore this."""
    turns: tuple[tuple[str, str], ...] = ()
    """Earlier exchanges, such as worked examples: each a user's message and the reply to it."""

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
        earlier = [
            {"role": role, "content": text}
            for turn in self.turns
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
        return [*system, *earlier, {"role": "user", "content": self.prompt}]

    @property
    def n_characters(self) -> int:
        """The length of all its messages."""
        return sum(len(message["content"]) for message in self.messages)

    def without_system(self) -> Self:
        """Put the system text before the first user message, for a model with no system role."""
        if not self.system:
            return self
        if not self.turns:
            return replace(self, prompt=f"{self.system}\n\n{self.prompt}", system=None)
        (user, reply), *later = self.turns
        return replace(self, turns=((f"{self.system}\n\n{user}", reply), *later), system=None)

    @property
    def key(self) -> str:
        """The hash under which the reply is stored. It covers everything but the model."""
        top_k = self.top_k and int(self.top_k)
        sampling = [float(self.temperature), float(self.top_p), top_k, int(self.seed)]
        stop = self.stop.name if self.stop else None
        parts = [self.messages, int(self.max_tokens), None if self.is_greedy else sampling, stop]
        return digest([*parts, int(self.answer_tokens)] if self.answer_tokens else parts)


@dataclass(frozen=True)
class Response:
    """A model's reply to one request."""

    text: str
    """Empty if an endpoint sent no content. Reasoning that was sent separately is left out."""
    finish: str = "stop"
    """Why the reply ended: `stop` (the model's choice), `length` (cut off) or `decided` (by the
    request's `Stop`). An endpoint may give others, such as `refusal` or `content_filter`."""
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    """The tokens that the model wrote, thinking included."""
    ignored: tuple[str, ...] = ()
    """The request's settings that were not applied, such as a `temperature` that was refused."""
    served_by: str | None = None
    """The model's name and the system fingerprint, as an endpoint reported them."""
    answer_start: int | None = None
    """Where the thinking ends in `text`, for a model whose marks may not show in the text. It is 0
    if the thinking was sent separately, and None if only marks can tell."""
    reasoning: str | None = None
    """The thinking, if an endpoint sent it separately, or `text` has lost the marks around it."""
    thinking_tokens: int | None = None
    """How many of `new_tokens` were thinking, if that is known."""

    @property
    def thinking(self) -> str:
        """What the model thought before it answered, wherever that was sent, without marks."""
        text = self.marked if self.reasoning else self.text
        parts = (self.reasoning or "", text.removesuffix(self.answer))
        return "\n\n".join(filter(None, map(thinking.without_marks, parts)))

    @property
    def answer_tokens(self) -> int | None:
        """How many of `new_tokens` were not thinking. None if the two were counted together."""
        is_unsplit = self.thinking_tokens is None and (self.shows_thinking or self.reasoning)
        if self.new_tokens is None or is_unsplit:
            return None
        return self.new_tokens - (self.thinking_tokens or 0)

    @property
    def marked(self) -> str:
        """The text from `answer_start` on, in which any remaining thinking is marked."""
        return self.text[self.answer_start or 0 :]

    @property
    def answer(self) -> str:
        """The text without its thinking. It is empty if the model never stopped thinking."""
        return thinking.after_thinking(self.marked)

    @property
    def is_cut_off(self) -> bool:
        """Whether it ran out of tokens. Without a token count, an end in mid-thought shows that."""
        is_unsure = self.finish == "stop" and self.new_tokens is None
        return self.finish == "length" or (is_unsure and thinking.ends_in_thinking(self.text))

    @property
    def is_unanswered(self) -> bool:
        """Whether it ran out of tokens before any answer began."""
        return self.is_cut_off and not self.answer.strip()

    @property
    def shows_thinking(self) -> bool:
        """Whether the model thought. Tokens that ran out and left no text count as thinking."""
        is_marked = self.answer_start is not None or thinking.last_mark(self.text) is not None
        return is_marked or (self.is_cut_off and not self.text)

    @property
    def has_thought(self) -> bool:
        """Whether its thinking, shown or only counted, was more than a pair of marks."""
        return bool(self.thinking) or (self.thinking_tokens or 0) > _EMPTY_THOUGHT


@dataclass(frozen=True)
class Failure:
    """A request that got no reply. It is not a wrong answer, and the next run asks it again."""

    kind: Literal["too_long", "rejected", "unavailable"]
    message: str


Outcome = Response | Failure


@dataclass(frozen=True)
class Description:
    """What a Result's provenance records about a back end."""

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
        """Whether it is a server, whose weights may change between runs under the same name."""
        return "endpoint" in self.settings

    def facts(self) -> dict[str, Any]:
        """Return the model's part of the keywords for `Provenance.of`."""
        return {
            "model": self.model,
            "model_commit": self.commit,
            "endpoint": self.settings.get("endpoint"),
            "dtype": self.dtype,
            "device": self.device,
            "chat_template": self.chat_template is not False,
            **reasoning_texts(self.settings),
        }


@runtime_checkable
class Backend(Protocol):
    """Anything that replies to requests: a local model, an endpoint, or a user's own class."""

    def identity(self) -> Mapping[str, Any]:
        """Return, as JSON, all that replies depend on besides the request."""

    def describe(self) -> Description:
        """Describe the model for a Result's provenance."""

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        """Yield each request's index and outcome as soon as it is ready, in any order."""


Tokens = tuple[int, ...]

Query = tuple[Request, Sequence[str | Sequence[int]]]
"""A request, and the texts or token lists that its reply might begin with."""


@dataclass(frozen=True)
class Continuations:
    """The log-probabilities that the reply to one prompt begins with each of several texts."""

    tokens: list[Tokens]
    """Each text's tokens. Two texts may have the same tokens; count those once in a sum."""
    log_probability: NDArray[np.float64]  # [continuations]
    following: NDArray[np.float32]  # [continuations, vocabulary]
    """The log-probabilities of the token after each continuation."""
    as_word: NDArray[np.float64]  # [continuations]
    """The log-probability of each continuation followed by the end of a word or of the reply."""

    @classmethod
    def of(
        cls,
        tokens: Sequence[Tokens],
        after: dict[Tokens, NDArray[np.float32]],
        ends_word: NDArray[np.bool_],
    ) -> Self:
        """Compute them from `after`, the next-token distribution after every prefix."""
        total = np.array(
            [sum(float(after[one[:i]][token]) for i, token in enumerate(one)) for one in tokens],
            dtype=np.float64,
        )
        following = np.stack([after[one] for one in tokens])
        ending = np.exp(following[:, : len(ends_word)]) @ ends_word.astype(np.float32)
        with np.errstate(divide="ignore"):
            return cls(list(tokens), total, following, total + np.log(ending.clip(max=1)))


@runtime_checkable
class ProbabilityBackend(Backend, Protocol):
    """A back end that can also give the exact probabilities of a reply's beginnings."""

    tokenizer: Any

    def continuations(self, queries: Sequence[Query]) -> Iterator[Continuations | Failure]:
        """For each query in turn, give how likely the reply is to begin with each of its texts."""

    def thinking_openings(self, request: Request) -> list[Tokens]:
        """Return the first tokens of each way in which the reply could begin by thinking."""


ModelLike: TypeAlias = "Backend | Model | StrPath"
"""A back end, or a loaded model, hub id or folder to run as a `LocalModel`."""


def describe(backend: Backend | Description, outcomes: Iterable[Outcome]) -> Description:
    """Add to a back end's description what its responses show: ignored settings and servers."""
    responses = [outcome for outcome in outcomes if isinstance(outcome, Response)]
    stated = backend if isinstance(backend, Description) else backend.describe()
    settings, notes = dict(stated.settings), list(stated.notes)
    if stated.chat_template is False:
        notes.append(f"{stated.model} got the bare prompt, with no chat template.")
    ignored = Counter(name for response in responses for name in response.ignored)
    is_told = responses and settings.keys() & {"thinking", "reasoning_effort"}
    if _is_thinking_off(settings):
        n_thought = sum(response.has_thought for response in responses)
        if 2 * n_thought > len(responses):
            raise _still_thinks(stated.model)
        ignored += Counter(thinking=n_thought)
    elif is_told and not any(response.has_thought for response in responses):
        notes.append(f"{stated.model} was told to think, and no reply shows any thinking.")
    if ignored:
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


def with_unmarked_thinking(outcomes: Sequence[Outcome | None]) -> list[Outcome | None]:
    """Treat unmarked cut-off replies as thinking if most finished replies began by thinking."""
    replies = [outcome for outcome in outcomes if isinstance(outcome, Response)]
    if not any(reply.is_cut_off for reply in replies):
        return list(outcomes)
    known = [reply for reply in replies if not reply.is_cut_off or reply.shows_thinking]
    n_opened = sum(r.answer_start == 0 or thinking.begins_in_thinking(r.text) for r in known)
    if 2 * n_opened <= len(known):
        return list(outcomes)
    return [
        replace(o, answer_start=len(o.text))
        if isinstance(o, Response) and o.is_cut_off and not o.shows_thinking
        else o
        for o in outcomes
    ]


class ThinkingWatch:
    """Stops a run whose first replies all think, if thinking was turned off."""

    def __init__(self, description: Description) -> None:
        self._model, self._n_thought = description.model, 0
        self._is_watching = _is_thinking_off(description.settings)

    def see(self, response: Response) -> None:
        """Count a reply. One without thinking shows that the switch works."""
        self._is_watching = self._is_watching and response.has_thought
        self._n_thought += 1
        if self._is_watching and self._n_thought >= _THOUGHTS_AT_FIRST:
            raise _still_thinks(self._model)


def _is_thinking_off(settings: Mapping[str, Any]) -> bool:
    return settings.get("thinking") == "off" or settings.get("reasoning_effort") == "none"


def _still_thinks(model: str) -> SteelyardError:
    return SteelyardError(
        f"{model} thinks although it was told not to. Leave that option out, or give its own "
        "switch in --chat-template-kwargs or --extra-body."
    )


def model_served(served_by: str) -> str:
    """Return the model's name from `Response.served_by`, without the system fingerprint."""
    return served_by.partition(" ")[0]
