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
    index: int
    request: Request
    prompt: Prompt
    room: int
    """The most tokens that the request and the context allow."""
    tokens: list[int] = field(default_factory=list)

    @cached_property
    def stream(self) -> np.random.Generator:
        return random_stream(self.request)


@dataclass(frozen=True)
class Writer:
    """Adds tokens to replies, and says when they end."""

    prompter: Prompter
    end_tokens: Set[int]

    def advance(self, replies: Sequence[Reply], logits: Tensor) -> list[Response | None]:
        """Give a token to each of some replies that have the same logits [vocabulary] and the same
        sampling. A reply that goes on gets None."""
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
            if stop := reply.request.stop:
                if (token, stop) not in verdicts:
                    text = text_of(reply, token)
                    # A character of several tokens may be half written.
                    verdicts[token, stop] = not text.endswith("\ufffd") and stop.is_decided(text)
                if verdicts[token, stop]:
                    return "decided"
            return "length" if len(reply.tokens) >= reply.room else None

        responses: list[Response | None] = []
        for reply, token in zip(replies, tokens, strict=True):
            reply.tokens.append(token)
            finish, counts = finish_of(reply, token), (len(reply.prompt.tokens), len(reply.tokens))
            responses.append(
                Response(text_of(reply, token), finish, *counts, reply.prompt.ignored)
                if finish
                else None
            )
        return responses
