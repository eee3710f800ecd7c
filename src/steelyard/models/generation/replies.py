"""A local model's reply while it is being written."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor

from steelyard.core.errors import SteelyardError
from steelyard.models.generation.prompts import Prompt, Prompter
from steelyard.models.generation.requests import Request, Response, Stop
from steelyard.models.generation.sampling import draw, random_stream


@dataclass(eq=False)
class Reply:
    """It is written in rounds, so that room for long thinking takes memory only if it is used."""

    index: int
    request: Request
    prompt: Prompt
    limit: int
    """The most tokens that the request and the context allow."""
    tokens: list[int] = field(default_factory=list)
    answer_token: int = 0
    answer_start: int | None = None
    """Where its thinking ended, in tokens and in characters."""

    def __post_init__(self) -> None:
        self.is_thinking = self.prompt.opens_thinking
        self.round_end = min(self.limit, 2 * (self.request.answer_tokens or self.limit))

    @cached_property
    def stream(self) -> np.random.Generator:
        return random_stream(self.request)

    @property
    def context(self) -> tuple[int, ...]:
        return (*self.prompt.tokens, *self.tokens)

    @property
    def room(self) -> int:
        """The tokens that are left in this round."""
        return self.round_end - len(self.tokens)

    @property
    def is_full(self) -> bool:
        n_answer = 0 if self.is_thinking else len(self.tokens) - self.answer_token
        most = self.request.answer_tokens or self.limit
        return len(self.tokens) >= self.limit or n_answer >= most

    def begin_round(self) -> None:
        self.round_end = min(self.limit, 2 * self.round_end)


@dataclass(frozen=True)
class Writer:
    """Adds tokens to replies, and says when they end."""

    prompter: Prompter
    end_tokens: Set[int]

    def advance(self, replies: Sequence[Reply], logits: Tensor) -> list[Response | None]:
        """Give a token to each of some replies that have the same logits [vocabulary] and the same
        sampling. A reply that goes on in this round gets None."""
        request = replies[0].request
        top, best = logits.max(0)
        if not top.isfinite():
            raise SteelyardError("The model gives logits that are not finite. Try --dtype float32.")
        if request.is_greedy:
            tokens = [int(best)] * len(replies)
        else:
            tokens = draw(logits, request, [reply.stream for reply in replies])
        texts: dict[int, str] = {}
        verdicts: dict[tuple[int, Stop], bool] = {}

        def text_of(reply: Reply, token: int) -> str:
            if token not in texts:
                ended = token in self.end_tokens
                texts[token] = self.prompter.decode(reply.tokens[:-1] if ended else reply.tokens)
            return texts[token]

        def finish_of(reply: Reply, token: int) -> str | None:
            if token in self.end_tokens:
                return "stop"
            if (stop := reply.request.stop) and not reply.is_thinking:
                if (token, stop) not in verdicts:
                    text = text_of(reply, token)[reply.answer_start :]
                    # A character of several tokens may be half written.
                    verdicts[token, stop] = not text.endswith("\ufffd") and stop.is_decided(text)
                if verdicts[token, stop]:
                    return "decided"
            return "length" if reply.is_full or not reply.room else None

        responses: list[Response | None] = []
        for reply, token in zip(replies, tokens, strict=True):
            reply.tokens.append(token)
            if mark := self.prompter.new_mark(reply.tokens):
                closes, rest = mark
                reply.is_thinking, reply.answer_token = not closes, len(reply.tokens)
                if self.prompter.is_made_to_think or reply.prompt.opens_thinking:
                    reply.answer_start = len(text_of(reply, token).removesuffix(rest))
            finish = finish_of(reply, token)
            responses.append(
                self._response(reply, text_of(reply, token), finish) if finish else None
            )
        return responses

    def _response(self, reply: Reply, text: str, finish: str) -> Response:
        start = len(text) if reply.is_thinking else reply.answer_start
        counts = len(reply.prompt.tokens), len(reply.tokens)
        return Response(text, finish, *counts, reply.prompt.ignored, answer_start=start)
